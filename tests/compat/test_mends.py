"""Set-ups that must work as they do in stock MMDetection, or better."""

import math

import pytest
import torch
from detectors import batch, build, config, predict, total_loss
from mmcv import ops as mmcv_ops
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.registry import MODELS

from mmdet_uncertainty import CocoMetricWithStds, InputError, ops
from mmdet_uncertainty.engine import bfloat16
from mmdet_uncertainty.models.guards import DivergenceGuard
from mmdet_uncertainty.models.losses import KLLoss
from mmdet_uncertainty.ops import voting
from mmdet_uncertainty.runs.checkpoints import Checkpoint
from mmdet_uncertainty.runs.config import read_config
from mmdet_uncertainty.runs.detector import class_names

ROIS = torch.tensor([[0.0, 1, 2, 9, 11], [1, 0, 0, 6, 5]])


@pytest.mark.parametrize('name', ['roi_align', 'deform_conv2d', 'modulated_deform_conv2d'])
def test_mmcvs_ops_read_channels_last_features(name):
    weight, offset = torch.randn(4, 4, 3, 3), torch.randn(2, 18, 10, 10)
    more = dict(
        roi_align=(ROIS, 3),
        deform_conv2d=(offset, weight),
        modulated_deform_conv2d=(offset, torch.rand(2, 9, 10, 10), weight),
    )[name]
    features, outcomes = torch.randn(2, 4, 12, 12), []
    for layout in (torch.contiguous_format, torch.channels_last):
        x = features.clone(memory_format=layout).requires_grad_()
        try:
            y = getattr(mmcv_ops, name)(x, *more)
        except Exception as error:
            assert name != 'roi_align' and 'mmcv' in str(error)
            pytest.skip('it needs a compiled mmcv')
        y.backward(y.detach().contiguous(memory_format=layout))
        outcomes.append((y, x.grad))
    torch.testing.assert_close(*outcomes)


def test_the_vote_among_proposals_gets_a_message():
    cfg = config('faster')
    cfg.train_cfg.rpn_proposal.nms.type = 'VarVotingNMS'
    with pytest.raises(InputError, match='rpn_proposal'):
        total_loss(build(cfg), *batch())


@pytest.mark.parametrize('family', ['gfl', 'faster', 'detr'])
def test_under_bfloat16_sigma_learns_from_unrounded_boxes(family, monkeypatch):
    monkeypatch.setattr(bfloat16, 'has_fast_bfloat16', lambda device: True)
    model, seen, edge_loss = build(config(family)), [], KLLoss.edge_loss
    monkeypatch.setattr(KLLoss, 'edge_loss', lambda s, *a: seen.append(a[0]) or edge_loss(s, *a))
    with bfloat16.bfloat16_layers(model):
        total_loss(model, *batch())
        seen.append(predict(model)[0].bboxes)
    for boxes in seen:
        assert boxes.dtype is torch.float32 and (boxes != boxes.bfloat16()).any()


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its compiler cannot run MMDetection')
def test_a_compiled_dense_head():
    model = build(config('retinanet'))
    expected = total_loss(model, *batch())
    head = torch.compile(lambda x: model.bbox_head.loss(x, batch()[1]), backend='eager')
    assert model.parse_losses(head(model.extract_feat(batch()[0])))[0].item() == pytest.approx(
        expected.item()
    )


@pytest.mark.skipif(torch.__version__ < '2.4', reason='it has no float16 autocast on a CPU')
def test_an_overflow_in_float16_is_left_to_the_scaler():
    guard, losses, cpu = DivergenceGuard(), dict(loss=torch.tensor(math.inf)), torch.device('cpu')
    with torch.autocast('cpu', torch.float16):
        for _ in range(50):
            guard(losses, cpu)
        with pytest.raises(InputError, match='diverged'):
            guard(losses, cpu)


def test_triton_that_cannot_compile_is_not_used(monkeypatch):
    def no_compiler(device):
        raise RuntimeError('Failed to find C compiler')

    monkeypatch.setattr(voting, '_kernels', no_compiler)
    assert not voting._triton_works.__wrapped__(torch.device('cpu'))


def test_no_error_at_the_smallest_variance_is_finite():
    error, log_var = torch.zeros(1, requires_grad=True), torch.tensor([-200.0], requires_grad=True)
    loss = ops.kl_loss(error, log_var)
    loss.backward()
    assert (loss.item(), error.grad.item(), log_var.grad.item()) == (-100, 0, 0.5)


def test_ghms_leftovers_name_its_loss():
    old = read_config('mmdet::ghm/retinanet_r50_fpn_ghm-1x_coco.py').model.bbox_head.loss_bbox
    loss = MODELS.build(dict(old, type='KLLoss')).box_loss
    assert (type(loss).__name__, loss.mu, loss.loss_weight) == ('GHMR', 0.02, 10)


def test_mmdetection_2s_class_names():
    cfg = read_config('mmdet::retinanet/retinanet_r50_fpn_1x_coco.py')
    names = class_names(cfg, Checkpoint({}, dict(CLASSES=None)))
    old = Checkpoint(
        {}, dict(CLASSES=[name.replace(' ', '_') for name in names], epoch=12, config='x')
    )
    assert class_names(cfg, old)[9] == 'traffic light'
    assert class_names(cfg, Checkpoint({}, dict(CLASSES='face'))) == ['face']


@pytest.mark.parametrize('min_size, expected', [(0, 0.505), (16, 1)])
def test_min_size_without_a_label_file(min_size, expected):
    metric = CocoMetricWithStds(min_size=min_size)
    metric.dataset_meta = dict(classes=['a'])
    boxes = [[0.0, 0, 50, 50], [60, 60, 68, 68]]
    pred = dict(bboxes=torch.tensor(boxes[:1]), scores=torch.ones(1), labels=torch.zeros(1).long())
    instances = [dict(bbox=box, bbox_label=0, ignore_flag=0) for box in boxes]
    metric.process(
        {}, [dict(img_id=0, ori_shape=(99, 99), pred_instances=pred, instances=instances)]
    )
    assert metric.evaluate(1)['coco/bbox_mAP'] == pytest.approx(expected)


@pytest.mark.skipif(
    not attention.ext_module.__file__.endswith('.py'), reason='its own kernel needs a GPU'
)
def test_the_attention_that_mmcv_calls_on_cuda_is_its_plain_one():
    shapes, starts = torch.tensor([[3, 4], [2, 2]]), torch.tensor([0, 12])
    value, places, weights = inputs = [
        torch.rand(shape, requires_grad=True)
        for shape in ((1, 16, 2, 4), (1, 5, 2, 2, 3, 2), (1, 5, 2, 2, 3))
    ]
    outputs = (
        attention.MultiScaleDeformableAttnFunction.apply(
            value, shapes, starts, places, weights, 64
        ),
        attention.multi_scale_deformable_attn_pytorch(value, shapes, places, weights),
    )
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), inputs) for x in outputs))
