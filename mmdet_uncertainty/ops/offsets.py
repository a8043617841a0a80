"""Where an edge lies, as a distribution over bins of outward offsets.

Offsets are in units of the box's side across that edge. ``log_odds`` is ``(..., BINS)``.
"""

import torch
from torch import Tensor

from .boxes import edge_sides

REACH, BINS = 0.3, 65
_STEP = 2 * REACH / (BINS - 1)


def outward(like: Tensor) -> Tensor:
    return like.new_tensor([-1, -1, 1, 1])


def centres(like: Tensor, count: int = BINS) -> Tensor:
    return torch.linspace(-REACH, REACH, count, device=like.device)


def offsets_to(targets: Tensor, boxes: Tensor) -> Tensor:
    """``(N, 4)``: how far each edge of ``targets`` lies outside that of xyxy ``boxes``."""
    return (targets - boxes) * outward(boxes) / edge_sides(boxes)


def moved(boxes: Tensor, offsets: Tensor) -> Tensor:
    return boxes + offsets * outward(boxes) * edge_sides(boxes)


def student_t(centre: Tensor, scale: Tensor) -> Tensor:
    """``(..., 1)`` each to log odds, with 3 degrees of freedom and up to a constant."""
    return -2 * torch.log1p(((centres(centre) - centre) / scale) ** 2 / 3)


def log_likelihood(log_odds: Tensor, offsets: Tensor) -> Tensor:
    """Of ``(...)`` offsets, between their two bins. One past the reach counts as at its end."""
    places = offsets.clamp(-REACH, REACH)[..., None]
    shares = (1 - (centres(offsets) - places).abs() / _STEP).clamp(min=0)
    return (log_odds.log_softmax(-1) * shares).sum(-1)


def median(log_odds: Tensor) -> Tensor:
    """With each bin's share spread evenly over its width."""
    shares = log_odds.softmax(-1)
    below = (0.5 - (shares.cumsum(-1) - shares)) / shares.clamp(min=1e-12)
    return (below.clamp(0, 1).sum(-1) - BINS / 2) * _STEP


def mean_deviation(log_odds: Tensor, about: Tensor) -> Tensor:
    """The mean distance from ``(...)`` offsets. Within a bin it is at least a quarter of one."""
    distances = (centres(about) - about[..., None]).abs().clamp(min=_STEP / 4)
    return (log_odds.softmax(-1) * distances).sum(-1)
