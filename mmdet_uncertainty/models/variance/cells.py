"""Runs the variance branches at chosen cells of a feature pyramid, and nowhere else."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .branch import VarianceBranch


class CellFeatures:
    """The inputs of a dense head's box layers, addressed by row: level, then y, x and anchor.

    Args:
        levels: for each level, the ``(B, C, H, W)`` input of its box layer, that layer's kernel
            size, and its variance branch.
        strides: each level's stride in pixels, a number or an ``(x, y)`` pair.
    """

    def __init__(
        self, levels: Sequence[tuple[Tensor, int, VarianceBranch]], strides: Sequence[Any]
    ) -> None:
        self._levels = levels
        table, self.row_count = [], 0
        for (x, _, branch), stride in zip(levels, strides):
            anchors = branch.groups
            stride_xy = stride if isinstance(stride, Sequence) else (stride, stride)
            table.append([self.row_count, anchors, x.shape[3], *stride_xy])
            self.row_count += anchors * x.shape[2] * x.shape[3]
        self._table = torch.tensor(table, device=levels[0][0].device, dtype=torch.long)

    def _locate(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """``(N,)`` rows to their level, y, x and anchor."""
        level = torch.bucketize(rows.contiguous(), self._table[:, 0].contiguous(), right=True) - 1
        start, anchors, width = self._table[level, :3].unbind(1)
        cell = (rows - start) // anchors
        return level, cell // width, cell % width, (rows - start) % anchors

    def centres(self, rows: Tensor) -> Tensor:
        """``(N, 4)``: the centre of each row's cell, in pixels, as a box with no size."""
        level, y, x, _ = self._locate(rows)
        return ((torch.stack([x, y], dim=1) + 0.5) * self._table[level, 3:]).repeat(1, 2)

    def log_var(self, images: Tensor, rows: Tensor, evidence: Tensor | None) -> Tensor:
        """``(N, 4)`` ``log σ²``. Every branch runs, if only on nothing, so DDP sees them all."""
        level, y, x, anchor = self._locate(rows)
        log_var = torch.zeros(len(rows), 4, device=rows.device)
        for index, (features, kernel, branch) in enumerate(self._levels):
            here = (level == index).nonzero()[:, 0]
            patches = _patches(features, images[here], y[here], x[here], kernel)
            result = branch(patches, None if evidence is None else evidence[here], anchor[here])
            log_var = log_var.to(result.dtype).index_put((here,), result)
        return log_var


def _patches(features: Tensor, images: Tensor, y: Tensor, x: Tensor, kernel: int) -> Tensor:
    """What a zero-padded convolution sees at each cell: ``(N, kernel² * C)``."""
    height, width = features.shape[2:]
    steps = torch.arange(kernel, device=y.device) - kernel // 2
    ys, xs = y[:, None, None] + steps[:, None], x[:, None, None] + steps
    inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
    cells = (images[:, None, None], ys.clamp(0, height - 1), xs.clamp(0, width - 1))
    return (features.permute(0, 2, 3, 1)[cells] * inside[..., None]).flatten(1)
