"""Which objects lie wholly inside a cover of their class, and whether that is as promised."""

import numpy as np

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..files import Record
from .average_precision import SIZES, resampled_weights
from .matching import areas_of, by_group
from .scores import DRAWS, with_interval

_OUTWARD = np.array([-1, -1, 1, 1])


def margins_needed(
    labels: Labels, results: Results, units: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """``(G, T)``: by how many ``(N, 4)`` units a detection must grow to hold each label.

    It is the best detection of the label's class that reaches each threshold; infinite if none.
    """
    needed, classes = np.full((len(labels.boxes), len(thresholds)), np.inf), len(labels.categories)
    groups = (part.image_of * classes + part.category_of for part in (labels, results))
    for objects, rows in by_group(*groups):
        rows = rows[np.argsort(-results.scores[rows])]
        gaps = (labels.boxes[objects, None] - results.boxes[rows]) * _OUTWARD / units[rows]
        best = np.minimum.accumulate(gaps.max(axis=2), axis=1)
        counts = np.searchsorted(-results.scores[rows], -thresholds, 'right')
        needed[objects] = np.where(counts > 0, best[:, counts - 1], np.inf)
    return needed


def score_covers(labels: Labels, results: Results) -> Record:
    """The mean share of an image's objects that are covered, also by class and by size."""
    labels = labels.ignoring_smaller_than(results.recall_min_size)
    cover = results.cover if results.cover is not None else np.full_like(results.boxes, np.nan)
    counted = ~np.isnan(cover[:, 0]) & labels.listed[results.category_of]
    found, cover = results[counted], cover[counted]
    grown = Results(found.image_of, found.category_of, found.scores, cover)
    covered = margins_needed(labels, grown, np.ones_like(cover), np.array([-np.inf]))[:, 0] <= 1e-9
    images = len(labels.images)
    weights = np.vstack([np.ones(images), resampled_weights(images, DRAWS)])

    def score(rows: np.ndarray) -> Record:
        rows = rows & ~labels.crowd
        if not rows.any():
            return dict(objects=0)
        counts, hits = (np.bincount(labels.image_of, w, images) for w in (rows, rows & covered))
        with np.errstate(invalid='ignore'):  # a sample can hold no image of a rare class
            means = weights @ (hits / counts.clip(min=1)) / (weights @ (counts > 0))
        return dict(objects=int(rows.sum()), recall=with_interval(means))

    figures, areas = score(~labels.crowd), areas_of(labels.boxes)
    growth = areas_of(cover) / areas_of(found.boxes).clip(min=1e-6)
    return dict(
        figures,
        recall_level=results.recall_level,
        min_size=results.recall_min_size,
        covers_per_object=len(cover) / max(figures['objects'], 1),
        median_growth=float(np.median(growth)) if len(cover) else None,
        by_class={
            labels.class_names[c]: score(labels.category_of == c)
            for c in np.unique(labels.category_of)
        },
        by_size={n: score((areas >= low) & (areas < high)) for n, (low, high) in SIZES.items()},
    )
