"""What an ONNX file computes, as a torch module."""

import dataclasses
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from mmdet.models import BaseDetector, YOLOXHead
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import image_steps, type_name
from ...models.box_stage import box_stage
from ...models.detector import DetectorWithStds
from ...models.edges import View, watching
from ...models.pipeline import Pipeline
from ...models.suppression import VoteSettings, as_voting, vote_settings
from ...ops.maps import pad_to_multiple, shape_of
from .candidates import family_of, larger_than
from .graph import FEW, LOOK_AT_ALL, PASS_ALL
from .resizing import prepared

OUTPUTS = dict(
    bboxes='boxes', scores='scores', labels='labels', bbox_stds='stds', inner_bboxes='inner_boxes',
    outer_bboxes='outer_boxes', probabilities='probabilities', cover_bboxes='cover_boxes',
)  # fmt: skip


def pipeline_of(model: BaseDetector) -> Pipeline:
    """The model's own, with a stock NMS as a vote that moves nothing."""
    pipeline = model.pipeline() if isinstance(model, DetectorWithStds) else Pipeline()
    stage = box_stage(model)
    test_cfg = dict(getattr(stage, 'test_cfg', None) or {})
    if test_cfg.get('nms') and not isinstance(pipeline.suppression, VoteSettings):
        test_cfg |= dict(max_per_img=-1) if isinstance(stage, YOLOXHead) else {}  # it ignores that
        return dataclasses.replace(
            pipeline, suppression=vote_settings(as_voting(test_cfg, vote=False))
        )
    return pipeline


def _with_spare(found: InstanceData) -> InstanceData:
    """One more, first, which the edge head looks at. ONNX cannot reshape an empty tensor."""
    spare = InstanceData(**{k: v.new_ones(1, *v.shape[1:]) for k, v in found.items()})
    spare.labels = spare.labels * 0
    return InstanceData.cat([spare, found])


class Exported(nn.Module):
    """From an ``(H, W, 3)`` 8-bit BGR image to those of ``OUTPUTS`` that the model has.

    With ``candidates``, the image is resized already, and it stops before the vote.
    """

    def __init__(self, model: BaseDetector, candidates: bool) -> None:
        super().__init__()
        self.model, self.candidates, self._family = model, candidates, family_of(model)
        self.pipeline, self.names = pipeline_of(model), list[str]()
        self.steps = image_steps(model.cfg.test_dataloader)[1:-1]

    def _normalised(self, image: Tensor) -> Tensor:
        own, x = self.model.data_preprocessor, image.float().permute(2, 0, 1)
        x = x[[2, 1, 0]] if own._channel_conversion else x
        x = (x - own.mean) / own.std if own._enable_normalize else x
        # A pipeline that pads does so for a network that cannot take just any size.
        pads = self.candidates and any(type_name(step) == 'Pad' for step in self.steps)
        return pad_to_multiple(x[None], max(own.pad_size_divisor, 32 * pads), own.pad_value)

    def _finished(self, found: InstanceData, view: View) -> InstanceData:
        if getattr(self.pipeline.suppression, 'max_num', 0) < 0:
            count: Any = shape_of(found.scores)[0]
            found = found[(torch.arange(count) * 7919 % count).float().lt(FEW).nonzero()[:, 0]]
        if not (has_stds := 'bbox_stds' in found):
            found.bbox_stds = torch.ones_like(found.bboxes)
        found = self.pipeline.select([found])[0]
        if not has_stds:
            del found.bbox_stds
        with mock.patch.dict(vars(self.pipeline.edges or self), score_thr=LOOK_AT_ALL):
            return self.pipeline.finish([_with_spare(found)], [view])[0][1:]

    def forward(self, given: Tensor) -> Sequence[Tensor]:
        image, scale = prepared(given, [] if self.candidates else self.steps)
        edges, meta = self.pipeline.edges, dict(img_shape=tuple(image.shape[:2]))
        with watching(self.model.backbone, edges.sources if edges else ()) as maps:
            found = self._family(self.model, self._normalised(image), meta, PASS_ALL)
        found = InstanceData(**{name: found.get(name) for name in OUTPUTS if name in found})
        for name in {'bboxes', 'bbox_stds'}.intersection(found.keys()):
            found[name] = found.get(name) / scale
        test_cfg = getattr(getattr(self.model, 'bbox_head', None), 'test_cfg', None) or {}
        found = larger_than(found, test_cfg.get('min_bbox_size', -1))
        if not self.candidates:
            limits = shape_of(given)[[1, 0, 1, 0]] * scale
            found = self._finished(found, View([m[0] for m in maps], scale, limits, torch.zeros(4)))
        self.names = [OUTPUTS[name] for name in OUTPUTS if name in found]
        return [found.get(name) for name in OUTPUTS if name in found]
