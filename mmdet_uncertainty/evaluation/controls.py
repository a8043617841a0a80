"""What σ can be without a look at the image. A model's σ earns its place by beating these.

Both are fitted on the very errors that they are scored on, which flatters them.
"""

import math

import numpy as np
from scipy import optimize

from ..datasets.labels import Labels
from .matching import Pairs

CONTROLS = dict(size_only='size only', score_size_border='score, size, border')


def size_only_stds(errors: np.ndarray, sides: np.ndarray) -> np.ndarray:
    """The most likely ``σ = a * side**b``, for ``(M, 4)`` errors."""
    squared, log_sides = errors**2 + 1e-12, np.log(sides) - np.log(sides).mean()

    def variance(power: float) -> float:
        return np.mean(squared * np.exp(-2 * power * log_sides))

    power = optimize.minimize_scalar(variance, bounds=(-1, 2), method='bounded').x
    return math.sqrt(variance(power)) * np.exp(power * log_sides)


def _borders(labels: Labels, pairs: Pairs) -> np.ndarray:
    """``(M, 4)``: each edge's distance to the image's border over its side, from 0 to 0.3."""
    sizes = np.array([[i.get(k) or np.inf for k in ('width', 'height')] for i in labels.images])
    boxes, limits = pairs.results.boxes, sizes[pairs.results.image_of]
    return (np.hstack([boxes[:, :2], limits - boxes[:, 2:]]) / pairs.sides).clip(0, 0.3)


def score_size_border_stds(labels: Labels, pairs: Pairs) -> np.ndarray:
    """``log σ`` is linear in the log sides, the score, its square, and nearness to the border."""
    scores, borders = pairs.results.scores[:, None].repeat(4, axis=1), _borders(labels, pairs)
    logs = np.log(pairs.sides)
    inputs = np.dstack([logs, logs[:, ::-1], scores, scores**2, borders, np.exp(-borders / 0.02)])
    inputs = (inputs - inputs.mean(axis=(0, 1))) / (inputs.std(axis=(0, 1)) + 1e-6)
    errors = np.abs(pairs.errors) + 1e-6

    # Laplace's likelihood: under a Gaussian's, a few gross errors would set the weights.
    def cost(weights: np.ndarray) -> float:
        return np.log(np.mean(errors * np.exp(-inputs @ weights))) + weights @ weights / errors.size

    shape = np.exp(inputs @ optimize.minimize(cost, np.zeros(inputs.shape[2])).x)
    return shape * np.sqrt(np.mean((errors / shape) ** 2))


def control_stds(labels: Labels, pairs: Pairs) -> dict[str, np.ndarray]:
    """``(M, 4)`` σ in pixels, for each of ``CONTROLS``."""
    stds = size_only_stds(pairs.errors, pairs.sides), score_size_border_stds(labels, pairs)
    return dict(zip(CONTROLS, stds))
