"""VGG16 without its fully connected layers, with the usual ``features.N`` weight names."""

import itertools
from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor, nn

from ...config_tree import Node
from ...errors import InputError

_STAGES = ((2, 64), (2, 128), (3, 256), (3, 512), (3, 512))  # convolutions, channels
_HALO = 96  # conv5 sees 90 px beyond its cell; a multiple of its stride keeps tiles aligned


@MODELS.register_module()
class VGG16(BaseModule):
    """Stage ``i``, from 0 to 4, is conv ``i + 1`` before its pooling, at stride ``2**i``.

    Args:
        out_indices: the stages to return. Later ones are not built.
        frozen_stages: how many of the first stages do not train.
        tile: outside training, larger images run in overlapping tiles of this many pixels a side,
            with the same result. Whole, conv1 alone takes 0.5 kB a pixel.
        init_cfg: ``dict(type='Pretrained', checkpoint='timm://vgg16.tv_in1k')`` for ImageNet.
    """

    def __init__(
        self,
        out_indices: Sequence[int] = (3, 4),
        frozen_stages: int = 0,
        tile: int = 2048,
        init_cfg: Node | None = None,
    ) -> None:
        super().__init__(init_cfg or dict(type='Kaiming', layer='Conv2d'))
        if not out_indices or not set(out_indices) <= set(range(5)) or tile % 16:
            raise InputError('VGG16: out_indices must be from 0 to 4, and tile a multiple of 16.')
        self.out_indices, self.tile = sorted(out_indices), tile
        self.features = nn.Sequential()
        self._outputs = []
        in_channels = 3
        for stage, (convs, channels) in enumerate(_STAGES[: max(out_indices) + 1]):
            if stage:
                self.features.append(nn.MaxPool2d(2, ceil_mode=True))  # keeps an odd last row
            for _ in range(convs):
                conv = nn.Conv2d(in_channels, channels, 3, padding=1)
                self.features.extend([conv.requires_grad_(stage >= frozen_stages), nn.ReLU(True)])
                in_channels = channels
            if stage in out_indices:
                self._outputs.append(len(self.features) - 1)

    def _whole(self, x: Tensor) -> tuple[Tensor, ...]:
        x = x.contiguous(memory_format=torch.channels_last)
        outputs = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self._outputs:
                outputs.append(x)
        return tuple(outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """``(B, 3, H, W)`` to one ``(B, C, ⌈H / stride⌉, ⌈W / stride⌉)`` map per output stage."""
        height, width = x.shape[2:]
        if self.training or torch.jit.is_tracing() or height * width <= self.tile**2:
            return self._whole(x)
        strides = [2**stage for stage in self.out_indices]
        maps: list[Tensor] = []
        for y, x0 in itertools.product(range(0, height, self.tile), range(0, width, self.tile)):
            top, left = max(y - _HALO, 0), max(x0 - _HALO, 0)
            parts = self._whole(x[..., top : y + self.tile + _HALO, left : x0 + self.tile + _HALO])
            maps = maps or [
                part.new_empty(*part.shape[:2], -(-height // s), -(-width // s))
                for part, s in zip(parts, strides)
            ]
            for whole, part, s in zip(maps, parts, strides):
                side = self.tile // s
                inner = part[..., (y - top) // s :, (x0 - left) // s :][..., :side, :side]
                whole[..., y // s : y // s + side, x0 // s : x0 // s + side] = inner
        return tuple(maps)
