"""Rescales σ by maximum likelihood, then finds split-conformal boxes."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special

from ..errors import InputError
from ..evaluation.shapes import fit_shape
from ..ops.calibration import Calibration, log_pieces, size_group
from ..progress import percent

MIN_CLASS_MATCHES = 100
"""A class with fewer matches, or too few for the level, uses the pooled fit."""
MIN_GROUP_MATCHES = 40
"""A class or size with this many, whose coverage falls short, is widened."""
_GROSS = 10  # times the median; an error past it counts as that much in σ's scale
_MIN_ERROR = 1e-6  # of the side
# Calibration never reverses what the model says, nor goes wild on sizes that it has not seen.
_POWER_BOUNDS, _SIZE_POWER_BOUNDS = (0.25, 2.5), (0.25, 1.25)
_WELL_SHAPED_SPREAD = 0.03


def matches_needed(level: float) -> int:
    """With fewer, even the largest error seen is not a bound at this level."""
    if not 0 < level < 1:
        raise InputError(f'The level is {level}; it must lie between 0 and 1, such as 0.9.')
    return max(math.ceil(round(level / (1 - level), 6)), 2)


def _conformal_quantile(scores: np.ndarray, level: float) -> float:
    return float(np.sort(scores)[math.ceil((len(scores) + 1) * level - 1e-9) - 1])


class _Rescaling(NamedTuple):
    knots: list[float]
    powers: list[float]
    size_power: float
    ratios: np.ndarray
    """``(M, 4)``: ``|error| / σ``, before each edge's scale."""
    nll: float
    """The negative log-likelihood, up to a constant."""


def _fit_powers(
    errors: np.ndarray, stds: np.ndarray, sides: np.ndarray, power_spread: float = math.inf
) -> _Rescaling:
    # One power cannot suit both the surest edges, where raw σ meets its floor, and the least sure.
    pieces = 3 if len(errors) >= MIN_CLASS_MATCHES else 1
    low, high = np.quantile(np.log(stds / sides), (0.02, 0.98))
    knots = np.linspace(low, high, pieces + 1)[1:-1].tolist()
    sizes = np.abs(errors) + _MIN_ERROR * sides
    logs = np.dstack([log_pieces(torch.from_numpy(stds / sides), knots), np.log(sides)])
    centred = logs - logs.mean(axis=0)

    # Laplace's likelihood: under a Gaussian's, a few gross errors would flatten σ.
    def nll(powers: np.ndarray) -> float:
        prior = (((powers - 1) / power_spread) ** 2).sum() / (2 * len(errors))
        return np.log((sizes * np.exp(-centred @ powers)).mean(axis=0)).sum() + prior

    bounds = [_POWER_BOUNDS] * pieces + [_SIZE_POWER_BOUNDS]
    best = optimize.minimize(nll, np.ones(pieces + 1), bounds=bounds)
    *powers, size_power = best.x.tolist()
    return _Rescaling(knots, powers, size_power, sizes * np.exp(-logs @ best.x), best.fun)


def nll_after_rescaling(errors: np.ndarray, stds: np.ndarray, sides: np.ndarray) -> float:
    """Compares σ for the same ``(M, 4)`` errors: the lower, the likelier once calibrated."""
    return _fit_powers(errors, stds, sides).nll


