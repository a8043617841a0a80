import mmcv._ext
import pytest
import torch
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

lite_only = pytest.mark.skipif(not mmcv._ext.__file__.endswith('.py'), reason='mmcv is compiled')


def test_roi_align():
    ramp = torch.arange(8.0, dtype=torch.float64).expand(1, 1, 8, 8).clone().requires_grad_()
    rois, layer = ramp.new_tensor([[0, 4, 4, 12, 12]]), ops.RoIAlign(2, spatial_scale=0.5)
    assert layer(ramp, rois)[0, 0].tolist() == [[2.5, 4.5]] * 2
    assert torch.autograd.gradcheck(layer, (ramp, rois))


def test_nms_and_soft_nms():
    boxes = torch.tensor([[6.0, 3, 8, 7], [3, 6, 9, 11], [3, 7, 10, 12], [1, 4, 13, 7]])
    scores = torch.tensor([0.6, 0.9, 0.7, 0.2])
    assert ops.nms(boxes, scores, 0.3)[1].tolist() == [1, 0, 3]
    kept, keep = ops.soft_nms(boxes, scores, 0.3, 0.5, 0.01, 'gaussian')
    assert torch.equal(kept[:, :4], boxes[keep])
    assert kept[:, 4].tolist() == pytest.approx([0.9, 0.59630775, 0.35275510, 0.18650459])


@lite_only
def test_focal_loss():
    logits, labels = torch.randn(6, 3, requires_grad=True), torch.tensor([0, 1, 2, 3, 3, 1])
    ours = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, 'sum')
    theirs = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], reduction='sum')
    torch.testing.assert_close(
        *((loss, torch.autograd.grad(loss, logits)) for loss in (ours, theirs))
    )


@lite_only
def test_a_missing_op_is_named():
    with pytest.raises(NotImplementedError, match='deform_conv_forward'):
        ops.DeformConv2d(1, 1, 1)(torch.ones(1, 1, 2, 2), torch.ones(1, 2, 2, 2))
