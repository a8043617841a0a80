"""Suppression with variance voting: the checks, and the way to the kernel."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from .boxes import edge_sides
from .voting_terms import MAX_CANDIDATES, METHODS, Picks, Rule, VotedBoxes

# On a GPU each pick passes over all candidates. The CPU kernel opens only those near it.
_MAX_GPU_PAIRS = 20_000_000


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


def _check_shapes(boxes: Tensor, scores: Tensor, stds: Tensor, labels: Tensor) -> None:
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


@functools.cache
def _kernels(device: str) -> ModuleType:
    """On first use: numba and Triton are slow to import."""
    return importlib.import_module(f'.voting_{device}', __package__)


@functools.cache
def _triton_works(device: torch.device) -> bool:
    """It must be installed, know the GPU, and find a C compiler with Python's headers."""
    box = torch.ones(1, 4, device=device)
    try:
        _kernels('gpu').vote_batch(
            [(box, box[:, 0], box, box[:, 0])], Rule(0, 1, 1, 1, 0, 1, False)
        )
    except Exception:  # each lack has an error of its own
        return False
    return True


def _suits_triton(boxes: Tensor) -> bool:
    """torch brings Triton 3 from 2.4 on."""
    usual = boxes.is_cuda and boxes.dtype is not torch.float64 and torch.__version__ >= '2.4'
    return usual and _triton_works(boxes.device)


def _kernel_for(images: Sequence[Sequence[Tensor]], rule: Rule) -> str:
    if torch.jit.is_tracing():
        return 'plain'
    if images and _suits_triton(images[0][0]):
        most = max(len(image[0]) for image in images)
        return 'gpu' if 0 < most * min(most, rule.max_num) <= _MAX_GPU_PAIRS else 'cpu'
    return 'cpu' if not images or images[0][0].is_cpu or images[0][0].is_cuda else 'plain'


def var_voting_nms_batch(
    images: Sequence[Sequence[Tensor]],
    *,
    method: str = 'gaussian',
    iou_threshold: float = 0.5,
    sigma: float = 0.5,
    sigma_t: float = 0.02,
    min_score: float = 1e-3,
    max_num: int | None = -1,
    weight_by_score: bool = False,
    vote: bool = True,
) -> list[Picks]:
    """:func:`var_voting_nms` for each image's ``(boxes, scores, stds, labels)``.

    On a GPU the whole batch takes two kernels, and the host waits once, for the numbers of picks.
    """
    check_vote_settings(method, iou_threshold, sigma, sigma_t, min_score)
    for image in images:
        _check_shapes(*image)
    rule = Rule(
        METHODS.index(method),
        float(iou_threshold),
        min(1 / sigma, 1e30),
        min(1 / sigma_t, 1e30),
        min_score if torch.jit.is_tracing() else float(min_score),
        MAX_CANDIDATES if max_num is None or max_num < 0 else min(int(max_num), MAX_CANDIDATES),
        bool(weight_by_score),
    )
    batch = _kernels(_kernel_for(images, rule)).vote_batch(images, rule)
    if vote:
        return batch
    return [p._replace(boxes=image[0][p.keep].to(p.boxes)) for image, p in zip(images, batch)]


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
    vote: bool = True,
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
        sigma_t: how far the vote reaches.
        min_score: boxes that start below it take no part, and those that fall below it are dropped.
        max_num: stop after this many picks. Negative or ``None`` for all.
        weight_by_score: also weight each vote by the voter's original score.
        vote: if false, only suppress: boxes stay where they are.

    Returns:
        The picks, on the device of ``boxes``: float64 for float64 boxes, otherwise float32.

    >>> boxes = torch.tensor([[0.0, 0, 100, 100], [10, 0, 110, 100]])
    >>> stds = torch.tensor([[2.0] * 4, [1.0] * 4])
    >>> picks = var_voting_nms(boxes, torch.tensor([0.9, 0.8]), stds, torch.tensor([0, 0]))
    >>> picks.boxes[0, 0], picks.scores
    (tensor(4.3374), tensor([0.9000, 0.2097]))
    """
    picks = var_voting_nms_batch(
        [(boxes, scores, stds, labels)], method=method, iou_threshold=iou_threshold, sigma=sigma,
        sigma_t=sigma_t, min_score=min_score, max_num=max_num, weight_by_score=weight_by_score,
        vote=vote,
    )  # fmt: skip
    return VotedBoxes(*picks[0][:3])


def vote_detections(
    images: Sequence[Sequence[Tensor]],
    *,
    spread_weight: float = 0,
    class_agnostic: bool = False,
    score_thr: float | None = None,
    **options: Any,
) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """The vote as a head runs it, with σ in pixels both in and out.

    Args:
        images: each image's ``(boxes, scores, stds, labels)``.
        spread_weight: widen a pick's own σ where its neighbours disagree, to
            ``√(σ² + spread_weight · spread²)``.
        class_agnostic: let all classes suppress, and vote for, each other.
        score_thr: in place of ``min_score``, the threshold that a head has already applied. All
            candidates take part, also those that centerness then took below it. Decayed ones stay
            while they reach it, or reach the image's lowest candidate.
        options: as for :func:`var_voting_nms`.

    Returns:
        Each image's ``(boxes, scores, stds, keep)``.
    """
    # In pixels, σ would favour small candidates and shrink every box.
    relative = [
        (boxes, scores, stds / edge_sides(boxes), labels * 0 if class_agnostic else labels)
        for boxes, scores, stds, labels in images
    ]
    floors: list[Any] = [0.0] * len(images)
    if score_thr is not None:
        floors = [F.pad(scores, (0, 1), value=score_thr).min() for _, scores, *_ in images]
        floors = floors if torch.jit.is_tracing() else list(map(float, floors))
        options['min_score'] = min(floors, default=0)
    results = []
    for image, picks, floor in zip(images, var_voting_nms_batch(relative, **options), floors):
        if floor > min(floors):  # picks come best first, so this is what its own floor would give
            picks = Picks(*(part[picks.scores >= floor] for part in picks))
        stds = image[2][picks.keep]
        if spread_weight and options.get('vote', True):
            stds = (stds.square() + spread_weight * picks.spreads.square()).sqrt()
        results.append((picks.boxes, picks.scores, stds, picks.keep))
    return results
