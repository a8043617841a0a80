import csv
import json
import os
import shutil

import numpy as np
import pytest
import torch
from detectors import FAMILIES, shrunk
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image

from mmdet_uncertainty import InputError, UncertaintyInferencer
from mmdet_uncertainty.datasets.labels import read_labels
from mmdet_uncertainty.engine import training
from mmdet_uncertainty.engine.loading import load_detector, read_checkpoint
from mmdet_uncertainty.engine.run_config import all_dicts
from mmdet_uncertainty.shipped import find_config

SHORT = ['--config', 'demo', '--iterations', 4]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / 'run')


@pytest.fixture
def image(generated):
    return generated / 'images/val/0001.jpg'


def test_fit_learns_and_calibrates(run):
    metrics = read(run / 'metrics.json')
    assert metrics['AP'] > 50 and metrics['uncertainty']['calibrated']
    assert metrics['comparison']['soft-NMS and voting']['AP'] == pytest.approx(
        metrics['AP'], abs=0.01
    )
    assert metrics['uncertainty']['model']['box_coverage']['value'] > 0.7
    assert (
        Config.fromfile(run / 'config.py').model.test_cfg.nms.sigma_t == metrics['vote']['sigma_t']
    )


def test_every_interface_gives_the_same_numbers(run, image, cli, tmp_path):
    expected = [record for record in read(run / 'val_results.json') if record['image_id'] == 1]
    config, checkpoint = str(run / 'config.py'), str(run / 'model.pth')
    cli('predict', config, checkpoint, image, '--out', tmp_path)
    predicted = read(tmp_path / 'results.json')
    assert [record.pop('file_name') for record in predicted] == ['0001.jpg'] * len(expected)
    assert predicted == expected

    stds = [record['bbox_std'] for record in expected]
    found = inference_detector(
        init_detector(config, checkpoint, device='cpu'), str(image)
    ).pred_instances
    assert found.bbox_stds.tolist() == stds and found.coverage_level == 0.9
    output = UncertaintyInferencer(run, device='cpu')(
        str(image), out_dir=str(tmp_path), no_save_pred=False
    )
    assert (
        output['predictions'][0]['bbox_stds']
        == stds
        == read(tmp_path / 'preds/0001.json')['bbox_stds']
    )
    assert (tmp_path / 'vis/0001.jpg').is_file()

    cfg = Config.fromfile(config)
    cfg.merge_from_dict(
        {
            'test_evaluator.0.outfile_prefix': str(tmp_path / 't'),
            'load_from': checkpoint,
            'work_dir': str(tmp_path),
        }
    )
    figures = Runner.from_cfg(cfg).test()
    assert read(tmp_path / 't.bbox.json')[: len(expected)] == expected
    scores = json.loads(
        cli('evaluate', run / 'labels/val.json', tmp_path / 't.bbox.json', '--json')
    )
    assert figures['uncertainty/nll'] == pytest.approx(
        scores['uncertainty']['model']['nll']['value']
    )
    assert 100 * figures['coco/bbox_mAP'] == pytest.approx(scores['AP'], abs=0.06)


def test_predict_takes_the_hook_form(own_run, image, cli, tmp_path):
    cfg = Config.fromfile(own_run / 'config.py')
    cfg.custom_hooks = [cfg.model.test_cfg.nms]
    cfg.model.test_cfg.nms = dict(type='nms', iou_threshold=0.5)
    cfg.dump(own_run / 'config.py')
    cli('predict', own_run, image, '--out', tmp_path)
    assert (
        read(tmp_path / 'results.json')[0]['bbox'] == read(own_run / 'val_results.json')[0]['bbox']
    )


def test_predict_names_a_broken_image_and_does_the_rest(run, image, cli, tmp_path):
    (tmp_path / 'in/sub').mkdir(parents=True)
    shutil.copy(image, tmp_path / 'in/sub/клетка 1.JPG')
    Image.new('L', (8, 8)).save(tmp_path / 'in/tiny.tif')
    (tmp_path / 'in/broken.png').write_text('no')
    for _ in range(2):  # the second time, its own pictures are in the folder
        assert 'broken.png' in cli(
            'predict', run, tmp_path / 'in', '--out', tmp_path / 'in', fails=True
        )
    pictures = {path.name for path in (tmp_path / 'in/pictures').rglob('*.*')}
    assert pictures == {'клетка 1.JPG', 'tiny.tif.png'}
    assert 'sub/клетка 1.JPG' in {
        record['file_name'] for record in read(tmp_path / 'in/results.json')
    }
    assert 'overwrite' in cli(
        'predict', run, tmp_path / 'in/pictures', '--out', tmp_path / 'in', fails=True
    )


