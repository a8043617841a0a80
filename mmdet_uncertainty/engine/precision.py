"""bfloat16 for the layers and float32 for the boxes, on CPUs as well as GPUs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from mmdet.models import BaseRoIExtractor, BBoxHead
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.registry import OPTIM_WRAPPERS
from mmengine.optim import OptimWrapper
from mmengine.utils import apply_to
from torch import nn


def has_fast_bfloat16(device: torch.device) -> bool:
    """Whether the hardware itself computes in bfloat16. Emulated, it is slower than float32."""
    if device.type == 'cuda':
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == 'cpu' and getattr(torch.cpu, '_is_avx512_bf16_supported', bool)()


def _to_float32(values: Any) -> Any:
    return apply_to(
        values, lambda v: getattr(v, 'dtype', None) is torch.bfloat16, torch.Tensor.float
    )


@contextlib.contextmanager
def bfloat16_layers(model: nn.Module) -> Iterator[None]:
    """Autocast ``model`` where that is faster, and do nothing elsewhere.

    Heads' outputs return to float32: MMDetection builds its anchors in their type, and bfloat16
    cannot tell 512 from 514.
    """
    device = next(model.parameters()).device
    with contextlib.ExitStack() as stack:
        if has_fast_bfloat16(device):
            stack.enter_context(torch.autocast(device.type, torch.bfloat16))
            for module in model.modules():
                if isinstance(module, BaseDenseHead | BBoxHead):
                    hook = module.register_forward_hook(lambda _, __, out: _to_float32(out))
                    stack.enter_context(hook)
                elif isinstance(module, BaseRoIExtractor):
                    stack.enter_context(
                        module.register_forward_pre_hook(lambda _, x: _to_float32(x))
                    )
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
