"""Runs the variance branches at chosen cells of a feature pyramid, and nowhere else."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .branch import VarianceBranch

Strides = Sequence[int | tuple[int, int]]


class CellFeatures:
    """The inputs of a dense head's box layers, addressed by row: level, then y, x and anchor.

    Args:
        levels: for each level, the ``(B, C, H, W)`` input of its box layer, that layer's kernel
            size, and its variance branch.
        strides: each level's stride in pixels, a number or an ``(x, y)`` pair.
    """

    def __init__(
        self, levels: Sequence[tuple[Tensor, int, VarianceBranch]], strides: Strides
    ) -> None:
        self._levels, self._strides = levels, strides
        self._starts = [0]
        for features, _, branch in levels:
            rows = branch.groups * features.shape[2] * features.shape[3]
            self._starts.append(self._starts[-1] + rows)
        self.row_count = self._starts[-1]

    def _by_level(self, rows: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """For each level: which of the ``(N,)`` rows lie on it, and their y, x and anchor."""
        for (features, _, branch), start, end in zip(self._levels, self._starts, self._starts[1:]):
            here = ((rows >= start) & (rows < end)).nonzero()[:, 0]
            local, width = rows[here] - start, features.shape[3]
            cell = local // branch.groups
            yield here, cell // width, cell % width, local % branch.groups

    def centres(self, rows: Tensor) -> Tensor:
        """``(N, 4)``: the centre of each row's cell, in pixels, as a box with no size."""
        places, centres = [], []
        for (here, y, x, _), stride in zip(self._by_level(rows), self._strides):
            across, down = stride if isinstance(stride, Sequence) else (stride, stride)
            places.append(here)
            centres.append(torch.stack([(x + 0.5) * across, (y + 0.5) * down] * 2, dim=1))
        return torch.cat(centres)[torch.cat(places).argsort()]

    def log_var(self, images: Tensor, rows: Tensor, evidence: Tensor | None) -> Tensor:
        """``(N, 4)`` ``log σ²``. Every branch runs, if only on nothing, so DDP sees them all."""
        places, log_vars = [], []
        for (here, y, x, anchor), level in zip(self._by_level(rows), self._levels):
            features, kernel, branch = level
            patches = _patches(features, images[here], y, x, kernel)
            places.append(here)
            log_vars.append(branch(patches, None if evidence is None else evidence[here], anchor))
        return torch.cat(log_vars)[torch.cat(places).argsort()]


def _patches(features: Tensor, images: Tensor, y: Tensor, x: Tensor, kernel: int) -> Tensor:
    """What a zero-padded convolution sees at each cell: ``(N, kernel² * C)``."""
    channels, height, width = features.shape[1:]
    steps = torch.arange(kernel, device=y.device) - kernel // 2
    ys, xs = y[:, None] + steps.repeat_interleave(kernel), x[:, None] + steps.repeat(kernel)
    inside = (ys >= 0) & (ys < height) & (xs >= 0) & (xs < width)
    patches = features.permute(0, 2, 3, 1)[images[:, None], ys * inside, xs * inside]
    return (patches * inside[..., None]).reshape(-1, kernel**2 * channels)
