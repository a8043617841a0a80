"""Weighs what may be wrong with each label against the model's detections.

A label and a detection near it are one object that is labelled rightly, with moved edges, or with
another class; or they have nothing to do with each other. Each detection explains one label at
most, and belief propagation shares them out (Williams and Lau, 2014).
"""

import dataclasses

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from .matching import areas_of, by_group, overlaps, pair_up
from .shapes import StudentT

EDGES = ('left', 'top', 'right', 'bottom')
KINDS = ('moved', 'missing', 'spurious', 'wrong_class')
_FAULTY = 0.03  # the share of labels that we expect to have each fault
_UNEXPLAINED = 0.02  # the density, per box side⁴, of labels that no detection accounts for
_RIGHT, _MOVED = StudentT(4, 1.35), StudentT(4, 0.2)  # in median errors, and in box sides
_MOVED_EDGES = 0.3  # the chance of each edge of a misplaced label to be off
_MIN_IOU, _NEAR_IOU, _ROUNDS = 0.1, 0.3, 10


@dataclasses.dataclass(frozen=True)
class Findings:
    """One kind of fault, the most doubtful first."""

    doubts: np.ndarray
    """From 0 to 1. They rank; they are not calibrated."""
    annotation_of: np.ndarray
    """-1 for a missing label."""
    detection_of: np.ndarray
    """The row of the model's suggestion, or -1."""


@dataclasses.dataclass(frozen=True)
class Audit:
    results: Results
    findings: dict[str, Findings]
    """For each of ``KINDS``. ``moved`` has every label, and last those with no suggestion."""

    def distances(self, labels: Labels, annotation: int, detection: int) -> np.ndarray:
        """``(4,)``: how many σ each edge of a label lies from a detection's."""
        assert self.results.stds is not None
        gaps = labels.boxes[annotation] - self.results.boxes[detection]
        return np.abs(gaps) / self.results.stds[detection]


