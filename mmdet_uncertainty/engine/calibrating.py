"""Calibrates a loaded detector on labelled images."""

import dataclasses
from typing import Any

import numpy as np

from ..calibration import fit_calibration
from ..datasets.folder import LabelledImages
from ..errors import InputError
from ..evaluation.matching import pair_up
from ..models.variance import (
    CALIBRATION_KEY,
    DetectorWithStds,
    final_head,
    suppression_of,
    voting_owners,
)
from ..ops.calibration import Calibration, fingerprint
from .predicting import Predictor, as_detections


def require_stds(model: Any) -> None:
    head = final_head(voting_owners(model)[0])
    if not (isinstance(model, DetectorWithStds) and head.has_stds(voting=False)):
        raise InputError('This model has no trained σ. Give it one with `fit --retrofit`.')


def calibrate(
    model: Any, weights: dict[str, Any], data: LabelledImages, level: float, min_score: float
) -> Calibration:
    """Fit after the vote, and store the result in ``model`` and in its state dict ``weights``."""
    require_stds(model)
    with model.raw_stds():
        found = as_detections(data, Predictor(model).each_image(data))
    pairs = pair_up(data.labels, found, min_score)
    stds = pairs.stds if len(pairs) else np.zeros((0, 4))
    edges = pairs.errors, stds, pairs.sides, pairs.found.category_of
    fitted = fit_calibration(*edges, len(model.categories), level, min_score)
    fitted = dataclasses.replace(fitted, vote=suppression_of(model), weights=fingerprint(weights))
    weights[CALIBRATION_KEY] = fitted.to_tensor()
    model.load_state_dict(weights, strict=False)
    return fitted
