"""Ranks a data set's labels by how far they lie from the model's boxes, in σ."""

import dataclasses

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from .matching import Pairs, best_first, match

EDGES = ('left', 'top', 'right', 'bottom')
# The best-scoring detection that passes each IoU in turn; a poor label passes only the last.
_IOUS = (0.5, 0.3)


@dataclasses.dataclass(frozen=True)
class Audit:
    pairs: Pairs
    """Labels with the model's suggestion, the most doubtful first."""
    distances: np.ndarray
    """``(M, 4)``: how many σ each edge of the label lies from the suggestion's."""
    unmatched: np.ndarray
    """Indices of the annotations that no detection came near, which cannot be judged."""


def audit_labels(labels: Labels, results: Results, min_score: float = 0.1) -> Audit:
    results = best_first(labels, results[results.scores >= min_score])
    suggestion = np.full(len(labels.annotations), -1)
    for matches in match(labels, results, _IOUS, labels.crowd)[::-1]:
        suggestion[matches[matches >= 0]] = np.flatnonzero(matches >= 0)
    judged = np.flatnonzero((suggestion >= 0) & ~labels.crowd)
    pairs = Pairs(results[suggestion[judged]], labels.boxes[judged], judged)
    distances = np.abs(pairs.errors) / pairs.stds if len(pairs) else np.zeros((0, 4))
    order = np.argsort(-distances.max(axis=1), kind='stable')
    return Audit(pairs[order], distances[order], np.flatnonzero((suggestion < 0) & ~labels.crowd))
