"""The KL loss of He et al., as the one line that a config changes."""

import inspect

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from ... import ops
from ...config_tree import Node
from ...errors import InputError, reject_unknown
from .leftovers import LEFTOVER_KEYS

OBJECTIVES = ('paper', 'tempered', 'beside', 'distribution')
ERROR_UNIT = 0.1
"""Errors and σ are in tenths of a reference box's side, as in the paper."""


@MODELS.register_module()
class KLLoss(nn.Module):
    """Gives the head that it is assigned to a variance for each box edge, and trains it.

    Args:
        objective: ``'paper'``: box and variance learn from the KL loss. ``'tempered'``: the same,
            times a detached σ. ``'beside'``: the box keeps ``box_loss``, and the variance learns
            from detached errors and features. ``'distribution'``, for GFL: σ is read from its
            own distributions, with no training. The default depends on the head.
        retrofit: freeze the whole detector, batch statistics too, and learn only the variance.
        box_loss: config of the box's own loss for ``'beside'``. The default is the usual one of
            the head's family.
        kl_weight: scale of the KL term. The default matches the stock loss's gradient.
        hidden_channels: width of the variance branch's hidden layer. With 0 it is the paper's
            single linear layer.
        loss_weight: scale of the box's loss.
        reduction: passed to ``box_loss``.
        leftovers: the replaced loss's keys, which config merging leaves here. They go to
            ``box_loss`` where it takes them.
    """

    def __init__(
        self,
        objective: str | None = None,
        box_loss: Node | None = None,
        kl_weight: float | None = None,
        hidden_channels: int = 64,
        retrofit: bool = False,
        loss_weight: float = 1.0,
        reduction: str = 'mean',
        **leftovers: object,
    ) -> None:
        super().__init__()
        own = set(inspect.signature(KLLoss).parameters) - {'leftovers'}
        reject_unknown('KLLoss', leftovers, own | LEFTOVER_KEYS)
        if objective not in (None, *OBJECTIVES):
            raise InputError(f'KLLoss: objective is {objective!r}; choose from {OBJECTIVES}.')
        if hidden_channels < 0:
            raise InputError(f'KLLoss: hidden_channels is {hidden_channels}; use 0 or more.')
        if retrofit and objective not in (None, 'beside'):
            raise InputError(f"KLLoss: a retrofit has objective='beside', not {objective!r}.")
        self.objective = 'beside' if retrofit else objective
        self.retrofit = retrofit
        self.kl_weight = kl_weight
        self.hidden_channels = hidden_channels
        self.loss_weight = loss_weight
        self._box_loss_cfg = box_loss
        self._inherited = dict(leftovers, loss_weight=loss_weight, reduction=reduction)
        self.adopt_box_loss(dict(type='L1Loss'))

    def adopt_box_loss(self, usual: Node) -> None:
        """Build ``box_loss``, with ``usual`` as the family's loss if the config names none."""
        cfg = dict(self._box_loss_cfg or self._loss_named_by_leftovers() or usual)
        loss_type = MODELS.get(cfg['type']) if isinstance(cfg['type'], str) else cfg['type']
        if loss_type is None:
            raise InputError(f'KLLoss: box_loss names {cfg["type"]!r}, which is not a known loss.')
        takes = inspect.signature(loss_type).parameters
        self.box_loss = MODELS.build({k: v for k, v in self._inherited.items() if k in takes} | cfg)

    def _loss_named_by_leftovers(self) -> Node | None:
        """Merging overwrote the old ``type``, but some keys belong to one loss alone."""
        keys = self._inherited
        if {'mu', 'bins', 'momentum'} & set(keys):
            return dict(type='GHMR')
        if 'gamma' in keys:
            return dict(type='BalancedL1Loss')
        if 'beta' in keys:
            return dict(type='BoundedIoULoss' if 'eps' in keys else 'SmoothL1Loss')
        return dict(type='mmdet.IoULoss') if {'mode', 'linear'} & set(keys) else None

    def forward(self, pred: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
        """The box's own loss. A head hands a loss no variance; its adapter calls ``edge_loss``."""
        return self.box_loss(pred, target, *args, **kwargs)

    def edge_loss(self, pred: Tensor, target: Tensor, sides: Tensor, log_var: Tensor) -> Tensor:
        """The KL term, summed over boxes and edges.

        Args:
            pred: ``(N, 4)`` xyxy boxes.
            target: ``(N, 4)`` xyxy boxes.
            sides: ``(N, 4)`` the reference boxes' ``(w, h, w, h)``.
            log_var: ``(N, 4)`` ``log σ²``, in tenths of ``sides``.
        """
        error = (target - pred) / (ERROR_UNIT * sides)
        if self.objective == 'beside':
            # An edge that is a whole side off is simply wrong; by how much would only add noise.
            error = error.detach().clamp(-1 / ERROR_UNIT, 1 / ERROR_UNIT)
        loss = ops.kl_loss(error, log_var)
        if self.objective == 'tempered':
            loss = loss * torch.exp(log_var.detach() / 2)
        scale = 1.0 if self.objective == 'beside' else self.loss_weight
        return loss.sum() * scale * (1.0 if self.kl_weight is None else self.kl_weight)
