"""UnitBox's loss with MMDetection's loss signature."""

import torch
from mmdet.models.losses import weight_reduce_loss
from torch import Tensor, nn

from ... import ops
from ...errors import InputError, reject_unknown
from ...registry import MODELS
from .leftovers import LEFTOVER_KEYS


@MODELS.register_module()
class IoULoss(nn.Module):
    """``-ln IoU``; see :func:`ops.iou_loss`. Its config name is ``mmdet_uncertainty.IoULoss``.

    A head that would hand it undecoded deltas is switched to decoding them.

    >>> IoULoss()(torch.tensor([[-1.0, -1, 1, 1]]), torch.tensor([[-2.0, -2, 2, 2]]))
    tensor(1.3863)
    """

    def __init__(
        self, reduction: str = 'mean', loss_weight: float = 1.0, **leftovers: object
    ) -> None:
        super().__init__()
        reject_unknown('IoULoss', leftovers, {*LEFTOVER_KEYS, 'reduction', 'loss_weight'})
        if reduction not in ('none', 'mean', 'sum'):
            raise InputError(f"IoULoss: reduction is {reduction!r}; use 'none', 'mean' or 'sum'.")
        self.reduction = reduction
        self.loss_weight = loss_weight

    def forward(
        self,
        pred: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        avg_factor: float | None = None,
        reduction_override: str | None = None,
        **kwargs: object,
    ) -> Tensor:
        """``pred`` and ``target`` are ``(N, 4)`` xyxy; ``weight`` is ``(N,)`` or ``(N, 4)``."""
        if weight is not None:
            weight = weight.mean(-1) if weight.dim() == pred.dim() else weight
            # Whatever an unweighted box holds, it must not turn the sum into NaN.
            pred = torch.where(weight[..., None] != 0, pred, target.to(pred.dtype))
        loss = ops.iou_loss(pred, target)
        reduction = reduction_override or self.reduction
        if loss.numel() == 0 and reduction == 'mean':
            return loss.sum()
        return self.loss_weight * weight_reduce_loss(loss, weight, reduction, avg_factor)
