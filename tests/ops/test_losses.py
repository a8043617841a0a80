import math

import pytest
import torch
from oracles import candidates
from torchvision.ops import box_iou

from mmdet_uncertainty import IoULoss, ops


def around_origin(distances):
    return distances * distances.new_tensor([-1, -1, 1, 1])


@pytest.mark.parametrize(
    'error, log_var, loss, slope',
    [
        (0.5, 0, 0.125, 0.375),
        (2, 0, 1.5, -1),
        (2, math.log(4), 1.0681472, 0.125),
        (0.1, math.log(0.01), -1.8025851, 0),
    ],
)
def test_kl_worked_values(error, log_var, loss, slope):
    log_var = torch.tensor(float(log_var), dtype=torch.float64, requires_grad=True)
    value = ops.kl_loss(torch.tensor(error, dtype=torch.float64), log_var)
    value.backward()
    assert (value.item(), log_var.grad.item()) == pytest.approx((loss, slope), abs=1e-7)


@pytest.mark.parametrize(
    'pred, target, loss, gradient',
    [
        ([1, 1, 1, 1], [2, 2, 2, 2], 1.3862944, [-0.5] * 4),
        ([2, 1, 5, 3], [3, 2, 3, 2], 0.9028677, [-0.17297, -0.27928, 0.10811, 0.18919]),
        ([2, 2, 2, 2], [2, 2, 2, 2], 0, [0.25] * 4),  # on a tie the paper has only ∇X / U
    ],
)
def test_iou_worked_values(pred, target, loss, gradient):
    pred = torch.tensor([pred], dtype=torch.float64, requires_grad=True)
    value = ops.iou_loss(around_origin(pred), around_origin(pred.new_tensor([target])))
    value.backward()
    assert value.item() == pytest.approx(loss, abs=1e-7)
    assert pred.grad[0].tolist() == pytest.approx(gradient, abs=1e-5)


def test_gradcheck():
    error, log_var = (2 * torch.randn(2, 30, dtype=torch.float64)).requires_grad_()
    assert torch.autograd.gradcheck(ops.kl_loss, (error, log_var))
    pred, target = (candidates(40, 1, seed, 40, torch.float64)[0] for seed in (0, 1))
    for other in (target, pred.roll(1, 0)):  # apart, then overlapping
        assert torch.autograd.gradcheck(ops.iou_loss, (pred.clone().requires_grad_(), other))


@pytest.mark.parametrize('scale', [1e-3, 1, 1e4])
def test_iou_loss_is_minus_log_iou_at_any_scale(scale):
    pred, target = candidates(40, 1, per_object=40)[0].split(20)
    expected = -box_iou(pred, target).diagonal().log()
    torch.testing.assert_close(
        ops.iou_loss(scale * pred, scale * target), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16])
def test_half_precision_does_not_overflow(dtype):
    pred, target = torch.tensor([[[0, 0, 512, 448]], [[0, 0, 512, 512]]], dtype=dtype)
    assert ops.iou_loss(pred, target).item() == pytest.approx(math.log(512 / 448))
    assert torch.isfinite(
        ops.kl_loss(torch.tensor(300, dtype=dtype), torch.tensor(-6, dtype=dtype))
    )


@pytest.mark.parametrize(
    'start', [[50, 60, 70, 90], [15, 15, 15, 15], [18, 18, 12, 12], [0, 0, 0, 0]]
)
def test_disjoint_empty_and_inverted_boxes_head_for_the_target(start):
    pred, target = torch.tensor([start], dtype=torch.float32), torch.tensor([[10.0, 10, 20, 20]])
    loss = ops.iou_loss(pred.requires_grad_(), target)
    loss.backward()
    assert torch.equal(pred.grad.sign(), (pred - target).sign())
    assert ops.iou_loss(target + 9.9, target) < loss < 25


def test_iou_loss_module_follows_mmdetections_signature():
    pred = torch.tensor([[-1.0, -1, 1, 1], [-2, -1, 5, 3], [math.nan] * 4], requires_grad=True)
    target = torch.tensor([[-2.0, -2, 2, 2], [-3, -2, 3, 2], [0, 0, 0, 0]])
    weight, loss = torch.tensor([1, 0.5, 0]), IoULoss(loss_weight=2, beta=0.1)
    expected = 2 * torch.tensor([1.3862944, 0.9028677 / 2, 0])
    for form in (weight, weight[:, None].expand(3, 4)):
        torch.testing.assert_close(loss(pred, target, form, reduction_override='none'), expected)
        torch.testing.assert_close(loss(pred, target, form, avg_factor=5), expected.sum() / 5)
    nothing = loss(pred[:0], target[:0])
    assert nothing == 0 and nothing.requires_grad
