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


def test_torchrun_makes_one_training_and_shares_out_predictions(run, few, generated, tmp_path):
    two = sys.executable, '-m', 'torch.distributed.run', '--standalone', '--nproc-per-node', 2
    two += '--local-addr', '127.0.0.1', '-m', 'mmdet_uncertainty.cli'
    log = shell(
        *two, 'fit', few, '--config', 'demo', '--iterations', 3, '--work-dir', tmp_path / 'run'
    )
    assert log.count('Wrote config.py') == 1
    assert 'GPU number: 2' in next(tmp_path.glob('run/log/*/*[0-9].log')).read_text()
    shell(*two, 'predict', run, run / 'labels/val.json', '--out', tmp_path)
    ours, expected = (
        json.loads(p.read_text()) for p in (tmp_path / 'results.json', run / 'val_results.json')
    )
    assert [r['image_id'] for r in ours] == [r['image_id'] for r in expected]
    assert ours[-1]['bbox'] == pytest.approx(expected[-1]['bbox'], abs=0.01)
    assert len(list(tmp_path.glob('pictures/*'))) == 13


def test_leaving_a_process_group_does_not_hang_on_a_busy_worker(monkeypatch):
    alone = dict(TORCHELASTIC_RUN_ID='x', RANK='0', WORLD_SIZE='1')
    for name, value in dict(alone, MASTER_ADDR='127.0.0.1', MASTER_PORT='0').items():
        monkeypatch.setenv(name, value)
    script = (
        'import sys, torch, torch.distributed as dist\n'
        'from mmdet_uncertainty.compat.distributed import process_group\n'
        'sys.setswitchinterval(100)\n'  # a worker that waits for Python's lock is kept waiting
        'for _ in range(20):\n'
        "    with process_group(torch.device('cpu')):\n"
        '        dist.all_gather([torch.ones(10**6)], torch.ones(10**6), async_op=True)\n'
        "print('joined:', dist.is_initialized())\n"
    )
    assert 'joined: False' in shell(sys.executable, '-c', script)


def test_an_edge_head_alone_trains_on_two_processes_and_tests_with_views(plain_run, tmp_path):
    (tmp_path / 'config.py').write_text(
        f'_base_ = {str(plain_run / "config.py")!r}\n'
        f'load_from = {str(plain_run / "model.pth")!r}\n'
        "model = dict(type='WithEdgeHead', detector=_base_.model.type)\n"
        "train_cfg, custom_hooks = dict(max_iters=3), [dict(type='EMAHook')]\n"
        "merge = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=9)\n"
        "tta_model = dict(type='DetTTAModel', tta_cfg=merge)\n"
        "keys = ('img_id', 'ori_shape', 'img_shape', 'scale_factor', 'flip', 'flip_direction')\n"
        "flips = [dict(type='RandomFlip', prob=p) for p in (0., 1.)]\n"
        "views = [[_base_.resize], flips, [dict(type='PackDetInputs', meta_keys=keys)]]\n"
        "tta_pipeline = [_base_.load, dict(type='TestTimeAug', transforms=views)]\n"
    )
    work = ['--work-dir', tmp_path]
    assert 'loss_edges' in shell(
        TOOLS / 'dist_train.sh',
        tmp_path / 'config.py',
        2,
        *work,
        '--cfg-options',
        'default_hooks.logger.interval=1',
    )
    old, new = (
        torch.load(p)['state_dict'] for p in (plain_run / 'model.pth', tmp_path / 'iter_3.pth')
    )
    assert all(
        torch.allclose(new[name], value) for name, value in old.items() if name != 'calibration'
    )
    test = TOOLS / 'test.py', tmp_path / 'config.py', tmp_path / 'iter_3.pth', '--tta'
    log = shell(sys.executable, *test, *work, '--cfg-options', 'custom_hooks=[]')
    assert float(log.rpartition('coco/bbox_mAP: ')[2].split()[0]) > 0.5 and 'uncertainty/nll' in log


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
def test_the_command_starts_without_torch(run):
    log = shell(sys.executable, '-X', 'importtime', BIN / 'mmdet-uncertainty', 'config')
    assert 'quickstart/unitbox' in log and 'torch' not in log
    scoring = 'evaluate', run / 'labels/val.json', run / 'val_results.json'
    log = shell(sys.executable, '-X', 'importtime', BIN / 'mmdet-uncertainty', *scoring)
    assert 'AP50' in log and ' torch' not in log


@pytest.mark.skipif(not shutil.which('mmdet-uncertainty', path=BIN), reason='not installed')
def test_a_users_module_can_import_us_under_our_command(run, image, tmp_path, monkeypatch):
    (tmp_path / 'mine.py').write_text('from mmdet_uncertainty import register_head; print("here")')
    config = f"_base_ = {str(run / 'config.py')!r}\ncustom_imports = dict(imports=['mine'])"
    (tmp_path / 'config.py').write_text(config)
    monkeypatch.setenv('PYTHONPATH', str(tmp_path))
    files = tmp_path / 'config.py', run / 'model.pth'
    assert 'here' in shell('mmdet-uncertainty', 'predict', *files, image, '--out', tmp_path)
