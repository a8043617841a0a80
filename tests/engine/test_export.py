import dataclasses
import itertools
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectors import build, config, lively
from mmcv.transforms import Compose
from mmdet.apis import inference_detector

from mmdet_uncertainty import InputError, Predictor
from mmdet_uncertainty.calibration.conformal import fit_calibration
from mmdet_uncertainty.datasets.images import read_image
from mmdet_uncertainty.engine.export import candidates, export_onnx, graph, resizing
from mmdet_uncertainty.engine.export.resizing import check_steps, prepared
from mmdet_uncertainty.engine.export.whole import Exported
from mmdet_uncertainty.runs.detector import load_detector

onnx = pytest.importorskip('onnx')
EXAMPLES = Path(__file__).parents[2] / 'examples'


@pytest.fixture
def onnxruntime():
    return pytest.importorskip('onnxruntime', reason='onnxruntime has no build for this Python')


RUN_ALONE = """
import runpy, sys
sys.modules.update(dict.fromkeys(['torch', 'numba', 'mmdet', 'mmdet_uncertainty']))
sys.argv.pop(0)
assert len(runpy.run_path(sys.argv[0])['boxes'])
"""


def test_the_file_alone_gives_predicts_detections(onnxruntime, promising_run, image, cli, tmp_path):
    cli('export', promising_run, '--out', tmp_path / 'model.onnx', '--level', 0.8)
    session, pixels = onnxruntime.InferenceSession(tmp_path / 'model.onnx'), read_image(image)
    names = dict(boxes='boxes', scores='scores', labels='labels', stds='stds', inner_boxes='inner')
    names |= dict(outer_boxes='outer', probabilities='probabilities', cover_boxes='cover')
    assert [output.name for output in session.get_outputs()] == list(names)
    views = [
        pixels,
        pixels[:203],
        pixels.repeat(3, 0).repeat(4, 1),
        np.zeros((9, 300, 3), np.uint8),
    ]
    for view, found in zip(
        views, Predictor.from_run(promising_run, device='cpu', level=0.8)(views)
    ):
        for output, field in zip(session.run(None, dict(image=view)), names.values()):
            np.testing.assert_allclose(output, getattr(found, field), atol=0.02)
    files = EXAMPLES / 'onnx_detect.py', tmp_path / 'model.onnx', image
    subprocess.run([sys.executable, '-c', RUN_ALONE, *files], check=True)


@pytest.mark.parametrize(
    'steps',
    [
        [dict(type='Resize', scale=(133, 80), keep_ratio=True), dict(type='Pad', size_divisor=32)],
        [
            dict(type='Resize', scale=(64, 50)),
            dict(type='Pad', size=(70, 80), pad_val=dict(img=(1, 2, 3))),
        ],
        [
            dict(type='Resize', scale_factor=0.5, keep_ratio=True),
            dict(type='Pad', pad_to_square=True),
        ],
        [dict(type='CappedZoom', scale_factor=1.5, max_side=300)],
    ],
)
def test_resizing_is_opencvs_to_the_bit(steps):
    rng = np.random.default_rng(0)
    for size in [(100, 128), *rng.integers(20, 400, (12, 2))]:
        image = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        (ours, scale), theirs = (
            prepared(torch.from_numpy(image), steps),
            Compose(steps)(dict(img=image)),
        )
        assert np.array_equal(ours, theirs['img'])
        assert scale.tolist() == pytest.approx(theirs['scale_factor'] * 2)


def test_onnx_resizes_to_the_bit_too(onnxruntime):
    steps, rng = [dict(type='Resize', scale=(133, 100), keep_ratio=True)], np.random.default_rng(0)
    module = graph._Calling(lambda image: prepared(image, steps)[0])
    traced = dict(image=torch.zeros(50, 70, 3).byte())
    content = graph.traced(module, traced, ['resized'], dict(image={0: 'h', 1: 'w'}))
    session = onnxruntime.InferenceSession(content.SerializeToString())
    # At a height of 120, every sixth width lands on half a pixel.
    for size in [*((120, width) for width in range(123, 160, 6)), *rng.integers(20, 400, (40, 2))]:
        image = rng.integers(256, size=(*size, 3), dtype=np.uint8)
        theirs = Compose(steps)(dict(img=image))['img']
        assert np.array_equal(session.run(None, dict(image=image))[0], theirs)


def test_candidates_of_a_run_with_an_edge_head_have_no_calibration(run, cli, tmp_path):
    cli('export', run, '--out', tmp_path / 'model.onnx', '--candidates')
    content = onnx.load(tmp_path / 'model.onnx')
    about = json.loads(content.metadata_props[0].value)
    assert (
        'unrefined' in cli.notes and about['calibration'] is None and about['format_version'] == 1
    )
    assert 'Loop' not in {node.op_type for node in content.graph.node}


