"""Each family's candidates on one image, by its own methods, along a path that a trace can follow.

MMDetection branches on sizes and on whether anything was found, and a trace would keep one branch.
Boxes are xyxy, in the network's pixels.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import torch
import torchvision
from mmcv.ops import RoIAlign
from mmdet import models
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.models.utils import misc
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import Node, type_name
from ...errors import InputError
from ...models.variance import VarianceHead
from ...models.variance.head import std_per_side
from ...ops.boxes import clip_to_image, edge_sides

Family = Callable[[models.BaseDetector, Tensor, Node, float], InstanceData]


class _ClippingCoder:
    """MMDetection's coders clip in place, which a trace cannot follow."""

    def __init__(self, coder: BaseBBoxCoder) -> None:
        self.coder, self.encode_size = coder, coder.encode_size

    def decode(
        self, priors: Tensor, deltas: Tensor, max_shape: Sequence[int] | None = None
    ) -> Tensor:
        boxes = self.coder.decode(priors, deltas)
        clips = getattr(self.coder, 'clip_border', False)
        return clip_to_image(boxes, max_shape) if clips and max_shape is not None else boxes


class _Limit(int):
    """Less than any count. A slice past the end does no harm."""

    def __lt__(self, count: object) -> bool:
        return True


@contextlib.contextmanager
def _traceable(*heads: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(misc, 'min', lambda limit, _: limit, create=True))
        for head in heads:
            if coder := getattr(head, 'bbox_coder', None):
                stack.enter_context(mock.patch.object(head, 'bbox_coder', _ClippingCoder(coder)))
        yield


def larger_than(candidates: InstanceData, smallest: float) -> InstanceData:
    if smallest < 0:
        return candidates
    sides = candidates.bboxes[:, 2:] - candidates.bboxes[:, :2]
    return candidates[(torch.minimum(*sides.unbind(1)) > smallest).nonzero()[:, 0]]


def _has_stds(head: nn.Module) -> bool:
    return isinstance(head, VarianceHead) and head.has_stds(voting=False)


def _dense(model: models.BaseDetector, x: Tensor, meta: Node, score_thr: float) -> InstanceData:
    head = model.bbox_head
    cfg = ConfigDict({**head.test_cfg, 'score_thr': score_thr, 'min_bbox_size': -1})
    cfg.update(decoding='dense', nms=None)
    with _traceable(head):
        outs = head(model.extract_feat(x))
        return head.predict_by_feat(*outs, batch_img_metas=[meta], cfg=cfg, with_nms=False)[0]


def _proposals(rpn: models.RPNHead, maps: Sequence[Tensor], meta: Node) -> Tensor:
    cfg = ConfigDict({**rpn.test_cfg, 'nms_pre': _Limit(rpn.test_cfg.get('nms_pre', -1))})
    scores, deltas = rpn(maps)
    with mock.patch.object(rpn, '_bbox_post_process', lambda results, **_: results):
        found = rpn.predict_by_feat(scores, deltas, batch_img_metas=[meta], cfg=cfg)[0]
    # A trace freezes how many of the stock head's own ids each level has.
    most = int(cfg.nms_pre) if cfg.nms_pre > 0 else None
    rows = (level.reshape(-1, rpn.bbox_coder.encode_size)[:most, 0] for level in deltas)
    found.level_ids = torch.cat([torch.full_like(own, n) for n, own in enumerate(rows)])
    found = larger_than(found, cfg.get('min_bbox_size', -1))
    apart = found.bboxes + found.level_ids[:, None] * (found.bboxes.max() + 1)
    kept = torchvision.ops.nms(apart, found.scores, cfg.nms.iou_threshold)
    return found.bboxes[kept[: cfg.max_per_img]]


def _pooled(extractor: models.SingleRoIExtractor, maps: Sequence[Tensor], rois: Tensor) -> Tensor:
    levels, rows, parts = extractor.map_roi_levels(rois, extractor.num_inputs), [], []
    for level, (layer, features) in enumerate(zip(extractor.roi_layers, maps)):
        rows.append((levels == level).nonzero()[:, 0])
        settings = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
        parts.append(torchvision.ops.roi_align(features, rois[rows[-1]], *settings))
    return torch.cat(parts)[torch.cat(rows).argsort()]


def _two_stage(model: models.BaseDetector, x: Tensor, meta: Node, score_thr: float) -> InstanceData:
    maps, head = model.extract_feat(x), model.roi_head.bbox_head
    with _traceable(model.rpn_head, head):
        rois = nn.functional.pad(_proposals(model.rpn_head, maps, meta), (1, 0))
        outs = head(_pooled(model.roi_head.bbox_roi_extractor, maps, rois))
        decoded = head._predict_by_feat_single(rois, *outs, meta)
    if _has_stds(head):
        return head.candidates(decoded, rois, head.take_features()[0][1], meta, score_thr, False)
    rows, labels = (decoded.scores[:, :-1] > score_thr).nonzero().unbind(1)
    groups = 1 if head.reg_class_agnostic else head.num_classes
    boxes = decoded.bboxes.view(-1, 4)[rows * groups + labels.clamp(max=groups - 1)]
    return InstanceData(bboxes=boxes, scores=decoded.scores[rows, labels], labels=labels)


def _detr(model: models.BaseDetector, x: Tensor, meta: Node, score_thr: float) -> InstanceData:
    sample, head = DetDataSample(), model.bbox_head
    vars(sample).update(meta, batch_input_shape=meta['img_shape'])
    states = model.forward_transformer(model.extract_feat(x), [sample])['hidden_states']
    scores, boxes = head(states[-1:])
    if _has_stds(head):
        found, log_var = head.detections(scores, boxes, [meta])[0]
        found.bbox_stds = std_per_side(log_var) * edge_sides(found.bboxes)
        return found
    found = head._predict_by_feat_single(scores[-1, 0], boxes[-1, 0], meta, False)
    found.bboxes = clip_to_image(found.bboxes, meta['img_shape'])
    return found


def _is_plain_two_stage(model: models.BaseDetector) -> bool:
    stage = model.roi_head
    extractor = getattr(stage, 'bbox_roi_extractor', None)
    return (
        type(stage)._bbox_forward is models.StandardRoIHead._bbox_forward
        and not (stage.with_mask or stage.with_shared_head or hasattr(stage, 'grid_head'))
        and type(extractor) is models.SingleRoIExtractor
        and all(
            type(n) is RoIAlign and n.pool_mode == 'avg'
            for n in stage.bbox_roi_extractor.roi_layers
        )
        and type(getattr(model, 'rpn_head', None)) is models.RPNHead
        and type_name(model.rpn_head.test_cfg.nms) == 'nms'
    )


def family_of(model: models.BaseDetector) -> Family:
    """Raises for a detector that export does not serve."""
    if isinstance(model, models.FasterRCNN) and _is_plain_two_stage(model):
        return _two_stage
    plain = getattr(type(model), 'pre_decoder', None) is models.DETR.pre_decoder
    if plain and model.data_preprocessor.pad_size_divisor == 1:  # padding would need DETR's mask
        return _detr
    if (
        isinstance(model, models.SingleStageDetector)
        and 'Ins' not in type(model.bbox_head).__name__
    ):
        return _dense
    raise InputError(
        f'export serves dense detectors, UnitBox, plain Faster R-CNN and DETR; this '
        f'{type(model).__name__} is none of them. Use `predict` or `Predictor`.'
    )
