"""The one way for a box: candidates → suppress and vote → edge head → calibrate.

It runs inside the model, since ``inference_detector`` runs no hooks. A head calls ``select``,
because masks are predicted for the boxes that it keeps, and the detector then calls ``finish``.
"""

import dataclasses
from collections.abc import Sequence

from mmengine.structures import InstanceData

from ..ops import Calibration
from .edges import EdgeHead, View
from .suppression import StockNMS, VoteSettings

Batch = list[InstanceData]
"""Each image's ``bboxes`` (xyxy), ``scores``, ``labels`` and ``bbox_stds``."""


@dataclasses.dataclass
class Trace:
    """What passed between the stages in one call, for those who tune and compare them."""

    candidates: Batch = dataclasses.field(default_factory=list)
    selected: Batch = dataclasses.field(default_factory=list)
    views: list[View] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """A stage that is ``None`` is left out."""

    suppression: VoteSettings | StockNMS | None = None
    edges: EdgeHead | None = None
    calibration: Calibration | None = None
    trace: Trace | None = None

    def __call__(self, candidates: Batch, views: Sequence[View] = ()) -> Batch:
        return self.finish(self.select(candidates), views)

    def select(self, candidates: Batch) -> Batch:
        if self.trace:
            self.trace.candidates = candidates
        return self.suppression(candidates) if self.suppression else candidates

    def finish(self, batch: Batch, views: Sequence[View] = ()) -> Batch:
        if self.trace:
            self.trace.selected, self.trace.views = batch, list(views)
        if self.edges:
            batch = [self.edges(*image) for image in zip(batch, views, strict=True)]
        if self.calibration:
            batch = [calibrated(detections, self.calibration) for detections in batch]
        return batch


def calibrated(raw: InstanceData, calibration: Calibration) -> InstanceData:
    detections = raw.clone()
    bands = calibration.apply(raw.bboxes, raw.bbox_stds, raw.labels)
    detections.bbox_stds, detections.inner_bboxes, detections.outer_bboxes = bands
    detections.raw_bbox_stds = raw.bbox_stds
    known = raw.bboxes, raw.scores, detections.bbox_stds
    detections.set_metainfo(dict(coverage_level=calibration.level))
    if calibration.error_shape:
        detections.set_metainfo(dict(error_shape=calibration.error_shape))
    if calibration.chance_weights:
        detections.probabilities = calibration.probabilities(*known, raw.labels)
    if promise := calibration.promise:
        detections.cover_bboxes = calibration.covers(*known)
        detections.set_metainfo(dict(recall_level=promise['recall']))
        if promise['min_size']:
            detections.set_metainfo(dict(recall_min_size=promise['min_size']))
    return detections
