"""What the adapters of all head families share."""

import logging
from typing import Any

import torch
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from mmengine.logging import print_log
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...errors import InputError
from ..losses.kl_loss import ERROR_UNIT
from . import taps

MATCH_IOU = 0.5


class VarianceHead(nn.Module):
    """Base of the mixins that stand in front of a stock head. See ``attach``.

    Shapes: ``B`` images, ``N`` candidates. Boxes are xyxy, and σ is in the order x1, y1, x2, y2.
    """

    variance: Any
    loss_bbox: Any
    objectives: tuple[str, ...] = ('beside',)
    """What the family can train; the first is its default."""
    has_nms = True
    kl_weight: float = 1.0
    """Default scale of the KL term when the box learns from it."""

    # Set by loading a checkpoint, and cleared by training.
    _misfit: str | None = None
    _variance_untrained = False

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        """Called as ``KLLoss`` is assigned, which may be before the head has any layers."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with taps.recorded_calls() as calls:
            outputs = super().forward(*args, **kwargs)
        taps.notes(self)['features'] = [(layer, inputs[0]) for layer, inputs in calls]
        return outputs

    def take_features(self) -> list[tuple[Any, Tensor]]:
        """The box layers that the last ``forward`` called, each with its input."""
        features = taps.notes(self).pop('features', None)
        if not features:
            raise InputError(
                f"{type(self).__name__} with KLLoss reads σ from the head's features: call the "
                'head itself just before its loss or its prediction.'
            )
        return features

    def begin_loss(self) -> None:
        self._misfit, self._variance_untrained = None, False

    def has_stds(self, voting: bool) -> bool:
        """Whether σ means anything. Raises if the loaded weights cannot give what is asked."""
        if self._misfit:
            raise InputError(self._misfit)
        if self._variance_untrained and voting:
            raise InputError(
                'The config votes, but the checkpoint has no trained variance for it. Train it '
                "with KLLoss (`mmdet-uncertainty fit --retrofit`), or set nms's type to 'nms'."
            )
        return not self._variance_untrained

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        """mmengine only warns of missing and misshapen weights, which is right for training."""
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._misfit, self._variance_untrained = None, False
        for name, parameter in self.named_parameters():
            stored = state_dict.get(prefix + name)
            if stored is not None and stored.shape == parameter.shape:
                continue
            if name.startswith('variance.'):
                self._variance_untrained = True
            elif stored is not None and not self._misfit:
                self._misfit = (
                    f"The checkpoint's {prefix}{name} has shape {tuple(stored.shape)}, and the "
                    f"config's {tuple(parameter.shape)}. Set num_classes (now {self.num_classes}) "
                    "to the checkpoint's number of classes, or use the config it was trained with."
                )
        if self._variance_untrained:
            message = 'The checkpoint has no variance: there are no bbox_stds until it is trained.'
            print_log(message, 'current', logging.WARNING)


def split_loss_arguments(args: tuple[Any, ...]) -> tuple[Any, Any, Any, Any]:
    """``loss_by_feat``'s arguments: the head's outputs, the labels, the metas, and the rest."""
    lists = ((at, arg) for at, arg in enumerate(args) if isinstance(arg, list | tuple))
    at = next(at for at, arg in lists if isinstance(arg[0], InstanceData))
    return args[:at], args[at], args[at + 1], args[at + 2 :]


def std_per_side(log_var: Tensor) -> Tensor:
    """``log σ²`` to σ as a share of the reference box's side."""
    return ERROR_UNIT * torch.exp(log_var / 2)


def match_to_labels(
    found: InstanceData, truth: InstanceData, best_only: bool = False
) -> tuple[Tensor, Tensor]:
    """Indices of the candidates that are detections of a labelled object, and those objects' boxes.

    With ``best_only``, each object gets the candidate that it overlaps most, however poor.
    """
    targets = get_box_tensor(truth.bboxes)
    if len(found) == 0 or len(targets) == 0:
        return found.labels[:0], targets[:0]
    overlaps = bbox_overlaps(found.bboxes.float(), targets)
    if best_only:
        return overlaps.argmax(dim=0), targets
    best, nearest = (overlaps * (found.labels[:, None] == truth.labels)).max(dim=1)
    matched = (best >= MATCH_IOU).nonzero()[:, 0]
    return matched, targets[nearest[matched]]
