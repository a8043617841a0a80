"""What the adapters of all head families share."""

import logging
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from mmdet.models import BaseRoIHead
from mmengine.logging import print_log
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from mmengine.utils import apply_to
from torch import Tensor, nn

from ...config_tree import Node
from ...errors import InputError
from ...ops.boxes import upcast
from ..losses.kl_loss import ERROR_UNIT, KLLoss
from ..pipeline import Pipeline
from ..suppression import StockNMS, VoteSettings, suppression_of
from . import taps

Outputs: TypeAlias = Sequence[Any]
"""What a stock head returns, or hands its loss: their number and kinds differ by family."""


class VarianceHead(nn.Module):
    """Base of the mixins that stand in front of a stock head. See ``attach``.

    Shapes: ``B`` images, ``N`` candidates. Boxes are xyxy, and σ is in the order x1, y1, x2, y2.
    """

    variance: BaseModule
    loss_bbox: KLLoss
    objectives: tuple[str, ...] = ('beside',)
    """What the family can train; the first is its default."""
    has_nms = True
    kl_weight: float = 1.0
    """Default scale of the KL term when the box learns from it."""

    variance_is_trained = True
    """False from loading a checkpoint that has no variance until training begins."""

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        """Called as ``KLLoss`` is assigned, which may be before the head has any layers."""
        raise NotImplementedError

    @torch.compiler.disable  # it cannot follow what the taps record
    def forward(self, *args: object, **kwargs: object) -> Outputs:
        with taps.recorded_calls() as calls:
            outputs = super().forward(*args, **kwargs)
        taps.notes(self)['features'] = [(layer, inputs[0]) for layer, inputs in calls]
        return outputs

    def take_features(self) -> list[tuple[nn.Module, Tensor]]:
        """The box layers that the last ``forward`` called, each with its input."""
        features = taps.notes(self).pop('features', None)
        if not features:
            raise InputError(
                f"{type(self).__name__} with KLLoss reads σ from the head's features: call the "
                'head itself just before its loss or its prediction.'
            )
        return features

    def suppression(self, test_cfg: Node | None) -> VoteSettings | StockNMS | None:
        """What the stock head would do with its candidates under ``test_cfg``, or the vote."""
        return suppression_of(test_cfg) if self.has_nms else None

    def pipeline_for(self, metas: Sequence[Node], test_cfg: Node | None) -> Pipeline:
        """The one that the detector sent along with the images, or else that of ``test_cfg``."""
        return metas[0].get('pipeline') or Pipeline(self.suppression(test_cfg))

    def has_stds(self, voting: bool) -> bool:
        """Whether σ means anything. Raises if it does not, and is to be voted by."""
        if voting and not self.variance_is_trained:
            raise InputError(
                'The config votes, but the checkpoint has no trained variance for it. Train it '
                "with KLLoss (`mmdet-uncertainty fit --retrofit`), or set nms's type to 'nms'."
            )
        return self.variance_is_trained

    def _load_from_state_dict(self, weights: dict[str, Tensor], prefix: str, *args: object) -> None:
        super()._load_from_state_dict(weights, prefix, *args)
        self.variance_is_trained = all(
            name in weights and weights[name].shape == parameter.shape
            for name, parameter in self.variance.named_parameters(f'{prefix}variance')
        )
        if not self.variance_is_trained:
            message = 'The checkpoint has no variance: there are no bbox_stds until it is trained.'
            print_log(message, 'current', logging.WARNING)


def final_head(stage: nn.Module | None) -> BaseModule | None:
    """The head whose boxes ``stage``, a dense head or an RoI head, returns."""
    head = getattr(stage, 'bbox_head', None) if isinstance(stage, BaseRoIHead) else stage
    return head[-1] if isinstance(head, nn.ModuleList) else head


def in_float32(outs: Outputs) -> Outputs:
    return apply_to(outs, lambda x: torch.is_tensor(x) and x.is_floating_point(), upcast)


def full_precision(like: Tensor) -> torch.autocast:
    """Under mixed precision, decoding would round the very errors that σ is to learn."""
    return torch.autocast(like.device.type, enabled=False)


def split_loss_arguments(args: Outputs) -> tuple[Outputs, list[InstanceData], list[Node], Outputs]:
    """``loss_by_feat``'s arguments: the head's outputs, the labels, the metas, and the rest."""
    lists = ((at, arg) for at, arg in enumerate(args) if isinstance(arg, list | tuple))
    at = next(at for at, arg in lists if isinstance(arg[0], InstanceData))
    return args[:at], args[at], args[at + 1], args[at + 2 :]


def std_per_side(log_var: Tensor) -> Tensor:
    """``log σ²`` to σ as a share of the reference box's side."""
    return ERROR_UNIT * torch.exp(log_var / 2)
