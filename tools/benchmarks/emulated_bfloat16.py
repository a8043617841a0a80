"""`--fast`'s rounding on a CPU that has no bfloat16, so that its AP can be measured there.

As in hardware, a layer's input, weights and output are rounded, and its sums are in float32.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from mmdet_uncertainty.engine import bfloat16
from mmdet_uncertainty.ops import cpu_layers


def _convolution(packed: Any, *tensors: Tensor | None) -> Tensor:
    return packed._layer._conv_forward(*tensors)


def _linear(packed: Any, *tensors: Any) -> Tensor:
    return F.gelu(F.linear(*tensors)) if 'gelu' in packed._after else F.linear(*tensors)


def _rounding(usual: Callable[..., Tensor], layer: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(packed: Any, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled('cpu'):
            return usual(packed, x)
        tensors = x, packed._layer.weight, packed._layer.bias
        with torch.autocast('cpu', enabled=False):
            rounded = (None if t is None else t.bfloat16().float() for t in tensors)
            return layer(packed, *rounded).bfloat16()

    return call


@contextlib.contextmanager
def emulated_bfloat16() -> Iterator[None]:
    conv, linear = cpu_layers.PackedConv, cpu_layers.PackedLinear
    with (
        mock.patch.object(bfloat16, 'has_fast_bfloat16', return_value=True),
        mock.patch.object(conv, '__call__', _rounding(conv.__call__, _convolution)),
        mock.patch.object(linear, '__call__', _rounding(linear.__call__, _linear)),
    ):
        yield