def test_a_calibration_is_refused_with_other_weights_or_votes(own_run, image, cli, tmp_path):
    predict = ['predict', own_run, image, '--out', tmp_path]
    cfg = Config.fromfile(own_run / 'config.py')
    cfg.model.test_cfg.nms.sigma_t = 0.333
    cfg.dump(own_run / 'config.py')
    assert 'sigma_t' in cli(*predict, fails=True)
    cli('calibrate', own_run, own_run / 'labels/calibrate.json', '--level', 0.8)
    cli(*predict)
    assert read(tmp_path / 'results.json')[0]['coverage_level'] == 0.8
    assert 'at least 999' in cli(
        'calibrate', own_run, own_run / 'labels/val.json', '--level', 0.999, fails=True
    )

    checkpoint = read_checkpoint(own_run / 'model.pth')
    checkpoint['state_dict']['backbone.conv1.weight'] += 1e-3
    torch.save(checkpoint, own_run / 'model.pth')
    assert 'other weights' in cli(*predict, fails=True)
    cli('calibrate', own_run, '--remove')
    cli(*predict)
    record = read(tmp_path / 'results.json')[0]
    assert record['calibrated'] is False and 'bbox_outer' not in record


def test_names_stay_text_in_pages_and_tables(own_run, generated, cli, tmp_path):
    name, labels = '=1+1<script>', read(generated / 'val.json')
    labels['categories'][0]['name'], labels['images'][0]['file_name'] = name, '@<b>.jpg'
    images = shutil.copytree(generated / 'images/val', tmp_path / 'images')
    (images / '0001.jpg').rename(images / '@<b>.jpg')
    (tmp_path / 'l.json').write_text(json.dumps(labels))
    checkpoint = read_checkpoint(own_run / 'model.pth')
    checkpoint['meta']['dataset_meta']['classes'][0] = name
    torch.save(checkpoint, own_run / 'model.pth')

    cli('audit', own_run, tmp_path / 'l.json', '--out', tmp_path)
    cli(
        'evaluate',
        tmp_path / 'l.json',
        own_run / 'val_results.json',
        '--report',
        tmp_path / 'report.html',
    )
    for page in ('audit.html', 'report.html'):
        text = (tmp_path / page).read_text()
        assert (
            '=1+1&lt;script&gt;' in text and '<script>' not in text and 'http' + '://' not in text
        )
    rows = list(csv.DictReader((tmp_path / 'audit.csv').open()))
    assert len(rows) == len(labels['annotations']) and read(tmp_path / 'l.json') == labels
    assert f"'{name}" in {row['class'] for row in rows} and "'@<b>.jpg" in {
        row['file_name'] for row in rows
    }


def test_retrofit_keeps_the_detector_and_matches_classes_by_name(run, generated, cli, tmp_path):
    cfg, checkpoint = Config.fromfile(run / 'config.py'), read_checkpoint(run / 'model.pth')
    cfg.model.bbox_head.loss_bbox = dict(type='GIoULoss', loss_weight=2.0)
    cfg.model.test_cfg.nms = dict(type='nms', iou_threshold=0.6)
    cfg.dump(tmp_path / 'stock.py')
    stock = {
        k: v
        for k, v in checkpoint['state_dict'].items()
        if 'variance' not in k and k != 'calibration'
    }
    torch.save(dict(checkpoint, state_dict=stock), tmp_path / 'stock.pth')
    data = shutil.copytree(generated, tmp_path / 'data')
    labels = read(data / 'train.json')
    labels['categories'].reverse()
    (data / 'train.json').write_text(json.dumps(labels))
    command = [
        'fit',
        data,
        '--config',
        tmp_path / 'stock.py',
        '--retrofit',
        tmp_path / 'stock.pth',
        '--iterations',
        20,
    ]

    assert 'soft-NMS and voting' in cli(*command, '--work-dir', tmp_path / 'run')
    weights, metrics = (
        read_checkpoint(tmp_path / 'run/model.pth')['state_dict'],
        read(tmp_path / 'run/metrics.json'),
    )
    assert all(torch.equal(weights[name], value) for name, value in stock.items())
    assert metrics['AP'] > 50 and metrics['images'] == dict(train=160, tune=3, calibrate=4, val=6)
    (data / 'train.json').write_text(json.dumps(labels).replace('"blue"', '"navy"'))
    assert "'navy'" in cli(*command, '--work-dir', tmp_path / 'other', fails=True)


def test_fit_resumes_and_never_overwrites_unasked(generated, cli, tmp_path, monkeypatch):
    command, steps = ['fit', generated, '--work-dir', tmp_path, *SHORT], []

    def fill_the_disk_at_step_three(hook, runner, by_epoch):
        steps.append(runner.iter + 1)
        if steps == [1, 2, 3]:
            os.symlink('/dev/full', tmp_path / '.partial-resume.pth')
        save(hook, runner, by_epoch)

    save = training._Supervisor._save
    monkeypatch.setattr(training, '_SAVE_EVERY', 0)
    monkeypatch.setattr(training._Supervisor, '_save', fill_the_disk_at_step_three)
    assert 'No space left' in cli(*command, fails=True)
    assert 'other data or settings' in cli(*command, '--seed', 1, fails=True)
    cli(*command)
    assert steps == [1, 2, 3, 3, 4]
    assert '--overwrite' in cli(*command, fails=True)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.skipif(torch.__version__ < '2.6', reason='older torch has no allow-list')
