"""Takes the maps at strides 4, 8 and 16 from any backbone, and places boxes on them."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator, Sequence

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ...errors import InputError

STRIDES = (4, 8, 16)
_PROBE = 128  # px


@dataclasses.dataclass(frozen=True)
class MapSource:
    module: str
    """Its name in the backbone, which itself is ``''``."""
    index: int
    """Among the module's outputs."""
    stride: int
    channels: int


@dataclasses.dataclass(frozen=True)
class View:
    """One image as the network saw it."""

    maps: list[Tensor]
    """``(C, h, w)`` each."""
    scale: Tensor
    """``(4,)``: boxes times this are in the network's pixels, counted from the image's corner."""
    limits: Tensor
    """``(4,)``: the image's ``(w, h, w, h)`` in those pixels."""
    origin: Tensor
    """``(4,)``: where its corner lies in the input, which a few pipelines pad on all sides."""

    @classmethod
    def of(cls, maps: list[Tensor], sample: DetDataSample, rescale: bool) -> 'View':
        scale = torch.tensor(tuple(sample.get('scale_factor', (1, 1))) * 2).float()
        height, width = sample.ori_shape[:2]
        top, _, left, _ = sample.get('border', sample.get('pad_param', (0, 0, 0, 0)))
        limits, origin = torch.tensor([width, height] * 2) * scale, torch.tensor([left, top] * 2)
        parts = scale if rescale else torch.ones(4), limits, origin.float()
        return cls(maps, *(part.to(maps[0].device) for part in parts))


class _PerThread(threading.local):
    """So that threads can share a model."""

    names: dict[nn.Module, str] = {}
    outputs: dict[str, Sequence[object]] = {}


_thread = _PerThread()


def _keep(module: nn.Module, inputs: object, output: object) -> None:
    if (name := _thread.names.get(module)) is not None:
        _thread.outputs.setdefault(name, output if isinstance(output, list | tuple) else [output])


@contextlib.contextmanager
def _outputs_of(backbone: nn.Module, names: Sequence[str]) -> Iterator[dict[str, Sequence[object]]]:
    """What each named module returns from its first call, in the order in which they finish.

    The hooks stay, since another thread may need them.
    """
    _thread.names, _thread.outputs = {backbone.get_submodule(name): name for name in names}, {}
    for module in _thread.names:
        if _keep not in module._forward_hooks.values():
            module.register_forward_hook(_keep)
    try:
        yield _thread.outputs
    finally:
        _thread.names, _thread.outputs = {}, {}


def find_sources(backbone: nn.Module) -> list[MapSource]:
    """For each stride the backbone's own output, or else that of its last stage with one."""
    names = [name for name, _ in backbone.named_modules()]
    names = names[:1] if hasattr(backbone, 'tile') else names  # its stages see one tile at a time
    first = next(layer for layer in backbone.modules() if isinstance(layer, nn.Conv2d))
    # YOLOX's stem stacks four pixels before its first convolution.
    channels, training = 3 if first.in_channels == 12 else first.in_channels, backbone.training
    backbone.eval()
    with _outputs_of(backbone, names) as outputs, torch.no_grad():
        backbone(first.weight.new_zeros(1, channels, _PROBE, _PROBE))
    backbone.train(training)
    for module in backbone.modules():
        for key in [key for key, hook in module._forward_hooks.items() if hook is _keep]:
            del module._forward_hooks[key]
    sources = [
        MapSource(name, index, _PROBE // level.shape[2], level.shape[1])
        for name, levels in outputs.items()
        for index, level in enumerate(levels)
        if isinstance(level, Tensor)
        and level.dim() == 4
        and len(level) == 1
        and level.shape[2] == level.shape[3] in [_PROBE // stride for stride in STRIDES]
    ]
    sources.sort(key=lambda source: -source.module.count('.') - bool(source.module))
    best = {source.stride: source for source in sources}
    if not best:
        raise InputError(
            f'{type(backbone).__name__} has no map at a stride of 4, 8 or 16 for an edge head. '
            'Leave the edge head out.'
        )
    return [best[stride] for stride in sorted(best)]


@contextlib.contextmanager
def watching(backbone: nn.Module, sources: Sequence[MapSource]) -> Iterator[list[Tensor]]:
    """Yields a list that gets each source's ``(B, C, h, w)`` map as the block ends."""
    maps: list[Tensor] = []
    with _outputs_of(backbone, list({source.module for source in sources})) as outputs:
        yield maps
    maps += [torch.as_tensor(outputs[s.module][s.index]).detach() for s in sources]
