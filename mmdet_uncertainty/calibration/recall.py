"""A promise about every object, by conformal risk control (Angelopoulos et al., 2022).

An image's loss is the share of its objects that lie inside no cover of their class. The score
threshold comes from one set of images, and the margin from another.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..errors import InputError
from ..evaluation.covers import margins_needed
from ..ops.calibration import Promise
from ..progress import percent

THRESHOLDS = np.array([0, 0.02, *np.linspace(0.05, 0.95, 37).round(3), 0.97, 0.98, 0.99])
MAX_GROWTH = 1.95
"""Of the median cover's area. Huge covers hold their neighbours, and so reach any recall."""
_CAUTION = 1.65  # standard errors by which a recall must lie below the detector's ceiling
_NEARLY = 1.1


@dataclasses.dataclass(frozen=True)
class Sample:
    """What the promise needs of some labelled images, with a column for each of ``THRESHOLDS``."""

    needed: np.ndarray
    """``(G, T)``: the margin at which each object is covered."""
    image_of: np.ndarray
    """``(G,)``, counting only the images that have objects."""
    scores: np.ndarray
    """``(N,)`` of the detections."""
    areas: np.ndarray
    """``(N, 3)``: a cover's area is this polynomial in the margin."""

    @classmethod
    def of(cls, *parts: tuple[Labels, Results]) -> 'Sample':
        needed, images, scores, areas, start = [], [], [], [], 0
        for labels, results in parts:
            found = results[labels.listed[results.category_of]]
            stds = found.stds if found.stds is not None else np.zeros((0, 4))
            needed.append(margins_needed(labels, found, stds, THRESHOLDS)[~labels.crowd])
            images.append(start + labels.image_of[~labels.crowd])
            (w, h), (dw, dh) = (
                (found.boxes[:, 2:] - found.boxes[:, :2]).T,
                (stds[:, :2] + stds[:, 2:]).T,
            )
            areas.append(np.column_stack([w * h + 1e-6, w * dh + h * dw, dw * dh]))
            scores.append(found.scores)
            start += len(labels.images)
        image_of = np.unique(np.concatenate(images), return_inverse=True)[1]
        return cls(np.vstack(needed), image_of, np.concatenate(scores), np.vstack(areas))

    @property
    def objects(self) -> np.ndarray:
        """``(images,)``: how many each has."""
        return np.bincount(self.image_of)

    def losses(self, column: int, margin: float) -> np.ndarray:
        return np.bincount(self.image_of, self.needed[:, column] > margin) / self.objects

    def margin(self, column: int, loss: float) -> float:
        """The smallest at which the mean loss is at most ``loss``; infinite if there is none."""
        order = np.argsort(-self.needed[:, column])
        lost = np.cumsum(1 / self.objects[self.image_of[order]]) / len(self.objects)
        last = min(int(np.searchsorted(lost, loss + 1e-12, 'right')), len(order) - 1)
        return max(float(self.needed[order[last], column]), 0)

    def cover_areas(self, column: int, margin: float) -> np.ndarray:
        return self.areas[self.scores >= THRESHOLDS[column]] @ margin ** np.arange(3)

    def widest(self, column: int) -> float:
        """The margin at which the median cover has grown by ``MAX_GROWTH``."""
        own, linear, square = self.areas[self.scores >= THRESHOLDS[column]].T
        room = 2 * (MAX_GROWTH - 1) * own
        margins = room / (linear + np.sqrt(linear**2 + 2 * square * room))
        return float(np.median(margins)) if len(own) else 0


def images_needed(recall: float) -> int:
    return math.ceil(round(recall / (1 - recall), 6))


def _allowed_loss(recall: float, images: int) -> float:
    return max(((1 - recall) * (images + 1) - 1) / images, 0)


def choose_column(held_out: Sample, recall: float, images: int) -> int | None:
    """Of the threshold with the least cover area, among those that surely reach ``recall``.

    That one often lies at the brink of a refusal, so of those nearly as small it is the surest.
    """
    allowed, objects, areas, room = _allowed_loss(recall, images), held_out.objects, {}, {}
    # A few images may by luck show no loss at all, and so no spread.
    least_variance = allowed * (1 - allowed) * np.mean(1 / objects)
    for column in range(len(THRESHOLDS)):
        losses = held_out.losses(column, held_out.widest(column))
        error = math.sqrt(max(losses.var(), least_variance) * (1 / len(objects) + 1 / images))
        room[column] = (allowed - losses.mean()) / (error + 1e-12)
        if room[column] >= _CAUTION:
            areas[column] = held_out.cover_areas(column, held_out.margin(column, allowed)).sum()
    small = [column for column, area in areas.items() if area <= _NEARLY * min(areas.values())]
    return max(reversed(small), key=room.__getitem__, default=None)


def attempt(held_out: Sample, sample: Sample, recall: float) -> Promise | None:
    """The promise, if it can be made. ``returned`` and ``min_size`` are left to the caller."""
    images = len(sample.objects)
    if (column := choose_column(held_out, recall, images)) is None:
        return None
    margin = sample.margin(column, _allowed_loss(recall, images))
    if margin > sample.widest(column):
        return None
    margin += 1e-4  # so that rounding cannot put the last object outside
    growth = sample.cover_areas(column, margin) / sample.cover_areas(column, 0)
    return Promise(
        recall=recall, score_thr=float(THRESHOLDS[column]), margin=margin, min_size=0,
        images=images, covers_per_object=len(growth) / len(sample.image_of),
        median_growth=float(np.median(growth)), returned={},
    )  # fmt: skip


def check_images(recall: float, images: int) -> None:
    if images < images_needed(recall):
        raise InputError(
            f'A recall of {percent(recall)} needs at least {images_needed(recall)} unseen images '
            f'with objects, and there are {images}. Give more, or a lower --recall.'
        )


def fit_promise(
    held_out: Sequence[tuple[Labels, Results]], labelled: tuple[Labels, Results], recall: float
) -> Promise:
    """σ is calibrated in all the results, and not on the ``labelled`` images."""
    chooser, sample = Sample.of(*held_out), Sample.of(labelled)
    check_images(recall, len(sample.objects))
    if len(chooser.objects) and (promise := attempt(chooser, sample, recall)):
        return promise
    lower = (n / 100 for n in range(math.ceil(100 * recall - 1e-9) - 1, 0, -1))
    best = next((r for r in lower if len(chooser.objects) and attempt(chooser, sample, r)), None)
    raise InputError(
        f'A recall of {percent(recall)} is out of reach: the detector misses or misplaces too many '
        f'objects for covers under twice its boxes, or {len(sample.objects)} images are too few to '
        'be sure. '
        + (f'It can promise --recall {best}.' if best else 'It can promise none.')
        + ' More images, a better detector or --min-size reach higher.'
    )
