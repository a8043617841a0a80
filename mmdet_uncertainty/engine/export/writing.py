"""Writes an ONNX file, once it has been seen to give torch's detections."""

import copy
import importlib.util
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from mmdet.models import BaseDetector
from torch import Tensor

from ...config_tree import image_steps
from ...errors import InputError
from ...files import Record, replacing
from ...models.box_stage import box_stage
from ...models.suppression import VoteSettings
from ...progress import say
from ..inference import Inference
from . import graph
from .resizing import check_steps
from .whole import OUTPUTS, Exported

if TYPE_CHECKING:
    import onnx

_TRACED_SIZE, _CHECKED_SIZE = (341, 373), (403, 330)


def _noise(size: tuple[int, int]) -> Tensor:
    return torch.randint(256, (*size, 3), generator=torch.Generator().manual_seed(0)).byte()


def _runner(content: bytes) -> Callable[[np.ndarray], Sequence[np.ndarray]]:
    if importlib.util.find_spec('onnxruntime'):
        import onnxruntime

        session = onnxruntime.InferenceSession(content, providers=['CPUExecutionProvider'])
    else:  # slow, but there where onnxruntime has no build
        from onnx import reference

        session = reference.ReferenceEvaluator(content)
    return lambda image: session.run(None, dict(image=image))


def _agree(ours: Sequence[np.ndarray | Tensor], theirs: Sequence[np.ndarray], share: float) -> bool:
    """Whether ``share`` of either's rows are among the other's. Of equal scores, any may win."""
    # In half pixels, or hundredths of a score. Rounding grows with a box, which noise makes huge.
    columns = ([f * (1 if f.ndim > 1 else 50) for f in fields] for fields in (ours, theirs))
    a, b = (torch.from_numpy(np.nan_to_num(np.column_stack(c)) / 500).asinh() for c in columns)
    strays = 0
    for rows, among in ((a, b), (b, a)):
        step = len(rows) // 200 + 1
        near = (torch.cdist(rows[::step], among, p=np.inf) <= 1e-3).any(dim=1)
        strays += step * int((~near).sum())
    return strays <= (1 - share) * (len(a) + len(b))


def _about(module: Exported) -> Record:
    """The metadata. In format 1, ``vote`` has the keywords of ``ops.vote_detections``."""
    vote, calibration = module.pipeline.suppression, module.pipeline.calibration
    about = dict(
        categories=module.model.categories, calibration=calibration and calibration.summary()
    )
    if not module.candidates:
        return dict(format_version=2, **about)
    if module.pipeline.edges:
        say('The file stops before the edge head: its boxes are unrefined, and its σ is raw.')
        about['calibration'] = None
    options = vote.options(vote.voter_thr) if isinstance(vote, VoteSettings) else None
    return dict(format_version=1, **about, pipeline=module.steps, vote=options)


def fits_ellipses(model: BaseDetector) -> bool:
    """ONNX cannot, so such a model's file gives other boxes than ``predict``."""
    return (getattr(box_stage(model), 'test_cfg', None) or {}).get('decoding') == 'ellipse'


def _decoding_densely(model: BaseDetector) -> BaseDetector:
    if not fits_ellipses(model):
        return model
    say('ONNX cannot fit ellipses: the file decodes densely, and its σ is raw.')
    model = copy.deepcopy(model)
    model.bbox_head.test_cfg.decoding, model.calibration = 'dense', None
    return model


def _checked_graph(module: Exported, photos: Sequence[np.ndarray]) -> 'onnx.ModelProto | None':
    """Noise of another size shows a frozen shape, and photos any departure from ``predict``."""
    noise = _noise(_CHECKED_SIZE)
    expected = module(noise)
    rows = 'candidates' if module.candidates else 'detections'
    axes = {name: {0: rows} for name in module.names} | {'image': {0: 'height', 1: 'width'}}
    content = graph.traced(module, dict(image=_noise(_TRACED_SIZE)), module.names, axes)
    graph.fill_in_loops(content)
    if not _agree(expected, _runner(content.SerializeToString())(noise.numpy()), 0.8):
        return None
    if isinstance(vote := module.pipeline.suppression, VoteSettings):
        least = vote.voter_thr if module.candidates else vote.candidate_thr
        graph.set_threshold(content, graph.PASS_ALL, least)
    graph.set_threshold(content, graph.FEW, np.inf)
    if edges := module.pipeline.edges:
        graph.set_threshold(content, graph.LOOK_AT_ALL, edges.score_thr)
    if module.candidates:
        return content
    run, inference = _runner(content.SerializeToString()), Inference(module.model)
    for photo in (*photos, noise.numpy()):
        found = inference.sample(photo).pred_instances
        share = 0.8 if photo.shape[:2] == _CHECKED_SIZE else 0.95
        if not _agree([found.get(name) for name in OUTPUTS if name in found], run(photo), share):
            return None
    return content


@torch.no_grad()
def export_onnx(
    model: BaseDetector, path: Path, candidates: bool = False, photos: Sequence[np.ndarray] = ()
) -> Record:
    """Write a model from ``load_detector``, on the CPU, and return the file's metadata."""
    module = Exported(_decoding_densely(model), candidates)
    if not candidates:
        check_steps(image_steps(model.cfg.test_dataloader)[0], module.steps)
    if not importlib.util.find_spec('onnx'):
        raise InputError('export needs one more package: pip install onnx')
    import onnx

    refusal = f'This {type(model).__name__} cannot be exported for any image size'
    try:
        content = _checked_graph(module, photos)
    except InputError:
        raise
    except Exception as error:  # the tracer and the runtime have a different one for each op
        raise InputError(f'{refusal}: {str(error)[:300]} Use `predict` or `Predictor`.') from error
    if content is None:
        raise InputError(f"{refusal}: the file's boxes would differ. Use `predict` or `Predictor`.")
    about = _about(module)
    onnx.helper.set_model_props(content, dict(mmdet_uncertainty=json.dumps(about, default=str)))
    with replacing(path) as partial:
        partial.write_bytes(content.SerializeToString())
    return about
