"""A calibration is tied to all that it depends on, and never made on images that were seen."""

import json
import shutil

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from mmengine.runner import Runner

from mmdet_uncertainty import InputError, Predictor, UncertaintyInferencer, calibrate
from mmdet_uncertainty.datasets.generated import generate_folder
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


def test_a_promise_counts_all_of_the_labels_and_reaches_every_interface(
    promising_run, cli, tmp_path
):
    run, labels = promising_run, promising_run.parent / 'new/val.json'
    metrics = json.loads((run / 'metrics.json').read_text())
    promise = metrics['calibration']['promise']
    with_objects = len({a['image_id'] for a in json.loads(labels.read_text())['annotations']})
    assert promise['images'] == with_objects and metrics['covers']['recall_level'] == 0.4
    assert 'lie wholly inside a cover' in (run / 'report.html').read_text()
    cli('predict', run, labels, '--out', tmp_path)
    records = json.loads((tmp_path / 'results.json').read_text())
    assert all(('bbox_cover' in r) == (r['score'] >= promise['score_thr']) for r in records)
    reached = json.loads(cli('evaluate', labels, tmp_path / 'results.json', '--json'))['covers']
    assert 0.4 + 0.4 / with_objects <= reached['recall']['value'] + 1e-9 < 0.44
    image = labels.parent / 'images/val/0001.jpg'
    found, (x, y, width, height) = next(Predictor.from_run(run)(image)), records[0]['bbox_cover']
    assert found.cover[0] == pytest.approx([x, y, x + width, y + height], abs=0.01)
    assert found.recall == 0.4 and np.isnan(found.cover[found.scores < promise['score_thr']]).all()
    own = UncertaintyInferencer(run)(str(image))['predictions'][0]
    assert own['probabilities'][0] == pytest.approx(records[0]['probability'], abs=1e-3)
    assert own['cover_bboxes'][-1] is None


@pytest.mark.parametrize('key, value', [('score_thr', 0.99), ('max_per_img', 5)])
def test_what_would_lose_covers_is_refused(promising_run, image, tmp_path, key, value):
    with pytest.raises(InputError, match=f'promise of recall needs a {key}'):
        Predictor.from_files(*changed(promising_run, tmp_path, {f'model.test_cfg.{key}': value}))
    more = changed(promising_run, tmp_path, {'model.test_cfg.max_per_img': 500})
    assert next(Predictor.from_files(*more)(image)).recall == 0.4


def test_a_promise_out_of_reach_or_without_a_run(promising_run, own_run, cli, tmp_path):
    labels, before = promising_run.parent / 'new/val.json', (own_run / 'model.pth').read_bytes()
    assert 'can promise --recall 0.' in cli(
        'calibrate', own_run, labels, '--recall', 0.98, fails=True
    )
    assert (own_run / 'model.pth').read_bytes() == before
    files = dict(checkpoint=own_run / 'model.pth', out=tmp_path / 'new.pth')
    split = calibrate(own_run / 'config.py', labels, recall=0.1, **files).calibration
    assert 38 <= split.promise['images'] <= 40
    cli('calibrate', promising_run, labels, '--out', tmp_path / 'new.pth')
    assert 'promise of recall ends' in cli.notes


def test_fit_holds_out_images_for_a_promise_and_keeps_a_refused_run(run, generated, cli, tmp_path):
    fit = ['fit', generated, '--init', run, '--iterations', 2, '--lr', 1e-7, '--no-edge-head']
    assert 'at least 999' in cli(*fit, '--work-dir', tmp_path / 'a', '--recall', 0.999, fails=True)
    assert not (tmp_path / 'a').exists()
    generate_folder(tmp_path / 'data', train=150, val=9, seed=7)
    fit[1] = tmp_path / 'data'
    assert 'is whole, but has no promise' in cli(
        *fit, '--work-dir', tmp_path / 'a', '--recall', 0.96, fails=True
    )
    assert next(Predictor.from_run(tmp_path / 'a')(fit[1] / 'images/val')).level == 0.9
    cli(*fit, '--work-dir', tmp_path / 'b', '--recall', 0.3)
    metrics = json.loads((tmp_path / 'b/metrics.json').read_text())
    assert 8 <= metrics['calibration']['promise']['images'] <= 10 < metrics['images']['calibrate']


def test_another_level_needs_no_images(run, image, tmp_path):
    calibrate(run, run / 'labels/calibrate.json', level=0.6, out=tmp_path / 'new.pth')
    expected = next(Predictor.from_files(run / 'config.py', tmp_path / 'new.pth')(image))
    found, usual = (next(Predictor.from_run(run, level=level)(image)) for level in (0.6, None))
    np.testing.assert_allclose(found.outer, expected.outer, atol=0.01)
    assert found.level == 0.6 and (found.outer[:, 2] < usual.outer[:, 2]).all()
