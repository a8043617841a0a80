"""`mim` and the scripts in tools/, in processes of their own."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

TOOLS = Path(__file__).parents[2] / 'tools'
BIN = Path(sys.executable).parent


def shell(*command, status=0):
    with socket.socket() as free:
        free.bind(('127.0.0.1', 0))
        port = str(free.getsockname()[1])
    env = dict(os.environ, PORT=port, OMP_NUM_THREADS='1', PATH=f'{BIN}:{os.environ["PATH"]}')
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=env, timeout=400
    )
    assert done.returncode == status, done.stdout[-2000:] + done.stderr[-3000:]
    return done.stdout + done.stderr


def test_train_resume_and_test_in_one_process_and_two(run, tmp_path):
    config, work = tmp_path / 'config.py', ['--work-dir', tmp_path / 'work']
    config.write_text(
        f'_base_ = {str(run / "config.py")!r}\n'
        f'load_from = {str(run / "model.pth")!r}\n'
        'train_cfg = dict(max_iters=2)\n'
        'optim_wrapper = dict(optimizer=dict(lr=1e-5))\n'
    )
    shell('mim', 'train', 'mmdet', config, *work)
    log = shell(
        TOOLS / 'dist_train.sh',
        config,
        2,
        *work,
        '--resume',
        '--cfg-options',
        'train_cfg.max_iters=4',
    )
    assert 'resumed epoch: 0, iter: 2' in log and 'GPU number: 2' in log

    def results(name, *command):
        options = ['--cfg-options', f'test_evaluator.0.outfile_prefix={tmp_path / name}']
        log = shell(*command, *work, *options)
        figures = log[log.rindex('coco/bbox_mAP:') : log.rindex('data_time')]
        return json.loads((tmp_path / f'{name}.bbox.json').read_text()), figures

    checkpoint = tmp_path / 'work/iter_4.pth'
    one = results(
        'one', 'mim', 'test', 'mmdet', config, '--checkpoint', checkpoint, '--show-dir', 'shown'
    )
    assert one == results('two', TOOLS / 'dist_test.sh', config, checkpoint, 2)
    assert len(one[0]) > 30 and 'uncertainty/nll' in one[1]
    assert all(min(record['bbox_std']) > 0 and not record['calibrated'] for record in one[0])
    assert len(list((tmp_path / 'work').glob('*/shown/*.jpg'))) == 13


def test_divergence_fails_and_leaves_the_last_good_checkpoint(run, tmp_path):
    options = ['optim_wrapper.optimizer.lr=1e30', 'default_hooks.checkpoint.interval=1']
    log = shell(
        'mim',
        'train',
        'mmdet',
        run / 'config.py',
        '--work-dir',
        tmp_path,
        '--cfg-options',
        *options,
        status=1,
    )
    assert 'Training diverged' in log
    weights = torch.load((tmp_path / 'last_checkpoint').read_text())['state_dict']
    assert all(value.isfinite().all() for value in weights.values())


def test_importing_us_changes_nothing_for_a_stock_model(tmp_path):
    script = tmp_path / 'stock.py'
    script.write_text(
        'import sys\n'
        f'sys.path.insert(0, {str(Path(__file__).parents[1])!r})\n'
        'import detectors as d, mmdet.utils, torch\n'
        'mmdet.utils.register_all_modules()\n'
        'cfg = d.shrunk(d.Config.fromfile(sys.argv[1]).model)\n'
        'def outcome():\n'
        '    model = d.build(cfg)\n'
        '    types = [type(module) for module in model.modules()]\n'
        '    return types, d.total_loss(model, *d.batch()), d.predict(model)[0].bboxes.tolist()\n'
        'before = outcome()\n'
        "assert 'mmdet_uncertainty' not in sys.modules\n"
        'import mmdet_uncertainty\n'
        "assert not {'numba', 'timm'} & set(sys.modules)\n"
        'assert outcome() == before\n'
    )
    from mmdet_uncertainty.shipped import find_config

    shell(sys.executable, script, find_config('mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'))


@pytest.mark.skipif(not shutil.which('mmdet-uncertainty', path=BIN), reason='not installed')
def test_the_command_starts_without_torch():
    log = shell(sys.executable, '-X', 'importtime', BIN / 'mmdet-uncertainty', 'config')
    assert 'quickstart/unitbox' in log and 'torch' not in log
