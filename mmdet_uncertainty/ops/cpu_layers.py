"""Convolutions and linear layers for prediction on an x86 CPU. Their weights must not change.

torch lays a weight out for oneDNN anew at every call, and leaves matrix products to MKL, which runs
at half speed on AMD's processors. These call oneDNN as torch's own compiler does, with no start-up.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_ONEDNN: Any = torch.ops.mkldnn
_NEWER = torch.__version__ >= '2.4'
_PLAIN: tuple[str, list[float], str] = 'none', [], ''
_GROUPED = (0, 0), (1, 1), (1, 1), 36
_G = [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]  # times 24
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MIN_TILES = 32 if torch.backends.cpu.get_cpu_capability() == 'AVX512' else 6
"""With fewer, reading Winograd's larger weights costs more than it saves."""
_CHUNK = 160
"""More tiles at a time leave the cache."""


def is_supported() -> bool:
    capable = torch.backends.cpu.get_cpu_capability().startswith('AVX')
    return capable and torch.backends.mkldnn.is_available()


def _dtype() -> torch.dtype:
    """What autocast would compute in."""
    half = torch.is_autocast_enabled('cpu') if _NEWER else torch.is_autocast_cpu_enabled()
    return torch.bfloat16 if half else torch.float32


def halving_max_pool(x: Tensor) -> Tensor:
    """``MaxPool2d(3, 2, 1)``. torch's also finds the indices, and takes five times as long."""
    for _ in range(2):
        even, odd = x[:, :, 0::2], x[:, :, 1::2]
        x = even.clone() if even.shape != odd.shape else torch.empty_like(even)
        torch.maximum(even[:, :, : odd.shape[2]], odd, out=x[:, :, : odd.shape[2]])
        x[:, :, 1:].clamp_(min=odd[:, :, : x.shape[2] - 1])
        x = x.transpose(2, 3)
    return x


def on_bits(layer: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For a ReLU, or a max pool after one, which torch runs up to ten times as fast on integers.

    A float's bits, read as an integer, have its sign, and the positive ones keep their order.
    """
    return lambda x: layer(x.view(_INTEGERS[x.element_size()])).view(x.dtype)


class _Packings:
    """A weight in each layout that oneDNN asks for.

    That depends on the input's shape and on the threads, and a weight in another layout is
    converted at every call, which takes far longer than the layer itself.
    """

    def __init__(self, pack: Callable[[torch.dtype, torch.Size], Tensor]) -> None:
        self._pack, self._by_layout = pack, dict[object, Tensor]()
        self._for_use = functools.lru_cache(512)(self._packed)

    def _packed(self, dtype: torch.dtype, shape: torch.Size, threads: int) -> Tensor:
        if _NEWER:
            weight = self._pack(dtype, shape)
            layout = _ONEDNN._get_mkldnn_serialized_md(weight).numpy().tobytes()
            return self._by_layout.setdefault((dtype, layout), weight)
        if dtype not in self._by_layout:  # older torch cannot name a layout: the first one serves
            self._by_layout[dtype] = self._pack(dtype, shape)
        return self._by_layout[dtype]

    def __call__(self, x: Tensor) -> Tensor:
        return self._for_use(x.dtype, x.shape, torch.get_num_threads())


class PackedLinear:
    """Stands in for ``layer.forward``, and with ``gelu`` for the activation after it."""

    def __init__(self, layer: nn.Linear, gelu: bool = False) -> None:
        self._layer, self._after = layer, ('gelu', [], 'none') if gelu else _PLAIN
        self._packed: dict[torch.dtype, tuple[Tensor, Tensor | None]] = {}

    def __call__(self, x: Tensor) -> Tensor:
        x, layer = x.to(_dtype()), self._layer
        if not x.numel():
            return x.new_empty(*x.shape[:-1], layer.out_features)
        if x.dtype not in self._packed:
            rows = x.numel() // layer.in_features
            weight = _ONEDNN._reorder_linear_weight(layer.weight.to(x.dtype), rows)
            self._packed[x.dtype] = weight, None if layer.bias is None else layer.bias.to(x.dtype)
        return _ONEDNN._linear_pointwise(x, *self._packed[x.dtype], *self._after)


class PackedConv:
    """Stands in for ``layer.forward``. Its output has its channels last.

    With ``winograd``, a plain 3×3 layer in float32 takes a quarter of the multiplications (Lavin
    and Gray, 2016). It rounds about five times as much as the direct sum, and its transforms use
    one thread.
    """

    def __init__(self, layer: nn.Conv2d, winograd: bool) -> None:
        self._layer, self._geometry = layer, (layer.padding, layer.stride, layer.dilation)
        plain = (layer.kernel_size, *self._geometry, layer.groups) == ((3, 3), *[(1, 1)] * 3, 1)
        wide = all(n >= 64 and n % 32 == 0 for n in (layer.in_channels, layer.out_channels))
        self._winograd = winograd and plain and wide
        self._direct, self._tiled = _Packings(self._pack_direct), _Packings(self._pack_tiled)

    def _pack_direct(self, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        weight = self._layer.weight.to(dtype).contiguous(memory_format=torch.channels_last)
        return _ONEDNN._reorder_convolution_weight(
            weight, *self._geometry, self._layer.groups, shape
        )

    def _pack_tiled(self, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        g = torch.tensor(_G, dtype=torch.float64) / 24
        weight = torch.kron(g, g).to(dtype) @ self._layer.weight.reshape(-1, 9).T
        weight = weight.view(-1, self._layer.in_channels, 1, 1)
        return _ONEDNN._reorder_convolution_weight(weight, *_GROUPED, shape)

    def __call__(self, x: Tensor) -> Tensor:
        layer, dtype = self._layer, _dtype()
        if x.dim() != 4 or not x.numel():
            return type(layer).forward(layer, x)
        x = x.to(dtype).contiguous(memory_format=torch.channels_last)
        tiles = len(x) * -(-x.shape[2] // 4) * -(-x.shape[3] // 4)
        if self._winograd and dtype is torch.float32 and tiles >= _MIN_TILES:
            return self._by_tiles(x, tiles)
        bias = None if layer.bias is None else layer.bias.to(dtype)
        return _ONEDNN._convolution_pointwise(
            x, self._direct(x), bias, *self._geometry, layer.groups, *_PLAIN
        )

    def _by_tiles(self, x: Tensor, count: int) -> Tensor:
        """The 36 matrix products of the transformed tiles are one grouped 1×1 convolution."""
        from .winograd_kernels import from_tiles, to_tiles

        layer, (batch, inputs, height, width) = self._layer, x.shape
        outputs = layer.out_channels
        bias = torch.zeros(outputs) if layer.bias is None else layer.bias.detach()
        result, step = torch.empty(batch, height, width, outputs), -(-count // -(-count // _CHUNK))
        source, target = (t.numpy().reshape(-1) for t in (x.permute(0, 2, 3, 1), result))
        for first in range(0, count, step):
            tiles = torch.empty(1, 1, min(step, count - first), 36 * inputs)
            to_tiles(source, (height, width, inputs), tiles.numpy().reshape(-1), first)
            tiles = tiles.permute(0, 3, 1, 2)
            tiles = _ONEDNN._convolution_pointwise(
                tiles, self._tiled(tiles), None, *_GROUPED, *_PLAIN
            )
            flat = tiles.permute(0, 2, 3, 1).numpy().reshape(-1)
            from_tiles(flat, bias.numpy(), target, (height, width, outputs), first)
        return result.permute(0, 3, 1, 2)
