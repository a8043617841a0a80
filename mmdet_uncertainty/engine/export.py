"""ONNX export, by tracing the head's own prediction up to the vote."""

import importlib.util
import io
import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from mmdet.models import BaseDetector
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.models.utils import misc
from mmengine.config import ConfigDict
from torch import Tensor, nn

from ..config_tree import image_steps, type_name
from ..errors import InputError
from ..files import Record, replacing
from ..models import UnitBoxHead
from ..models.suppression import VoteSettings, as_voting, vote_settings
from ..models.variance.dense import DenseVariance
from ..ops.boxes import clip_to_image
from ..ops.maps import pad_to_multiple
from ..progress import say

# A trace follows one path through Python, and that must be the path with candidates on it. So we
# trace with a threshold that everything passes, and write the real one into the graph afterwards.
_PASS_ALL = float(np.float32(-0.123456))
_TRACED_SIZE, _CHECKED_SIZE = (341, 373), (403, 330)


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


class _Candidates(nn.Module):
    """From an ``(H, W, 3)`` 8-bit BGR image to boxes, scores, labels and, if it has them, σ."""

    def __init__(self, model: BaseDetector, divisor: int) -> None:
        super().__init__()
        self.model, self.divisor = model, divisor

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        head, preprocessor = self.model.bbox_head, self.model.data_preprocessor
        size = image.shape[:2]
        x = image.float().permute(2, 0, 1)
        x = x[[2, 1, 0]] if preprocessor._channel_conversion else x
        x = (x - preprocessor.mean) / preprocessor.std if preprocessor._enable_normalize else x
        x = pad_to_multiple(x[None], self.divisor, preprocessor.pad_value)

        cfg = ConfigDict({**head.test_cfg, 'score_thr': _PASS_ALL, 'min_bbox_size': -1})
        cfg.update(decoding='dense', nms=None)
        candidates = head.predict_by_feat(
            *head(self.model.extract_feat(x)),
            batch_img_metas=[dict(img_shape=tuple(size))],
            cfg=cfg,
            with_nms=False,
        )[0]
        fields = [candidates.get(name) for name in ('bboxes', 'scores', 'labels', 'bbox_stds')]
        smallest = head.test_cfg.get('min_bbox_size', -1)
        sides = candidates.bboxes[:, 2:] - candidates.bboxes[:, :2]
        kept = (torch.minimum(*sides.unbind(1)) > smallest).nonzero()[:, 0]
        return tuple(f[kept] if smallest >= 0 else f for f in fields if f is not None)


def _noise(size: tuple[int, int]) -> Tensor:
    return torch.randint(256, (*size, 3), generator=torch.Generator().manual_seed(0)).byte()


def _trace(module: _Candidates, has_stds: bool) -> bytes:
    head, graph, image = module.model.bbox_head, io.BytesIO(), _noise(_TRACED_SIZE)
    names = ['boxes', 'scores', 'labels'] + ['stds'] * has_stds
    axes = {name: {0: 'candidates'} for name in names} | {'image': {0: 'height', 1: 'width'}}
    # Dynamo cannot follow the data-dependent lengths that MMDetection's containers check.
    tracer: Record = dict(dynamo=False) if torch.__version__ >= '2.5' else {}
    coder = getattr(head, 'bbox_coder', None)
    with (
        warnings.catch_warnings(),
        mock.patch.dict(vars(head), bbox_coder=coder and _ClippingCoder(coder)),
        # `min(nms_pre, count)` would be frozen one way; a slice past the end does the same job.
        mock.patch.object(misc, 'min', lambda limit, count: limit, create=True),
    ):
        warnings.simplefilter('ignore')
        torch.onnx.export(
            module, (image,), graph, input_names=['image'], output_names=names,  # type: ignore[arg-type]
            dynamic_axes=axes, opset_version=17, **tracer,
        )  # fmt: skip
    return graph.getvalue()


