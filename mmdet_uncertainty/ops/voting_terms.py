"""What the vote's kernels share: their settings, limits, faults and result."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError

METHODS = ('hard', 'linear', 'gaussian')
HARD, LINEAR, GAUSSIAN = range(3)
MAX_CANDIDATES = 10_000_000
MAX_LABEL = 2**24  # float32 holds every whole number up to here
MAX_COORDINATE = 1e12
# These keep a vote's weight and its sums finite in float32. A σ of 0 still outweighs any real one.
MIN_STD, MAX_STD = 1e-10, 1e10
MIN_TRUST, MAX_TRUST = 1e-12, 1e3

OK, BAD_BOX, BAD_SCORE, BAD_STD, BAD_LABEL = range(5)
_FAULTS = {
    BAD_BOX: 'boxes must be finite and within ±1e12; the model has probably diverged',
    BAD_SCORE: 'scores must be finite; the model has probably diverged',
    BAD_STD: 'stds must not be negative or NaN',
    BAD_LABEL: f'labels must be class indices from 0 to {MAX_LABEL:,}',
}


def fault_error(fault: int) -> InputError:
    return InputError(f'Cannot vote: {_FAULTS[fault]}.')


def faults_of(boxes: Tensor, scores: Tensor, stds: Tensor, labels: Tensor) -> Tensor:
    """``(4,)``: whether each input has a bad value, in the order of the fault codes."""
    sound = (
        boxes.abs() <= MAX_COORDINATE,
        scores.abs() <= MAX_COORDINATE,
        stds >= 0,
        (labels >= 0) & (labels <= MAX_LABEL),
    )
    return ~torch.stack([values.all() for values in sound])


def raise_first(faults: Sequence[int]) -> None:
    if any(faults):
        raise fault_error(BAD_BOX + list(faults).index(1))


class Rule(NamedTuple):
    """``var_voting_nms``'s options, checked and in the form that a kernel takes."""

    method: int
    iou_threshold: float
    per_sigma: float
    per_sigma_t: float
    min_score: float
    max_num: int
    by_score: bool


class VotedBoxes(NamedTuple):
    """The picks, best first."""

    boxes: Tensor
    """``(K, 4)`` xyxy, after the vote."""
    scores: Tensor
    """``(K,)``, after soft suppression."""
    keep: Tensor
    """``(K,)`` indices into the input."""


class Picks(NamedTuple):
    """``VotedBoxes``, and how far the neighbours disagree with each pick."""

    boxes: Tensor
    scores: Tensor
    keep: Tensor
    spreads: Tensor
    """``(K, 4)``: the root mean square of their edges' offsets from it, weighted by ``IoU⁸``."""
