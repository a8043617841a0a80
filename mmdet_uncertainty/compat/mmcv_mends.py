"""Two places where mmcv would mislead our users. Importing this module applies the mends."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import NoReturn

import torch

from ..errors import InputError


def _is_channels_last(value: object) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.is_contiguous(memory_format=torch.channels_last)
        and not value.is_contiguous()
    )


def _in_plain_layout(kernel: Callable[..., object]) -> Callable[..., object]:
    """Compiled kernels read and write raw memory as NCHW, whatever a tensor's strides say."""

    @functools.wraps(kernel)
    def call(*args: torch.Tensor, **kwargs: torch.Tensor) -> object:
        others = {id(t): t for t in (*args, *kwargs.values()) if _is_channels_last(t)}
        plain = {key: tensor.contiguous() for key, tensor in others.items()}
        result = kernel(
            *(plain.get(id(value), value) for value in args),
            **{name: plain.get(id(value), value) for name, value in kwargs.items()},
        )
        for key, tensor in others.items():  # any argument may be an output
            tensor.data.copy_(plain[key])
        return result

    return call


def _misplaced_vote(*args: object, **kwargs: object) -> NoReturn:
    raise InputError(
        'VarVotingNMS stands where boxes have no variance, such as in train_cfg.rpn_proposal. It '
        "goes in the test_cfg of the head that gives the final boxes; use type='nms' elsewhere."
    )


_compiled = importlib.import_module('mmcv._ext')
for _name, _kernel in inspect.getmembers(_compiled, inspect.isbuiltin):
    setattr(_compiled, _name, _in_plain_layout(_kernel))
# mmcv evaluates an NMS's type as a name in this module.
vars(importlib.import_module('mmcv.ops.nms'))['VarVotingNMS'] = _misplaced_vote
