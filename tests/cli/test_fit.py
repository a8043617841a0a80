import functools
import http.server
import json
import os
import re
import shutil
import threading
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from detectors import FAMILIES, shrunk
from mmengine.config import Config
from mmengine.runner import Runner
from pycocotools import mask as coco_masks

from mmdet_uncertainty import InputError, Predictor, evaluate, fit, predict
from mmdet_uncertainty.config_tree import all_dicts
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.engine import training
from mmdet_uncertainty.runs.checkpoints import read_checkpoint
from mmdet_uncertainty.runs.config import read_config
from mmdet_uncertainty.runs.folder import RunFolder

SHORT = ['--config', 'demo', '--iterations', 4, '--batch-size', 2]
QUICK = dict(config='demo', iterations=2, batch_size=2)


def read(path):
    return json.loads(path.read_text())


def test_fit_learns_and_calibrates(run):
    metrics = read(run / 'metrics.json')
    *_, before, after = (row['AP'] for row in metrics['comparison'].values())
    assert before > 50 and after > before + 3 and after == pytest.approx(metrics['AP'])
    assert metrics['edge_head']['moves'] and metrics['uncertainty']['calibrated']
    assert metrics['uncertainty']['model']['box_coverage']['value'] > 0.7
    assert not {'max_num', 'min_score'} & set(read_config(run / 'config.py').model.test_cfg.nms)


@pytest.fixture
def stock(plain_run, tmp_path):
    """The run's detector as a cluster's stock training leaves it: plain NMS, and no σ."""
    cfg, checkpoint = (
        Config.fromfile(plain_run / 'config.py'),
        read_checkpoint(plain_run / 'model.pth'),
    )
    cfg.model.bbox_head.loss_bbox = dict(type='GIoULoss', loss_weight=2.0)
    cfg.model.test_cfg.nms = dict(type='nms', iou_threshold=0.6)
    cfg.launcher, cfg.auto_scale_lr = 'pytorch', dict(enable=True, base_batch_size=16)
    cfg.train_dataloader.dataset.ann_file = '/cluster/train.json'
    cfg.dump(tmp_path / 'stock.py')
    weights = {
        k: v for k, v in checkpoint.weights.items() if 'variance' not in k and k != 'calibration'
    }
    torch.save(dict(state_dict=weights, meta=dict(CLASSES=('red', 'blue'))), tmp_path / 'stock.pth')
    return tmp_path / 'stock.py', tmp_path / 'stock.pth'


@pytest.mark.parametrize('options', [[], ['--no-edge-head']])
def test_a_retrofit_keeps_the_detector_and_its_suppression(
    stock, generated, image, cli, tmp_path, options
):
    data = shutil.copytree(generated, tmp_path / 'data')
    labels = read(data / 'train.json')
    labels['categories'].reverse()
    (data / 'train.json').write_text(json.dumps(labels))
    command = [
        'fit',
        data,
        '--config',
        stock[0],
        '--retrofit',
        stock[1],
        '--iterations',
        20,
        *options,
    ]
    cli(*command, '--work-dir', tmp_path / 'run')
    assert '--soft-nms would' in cli.notes and '6 of the 13 val images' in cli.notes
    weights, metrics = (
        read_checkpoint(tmp_path / 'run/model.pth').weights,
        read(tmp_path / 'run/metrics.json'),
    )
    assert all(
        torch.equal(weights[k], value) for k, value in read_checkpoint(stock[1]).weights.items()
    )
    assert any('edge' in name for name in weights) != any('variance' in name for name in weights)
    assert metrics['AP'] > 50 and metrics['images'] == dict(train=160, tune=3, calibrate=4, val=6)
    before, after = (
        next(p(image)) for p in (Predictor.from_files(*stock), Predictor.from_run(tmp_path / 'run'))
    )
    assert np.array_equal(before.scores, after.scores) and before.stds is None and after.stds.all()
    (data / 'train.json').write_text(json.dumps(labels).replace('"blue"', '"navy"'))
    assert "'navy'" in cli(*command, '--work-dir', tmp_path / 'other', fails=True)


