"""The whole calibration, from raw results on labelled images: σ, bands, chances and a promise."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from ..datasets.labels import Labels
from ..datasets.results import Results
from ..errors import InputError, check_range
from ..evaluation.matching import MIN_SCORE, pair_up
from ..ops.calibration import Calibration
from .chances import with_chances
from .conformal import fit_calibration, with_bands
from .recall import fit_promise

Labelled = tuple[Labels, Results]


@dataclasses.dataclass(frozen=True)
class Targets:
    """See the options of ``calibrate``."""

    level: float = 0.9
    min_score: float = MIN_SCORE
    recall: float | None = None
    min_size: float = 0

    def __post_init__(self) -> None:
        check_range('--level', self.level, 0.01, 0.9999)
        check_range('--min-score', self.min_score, 0, 1)
        check_range('--recall', self.recall, 0.01, 0.9999)
        check_range('--min-size', self.min_size, 0, 10_000)
        if self.min_size and not self.recall:
            raise InputError('--min-size limits the promise of --recall. Give both, or neither.')


def rescaled(calibration: Calibration, raw: Results) -> Results:
    """With calibrated σ."""
    stds = raw.stds if raw.stds is not None else np.zeros((0, 4))
    stds = calibration.apply(*map(torch.from_numpy, (raw.boxes, stds, raw.category_of)))[0].numpy()
    return dataclasses.replace(raw, stds=stds)


def _fit(labels: Labels, raw: Results, level: float, targets: Targets, edges: bool) -> Calibration:
    pairs = pair_up(labels, raw, targets.min_score)
    stds, classes = pairs.stds if len(pairs) else np.zeros((0, 4)), pairs.results.category_of
    return fit_calibration(
        pairs.errors, stds, pairs.sides, classes, len(labels.categories), level,
        targets.min_score, edges,
    )  # fmt: skip


def calibrate_results(
    labelled: Labelled, targets: Targets, well_shaped: bool, held_out: Sequence[Labelled] = ()
) -> Calibration:
    """A promise needs ``held_out`` images too. The first part scales σ; all choose the threshold.

    The bands and the chances always come from ``labelled``.
    """
    labels, raw = labelled
    if not targets.recall:
        calibration = _fit(labels, raw, targets.level, targets, well_shaped)
        return with_chances(calibration, labels, rescaled(calibration, raw))
    scale = _fit(*held_out[0], 0.5, targets, well_shaped)
    results = rescaled(scale, raw)
    pairs = pair_up(labels, results, targets.min_score)
    edges = pairs.errors / pairs.stds, pairs.sides, pairs.results.category_of
    calibration = with_chances(with_bands(scale, *edges, targets.level), labels, results)
    *others, own = [
        (part.ignoring_smaller_than(targets.min_size), rescaled(scale, found))
        for part, found in (*held_out, labelled)
    ]
    promise = fit_promise(others, own, targets.recall)
    promise['min_size'] = targets.min_size
    return dataclasses.replace(calibration, promise=promise)
