"""Reading a coarse map at the image's own pixels.

Cell ``i`` of a map with stride ``s`` lies at ``(i + 0.5) * s``, and pixel ``j`` at ``j + 0.5``.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def shape_of(tensor: Tensor) -> Tensor:
    """As a tensor, which a trace does not freeze."""
    return torch._shape_as_tensor(tensor)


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


class _WeightedSums(torch.autograd.Function):
    """``embedding_bag``, whose own gradient sorts all its indices and takes five times as long."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.shape = table.shape
        return F.embedding_bag(rows, table, per_sample_weights=weights, mode='sum')

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        total = grad.new_zeros(ctx.shape)
        for rows, weights in zip(*(part.T.contiguous() for part in ctx.saved_tensors)):
            total.index_add_(0, rows.long(), grad * weights[:, None])
        return total, None, None


class CellTable:
    """One image's maps, read bilinearly and added up. Beyond a map's last cells it fades to zero.

    ``grid_sample`` is many times slower on a CPU, and has no deterministic gradient on CUDA.

    Args:
        maps: ``(h, w, C)`` each, with the same ``C``.
        strides: each map's pixels per cell.
    """

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self._cells = torch.cat([level.flatten(0, 1) for level in maps]).float()
        sizes = torch.stack([shape_of(level)[:2] for level in maps]).to(self._cells.device)
        counts = sizes.prod(dim=1, keepdim=True)
        self._heights, self._widths = sizes[:, :1], sizes[:, 1:]
        self._starts = counts.cumsum(0) - counts
        self._strides = self._cells.new_tensor(strides)[:, None]

    def _neighbours(self, places: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
        """``(N, P)`` pixels to the ``(N, P, levels, 2)`` cells around them, and their weights."""
        exact = places.float()[..., None, None] / self._strides - 0.5
        cells = exact.floor() + torch.arange(2, device=places.device)
        weights = (1 - (exact - cells).abs()) * ((cells >= 0) & (cells < counts))
        return cells.long().clamp(min=0).minimum(counts - 1), weights

    def _terms(self, xs: Tensor, ys: Tensor) -> tuple[Tensor, Tensor]:
        """For each point of each grid, its cells on all levels and their weights."""
        columns, across = self._neighbours(xs, self._widths)
        rows, down = self._neighbours(ys, self._heights)
        rows = rows * self._widths + self._starts
        # Each level's four corners lie along one last axis: a shorter one is not vectorised.
        rows, down = (torch.stack([part, part], dim=-1).flatten(2) for part in (rows.int(), down))
        columns, across = (
            torch.cat([part, part], dim=-1).flatten(2) for part in (columns.int(), across)
        )
        cells, weights = rows[:, :, None] + columns[:, None], down[:, :, None] * across[:, None]
        return cells.flatten(0, 2), weights.flatten(0, 2)

    def read(self, *grids: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Each is ``N`` grids of ``(N, X)`` by ``(N, Y)`` pixels, and gives ``(N, Y, X, C)``."""
        cells, weights = zip(*(self._terms(xs, ys) for xs, ys in grids))
        if torch.jit.is_tracing():  # ONNX would make a loop of `embedding_bag`
            terms = (zip(c.unbind(1), w.unbind(1)) for c, w in zip(cells, weights))
            parts = [
                sum(F.embedding(c.long(), self._cells) * w[:, None] for c, w in t) for t in terms
            ]
        else:
            values = _WeightedSums.apply(self._cells, torch.cat(cells), torch.cat(weights))
            parts = values.split([len(each) for each in cells])
        shapes = ((-1, ys.shape[1], xs.shape[1], self._cells.shape[1]) for xs, ys in grids)
        return [part.view(shape) for part, shape in zip(parts, shapes)]  # type: ignore[union-attr]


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
    exact = (points / stride - 0.5).clamp(min=0)
    x, y = exact[:, 0].clamp(max=width - 1), exact[:, 1].clamp(max=height - 1)
    left, top = x.long(), y.long()
    right, bottom = (left + 1).clamp(max=width - 1), (top + 1).clamp(max=height - 1)
    # By index: `grid_sample` has no deterministic gradient on CUDA.
    cells, across, down = maps.flatten(1).T, (x - left)[:, None], (y - top)[:, None]
    upper, lower = (
        cells[row * width + left] * (1 - across) + cells[row * width + right] * across
        for row in (top, bottom)
    )
    return upper * (1 - down) + lower * down


def boxes_around(points: Tensor, distances: Tensor) -> Tensor:
    """``(N, 2)`` points and their ``(N, 4)`` left, top, right, bottom distances to xyxy boxes."""
    return torch.cat([points - distances[:, :2], points + distances[:, 2:]], dim=1)
