"""A calibration is tied to all that it depends on, and never made on images that were seen."""

import json
import shutil

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from mmengine.runner import Runner

from mmdet_uncertainty import InputError, Predictor, calibrate
from mmdet_uncertainty.runs.checkpoints import read_checkpoint


def changed(run, tmp_path, changes):
    cfg = Config.fromfile(run / 'config.py')
    cfg.merge_from_dict(changes)
    cfg.dump(tmp_path / 'changed.py')
    return tmp_path / 'changed.py', run / 'model.pth'


@pytest.mark.parametrize(
    'key, value',
    [
        ('test_dataloader.dataset.pipeline.1.scale', (320, 320)),
        ('model.data_preprocessor.bgr_to_rgb', False),
        ('model.test_cfg.nms.sigma_t', 0.333),
        ('model.test_cfg.nms.min_score', 0.4),
        ('model.test_cfg.nms_pre', 10),
        ('model.bbox_head.loss_bbox.objective', 'beside'),
        ('model.edge_head.score_thr', 0.9),
    ],
)
def test_a_change_that_moves_the_errors_is_refused(run, image, cli, tmp_path, key, value):
    files = changed(run, tmp_path, {key: value})
    message = cli('predict', *files, image, '--out', tmp_path, fails=True)
    assert key.split('.')[-1] in message and 'calibrate' in message
    with pytest.raises(InputError, match='calibrate'):
        inference_detector(init_detector(*map(str, files), device='cpu'), str(image))


def test_a_runner_refuses_another_size_too(run, tmp_path):
    changes = {'test_dataloader.dataset.pipeline.1.scale': (96, 96), 'work_dir': str(tmp_path)}
    config, checkpoint = changed(run, tmp_path, changes | dict(load_from=str(run / 'model.pth')))
    with pytest.raises(InputError, match='calibrate'):
        Runner.from_cfg(Config.fromfile(config)).test()


def test_what_only_chooses_the_returned_boxes_works_and_keeps_it(run, image, tmp_path):
    def detect(**changes):
        files = changed(run, tmp_path, {f'model.test_cfg.{k}': v for k, v in changes.items()})
        return next(Predictor.from_files(*files)(image))

    usual, many = detect(), detect(score_thr=1e-4, max_per_img=500)
    assert len(many) > 100 and len(detect(max_per_img=2)) == 2
    for other in (many, detect(score_thr=0.3)):
        np.testing.assert_allclose(other.outer[:2], usual.outer[:2], atol=1e-3)


def test_other_weights_are_refused_until_it_is_removed(own_run, image, cli, tmp_path):
    predict = ['predict', own_run, image, '--out', tmp_path]
    checkpoint = read_checkpoint(own_run / 'model.pth')
    checkpoint.weights['edge_head.whose.bias'] += 1e-3
    checkpoint.write(own_run / 'model.pth')
    assert 'other weights' in cli(*predict, fails=True)
    cli('calibrate', own_run, '--remove')
    cli(*predict)
    record = json.loads((tmp_path / 'results.json').read_text())[0]
    assert record['calibrated'] is False and 'bbox_outer' not in record
    assert 'σ is raw' in (own_run / 'report.html').read_text()


def test_the_runs_figures_follow_its_calibration(own_run, generated, cli):
    cli('calibrate', own_run, own_run / 'labels/calibrate.json', '--level', 0.805)
    metrics = json.loads((own_run / 'metrics.json').read_text())
    assert metrics['calibration']['level'] == metrics['uncertainty']['coverage_level'] == 0.805
    assert 'calibrated at 80.5%' in (own_run / 'report.html').read_text()
    assert 'at least 999' in cli('calibrate', own_run, generated, '--level', 0.999, fails=True)
    cli('calibrate', own_run, generated)  # on val, which then cannot judge it
    assert 'uncertainty' not in json.loads((own_run / 'metrics.json').read_text())


def test_renamed_training_images_are_left_out(run, generated, tmp_path):
    labels = json.loads((generated / 'train.json').read_text())
    for record in labels['images']:
        shutil.copy(
            generated / 'images/train' / record['file_name'], tmp_path / f'x{record["id"]}.jpg'
        )
        record['file_name'] = f'x{record["id"]}.jpg'
    (tmp_path / 'l.json').write_text(json.dumps(labels))
    out, own = tmp_path / 'new.pth', json.loads((run / 'metrics.json').read_text())
    result = calibrate(run, tmp_path / 'l.json', out=out)
    assert result.left_out == own['images']['train'] + own['images']['tune']
    assert result.calibration.class_multiples == pytest.approx(
        own['calibration']['class_multiples']
    )
    with pytest.raises(InputError, match='never seen'):
        calibrate(run, run / 'labels/train.json', out=out)
    # A checkpoint from `mim train` has no record of its own, but its config names the images.
    torch.save(dict(state_dict=read_checkpoint(run / 'model.pth').weights), tmp_path / 'bare.pth')
    bare = calibrate(
        run / 'config.py', tmp_path / 'l.json', checkpoint=tmp_path / 'bare.pth', out=out
    )
    assert bare.left_out == own['images']['train']


@pytest.mark.parametrize(
    'fault, message', [('nan', 'NaN'), ('surplus', 'no place'), ('missing', 'has no')]
)
def test_a_checkpoint_that_does_not_fit_is_refused(run, image, cli, tmp_path, fault, message):
    checkpoint, name = read_checkpoint(run / 'model.pth'), 'bbox_head.gfl_cls.weight'
    weights = checkpoint.weights
    del weights['calibration']
    if fault == 'nan':
        weights[name][0] = torch.nan
    else:
        weights['bbox_head.cls_convs.2.conv.weight'] = weights[name]
    if fault == 'missing':
        del weights[name]
    checkpoint.write(tmp_path / 'bad.pth')
    files = str(run / 'config.py'), str(tmp_path / 'bad.pth')
    assert message in cli('predict', *files, image, '--out', tmp_path, fails=True)
    with pytest.raises(InputError, match=message):
        inference_detector(init_detector(*files, device='cpu'), str(image))
