"""Chooses the vote's settings from cached candidates, with no further pass through the network."""

import dataclasses
import itertools
from typing import Any

from mmengine.structures import InstanceData

from ..calibration import misfit_after_rescaling
from ..datasets.folder import LabelledImages
from ..evaluation.matching import pair_up
from ..evaluation.precision import AveragePrecision
from ..models.variance import VoteSettings, all_candidates
from .predicting import Predictor, as_detections

_SIGMA_TS = (0.01, 0.02, 0.05, 0.1)
_SPREAD_WEIGHTS = (0.0, 1.0, 2.0)
_MIN_MATCHES = 30


def cache_candidates(model: Any, data: LabelledImages) -> list[InstanceData]:
    """Each image's candidates, with raw σ, before any suppression."""
    with model.raw_stds(), all_candidates(model):
        return [found.cpu() for found in Predictor(model).each_image(data)]


def precision_after(
    settings: VoteSettings, data: LabelledImages, candidates: list[InstanceData]
) -> AveragePrecision:
    return AveragePrecision(data.labels, as_detections(data, settings.vote(candidates)))


def tune_vote(
    settings: VoteSettings,
    data: LabelledImages,
    candidates: list[InstanceData],
    by_score: tuple[bool, ...] = (False, True),
) -> VoteSettings:
    """``settings`` with the ``sigma_t`` and ``weight_by_score`` of the best AP on ``data``."""
    if data.labels.crowd.all():
        return settings
    choices = [settings] + [
        dataclasses.replace(settings, sigma_t=sigma_t, weight_by_score=weighted)
        for sigma_t, weighted in itertools.product(_SIGMA_TS, by_score)
    ]
    return max(choices, key=lambda c: precision_after(c, data, candidates).by_threshold().mean())


def tune_spread(
    settings: VoteSettings, data: LabelledImages, candidates: list[InstanceData]
) -> VoteSettings:
    """``settings`` with the ``spread_weight`` under which calibrated σ is most likely."""
    misfits = {}
    for weight in _SPREAD_WEIGHTS:
        choice = dataclasses.replace(settings, spread_weight=weight)
        pairs = pair_up(data.labels, as_detections(data, choice.vote(candidates)))
        if len(pairs) < _MIN_MATCHES:
            return settings
        misfits[choice] = misfit_after_rescaling(pairs.errors, pairs.stds, pairs.sides)
    return min(misfits, key=misfits.__getitem__)
