"""The two papers' losses, element by element."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .boxes import edge_sides, upcast

# Boxes count as apart when they share less than this of their joint span along an axis.
_MIN_OVERLAP = 1e-4
_APART = -2 * math.log(_MIN_OVERLAP)


def kl_loss(error: Tensor, log_var: Tensor) -> Tensor:
    """The KL loss of He et al.: ``exp(-log_var) * smooth_l1(error) + log_var / 2``.

    Args:
        error: target less prediction, any shape, in tenths of the reference box's side.
        log_var: ``log σ²`` in the same units; broadcasts with ``error``.

    Returns:
        The loss of each element, in at least float32. It can be negative.

    >>> kl_loss(torch.tensor([0.5, 2.0]), torch.zeros(2))
    tensor([0.1250, 1.5000])
    """
    error, log_var = upcast(error), upcast(log_var)
    distance = F.smooth_l1_loss(error, torch.zeros_like(error), reduction='none')
    # An exact box costs nothing however sure it is, also where the exponential overflows.
    return torch.exp(-torch.where(distance > 0, log_var, 0)) * distance + log_var / 2


def iou_loss(pred: Tensor, target: Tensor) -> Tensor:
    """UnitBox's loss, ``-ln IoU``, with the paper's gradient.

    The logarithm is infinite for boxes that do not overlap. There the loss is a constant above
    any overlapping pair's, plus the distance between the edges, so that disjoint, empty and
    inverted predictions are drawn toward the target.

    Args:
        pred: ``(N, 4)`` xyxy boxes. A pixel's distances are the box ``(-l, -t, r, b)``.
        target: ``(N, 4)`` xyxy boxes.

    Returns:
        ``(N,)`` losses, in at least float32.

    >>> iou_loss(torch.tensor([[-1.0, -1, 1, 1]]), torch.tensor([[-2.0, -2, 2, 2]]))
    tensor([1.3863])
    """
    pred, target = upcast(pred), upcast(target)
    # `where`, not `minimum`: on a tie the paper gives the intersection no gradient.
    start = torch.where(pred[..., :2] > target[..., :2], pred[..., :2], target[..., :2])
    end = torch.where(pred[..., 2:] < target[..., 2:], pred[..., 2:], target[..., 2:])
    corners = torch.cat([pred, target], dim=-1).unflatten(-1, (4, 2))
    span = (corners.amax(dim=-2) - corners.amin(dim=-2)).detach()
    meets = (end - start > _MIN_OVERLAP * span).all(-1)

    # The unused branch of `where` must stay finite too, or its gradient is NaN.
    shared = torch.where(meets, (end - start).prod(-1), 1)
    areas = edge_sides(pred, 0)[..., :2].prod(-1) + edge_sides(target, 0)[..., :2].prod(-1)
    union = torch.where(meets, areas - shared, 1)

    distance = ((pred - target).abs() / edge_sides(target)).sum(-1)
    return torch.where(meets, torch.log(union / shared), _APART + torch.log1p(distance))
