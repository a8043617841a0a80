"""Fits what comes after training, on images that the model has not seen: σ's spread and scale."""

import dataclasses
from collections.abc import Sequence

from mmdet.models import BaseDetector
from torch import Tensor

from ..calibration import Targets, calibrate_results, nll_after_rescaling
from ..datasets.labels import Labels
from ..errors import InputError
from ..evaluation.matching import pair_up
from ..models.detector import CALIBRATION_KEY, DetectorWithStds
from ..models.pipeline import Batch, Pipeline
from ..models.setting import network_of, resize_of, returned_by, selection_of
from ..models.suppression import VoteSettings
from ..ops.calibration import Calibration, fingerprint
from .inference import Inference, as_results

_SPREAD_WEIGHTS = (0.0, 1.0, 2.0)
_MIN_MATCHES = 30


def candidates_of(model: BaseDetector, labels: Labels) -> Batch:
    """Each image's candidates, with raw σ, before any suppression."""
    return [c.cpu() for c in Inference(model).each_image(labels, 'Predicting', Pipeline())]


def tune_spread(settings: VoteSettings, labels: Labels, candidates: Batch) -> VoteSettings:
    """``settings`` with the ``spread_weight`` under which calibrated σ is most likely."""
    costs = {}
    for weight in _SPREAD_WEIGHTS:
        choice = dataclasses.replace(settings, spread_weight=weight)
        pairs = pair_up(labels, as_results(labels, Pipeline(choice)(candidates)))
        if len(pairs) < _MIN_MATCHES:
            return settings
        costs[choice] = nll_after_rescaling(pairs.errors, pairs.stds, pairs.sides)
    return min(costs, key=costs.__getitem__)


def require_stds(model: BaseDetector) -> None:
    if not (isinstance(model, DetectorWithStds) and model.has_stds()):
        raise InputError('This model has no trained σ. Give it one with `fit --retrofit`.')


def calibrate_model(
    model: BaseDetector,
    weights: dict[str, Tensor],
    labels: Labels,
    targets: Targets,
    held_out: Sequence[Labels] = (),
) -> Calibration:
    """Fit after all other stages, and store the result in ``model`` and in its ``weights``.

    A promise of recall needs ``held_out`` too; see ``calibrate_results``.
    """
    require_stds(model)
    inference, loader = Inference(model), model.cfg.test_dataloader
    own, *others = [
        (part, as_results(part, inference.each_image(part, 'Calibrating')))
        for part in (labels, *held_out)
    ]
    fitted = calibrate_results(own, targets, bool(model.edges()), others)
    if fitted.promise:
        fitted.promise['returned'] = returned_by(model)
    fitted = dataclasses.replace(
        fitted,
        vote=selection_of(model),
        weights=fingerprint(weights),
        network=network_of(model.cfg.model, loader),
        resize=resize_of(loader),
        voter_thr=getattr(model.suppression(), 'voter_thr', None),
    )
    weights[CALIBRATION_KEY] = fitted.to_tensor()
    model.calibration = Calibration.from_tensor(weights[CALIBRATION_KEY])
    return fitted