def _agrees(module: _Candidates, graph: bytes) -> bool:
    """Whether the graph finds torch's candidates at a size that it was not traced at."""
    if importlib.util.find_spec('onnxruntime'):
        import onnxruntime

        session = onnxruntime.InferenceSession(graph, providers=['CPUExecutionProvider'])
    else:  # slow, but there where onnxruntime has no build
        from onnx import reference

        session = reference.ReferenceEvaluator(graph)
    image = _noise(_CHECKED_SIZE)
    outputs = session.run(None, dict(image=image.numpy())), module(image)
    # A frozen shape gives gross errors. Rounding grows with a box, which noise can make huge.
    theirs, ours = (torch.from_numpy(np.column_stack(f) / 100).asinh() for f in outputs)
    nearest = torch.cdist(ours[:: len(ours) // 200 + 1], theirs, p=float('inf')).amin(dim=1)
    # Not all: which of two equal scores makes the cut is open.
    return bool((nearest < 1e-3).float().mean() > 0.8)


def _about(model: BaseDetector, steps: list[ConfigDict]) -> Record:
    """Format 1 of the metadata. ``vote`` has the keywords of ``ops.vote_detections``."""
    pipeline, test_cfg = model.pipeline(), model.bbox_head.test_cfg
    vote, calibration = pipeline.suppression, pipeline.calibration
    if not isinstance(vote, VoteSettings):
        vote = vote_settings(as_voting(test_cfg, vote=False))
    if pipeline.edges:
        say('The file stops before the edge head: its boxes are unrefined, and its σ is raw.')
    if ellipses := test_cfg.get('decoding') == 'ellipse':
        say('ONNX cannot fit ellipses: the file decodes densely, and its σ is raw.')
    return dict(
        format_version=1,
        categories=model.categories,
        pipeline=steps,
        vote=vote.options(vote.voter_thr),
        calibration=vars(calibration) if calibration and not (pipeline.edges or ellipses) else None,
    )


@torch.no_grad()
def export_onnx(model: BaseDetector, path: Path) -> Record:
    """Write a model from ``load_detector``, on the CPU, and return the file's metadata."""
    head = getattr(model, 'bbox_head', None)
    if not isinstance(head, DenseVariance | UnitBoxHead):
        raise InputError(
            f'export serves UnitBox, and dense detectors with KLLoss; this {type(model).__name__} '
            'is neither. Use `predict` or the inferencer.'
        )
    if not importlib.util.find_spec('onnx'):
        raise InputError('export needs one more package: pip install onnx')
    import onnx

    steps = image_steps(model.cfg.test_dataloader)[1:-1]
    about = _about(model, steps)
    has_stds = isinstance(head, DenseVariance) and head.has_stds(about['vote']['vote'])
    # A pipeline that pads does so for a network that cannot take just any size.
    pads = any(type_name(step) == 'Pad' for step in steps)
    module = _Candidates(model, max(model.data_preprocessor.pad_size_divisor, 32 * pads))
    refusal = f'{type(head).__name__} cannot be exported for any image size'
    try:
        graph = _trace(module.eval(), has_stds)
        agrees = _agrees(module, graph)
    except Exception as error:  # the tracer and the runtime have a different one for each op
        raise InputError(f'{refusal}: {str(error)[:300]} Use the inferencer.') from error
    if not agrees:
        raise InputError(f"{refusal}: the file's boxes would differ. Use the inferencer.")

    content = onnx.load_from_string(graph)
    threshold = about['vote'].get('score_thr', head.test_cfg.get('score_thr', 0))
    for node in content.graph.node:
        for stored in (a.t for a in node.attribute if node.op_type == 'Constant' and not a.t.dims):
            value = onnx.numpy_helper.to_array(stored)
            if value == _PASS_ALL:
                stored.CopyFrom(onnx.numpy_helper.from_array(np.array(threshold, value.dtype)))
    onnx.helper.set_model_props(content, dict(mmdet_uncertainty=json.dumps(about, default=str)))
    with replacing(path) as partial:
        partial.write_bytes(content.SerializeToString())
    return about