def test_a_checkpoint_that_carries_code_is_not_run(own_run, image, cli, tmp_path):
    checkpoint, marker = read_checkpoint(own_run / 'model.pth'), tmp_path / 'ran'
    checkpoint['meta']['cfg'] = f'import os; os.mkdir({str(marker)!r})'
    torch.save(checkpoint, own_run / 'model.pth')
    UncertaintyInferencer(own_run, device='cpu')
    torch.save(dict(checkpoint, extra=Payload(marker)), own_run / 'model.pth')
    assert 'was not run' in cli('predict', own_run, image, '--out', tmp_path, fails=True)
    with pytest.raises(InputError, match='was not run'):
        UncertaintyInferencer(own_run)
    assert not marker.exists()


def test_mistakes_get_one_clear_error(run, generated, image, cli, tmp_path):
    config, checkpoint, out = run / 'config.py', run / 'model.pth', ['--out', tmp_path / 'out']
    fit = ['fit', generated, '--work-dir', tmp_path / 'new', *SHORT]
    (tmp_path / 'five.py').write_text(
        f'_base_ = {str(config)!r}\nmodel = dict(bbox_head=dict(num_classes=5))'
    )
    (tmp_path / 'cut.pth').write_bytes(checkpoint.read_bytes()[:9000])
    for command, message in (
        (['fit', tmp_path / 'gone', '--work-dir', tmp_path / 'new'], 'no folder'),
        ([*fit, '--config', 'nope'], 'no config nope'),
        ([*fit, '--cfg-options', 'model.test_cfg.nms.sigmat=1'], "Did you mean 'sigma_t'"),
        (['predict', tmp_path, image, *out], 'not a run'),
        (['predict', run, tmp_path / 'gone.jpg', *out], 'gone.jpg'),
        (['predict', run, image, *out, '--confidence'], 'Only UnitBox'),
        (['predict', config, tmp_path / 'cut.pth', image, *out], 'cut.pth'),
        (['predict', tmp_path / 'five.py', checkpoint, image, *out], 'num_classes'),
        (['evaluate', run / 'labels/val.json', config], 'not valid JSON'),
    ):
        errors = [
            line for line in cli(*command, fails=True).splitlines() if line.startswith('error')
        ]
        assert len(errors) == 1 and message in errors[0]
    assert not (tmp_path / 'new').exists() and not (tmp_path / 'out').exists()


def test_bands_are_drawn_to_scale(run, image, cli, tmp_path):
    Image.open(image).save(tmp_path / 'a.png')
    cli('predict', run, tmp_path / 'a.png', '--out', tmp_path, '--score-thr', 0.3)
    drawn = (
        np.asarray(Image.open(tmp_path / 'pictures/a.png')) != np.asarray(Image.open(image))
    ).any(axis=2)
    record = read(tmp_path / 'results.json')[0]
    row, start, end = (
        round(record['bbox'][1] + record['bbox'][3] * 0.3),
        record['bbox_outer'][0],
        record['bbox_inner'][0],
    )
    assert drawn[row, round(start) : round(end)].all() and not drawn[row, round(end) + 1]
    assert load_detector(run / 'config.py', run / 'model.pth').categories[1] == dict(
        id=2, name='blue'
    )


@pytest.mark.parametrize('family', ['detr', 'cascade', 'yolox', 'ssd'])
def test_fit_takes_a_stock_config(family, generated, cli, tmp_path):
    """With its own data set wrappers, hooks and schedule."""
    cfg = Config.fromfile(find_config(f'mmdet::{FAMILIES[family][0]}'))
    cfg.model = dict(shrunk(cfg.model), data_preprocessor=cfg.model.data_preprocessor)
    for node in all_dicts([cfg.train_dataloader, cfg.test_dataloader]):
        small = dict(scale=(96, 96), scales=[(96, 96)], img_scale=(96, 96), crop_size=(64, 64))
        small |= dict(batch_size=2, num_workers=0, persistent_workers=False)
        node.update({key: value for key, value in small.items() if key in node})
    cfg.dump(tmp_path / 'stock.py')
    few = read_labels(generated / 'train.json').subset(range(10))
    (tmp_path / 'few.json').write_text(few.as_json(image_dir=str(generated / 'images/train')))
    command = ['fit', tmp_path / 'few.json', '--config', tmp_path / 'stock.py', '--iterations', 3]
    cli(*command, '--work-dir', tmp_path / 'run')
    cli('predict', tmp_path / 'run', generated / 'images/val/0001.jpg', '--out', tmp_path)
    records = read(tmp_path / 'results.json')
    assert records and all(min(r['bbox_std']) > 0 and r['category_id'] in (1, 2) for r in records)
