"""Does a detection's probability, or its score, say how often it is a real object?"""

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..files import Record
from .matching import judged

_ECE_BINS, _LAECE_BINS = 15, 25


def _bins(chances: np.ndarray, count: int) -> np.ndarray:
    return (chances * count).astype(int).clip(0, count - 1)


def calibration_error(chances: np.ndarray, outcomes: np.ndarray, bins: int = _ECE_BINS) -> float:
    """The mean gap between chance and outcome, in bins of equal width.

    >>> round(calibration_error(np.array([0.1, 0.1, 0.8, 0.8]), np.array([0, 0, 1, 0])), 6)
    0.2
    """
    return float(np.abs(np.bincount(_bins(chances, bins), chances - outcomes)).sum() / len(chances))


def chance_curve(chances: np.ndarray, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean chance and the mean outcome, in each tenth that has five detections or more."""
    bins = _bins(chances, 10)
    counts = np.bincount(bins)
    said, seen = (
        np.bincount(bins, v)[counts >= 5] / counts[counts >= 5] for v in (chances, outcomes)
    )
    return said, seen


def kinds_of(results: Results) -> dict[str, np.ndarray]:
    own = {} if results.probabilities is None else dict(probability=results.probabilities)
    return own | dict(score=results.scores)


def score_chances(labels: Labels, results: Results, min_score: float) -> Record:
    """Of the ``probability`` and the ``score``; see docs/trusting-sigma.md. Also the counts."""
    found, ious = judged(labels, results)
    real, sure = ious > 0, found.scores >= min_score
    figures: Record = dict(
        min_score=min_score,
        objects=int((~labels.crowd).sum()),
        detections=int(sure.sum()),
        real=int((real & sure).sum()),
    )
    classes = np.intersect1d(found.category_of, labels.category_of)
    for name, chances in kinds_of(found).items() if len(classes) else ():
        by_class = (found.category_of == c for c in classes)
        figures[name] = dict(
            ece=calibration_error(chances, real),
            ece_from_min_score=calibration_error(chances[sure], real[sure]) if sure.any() else None,
            laece=np.mean([calibration_error(chances[c], ious[c], _LAECE_BINS) for c in by_class]),
            brier=float(np.mean((chances - real) ** 2)),
        )
    return figures
