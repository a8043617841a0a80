"""bfloat16 for the layers and float32 for the boxes, on CPUs as well as GPUs."""

import contextlib
import re
from collections.abc import Callable, Iterator
from unittest import mock

import torch
from mmdet.models import BBoxHead, FCNMaskHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.optim import OptimWrapper
from mmengine.utils import apply_to
from torch import nn

# How MMDetection's heads name the layer that predicts boxes. `.conv` is part of a hidden block.
_BOX_LAYER = re.compile(r'(?!.*\.conv$).*(reg|pred)')


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == 'cpu' and getattr(torch.cpu, '_is_avx512_bf16_supported', bool)()


def _to_float32(values: object) -> object:
    return apply_to(
        values, lambda v: getattr(v, 'dtype', None) is torch.bfloat16, torch.Tensor.float
    )


def _computed_in(forward: Callable[..., object], device: str, half: bool) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            return _to_float32(forward(*(args if half else map(_to_float32, args)), **kwargs))

    return call


def _in_plain_layout(forward: Callable[..., object]) -> Callable[..., object]:
    """Some heads take views of their outputs, which channels-last ones do not allow."""
    return lambda *args, **kwargs: apply_to(
        forward(*args, **kwargs), torch.is_tensor, torch.Tensor.contiguous
    )


def _parts(model: nn.Module) -> Iterator[tuple[nn.Module, bool]]:
    """Each part whose precision is set, and whether that is bfloat16."""
    for name, part in model.named_modules():
        is_head = isinstance(part, BaseDenseHead | BBoxHead)
        if is_head or isinstance(part, FCNMaskHead) or name.endswith(('backbone', 'neck')):
            yield part, True
        for layer_name, layer in part.named_modules() if is_head else ():
            if isinstance(layer, nn.Conv2d | nn.Linear) and _BOX_LAYER.match(layer_name):
                yield layer, False


def wrapped_parts(
    model: nn.Module, half: bool
) -> Iterator[tuple[nn.Module, Callable[..., object]]]:
    """Parts, each with a ``forward`` for channels-last maps and, with ``half``, for bfloat16."""
    device = next(model.parameters()).device
    fast = half and has_fast_bfloat16(device)
    for part, in_half in _parts(model):
        forward = _computed_in(part.forward, device.type, in_half) if fast else part.forward
        yield part, _in_plain_layout(forward) if isinstance(part, BaseDenseHead) else forward


@contextlib.contextmanager
def bfloat16_layers(model: nn.Module) -> Iterator[None]:
    """Run the backbone, the neck and the heads' hidden layers in bfloat16, where that is faster.

    Box layers, decoding and losses stay in float32: bfloat16 cannot tell 512 from 514.
    """
    with contextlib.ExitStack() as stack:
        for part, forward in wrapped_parts(model, half=True):
            stack.enter_context(mock.patch.object(part, 'forward', forward))
        yield


def channels_last(model: nn.Module) -> None:
    """The memory layout in which convolutions are fastest."""
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@OPTIM_WRAPPERS.register_module()
class BFloat16OptimWrapper(OptimWrapper):
    """Trains under ``bfloat16_layers``. mmengine's ``AmpOptimWrapper`` refuses CPUs."""

    def initialize_count_status(self, model: nn.Module, init_counts: int, max_counts: int) -> None:
        super().initialize_count_status(model, init_counts, max_counts)
        if not isinstance(model, nn.parallel.DistributedDataParallel):  # its buckets are laid out
            channels_last(model)

    @contextlib.contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), bfloat16_layers(model):
            yield
