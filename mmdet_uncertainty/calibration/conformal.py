"""Rescales σ by maximum likelihood, then finds split-conformal boxes."""

import math

import numpy as np
from scipy import optimize

from ..errors import InputError
from ..ops.calibration import Calibration

MIN_CLASS_MATCHES = 100
"""A class with fewer matches, or too few for the level, uses the pooled fit."""
_MIN_VARIANCE = 1e-12
# Calibration never reverses what the model says, nor goes wild on sizes that it has not seen.
_POWER_BOUNDS = (0.25, 2), (0.25, 1.25)


def matches_needed(level: float) -> int:
    """With fewer, even the largest error seen is not a bound at this level."""
    if not 0 < level < 1:
        raise InputError(f'The level is {level}; it must lie between 0 and 1, such as 0.9.')
    return max(math.ceil(level / (1 - level) - 1e-9), 2)


def _conformal_quantile(scores: np.ndarray, level: float) -> float:
    return float(np.sort(scores)[math.ceil((len(scores) + 1) * level - 1e-9) - 1])


def _fit_powers(
    errors: np.ndarray, stds: np.ndarray, sides: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """The likeliest powers of relative σ and of side, each ``(error / σ)²``, and the misfit."""
    squared = errors**2 + _MIN_VARIANCE * sides**2
    logs = np.stack([np.log(stds / sides), np.log(sides)], axis=-1)
    centred = logs - logs.mean(axis=0)

    def misfit(powers: np.ndarray) -> float:
        return np.log((squared * np.exp(-2 * centred @ powers)).mean(axis=0)).sum()

    best = optimize.minimize(misfit, (1, 1), bounds=_POWER_BOUNDS)
    return best.x, squared * np.exp(-2 * logs @ best.x), best.fun


def misfit_after_rescaling(errors: np.ndarray, stds: np.ndarray, sides: np.ndarray) -> float:
    """Compares σ for the same ``(M, 4)`` errors: the lower, the likelier once calibrated."""
    return _fit_powers(errors, stds, sides)[2]


def fit_calibration(
    errors: np.ndarray,
    stds: np.ndarray,
    sides: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    level: float = 0.9,
    min_score: float = 0.3,
) -> Calibration:
    """Fit on matched detections of images that the model was neither trained nor tuned on.

    Args:
        errors: ``(M, 4)`` label less prediction, in pixels.
        stds: ``(M, 4)`` raw σ.
        sides: ``(M, 4)`` the predicted boxes' ``(w, h, w, h)``.
        labels: ``(M,)`` class indices.
        class_count: the model's number of classes.
        level: the share of boxes whose four true edges are to lie between inner and outer box.
        min_score: the score from which the detections were taken; stored for the record.
    """
    count, needed = len(errors), matches_needed(level)
    if count < needed:
        raise InputError(
            f'Calibrating at {level:.4g} needs at least {needed} detections that score {min_score} '
            f'or more and match a label, and there are {count}. Use more images or a lower level.'
        )
    powers, ratios, _ = _fit_powers(errors, stds, sides)
    edge_variances = ratios.mean(axis=0)
    # Each box is scored with scales fitted without it, as a new box will be.
    others = np.maximum(count * edge_variances - ratios, _MIN_VARIANCE * edge_variances) / (
        count - 1
    )
    worst_edge = np.sqrt(ratios / others).max(axis=1)

    scales, multiples = [1.0] * class_count, [_conformal_quantile(worst_edge, level)] * class_count
    for label in np.flatnonzero(np.bincount(labels) >= max(MIN_CLASS_MATCHES, needed)):
        own = labels == label
        scales[label] = math.sqrt((ratios[own] / edge_variances).mean())
        multiples[label] = _conformal_quantile(worst_edge[own], level) / scales[label]
    edge_scales = np.sqrt(edge_variances).tolist()
    power, size_power = powers.tolist()
    return Calibration(level, min_score, count, power, size_power, edge_scales, scales, multiples)
