"""Runs a model on val once, and says what each stage of its pipeline earns there."""

import copy
import dataclasses

from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample

from ..config_tree import type_name
from ..datasets.labels import Labels
from ..evaluation.average_precision import AveragePrecision
from ..files import Record
from ..models.box_stage import box_stage
from ..models.pipeline import Batch, Pipeline, Trace
from ..models.suppression import VoteSettings, as_soft_nms
from ..progress import track
from .inference import Inference, as_records, as_results, boxes_only

Comparison = dict[str, dict[str, float | None]]


def _with_stock_soft_nms(model: BaseDetector, labels: Labels) -> Batch:
    """A head with no variance gives no candidates, so this takes a pass of its own."""
    other = copy.deepcopy(model)
    test_cfg = box_stage(other).test_cfg  # type: ignore[union-attr]
    test_cfg['nms'] = as_soft_nms(test_cfg)
    other.calibration = None
    inference = Inference(other)
    batch = inference.each_image(labels, 'Trying soft-NMS', Pipeline(other.suppression()))
    return [boxes_only(detections) for detections in batch]


def compare_stages(model: BaseDetector, labels: Labels) -> tuple[list[Record], Comparison]:
    """The model's results, and AP after each stage. The last row is the model's own."""
    inference, pipeline, count = Inference(model), model.pipeline(), len(labels.images)

    def traced(index: int) -> tuple[int, DetDataSample, Trace]:
        watched = dataclasses.replace(pipeline, trace=(trace := Trace()))
        return index, inference.sample(labels.path(index), watched), trace

    records, candidates, selected, final = [], [], [], []
    for index, sample, trace in track(inference.map(traced, range(count)), 'Evaluating', count):
        image = dataclasses.replace(labels, images=labels.images[index : index + 1])
        records += as_records(image, [sample.pred_instances])
        for own in trace.candidates if 'masks' in sample.pred_instances else ():
            scale = own.bboxes.new_tensor(sample.scale_factor).repeat(2)  # such models rescale late
            own.bboxes, own.bbox_stds = own.bboxes / scale, own.bbox_stds / scale
        selected.append(boxes_only(trace.selected[0]))
        final.append(boxes_only(sample.pred_instances))
        candidates.append(trace.candidates.pop().cpu() if trace.candidates else selected[-1])

    test_cfg, rows = getattr(box_stage(model), 'test_cfg', None) or {}, dict[str, Batch]()
    last = 'the detector'
    if isinstance(own := pipeline.suppression, VoteSettings):
        plain = dataclasses.replace(own, vote=False)
        soft = 'gaussian' if own.method == 'hard' else own.method
        rows['NMS'] = Pipeline(dataclasses.replace(plain, method='hard'))(candidates)
        rows['soft-NMS'] = Pipeline(dataclasses.replace(plain, method=soft))(candidates)
        last = f'{"NMS" if own.method == "hard" else "soft-NMS"}{" and voting" * own.vote}'
    elif type_name(test_cfg.get('nms') or {}) == 'nms':
        rows['soft-NMS'], last = _with_stock_soft_nms(model, labels), 'NMS'
    rows.pop(last, None)
    rows[last] = selected
    if pipeline.edges:
        rows[f'{last}, then the edge head'] = final
    scored = {name: AveragePrecision(labels, as_results(labels, b)) for name, b in rows.items()}
    return records, {name: precision.summary() for name, precision in scored.items()}
