"""Fits the chance that a detection is a real object of its class."""

import dataclasses

import numpy as np
import torch
from scipy import optimize, special

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..evaluation.matching import judged
from ..ops.calibration import Calibration, chance_inputs

# Gaussian priors around "the score is the chance": on each weight, and on a class's offset.
_WEIGHT_MEANS, _WEIGHT_SPREADS = np.array([0, 1, 0, 0, 0, 0]), np.array([3, 1, 0.5, 0.5, 0.5, 0.5])
_OFFSET_SPREAD = 0.5


def with_chances(calibration: Calibration, labels: Labels, results: Results) -> Calibration:
    """A logistic regression on ``results``, whose σ is ``calibration``'s."""
    found, overlaps = judged(labels, results)
    inputs = chance_inputs(*map(torch.from_numpy, (found.boxes, found.scores, found.stds))).numpy()
    real, count, classes = overlaps > 0, inputs.shape[1], len(labels.categories)
    means = np.pad(_WEIGHT_MEANS, (0, classes)).astype(float)
    spreads = np.append(_WEIGHT_SPREADS, [_OFFSET_SPREAD] * classes)

    def cost(values: np.ndarray) -> tuple[float, np.ndarray]:
        odds = inputs @ values[:count] + values[count:][found.category_of]
        misses, prior = special.expit(odds) - real, (values - means) / spreads
        slopes = np.append(misses @ inputs, np.bincount(found.category_of, misses, classes))
        total = (np.logaddexp(0, odds) - real * odds).sum() + prior @ prior / 2
        return total, slopes + prior / spreads

    best = optimize.minimize(cost, means, jac=True, method='L-BFGS-B').x.tolist()
    return dataclasses.replace(
        calibration, chance_weights=best[:count], chance_offsets=best[count:]
    )
