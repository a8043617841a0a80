"""How good are the error bars? Every score comes beside those of controls that see no image.

Each score is a function of sums over edges, so resampling images is one matrix product.
"""

from collections.abc import Sequence

import numpy as np

from ..datasets.labels import Labels
from ..files import Record
from .average_precision import SIZES, resampled_weights
from .controls import control_stds
from .matching import Pairs, areas_of
from .shapes import Gaussian, Shape, StudentT, fit_shape

LEVELS = (0.5, 0.9, 0.95)
RELIABILITY_LEVELS = np.linspace(0.05, 0.95, 19)
MIN_PAIRS = 5
_BINS = 20
DRAWS = 200


def shape_for(pairs: Pairs, stds: np.ndarray) -> Shape:
    """Gaussian, unless the results have a shape. Then any other σ gets the one that suits it."""
    if pairs.results.error_shape is None:
        return Gaussian()
    if stds is pairs.stds:
        return StudentT(*pairs.results.error_shape)
    return fit_shape(pairs.errors / stds)


def reliability(pairs: Pairs, stds: np.ndarray, shape: Shape) -> np.ndarray:
    """The share of edges inside the central interval of each of ``RELIABILITY_LEVELS``."""
    z = np.sort(np.abs(pairs.errors / stds), axis=None)
    return np.searchsorted(z, shape.half_width(RELIABILITY_LEVELS), 'right') / len(z)


class _EdgeMeans:
    """Means over edges, for the data itself (row 0) and for each bootstrap sample."""

    def __init__(self, image_of: np.ndarray, weights: np.ndarray) -> None:
        images, self.image_of = np.unique(image_of, return_inverse=True)
        self.weights = weights[:, images]
        self._edges = self.weights @ (4.0 * np.bincount(self.image_of))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """``(M, 4)`` values to ``(samples,)``."""
        return self.weights @ np.bincount(self.image_of, values.sum(axis=1)) / self._edges

    def binned(self, bins: np.ndarray, count: int, values: np.ndarray | None = None) -> np.ndarray:
        """``(samples, count)``: the mean of ``values`` (or 1) over ``bins`` up to each bin."""
        cells = (self.image_of[:, None] * count + bins).ravel()
        size = self.weights.shape[1] * count
        sums = np.bincount(cells, None if values is None else values.ravel(), size)
        return np.cumsum(self.weights @ sums.reshape(-1, count), axis=1) / self._edges[:, None]


