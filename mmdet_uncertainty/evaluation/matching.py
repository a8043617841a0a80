"""Which label each detection belongs to, by COCO's rules."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..errors import InputError

MAX_DETECTIONS = 100
MIN_SCORE = 0.3
MATCH_IOU = 0.5


def best_first(labels: Labels, results: Results, limit: int | None = None) -> Results:
    """Sorted by image, class and falling score, with at most ``limit`` per image and class."""
    group = results.image_of * len(labels.categories) + results.category_of
    order = np.lexsort((-results.scores, group))
    group = group[order]
    rank = np.arange(len(order)) - np.searchsorted(group, group)
    return results[order[(group >= 0) & (rank < (limit or len(order)))]]


def match(
    labels: Labels, results: Results, thresholds: Sequence[float], ignored: np.ndarray
) -> np.ndarray:
    """``(thresholds, detections)`` annotation indices, or -1. ``results`` are ``best_first``."""
    from .matching_kernel import match_groups

    classes = len(labels.categories)
    truth_group = labels.image_of * classes + labels.category_of
    order = np.argsort(truth_group, kind='stable')
    group = results.image_of * classes + results.category_of
    first, last = (np.searchsorted(truth_group[order], group, side) for side in ('left', 'right'))
    truths = labels.boxes[order], labels.crowd[order], ignored[order]
    matches = match_groups(results.boxes, *truths, first, last, np.asarray(thresholds, float))
    return np.append(order, -1)[matches]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Detections with the labels that they match. Crowds are not among them."""

    results: Results
    truths: np.ndarray
    """``(M, 4)`` xyxy."""
    annotation_of: np.ndarray

    def __len__(self) -> int:
        return len(self.truths)

    def __getitem__(self, rows: np.ndarray) -> 'Pairs':
        return Pairs(self.results[rows], self.truths[rows], self.annotation_of[rows])

    @property
    def errors(self) -> np.ndarray:
        """``(M, 4)`` label less prediction, in pixels."""
        return self.truths - self.results.boxes

    @property
    def sides(self) -> np.ndarray:
        """``(M, 4)`` the predicted boxes' ``(w, h, w, h)``."""
        return np.tile(self.results.boxes[:, 2:] - self.results.boxes[:, :2], 2)

    @property
    def stds(self) -> np.ndarray:
        if self.results.stds is None:
            raise InputError('The detections have no bbox_std. Use a model from `fit`.')
        return self.results.stds


def pair_up(
    labels: Labels, results: Results, min_score: float = MIN_SCORE, iou: float = MATCH_IOU
) -> Pairs:
    """Match the detections that score at least ``min_score``, each label at most once."""
    results = best_first(labels, results[results.scores >= min_score])
    matches = match(labels, results, [iou], labels.crowd)[0]
    real = ~np.append(labels.crowd, True)[matches]
    return Pairs(results[real], labels.boxes[matches[real]], matches[real])


def overlaps(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The IoU of ``(..., 4)`` xyxy boxes, which broadcast."""
    sides = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0)
    shared = sides[..., 0] * sides[..., 1]
    return shared / np.maximum(areas_of(a) + areas_of(b) - shared, 1e-12)


def areas_of(boxes: np.ndarray) -> np.ndarray:
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def judged(labels: Labels, results: Results) -> tuple[Results, np.ndarray]:
    """The detections that are true or false, each with its label's IoU, or 0 for a false one.

    Those on a crowd, or of a class that the labels do not list, are neither.
    """
    results = best_first(labels, results[labels.listed[results.category_of]])
    matches = match(labels, results, [MATCH_IOU], labels.crowd)[0]
    ious = overlaps(results.boxes, np.vstack([labels.boxes, np.zeros(4)])[matches])
    counted = ~np.append(labels.crowd, False)[matches]
    return results[counted], ious[counted]


def by_group(first: np.ndarray, second: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each value that both arrays hold, its rows in each, in their order."""
    orders = [np.argsort(values, kind='stable') for values in (first, second)]
    shared = np.intersect1d(first, second)
    spans = (
        zip(*(np.searchsorted(values[order], shared, side) for side in ('left', 'right')))
        for values, order in zip((first, second), orders)
    )
    for a, b in zip(*spans):
        yield orders[0][slice(*a)], orders[1][slice(*b)]
