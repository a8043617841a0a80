"""Suppression with variance voting: the checks, and the way to the kernel."""

import functools
import importlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InputError

METHODS = ('hard', 'linear', 'gaussian')
MAX_CANDIDATES = 10_000_000
_FAULTS = (
    '',
    'boxes must be finite and within ±1e12; the model has probably diverged',
    'scores must be finite; the model has probably diverged',
    'stds must not be negative or NaN',
    'labels must be class indices from 0 to 16,777,216',
)


class VotedBoxes(NamedTuple):
    """The picks, best first."""

    boxes: Tensor
    """``(K, 4)`` xyxy, after the vote."""
    scores: Tensor
    """``(K,)``, after soft suppression."""
    keep: Tensor
    """``(K,)`` indices into the input."""


def check_vote_settings(
    method: str, iou_threshold: float, sigma: float, sigma_t: float, min_score: float
) -> None:
    """Raise ``InputError`` for a setting that ``var_voting_nms`` cannot use."""
    if method not in METHODS:
        raise InputError(f'method is {method!r}; choose from {", ".join(METHODS)}.')
    if not 0 <= iou_threshold <= 1:
        raise InputError(f'iou_threshold is {iou_threshold}; it must be from 0 to 1.')
    if not (sigma > 0 and sigma_t > 0):
        raise InputError(f'sigma is {sigma} and sigma_t is {sigma_t}; both must be above 0.')
    if not min_score >= 0:
        raise InputError(f'min_score is {min_score}; it must be 0 or more.')


@functools.cache
def _cpu_kernel() -> Any:
    return importlib.import_module('.voting_cpu', __package__).suppress_and_vote


def _as_array(tensor: Tensor, dtype: torch.dtype) -> Any:
    if tensor.dtype is not dtype:
        tensor = tensor.to(dtype)
    return tensor.contiguous().numpy(force=True)


def var_voting_nms(
    boxes: Tensor,
    scores: Tensor,
    stds: Tensor,
    labels: Tensor,
    *,
    method: str = 'gaussian',
    iou_threshold: float = 0.5,
    sigma: float = 0.5,
    sigma_t: float = 0.02,
    min_score: float = 1e-3,
    max_num: int | None = -1,
    weight_by_score: bool = False,
) -> VotedBoxes:
    """NMS or soft-NMS per class, then move each pick to the weighted mean of its neighbours.

    Every candidate of the pick's class that overlaps it votes on each edge, from its original
    position, with weight ``exp(-(1 - IoU)² / sigma_t) / std²``. Equal scores go in input order.

    Args:
        boxes: ``(N, 4)`` xyxy.
        scores: ``(N,)``.
        stds: ``(N, 4)`` standard deviations of x1, y1, x2, y2, used as given. Pixel values favour
            small boxes, so divide them by the box's side.
        labels: ``(N,)`` class indices.
        method: ``'hard'``, ``'linear'`` or ``'gaussian'`` suppression.
        iou_threshold: where hard and linear suppression start.
        sigma: width of gaussian suppression.
        sigma_t: how far the vote reaches. Near 0, boxes stay where they are.
        min_score: boxes that start below it take no part; boxes that fall below it are dropped.
        max_num: stop after this many picks. Negative or ``None`` for all.
        weight_by_score: also weight each vote by the voter's original score.

    Returns:
        The picks, on the device of ``boxes``: float64 for float64 boxes, otherwise float32.

    >>> boxes = torch.tensor([[0.0, 0, 100, 100], [10, 0, 110, 100]])
    >>> stds = torch.tensor([[2.0] * 4, [1.0] * 4])
    >>> picks = var_voting_nms(boxes, torch.tensor([0.9, 0.8]), stds, torch.tensor([0, 0]))
    >>> picks.boxes[0, 0], picks.scores
    (tensor(4.3374), tensor([0.9000, 0.2097]))
    """
    check_vote_settings(method, iou_threshold, sigma, sigma_t, min_score)
    count = scores.numel()
    if not (boxes.shape == stds.shape == (count, 4) and scores.shape == labels.shape == (count,)):
        shapes = ', '.join(str(tuple(t.shape)) for t in (boxes, scores, stds, labels))
        raise InputError(
            f'boxes, scores, stds and labels must be (N, 4), (N,), (N, 4) and (N,), not {shapes}.'
        )
    if labels.is_floating_point():
        raise InputError(f'labels must be integers, not {labels.dtype}.')
    if count > MAX_CANDIDATES:
        raise InputError(
            f'{count:,} candidates are past the limit of {MAX_CANDIDATES:,}; raise score_thr.'
        )
    real = torch.float64 if boxes.dtype is torch.float64 else torch.float32
    fault, voted, final, keep = _cpu_kernel()(
        _as_array(boxes, real),
        _as_array(scores, real),
        _as_array(stds, real),
        _as_array(labels, torch.int64),
        METHODS.index(method),
        float(iou_threshold),
        float(sigma),
        float(sigma_t),
        float(min_score),
        count if max_num is None or max_num < 0 else min(int(max_num), count),
        bool(weight_by_score),
    )
    if fault:
        raise InputError(f'Cannot vote: {_FAULTS[fault]}.')
    picks = VotedBoxes(torch.from_numpy(voted), torch.from_numpy(final), torch.from_numpy(keep))
    return picks if boxes.is_cpu else VotedBoxes(*(part.to(boxes.device) for part in picks))