def fit_calibration(
    errors: np.ndarray,
    stds: np.ndarray,
    sides: np.ndarray,
    labels: np.ndarray,
    class_count: int,
    level: float = 0.9,
    min_score: float = 0.3,
    well_shaped: bool = False,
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
        well_shaped: raw σ is already near to proportional to the error, as an edge head's is. Its
            powers then leave 1 only on strong evidence; a few hundred boxes would just add noise.
    """
    count = len(errors)
    _require_matches(count, level, min_score)
    spread = _WELL_SHAPED_SPREAD if well_shaped else math.inf
    knots, powers, size_power, ratios, _ = _fit_powers(errors, stds, sides, spread)
    # Exact zeros, as at an image's border, can be most of the errors.
    bounded = ratios.clip(max=_GROSS * max(np.median(ratios), np.quantile(ratios, 0.9) / 4))
    edge_means = bounded.mean(axis=0)
    to_std = math.sqrt(((bounded / edge_means) ** 2).mean())  # σ is the root mean square error
    scales = np.ones(class_count)
    for label in np.flatnonzero(np.bincount(labels) >= MIN_CLASS_MATCHES):
        scales[label] = (bounded[labels == label] / edge_means).mean()
    scale = Calibration(
        level, min_score, count, knots, powers, size_power, (edge_means * to_std).tolist(),
        scales.tolist(), [],
    )  # fmt: skip
    # Each box is scored with scales fitted without it, as a new box will be.
    others = np.maximum(count * edge_means - bounded, _MIN_ERROR * edge_means) / (count - 1)
    return with_bands(scale, ratios / others / to_std / scales[labels, None], sides, labels, level)


def _require_matches(count: int, level: float, min_score: float) -> None:
    if count < (needed := matches_needed(level)):
        raise InputError(
            f'Calibrating at {percent(level)} needs at least {needed} detections that score '
            f'{min_score} or more and match a label, and there are {count}. Calibrate on more '
            'images, or use a lower level.'
        )


def with_bands(
    scale: Calibration, distances: np.ndarray, sides: np.ndarray, labels: np.ndarray, level: float
) -> Calibration:
    """``scale``'s σ, with the shape and the bands of ``(M, 4)`` errors in that σ."""
    _require_matches(len(labels), level, scale.min_score)
    worst = np.abs(distances).max(axis=1).round(4).tolist()
    rows = zip(worst, labels.tolist(), size_group(torch.from_numpy(sides)).tolist())
    found = dict(error_shape=list(fit_shape(distances)), worst_edges=list(map(list, rows)))
    return at_level(dataclasses.replace(scale, matches=len(worst), **found), level)  # type: ignore[arg-type]


def _widenings(scores: np.ndarray, groups: np.ndarray, count: int, level: float) -> np.ndarray:
    """For each group whose ``scores`` pass 1 too often, the factor that mends it; otherwise 1."""
    factors, sizes = np.ones(count), np.bincount(groups, minlength=count)
    for group in np.flatnonzero(sizes >= max(MIN_GROUP_MATCHES, matches_needed(level))):
        own = scores[groups == group]
        # By more than chance, or all groups together would come out too wide.
        if special.bdtr(int((own <= 1).sum()), len(own), level) < 0.1:
            factors[group] = max(_conformal_quantile(own, level), 1)
    return factors


def at_level(calibration: Calibration, level: float) -> Calibration:
    """With the inner and outer boxes of another level, from the errors that it stores."""
    if calibration.worst_edges is None:
        if level == calibration.level:
            return calibration
        raise InputError(
            f"The checkpoint's calibration holds only the level {calibration.level}. Run "
            '`mmdet-uncertainty calibrate` once more, and it serves every level.'
        )
    _require_matches(calibration.matches, level, calibration.min_score)
    stored, scales = np.array(calibration.worst_edges), np.array(calibration.class_scales)
    worst, (labels, sizes) = stored[:, 0].clip(min=1e-4), stored[:, 1:].astype(int).T
    multiples = _conformal_quantile(worst * scales[labels], level) / scales
    enough = max(MIN_CLASS_MATCHES, matches_needed(level))
    for label in np.flatnonzero(np.bincount(labels) >= enough):
        multiples[label] = _conformal_quantile(worst[labels == label], level)
    multiples *= _widenings(worst / multiples[labels], labels, len(scales), level)
    factors = _widenings(worst / multiples[labels], sizes, 3, level)
    return dataclasses.replace(
        calibration, level=level, class_multiples=multiples.tolist(), size_factors=factors.tolist()
    )
