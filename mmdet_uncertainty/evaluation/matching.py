"""Which label each detection belongs to, by COCO's rules."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Detections
from ..errors import InputError

MAX_DETECTIONS = 100
MIN_SCORE = 0.3
MATCH_IOU = 0.5


def best_first(labels: Labels, found: Detections, limit: int | None = None) -> Detections:
    """Sorted by image, class and falling score, with at most ``limit`` per image and class."""
    group = found.image_of * len(labels.categories) + found.category_of
    order = np.lexsort((-found.scores, group))
    group = group[order]
    rank = np.arange(len(order)) - np.searchsorted(group, group)
    return found[order[(group >= 0) & (rank < (limit or len(order)))]]


def match(
    labels: Labels, found: Detections, thresholds: Sequence[float], ignored: np.ndarray
) -> np.ndarray:
    """``(thresholds, detections)`` annotation indices, or -1. ``found`` is from ``best_first``."""
    from .matching_kernel import match_groups

    classes = len(labels.categories)
    truth_group = labels.image_of * classes + labels.category_of
    order = np.argsort(truth_group, kind='stable')
    group = found.image_of * classes + found.category_of
    first, last = (np.searchsorted(truth_group[order], group, side) for side in ('left', 'right'))
    truths = labels.boxes[order], labels.crowd[order], ignored[order]
    matches = match_groups(found.boxes, *truths, first, last, np.asarray(thresholds, float))
    return np.append(order, -1)[matches]


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Detections with the labels that they found. Crowds are not among them."""

    found: Detections
    truths: np.ndarray
    """``(M, 4)`` xyxy."""
    annotation_of: np.ndarray

    def __len__(self) -> int:
        return len(self.truths)

    def __getitem__(self, rows: np.ndarray) -> 'Pairs':
        return Pairs(self.found[rows], self.truths[rows], self.annotation_of[rows])

    @property
    def errors(self) -> np.ndarray:
        """``(M, 4)`` label less prediction, in pixels."""
        return self.truths - self.found.boxes

    @property
    def sides(self) -> np.ndarray:
        """``(M, 4)`` the predicted boxes' ``(w, h, w, h)``."""
        return np.tile(self.found.boxes[:, 2:] - self.found.boxes[:, :2], 2)

    @property
    def stds(self) -> np.ndarray:
        if self.found.stds is None:
            raise InputError('The detections have no bbox_std. Use a model trained with KLLoss.')
        return self.found.stds


def pair_up(
    labels: Labels, found: Detections, min_score: float = MIN_SCORE, iou: float = MATCH_IOU
) -> Pairs:
    """Match the detections that score at least ``min_score``, each label at most once."""
    found = best_first(labels, found[found.scores >= min_score])
    matches = match(labels, found, [iou], labels.crowd)[0]
    real = ~np.append(labels.crowd, True)[matches]
    return Pairs(found[real], labels.boxes[matches[real]], matches[real])
