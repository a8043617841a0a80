"""Stops a training that has gone wrong, under any launcher and with no hook in the config."""

from typing import Any

import torch
from torch import nn

from ...errors import InputError
from .vote import final_head, voting_owners


def _check_labels(detector: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get('mode') != 'loss' or not kwargs.get('data_samples'):
        return
    labels = torch.cat([sample.gt_instances.labels for sample in kwargs['data_samples']])
    classes = final_head(voting_owners(detector)[0]).num_classes
    if len(labels) and labels.max() >= classes:
        raise InputError(
            f'The data has at least {int(labels.max()) + 1} classes, but the head has num_classes='
            f"{classes}. Set num_classes to the number of classes in the data set's metainfo."
        )


def _check_losses(detector: nn.Module, args: tuple[Any, ...], output: Any) -> None:
    if not isinstance(output, dict):
        return
    losses = {
        name: sum(part.detach().sum() for part in (value if isinstance(value, list) else [value]))
        for name, value in output.items()
        if 'loss' in name
    }
    if not torch.isfinite(torch.as_tensor(sum(losses.values()))):
        names = ', '.join(name for name, value in losses.items() if not torch.isfinite(value))
        raise InputError(
            f'Training diverged: {names} turned NaN or infinite. The last saved checkpoint is '
            'untouched. Lower the learning rate or lengthen the warm-up, then resume.'
        )


def guard_training(detector: nn.Module) -> None:
    """Make ``detector`` raise on a label that it has no class for, and on a NaN loss."""
    if _check_losses not in detector._forward_hooks.values():
        detector.register_forward_pre_hook(_check_labels, with_kwargs=True)
        detector.register_forward_hook(_check_losses)
