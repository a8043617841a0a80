"""Reading a coarse map at the image's own pixels.

Cell ``i`` of a map with stride ``s`` lies at ``(i + 0.5) * s``, and pixel ``j`` at ``j + 0.5``.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_to_multiple(images: Tensor, divisor: int, value: float = 0) -> Tensor:
    """Pad ``(..., H, W)`` below and on the right until ``divisor`` divides both sides."""
    down, across = ((divisor - side % divisor) % divisor for side in images.shape[-2:])
    return F.pad(images, (0, across, 0, down), value=value)


def upsample_and_crop(maps: Tensor, factor: int, size: Sequence[int]) -> Tensor:
    """``(B, C, h, w)`` to ``(B, C, *size)``, linearly and aligned with the image.

    Upsampling straight to ``size`` would stretch the map wherever the stride does not divide it.
    """
    if factor > 1:
        maps = F.interpolate(maps, scale_factor=factor, mode='bilinear', align_corners=False)
    return maps[..., : size[0], : size[1]]


def read_at(maps: Tensor, stride: int, points: Tensor) -> Tensor:
    """What ``upsample_and_crop`` gives at a few points, without computing the rest.

    Args:
        maps: ``(C, h, w)``.
        stride: pixels per cell.
        points: ``(N, 2)`` x and y in pixels.

    Returns:
        ``(N, C)``.
    """
    height, width = maps.shape[1:]
    grid = torch.stack([points[:, 0] / width, points[:, 1] / height], dim=1) * (2 / stride) - 1
    values = F.grid_sample(maps[None], grid[None, None], padding_mode='border', align_corners=False)
    return values[0, :, 0].T


def boxes_around(points: Tensor, distances: Tensor) -> Tensor:
    """``(N, 2)`` points and their ``(N, 4)`` left, top, right, bottom distances to xyxy boxes."""
    return torch.cat([points - distances[:, :2], points + distances[:, 2:]], dim=1)