def _ranks(values: np.ndarray) -> np.ndarray:
    """From 0 to 1; equal values share their mean rank."""
    _, distinct, counts = np.unique(values.ravel(), return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[distinct].reshape(values.shape) / values.size


def _correlation(mean: _EdgeMeans, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    a, b = a - a.mean(), b - b.mean()
    spread = (mean(a * a) - mean(a) ** 2) * (mean(b * b) - mean(b) ** 2)
    return (mean(a * b) - mean(a) * mean(b)) / np.sqrt(np.maximum(spread, 1e-24))


def _sparsification(mean: _EdgeMeans, ranks: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """The mean error of the edges that rank lowest, for 5%, 10%, ... of them, over that of all."""
    places = np.empty(ranks.size, int)
    places[np.argsort(ranks, axis=None, kind='stable')] = np.arange(ranks.size)
    bins = places.reshape(ranks.shape) * _BINS // ranks.size
    curve = mean.binned(bins, _BINS, errors) / np.maximum(mean.binned(bins, _BINS), 1e-12)
    return curve / np.maximum(curve[:, -1:], 1e-12)


def _whole_box_multiple(mean: _EdgeMeans, z: np.ndarray, level: float) -> np.ndarray:
    """How many σ hold all four edges of ``level`` of the boxes."""
    worst = z.max(axis=1)
    order = np.argsort(worst)
    held = np.cumsum(mean.weights[:, mean.image_of[order]], axis=1)
    return worst[order][(held >= level * held[:, -1:]).argmax(axis=1)]


def with_interval(samples: np.ndarray) -> dict[str, float]:
    low, high = np.nanpercentile(samples[1:], (2.5, 97.5))
    return dict(value=float(samples[0]), low=float(low), high=float(high))


def _score_group(
    pairs: Pairs,
    kinds: dict[str, tuple[np.ndarray, Shape]],
    weights: np.ndarray,
    levels: Sequence[float],
    level: float,
) -> Record:
    mean = _EdgeMeans(pairs.results.image_of, weights)
    errors, sides = np.abs(pairs.errors), pairs.sides
    error_ranks, relative_ranks = _ranks(errors), _ranks(errors / sides)
    oracle = _sparsification(mean, error_ranks, errors)
    result: Record = dict(matches=len(pairs))
    for name, (stds, shape) in kinds.items():
        z, ranks = errors / stds, _ranks(stds)
        bins = np.searchsorted(shape.half_width(RELIABILITY_LEVELS), z)
        observed = mean.binned(bins, len(RELIABILITY_LEVELS) + 1)[:, :-1]
        samples = dict(
            nll=mean(shape.nll(errors, stds)),
            crps=mean(shape.crps(errors, stds)),
            calibration_error=np.abs(observed - RELIABILITY_LEVELS).mean(axis=1),
            rank_correlation=_correlation(mean, ranks, error_ranks),
            relative_rank_correlation=_correlation(mean, _ranks(stds / sides), relative_ranks),
            ause=(_sparsification(mean, ranks, errors) - oracle).mean(axis=1),
        )
        for edge_level in levels:
            half = shape.half_width(edge_level)
            samples[f'edge_coverage_{100 * edge_level:g}'] = mean(z <= half)
            samples[f'edge_width_{100 * edge_level:g}'] = 2 * half * mean(stds)
        samples['width_at_equal_coverage'] = 2 * _whole_box_multiple(mean, z, level) * mean(stds)
        inner, outer = pairs.results.inner, pairs.results.outer
        if name == 'model' and inner is not None and outer is not None:
            between = (pairs.truths - inner) * (pairs.truths - outer) <= 0
            samples['box_coverage'] = mean(between.all(axis=1, keepdims=True).repeat(4, axis=1))
            samples['box_width'] = mean(np.abs(outer - inner))
        result[name] = {key: with_interval(values) for key, values in samples.items()}
    return result


def score_uncertainty(labels: Labels, pairs: Pairs, levels: Sequence[float] = LEVELS) -> Record:
    """All scores with 95% intervals: overall, by class and by size. See docs/trusting-sigma.md.

    A group with fewer than ``MIN_PAIRS`` matches has only its count.
    """
    level = pairs.results.level or 0.9
    head = dict(calibrated=pairs.results.level is not None, coverage_level=level)
    if len(pairs) < MIN_PAIRS:
        return head | dict(matches=len(pairs))
    kinds = dict(model=pairs.stds) | control_stds(labels, pairs)
    shapes = {name: shape_for(pairs, stds) for name, stds in kinds.items()}
    images = len(labels.images)
    weights = np.vstack([np.ones(images), resampled_weights(images, DRAWS)])

    def score(rows: np.ndarray) -> Record:
        if rows.sum() < MIN_PAIRS:
            return dict(matches=int(rows.sum()))
        with np.errstate(invalid='ignore'):  # a sample can hold no image of a rare class
            own = {name: (stds[rows], shapes[name]) for name, stds in kinds.items()}
            return _score_group(pairs[rows], own, weights, levels, level)

    areas = areas_of(pairs.truths)
    categories = pairs.results.category_of
    return dict(
        head | score(np.ones(len(pairs), bool)),
        by_class={labels.class_names[c]: score(categories == c) for c in np.unique(categories)},
        by_size={
            name: score((areas >= low) & (areas < high)) for name, (low, high) in SIZES.items()
        },
    )
