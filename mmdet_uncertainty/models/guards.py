"""Checks that turn a silent wrong result into an error: on weights, labels and losses."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ..errors import InputError

Losses = dict[str, Tensor | list[Tensor]]
# What may be absent: our own parts say for themselves when they are untrained.
_OPTIONAL = r'\bvariance\.|\bedge_head\.|num_batches_tracked|codes_corners|data_preprocessor\.'
# What may be left over, since no box depends on it.
_UNUSED = _OPTIONAL + (
    r'|^calibration$|^ema_|\.(mask|semantic|point)_\w*(head|extractor)\.'
    r'|backbone\.(fc|head)\.|relative_position_index|attn_mask'
)


@dataclasses.dataclass
class LoadReport:
    """How a checkpoint fitted a detector. mmengine only warns, which is right for training."""

    fault: str | None
    prefix: str = ''
    missing: Sequence[str] = ()
    surplus: Sequence[str] = ()
    """This and ``missing`` may be the loader's own lists, which fill as it goes."""

    @classmethod
    def of(cls, model: nn.Module, weights: Mapping[str, Tensor], prefix: str = '') -> 'LoadReport':
        for name, own in model.named_parameters(prefix.rstrip('.')):
            if name in weights and weights[name].shape != own.shape:
                return cls(
                    f'has {name} in shape {tuple(weights[name].shape)}, and the config in '
                    f"{tuple(own.shape)}. Set num_classes to the checkpoint's number of classes, "
                    'or use the config that it was trained with.'
                )
        for name, value in weights.items():
            if name.startswith(prefix) and not value.isfinite().all():
                return cls(f'has NaN or infinite values in {name}. Use an earlier checkpoint.')
        return cls(None, prefix)

    def check(self, source: object = 'The checkpoint') -> None:
        if self.fault:
            raise InputError(f'{source} {self.fault}')
        for names, harmless, fault in (
            (self.missing, _OPTIONAL, 'has no {}'),
            (self.surplus, _UNUSED, 'has {}, for which the config has no place'),
        ):
            for name in names:
                if name.startswith(self.prefix) and not re.search(harmless, name):
                    cure = 'Use the config that it was trained with.'
                    raise InputError(f'{source} {fault.format(name)}. {cure}')


def check_labels(samples: Sequence[DetDataSample], classes: int) -> None:
    labels = torch.cat([sample.gt_instances.labels for sample in samples])
    if len(labels) and labels.max() >= classes:
        raise InputError(
            f'The data has at least {int(labels.max()) + 1} classes, but the head has num_classes='
            f"{classes}. Set num_classes to the number of classes in the data set's metainfo."
        )


def _computes_in_float16(device: torch.device) -> bool:
    """Asks autocast by example: its own functions for that differ between torch's versions."""
    one = torch.ones(1, 1, device=device)
    return (one @ one).dtype is torch.float16


@dataclasses.dataclass
class DivergenceGuard:
    """Stops at a loss that is not finite. In float16, ``GradScaler`` may skip some such steps."""

    in_a_row: int = 0

    def __call__(self, losses: Losses, device: torch.device) -> None:
        totals = {
            name: sum(part.detach().sum() for part in (v if isinstance(v, list) else [v]))
            for name, v in losses.items()
            if 'loss' in name
        }
        finite = torch.as_tensor(sum(totals.values())).isfinite()
        self.in_a_row = 0 if finite else self.in_a_row + 1
        if self.in_a_row and (self.in_a_row > 50 or not _computes_in_float16(device)):
            names = [
                name for name, total in totals.items() if not torch.as_tensor(total).isfinite()
            ]
            raise divergence(', '.join(names))


def divergence(what: str) -> InputError:
    return InputError(
        f'Training diverged: {what} turned NaN or infinite. The last saved checkpoint is '
        'untouched. Lower the learning rate or lengthen the warm-up, then resume.'
    )