def test_a_retrofit_from_a_url_on_one_class_invents_no_id(stock, few, image, tmp_path, monkeypatch):
    monkeypatch.setenv('TORCH_HOME', str(tmp_path / 'cache'))
    monkeypatch.setenv('no_proxy', '127.0.0.1')
    labels = read(few)
    labels['categories'] = [dict(id=1, name='blue')]
    labels['annotations'] = [
        a | dict(category_id=1) for a in labels['annotations'] if a['category_id'] == 2
    ]
    for name, part in (('train', slice(6)), ('val', slice(6, 10))):
        (tmp_path / f'{name}.json').write_text(
            json.dumps(labels | dict(images=labels['images'][part]))
        )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(('127.0.0.1', 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f'http://127.0.0.1:{server.server_port}/stock.pth'
        run = fit(
            tmp_path,
            work_dir=tmp_path / 'run',
            config=stock[0],
            retrofit=url,
            iterations=2,
            soft_nms=True,
        )
        server.shutdown()
    assert (
        not run.edge_head.moves
        and read_config(run.work_dir / 'config.py').model.test_cfg.nms.type == 'soft_nms'
    )
    records = read(predict(run, image, out=tmp_path / 'out').results)
    assert {(r['category_name'], r['category_id']) for r in records} == {('red', None), ('blue', 1)}


def test_init_fine_tunes_on_other_classes(run, few, cli, tmp_path):
    labels = read(few)
    labels['categories'].append(dict(id=3, name='green'))
    labels['annotations'][0]['category_id'] = 3
    labels['annotations'] += labels['annotations'][:1] * 130
    (tmp_path / 'train.json').write_text(json.dumps(labels))
    shutil.copy(run / 'labels/val.json', tmp_path / 'val.json')
    options = [
        '--iterations',
        2,
        '--lr',
        1e-9,
        '--image-size',
        96,
        '--batch-size',
        3,
        '--no-edge-head',
    ]
    cli('fit', tmp_path, '--init', run, '--work-dir', tmp_path / 'new', *options)
    assert 'bbox_head.gfl_cls' in cli.notes and 'max_per_img is now 200' in cli.notes
    old, new = (read_checkpoint(folder / 'model.pth').weights for folder in (run, tmp_path / 'new'))
    torch.testing.assert_close(new['backbone.conv1.weight'], old['backbone.conv1.weight'])
    cfg = read_config(tmp_path / 'new/config.py')
    assert len(new['bbox_head.gfl_cls.bias']) == cfg.train_dataloader.batch_size == 3
    assert (
        cfg.test_dataloader.dataset.pipeline[1].scale
        == (96, 96)
        == cfg.train_dataloader.dataset.pipeline[2].scale
    )
    cli('fit', few, '--config', run, '--work-dir', tmp_path / 'anew', *options)
    assert 'from scratch' in cli.notes


def test_fit_resumes_and_never_overwrites_unasked(few, cli, tmp_path, monkeypatch):
    command, steps = ['fit', few, '--work-dir', tmp_path, *SHORT], []

    def fill_the_disk_at_step_three(hook, runner, last):
        steps.append(runner.iter + 1)
        if steps == [1, 2, 3]:
            os.symlink('/dev/full', tmp_path / 'unfinished/.partial-resume.pth')
        save(hook, runner, last)

    save = training._Supervisor._save
    monkeypatch.setattr(training, '_SAVE_EVERY', 0)
    monkeypatch.setattr(training._Supervisor, '_save', fill_the_disk_at_step_three)
    assert 'No space left' in cli(*command, fails=True)
    assert 'other data or settings' in cli(*command, '--seed', 1, fails=True)
    with RunFolder(tmp_path).locked():
        assert 'Another command' in cli(*command, fails=True)
    cli(*command, '--overwrite')
    assert steps == [1, 2, 3, 3, 4]
    assert '--overwrite' in cli(*command, fails=True)


def test_overwrite_leaves_a_usable_model_at_every_moment(own_run, few, image, monkeypatch):
    """Files appear only by renames, so the moments after those are all that there are."""
    sizes = []

    def then_check(rename):
        def call(source, target):
            rename(source, target)
            if Path(target).name == 'finished' or own_run in Path(target).parents[:2]:
                predictor = Predictor.from_run(own_run)
                assert next(predictor(image)).stds is not None
                sizes.append(predictor.model.cfg.model.neck.out_channels)

        return call

    for name in ('rename', 'replace'):
        monkeypatch.setattr(Path, name, then_check(getattr(Path, name)))
    narrow = {f'model.{key}_channels': 16 for key in ('neck.out', 'bbox_head.in')}
    fit(few, work_dir=own_run, overwrite=True, cfg_options=narrow, **QUICK)
    assert sizes == sorted(sizes, reverse=True) and sizes.count(32) > 3 and sizes.count(16) > 3
    assert not (own_run / 'unfinished').exists() and not (own_run / 'finished').exists()


def test_a_last_step_that_is_not_finite_gives_no_model(few, tmp_path, monkeypatch):
    def spoil(hook, runner, **_):
        if runner.iter == 1:
            runner.model.bbox_head.gfl_cls.bias.data.fill_(torch.nan)
        hook._save(runner, runner.iter == 1)

    monkeypatch.setattr(training._Supervisor, 'after_train_iter', spoil)
    with pytest.raises(InputError, match='diverged'):
        fit(few, work_dir=tmp_path, **QUICK)
    assert not (tmp_path / 'model.pth').exists()


def test_a_run_can_move_and_says_when_its_data_has(few, image, cli, tmp_path):
    shutil.copytree(image.parents[1] / 'train', tmp_path / 'images')
    (tmp_path / 'l.json').write_text(json.dumps(read(few) | dict(info={})))
    fit(tmp_path / 'l.json', work_dir=tmp_path / 'old', **QUICK)
    run = (tmp_path / 'old').rename(tmp_path / "it's moved")
    cfg = Config.fromfile(run / 'config.py')
    cfg.work_dir, cfg.load_from = str(tmp_path / 'work'), str(run / 'model.pth')
    assert 'uncertainty/matches' in Runner.from_cfg(cfg).test()
    (tmp_path / 'images').rename(tmp_path / 'photos')
    cli('predict', run, image, '--out', tmp_path / 'out')
    audit = ['audit', run, run / 'labels/val.json', '--out', tmp_path / 'out']
    assert 'have moved' in cli(*audit, fails=True)
    cli(*audit, '--images', tmp_path / 'photos')


def test_a_damaged_image_stops_fit_before_training(few, image, cli, tmp_path):
    images = shutil.copytree(image.parents[1] / 'train', tmp_path / 'images')
    (images / '0007.jpg').write_bytes((images / '0007.jpg').read_bytes()[:3000])
    assert '0007.jpg' in cli(
        'fit', few, '--images', images, '--work-dir', tmp_path / 'run', fails=True
    )
    assert not (tmp_path / 'run').exists()


@pytest.mark.parametrize('full, dtype, suffix', [(4095, np.uint16, 'png'), (1, np.float32, 'tif')])
def test_deep_images_give_what_their_8_bit_twins_do(run, few, image, tmp_path, full, dtype, suffix):
    labels = open_labelled_images(few)
    lossless = [cv2.IMWRITE_TIFF_COMPRESSION, 1] if suffix == 'tif' else []
    for index, record in enumerate(labels.images):
        pixels = cv2.imread(str(labels.path(index))) * (full / 255)
        record['file_name'] = f'{index}.{suffix}'
        cv2.imwrite(str(tmp_path / record['file_name']), pixels.astype(dtype), lossless)
    (tmp_path / 'train.json').write_text(labels.as_json())
    shutil.copy(run / 'labels/val.json', tmp_path / 'val.json')
    deep = fit(tmp_path, work_dir=tmp_path / 'run', init=run, iterations=2, lr=1e-9)
    twins = image.parents[1] / 'train/0001.jpg', tmp_path / f'0.{suffix}'
    plain, scaled = Predictor.from_run(deep)(twins)
    assert plain.scores[0] > 0.3 and np.array_equal(plain.boxes, scaled.boxes)
    if full == 4095:
        with pytest.raises(InputError, match='0.png.*8 bits'):
            next(Predictor.from_run(run)(twins[1]))


def small(cfg):
    cfg.model = dict(shrunk(cfg.model), data_preprocessor=cfg.model.data_preprocessor)
    for node in all_dicts([cfg.train_dataloader, cfg.test_dataloader]):
        node.update(
            {k: v for k, v in dict(num_workers=0, persistent_workers=False).items() if k in node}
        )
    return cfg


STOCK = {name: FAMILIES[name][0] for name in ('detr', 'cascade', 'yolox', 'ssd')} | dict(
    ghm='ghm/retinanet_r50_fpn_ghm-1x_coco.py',
    yolov3='yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
    centernet='centernet/centernet_r18_8xb16-crop512-140e_coco.py',
)


@pytest.mark.parametrize('family', STOCK)
def test_fit_takes_a_stock_config(family, few, image, cli, tmp_path):
    """With its own data set wrappers, hooks and schedule. KLLoss serves neither of the last two."""
    cfg = read_config(f'mmdet::{STOCK[family]}')
    cfg = small(cfg) if family != 'centernet' else cfg
    cfg.model.backbone.init_cfg = None
    cfg.dump(tmp_path / 'stock.py')
    options = ['--iterations', 3, '--batch-size', 2, '--image-size', 128]
    cli('fit', few, '--config', tmp_path / 'stock.py', '--work-dir', tmp_path / 'run', *options)
    cli('predict', tmp_path / 'run', image, '--out', tmp_path, '--fast')
    records = read(tmp_path / 'results.json')
    assert records and all(min(r['bbox_std']) > 0 and r['category_id'] in (1, 2) for r in records)


def test_a_pure_python_config_with_masks(few, tmp_path):
    cfg = small(read_config(f'mmdet::{FAMILIES["mask"][0]}'))
    text = re.sub(
        r"\s*_scope_='mmdet',", '', cfg.pretty_text.replace("scope = 'mmdet'", 'scope = None')
    )
    imports = {
        'mmcv.ops': ('RoIAlign', 'nms'),
        'mmcv.transforms': ('LoadImageFromFile',),
        'mmdet.datasets': ('CocoDataset',),
        'mmdet.datasets.transforms': ('LoadAnnotations', 'Resize'),
        'mmdet.models': ('L1Loss', 'MaskRCNN', 'Shared2FCBBoxHead'),
        'mmengine.dataset': ('DefaultSampler',),
    }
    for module, names in imports.items():
        text = f'from {module} import {", ".join(names)}\n' + re.sub(
            f"type='({'|'.join(names)})'", r'type=\1', text
        )
    (tmp_path / 'lazy.py').write_text(text)
    labels = read(few)
    for record in labels['annotations']:
        x, y, width, height = record['bbox']
        record['segmentation'] = [[x, y, x + width, y, x, y + height]]
    (tmp_path / 'l.json').write_text(json.dumps(labels))
    options = dict(config=tmp_path / 'lazy.py', iterations=2, image_size=96)
    with pytest.raises(InputError, match='masks'):
        fit(few, work_dir=tmp_path / 'run', **options)
    run = fit(tmp_path / 'l.json', work_dir=tmp_path / 'run', **options)
    val = run.work_dir / 'labels/val.json'
    assert 'masks' in run.metrics
    detections = next(Predictor.from_run(run)(open_labelled_images(val).path(0)))
    assert detections.masks.shape == (len(detections), 320, 320)

    # The labels' own masks score 100, and moved ones less.
    records = read(predict(run, val, out=tmp_path / 'out').results)
    assert records[0]['segmentation']['size'] == [320, 320]
    for shift, good in ((0, True), (30, False)):
        perfect = [
            dict(a, score=1, segmentation=code(a['segmentation'], shift))
            for a in read(val)['annotations']
        ]
        (tmp_path / 'r.json').write_text(json.dumps(perfect))
        assert (evaluate(val, tmp_path / 'r.json').figures['masks']['AP'] > 99) == good


def code(polygons, shift):
    (rle,) = coco_masks.frPyObjects([[value + shift for value in polygons[0]]], 320, 320)
    return dict(size=rle['size'], counts=rle['counts'].decode())


@pytest.mark.parametrize(
    'case, message',
    [
        ('repeated-categories', None),
        ('storage-paths', None),
        ('all-crowds', 'crowd'),
        ('normalised', 'fractions'),
    ],
)
def test_cases(shared, cli, tmp_path, case, message):
    output = cli(
        'fit', shared / 'cases' / case, '--work-dir', tmp_path, *SHORT, fails=bool(message)
    )
    assert message in output if message else 'Classes: 2' in cli.notes