def _neighbours(
    images: np.ndarray, boxes: np.ndarray, results: Results, least: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of ``boxes`` and each detection that overlap: their rows, and their IoU."""
    parts = [(images[:0], images[:0], np.zeros(0))]
    for own, rows in by_group(images, results.image_of):
        ious = overlaps(boxes[own, None], results.boxes[rows])
        a, b = np.nonzero(ious >= least)
        parts.append((own[a], rows[b], ious[a, b]))
    first, second, ious = map(np.concatenate, zip(*parts))
    return first, second, ious


def _densities(
    labels: Labels, results: Results, label: np.ndarray, row: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of each label's edges, given the detection: if they are right, and if some were moved."""
    if len(row) == 0 or results.stds is None:
        return np.zeros(0), np.zeros(0)
    # These labels set σ's scale, so that a raw σ serves too.
    pairs = pair_up(labels, results)
    typical = np.median(np.abs(pairs.errors) / pairs.stds) if len(pairs) else 1
    sides = np.tile(results.boxes[row, 2:] - results.boxes[row, :2], 2).clip(min=1)
    errors = (labels.boxes[label] - results.boxes[row]) / sides
    units = np.hypot(typical * results.stds[row], 0.25) / sides  # labels are often whole pixels
    right, off = np.exp(-_RIGHT.nll(errors, units)), np.exp(-_MOVED.nll(errors, np.ones(4)))
    stayed = (1 - _MOVED_EDGES) * right
    return right.prod(axis=1), (stayed + _MOVED_EDGES * off).prod(axis=1) - stayed.prod(axis=1)


def _shares(weights: np.ndarray, label: np.ndarray, row: np.ndarray) -> np.ndarray:
    """The chance of each pair to be one object. ``weights`` are the odds were it the only pair."""

    def rest(values: np.ndarray, owner: np.ndarray) -> np.ndarray:
        return 1 + (np.bincount(owner, values)[owner] - values).clip(min=0)

    offered = weights
    for _ in range(_ROUNDS):
        offered = weights / rest(weights / rest(offered, label), row)
    return offered / (offered + rest(offered, label))


def _best(values: np.ndarray, owner: np.ndarray, choices: np.ndarray, count: int) -> np.ndarray:
    """For each owner, the choice with the largest value above 0, or -1."""
    best, order = np.full(count, -1), np.argsort(values)
    order = order[values[order] > 0]
    best[owner[order]] = choices[order]
    return best


def _ranked(doubts: np.ndarray, kept: np.ndarray, own: np.ndarray, other: np.ndarray) -> Findings:
    order = np.flatnonzero(kept)[np.argsort(-doubts[kept], kind='stable')]
    return Findings(doubts[order].clip(0, 1), own[order], other[order])


def _missing(labels: Labels, results: Results, doubts: np.ndarray) -> Findings:
    """Less those on a crowd, of a class that the labels lack, or on a more doubtful one."""
    rows = np.flatnonzero((doubts >= 0.01) & labels.listed[results.category_of])
    found, kept = results[rows], np.zeros(len(results), bool)
    kept[rows] = True
    own, other, _ = _neighbours(found.image_of, found.boxes, found, 0.5)
    kept[rows[own[doubts[rows[own]] < doubts[rows[other]]]]] = False
    crowds = np.flatnonzero(labels.crowd)
    crowd, inside, ious = _neighbours(labels.image_of[crowds], labels.boxes[crowds], found, 1e-9)
    area = areas_of(found.boxes[inside])
    shared = ious * (area + areas_of(labels.boxes[crowds[crowd]])) / (1 + ious)
    kept[rows[inside[shared > area / 2]]] = False
    return _ranked(doubts, kept, np.full(len(results), -1), np.arange(len(results)))


def audit_labels(labels: Labels, results: Results) -> Audit:
    label, row, ious = _neighbours(labels.image_of, labels.boxes, results, _MIN_IOU)
    label, row, ious = (part[~labels.crowd[label]] for part in (label, row, ious))
    chances = results.scores if results.probabilities is None else results.probabilities
    chances, count = chances.clip(1e-4, 0.98), len(labels.annotations)
    right, moved = _densities(labels, results, label, row)
    same = labels.category_of[label] == results.category_of[row]
    others = max(len(np.unique(labels.category_of)) - 1, 1)
    moved, swapped = _FAULTY * moved * same, _FAULTY / others * right * ~same
    total = right * same + moved + swapped + 1e-300
    shares = _shares(total * (chances / (1 - chances))[row] / _UNEXPLAINED, label, row)

    def of_labels(part: np.ndarray | float) -> np.ndarray:
        return np.bincount(label, shares * part, count)

    counted, each = ~labels.crowd, np.arange(count)
    near = same & ((ious >= _NEAR_IOU) | (shares > 0.3))
    suggestion = _best(near * (shares + 1e-300), label, row, count)
    other_class = _best(shares * swapped / total * (ious >= _NEAR_IOU), label, row, count)
    # Where most labels of a size have no detection, as tiny faces do, the model is at fault.
    alone = (1 - of_labels(1)) * counted
    size = np.log2(areas_of(labels.boxes).clip(min=1)).astype(int) // 2
    blind = np.bincount(size, alone)[size] / (np.bincount(size, counted)[size] + 50)
    nearest = np.zeros(len(results))
    np.maximum.at(nearest, row, ious)
    unlabelled = (1 - np.bincount(row, shares, len(results))) * chances * (1 - nearest**2)
    findings = (
        _ranked(np.where(suggestion < 0, -1, of_labels(moved / total)), counted, each, suggestion),
        _missing(labels, results, unlabelled),
        _ranked(alone * (1 - blind), alone >= 0.01, each, np.full(count, -1)),
        _ranked(of_labels(swapped / total), other_class >= 0, each, other_class),
    )
    return Audit(results, dict(zip(KINDS, findings)))