def test_the_example_gives_torchs_detections(onnxruntime, plain_run, generated, cli, tmp_path):
    run, detect = (
        plain_run,
        runpy.run_path(EXAMPLES / 'onnx_candidates.py')['detect'],
    )
    cli('export', run, '--out', tmp_path / 'model.onnx', '--candidates')
    session = onnxruntime.InferenceSession(tmp_path / 'model.onnx')
    model = load_detector(run / 'config.py', run / 'model.pth', 'cpu')
    image, counts = read_image(generated / 'images/val/0001.jpg'), []
    for view in (image, image[:203], image[:, 130:], np.full((9, 300, 3), 220, np.uint8)):
        found = inference_detector(model, view.copy()).pred_instances
        expected = found.bboxes, found.scores, found.labels, found.bbox_stds
        torch.testing.assert_close(detect(session, view), expected, atol=0.01, rtol=0)
        counts.append(len(found))
    assert min(counts[:3]) > 0


@pytest.mark.parametrize(
    'family, swapped',
    [(name, True) for name in ('retinanet', 'ssd', 'fcos_normed', 'rtmdet', 'yolox', 'unitbox')]
    + [('atss', False), *itertools.product(('faster', 'detr'), (True, False))],
)
def test_each_family_at_another_size(family, swapped, onnxruntime, tmp_path):
    model = lively(config(family, swapped))
    export_onnx(model, tmp_path / 'model.onnx')
    image = np.random.default_rng(0).integers(256, size=(75, 190, 3), dtype=np.uint8)
    found = inference_detector(model, image).pred_instances
    ours = np.column_stack(
        [found.bboxes, found.scores, found.labels, *[found.get('bbox_stds')] * swapped]
    )
    session = onnxruntime.InferenceSession(tmp_path / 'model.onnx')
    theirs = np.column_stack(session.run(None, dict(image=image)))
    assert ours.shape == theirs.shape and len(ours) >= 10
    # Random weights magnify rounding, which also decides a few places at the cut.
    assert (np.abs(ours[:, None] - theirs).max(axis=2).min(axis=1) < 0.1).mean() >= 0.9


@torch.no_grad()
def test_a_calibrated_model_with_one_class():
    module, ones = Exported(lively(config('unitbox')), candidates=False), np.ones((50, 4))
    errors = np.random.default_rng(0).normal(size=(50, 4))
    calibration = fit_calibration(errors, ones, 30 * ones, np.zeros(50, int), class_count=1)
    module.pipeline = dataclasses.replace(module.pipeline, calibration=calibration)
    boxes, _, labels, _, _, outer = module(torch.randint(256, (64, 64, 3)).byte())
    assert set(labels.tolist()) == {0} and (outer[:, 2:] > boxes[:, 2:]).all()


@pytest.mark.parametrize('side', [16, 64])
@torch.no_grad()
def test_proposals_suppress_within_their_own_level_at_any_size(side, onnxruntime):
    rpn = build(config('faster')).rpn_head.eval()
    rpn.test_cfg.update(max_per_img=5000, nms_pre=1000, nms=dict(type='nms', iou_threshold=0.3))
    torch.nn.init.normal_(rpn.rpn_cls.weight, std=0.1)

    def levels(x):
        return [x[:, :, :: 2**n, :: 2**n] for n in range(5)]

    class Proposing(torch.nn.ModuleList):
        def forward(self, x):
            with candidates._traceable(rpn):
                return candidates._proposals(rpn, levels(x), dict(img_shape=(256, 256)))

    traced, x = (torch.randn(1, rpn.in_channels, n, n) for n in (32, side))
    content = graph.traced(Proposing([rpn]), dict(x=traced), ['boxes'], dict(x={2: 'h', 3: 'w'}))
    ours = onnxruntime.InferenceSession(content.SerializeToString()).run(None, dict(x=x.numpy()))[0]
    stock = rpn.predict_by_feat(*rpn(levels(x)), batch_img_metas=[dict(img_shape=(256, 256))])[0]
    assert len(ours) == len(stock) > 20
    assert torch.cdist(torch.tensor(ours), stock.bboxes, p=np.inf).amin(0).max() < 0.01


@pytest.mark.parametrize(
    'family, name', [('mask', 'MaskRCNN'), ('cascade', 'CascadeRCNN'), ('dino', 'DINO')]
)
def test_other_detectors_are_refused_by_name(family, name, tmp_path):
    with pytest.raises(InputError, match=f'this {name} is none'):
        export_onnx(build(config(family)), tmp_path / 'model.onnx')


def test_a_file_that_would_differ_is_not_written(onnxruntime, run, cli, monkeypatch, tmp_path):
    with pytest.raises(InputError, match='Resize with interpolation'):
        check_steps({}, [dict(type='Resize', scale=(9, 9), interpolation='bicubic')])
    monkeypatch.setattr(resizing, 'resize', lambda *args, real=resizing.resize: real(*args) // 2)
    assert 'would differ' in cli('export', run, '--out', tmp_path / 'model.onnx', fails=True)
    assert not list(tmp_path.iterdir())
