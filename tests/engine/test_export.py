import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from detectors import build, config, variance_parameters
from mmdet.apis import inference_detector
from mmengine.config import Config

from mmdet_uncertainty import InputError
from mmdet_uncertainty.datasets.images import read_image
from mmdet_uncertainty.engine.export import export_onnx
from mmdet_uncertainty.engine.inference import Inference
from mmdet_uncertainty.models.pipeline import Pipeline
from mmdet_uncertainty.runs.config import read_config
from mmdet_uncertainty.runs.detector import load_detector

onnx = pytest.importorskip('onnx')


@pytest.fixture
def onnxruntime():
    return pytest.importorskip('onnxruntime', reason='onnxruntime has no build for this Python')


def test_a_run_with_an_edge_head_is_exported_with_no_calibration(run, cli, tmp_path):
    cli('export', run, '--out', tmp_path / 'model.onnx')
    about = json.loads(onnx.load(tmp_path / 'model.onnx').metadata_props[0].value)
    assert (
        'unrefined' in cli.notes and about['calibration'] is None and about['format_version'] == 1
    )


def test_the_example_gives_torchs_detections(onnxruntime, plain_run, generated, cli, tmp_path):
    run, detect = (
        plain_run,
        runpy.run_path(Path(__file__).parents[2] / 'examples/onnx_detect.py')['detect'],
    )
    cli('export', run, '--out', tmp_path / 'model.onnx')
    session = onnxruntime.InferenceSession(tmp_path / 'model.onnx')
    model = load_detector(run / 'config.py', run / 'model.pth', 'cpu')
    image, counts = read_image(generated / 'images/val/0001.jpg'), []
    for view in (image, image[:203], image[:, 130:], np.full((9, 300, 3), 220, np.uint8)):
        found = inference_detector(model, view.copy()).pred_instances
        expected = found.bboxes, found.scores, found.labels, found.bbox_stds
        torch.testing.assert_close(detect(session, view), expected, atol=0.01, rtol=0)
        counts.append(len(found))
    assert min(counts[:3]) > 0


def exportable(cfg):
    cfg.data_preprocessor = dict(
        type='DetDataPreprocessor', mean=[99] * 3, std=[60] * 3, pad_size_divisor=32
    )
    model = build(cfg)
    for module in model.modules():  # without real statistics, all scores are alike
        module.momentum = 1
    model(F.pad((torch.rand(2, 3, 200, 200) * 255 - 99) / 60, (0, 56, 0, 56)))
    model.eval()
    for parameter in variance_parameters(model).values():
        torch.nn.init.normal_(parameter, std=0.1)
    steps = [
        dict(type='LoadImageFromFile'),
        dict(type='PackDetInputs', meta_keys=['img_shape', 'ori_shape', 'scale_factor']),
    ]
    steps.insert(1, dict(type='Resize', scale_factor=1.0, keep_ratio=True))
    model.cfg, model.categories = (
        Config(dict(test_dataloader=dict(dataset=dict(pipeline=steps)))),
        [],
    )
    return model


@pytest.mark.parametrize(
    'family', ['retinanet', 'ssd', 'fcos_normed', 'atss', 'rtmdet', 'yolox', 'unitbox']
)
def test_each_dense_family_at_another_size(family, onnxruntime, tmp_path):
    if family == 'unitbox':
        cfg = read_config('quickstart/unitbox').model
        cfg.backbone.init_cfg, cfg.test_cfg.score_thr = None, 0.01
    else:
        cfg = config(family)
    model = exportable(cfg)
    export_onnx(model, tmp_path / 'model.onnx')
    image = np.random.default_rng(0).integers(256, size=(75, 190, 3), dtype=np.uint8)
    found = Inference(model).sample(image, Pipeline()).pred_instances
    ours = np.column_stack([found.bboxes, found.scores, found.labels, found.bbox_stds])
    theirs = np.column_stack(
        onnxruntime.InferenceSession(tmp_path / 'model.onnx').run(None, dict(image=image))
    )
    assert ours.shape == theirs.shape and len(ours) > 10
    # Random weights magnify rounding, which also decides a few places at the cut.
    assert (np.abs(ours[:, None] - theirs).max(axis=2).min(axis=1) < 0.1).mean() > 0.95


def test_a_two_stage_detector_is_refused(tmp_path):
    with pytest.raises(InputError, match='FasterRCNN is neither'):
        export_onnx(build(config('faster')), tmp_path / 'model.onnx')
