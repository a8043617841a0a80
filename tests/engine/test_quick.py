"""The copy that predicts gives the detector's own boxes."""

import itertools

import numpy as np
import pytest
import torch
from detectors import FAMILIES, config, lively
from mmdet.apis import inference_detector
from torch import nn

from mmdet_uncertainty.engine.inference import Frame, Inference
from mmdet_uncertainty.ops import cpu_layers

pytestmark = pytest.mark.skipif(not cpu_layers.is_supported(), reason='needs an x86 processor')


@pytest.mark.parametrize('size', [(1, 24, 24), (2, 13, 37), (1, 61, 70), (1, 3, 2)])
@pytest.mark.parametrize(
    'layer',
    [
        nn.Conv2d(64, 96, 3, padding=1),
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.Conv2d(64, 64, 3, stride=2, padding=2, dilation=2, groups=4),
    ],
)
@torch.no_grad()
def test_a_packed_convolution(layer, size):
    x = torch.randn(size[0], 64, *size[1:])
    torch.testing.assert_close(cpu_layers.PackedConv(layer, True)(x), layer(x), atol=5e-5, rtol=0)
    assert torch.equal(cpu_layers.halving_max_pool(x), nn.MaxPool2d(3, 2, 1)(x))


@pytest.mark.skipif(torch.__version__ < '2.4', reason='this torch cannot name a layout')
@pytest.mark.parametrize('stride', [1, 2])
@torch.no_grad()
def test_no_weight_is_converted_again_at_other_sizes_or_threads(stride, capfd):
    packed, usual = (
        cpu_layers.PackedConv(nn.Conv2d(256, 256, 3, stride, 1), True),
        torch.get_num_threads(),
    )
    for verbosity in (0, 1):
        with torch.backends.mkldnn.verbose(verbosity):
            for threads, width in itertools.product((2, 1), (17, 40, 51, 64)):
                torch.set_num_threads(threads)
                packed(torch.ones(1, 256, 30, width))
    torch.set_num_threads(usual)
    log = capfd.readouterr().out
    assert ',convolution,' in log and ',reorder,' not in log


@pytest.mark.parametrize('dtype', [torch.bfloat16, torch.float32, torch.float64])
def test_a_relu_and_its_pool_are_exact_on_bits(dtype):
    x = torch.randn(2, 5, 9, 12, dtype=dtype).contiguous(memory_format=torch.channels_last)
    x[0, 0, 0, :5] = torch.tensor([-0.0, 1e-39, -1e-39, torch.inf, -torch.inf])
    positive = cpu_layers.on_bits(nn.ReLU())(x)
    assert torch.equal(positive, x.relu())
    pooled = cpu_layers.on_bits(cpu_layers.halving_max_pool)(positive)
    assert torch.equal(pooled, nn.MaxPool2d(3, 2, 1)(x.relu()))


@torch.no_grad()
def test_a_packed_linear_layer():
    layer, x = nn.Linear(64, 80), torch.randn(2, 64, 5).transpose(1, 2)
    torch.testing.assert_close(cpu_layers.PackedLinear(layer, gelu=True)(x), nn.GELU()(layer(x)))
    assert cpu_layers.PackedLinear(layer)(x[:0]).shape == (0, 5, 80)


@pytest.mark.parametrize('family', [*FAMILIES, 'unitbox'])
def test_each_family(family):
    model = lively(config(family))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    image = np.random.default_rng(0).integers(256, size=(128, 160, 3), dtype=np.uint8)
    inference = Inference(model)
    ours, theirs = inference.sample(image), inference_detector(model, image)
    assert len(theirs.pred_instances)
    if family in ('detr', 'deformable_detr', 'dino'):
        assert torch.equal(ours.pred_instances.bboxes, theirs.pred_instances.bboxes)
    else:
        assert inference._network is not model
    # Random weights magnify rounding, which also decides the order of a few.
    gaps = torch.cdist(ours.pred_instances.bboxes, theirs.pred_instances.bboxes, p=np.inf)
    assert (gaps.amin(dim=1) < 0.05).float().mean() >= 0.8
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def test_a_batch_holds_only_images_of_one_shape():
    inference, rng = Inference(lively(config('gfl'))), np.random.default_rng(0)
    images = [rng.integers(256, size=(64, 70 + n % 2, 3), dtype=np.uint8) for n in range(6)]
    alone, inference._batch = [inference.sample(image) for image in images], 4
    for frame, sample in zip(inference.stream(map(Frame, images)), alone, strict=True):
        torch.testing.assert_close(
            frame.sample.pred_instances.scores, sample.pred_instances.scores, atol=1e-3, rtol=0
        )
