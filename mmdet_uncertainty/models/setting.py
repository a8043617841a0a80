"""All that a detector's errors depend on, besides its weights. A calibration is tied to it."""

import functools
import json
import re
from collections.abc import Iterator, Sequence

import numpy as np
from mmdet.models import BaseDetector
from mmdet.registry import TRANSFORMS
from mmdet.structures import DetDataSample
from mmengine.config import Config, ConfigDict
from mmengine.logging import MessageHub

from ..config_tree import image_steps, type_name
from ..errors import InputError
from ..ops.calibration import Calibration, Promise
from .box_stage import box_stage, variance_head
from .suppression import as_voting, names_vote, vote_settings

CURE = 'Run `mmdet-uncertainty calibrate` again, or `calibrate --remove` for raw σ.'
# Keys that act only in training, on masks, or on how many of the boxes are returned.
_NO_EFFECT = re.compile(
    r'_scope_|(init|train|test|norm)_cfg|pretrained|loss_.*|(frozen|freeze|drop).*|norm_eval'
    r'|with_cp|batch_augments|backend_args|file_client_args|mask_.*'
)
_RETURNED = ('nms', 'score_thr', 'max_per_img')
# A checkpoint must not be able to name just any code to run.
_RESIZES = ('CappedZoom', 'FixScaleResize', 'FixShapeResize', 'Resize', 'ResizeShortestEdge')


def _flat(path: str, value: object) -> Iterator[tuple[str, object]]:
    """Each value under its dotted key, as JSON stores it."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        for key, child in value.items():
            if not _NO_EFFECT.fullmatch(str(key)) and child is not None:
                yield from _flat(f'{path}.{key}', type_name(value) if key == 'type' else child)
    else:
        yield path, json.loads(json.dumps(value, default=str))


def selection_of(detector: BaseDetector, voter_thr: float | None = None) -> dict[str, object]:
    """How the detector picks and moves its boxes just now, in one spelling for all forms."""
    test_cfg, head = getattr(box_stage(detector), 'test_cfg', None) or {}, variance_head(detector)
    voting, own = names_vote(test_cfg.get('nms')), vote_settings(as_voting(test_cfg))
    names = ['method', 'sigma' if own.method == 'gaussian' else 'iou_threshold', 'sigma_t']
    names += ['weight_by_score', 'spread_weight', 'class_agnostic']
    floor, usual = own.min_score or 0, own.score_thr if voter_thr is None else voter_thr
    edges = detector.edges()
    proposals = getattr(getattr(detector, 'rpn_head', None), 'test_cfg', None) or {}
    return {
        **{name: getattr(own, name) for name in names},
        'voting': voting and own.vote,
        'min_score': floor if voting and floor > usual else None,
        'objective': head and head.loss_bbox.objective,
        'edge_head': edges and dict(moves=bool(edges.moves), score_thr=edges.score_thr),
        **dict(_flat('test_cfg', {k: v for k, v in test_cfg.items() if k not in _RETURNED})),
        **dict(_flat('test_cfg.rpn', proposals)),
    }


def returned_by(detector: BaseDetector) -> dict[str, float]:
    """The score from which the detector returns boxes, and how many at most; -1 for all."""
    test_cfg = getattr(box_stage(detector), 'test_cfg', None) or {}
    own = vote_settings(as_voting(test_cfg))
    return dict(score_thr=own.score_thr, max_per_img=own.max_num)


def _check_promise(detector: BaseDetector, promise: Promise) -> None:
    """It counts on every detection from its threshold on."""
    then, now = promise['returned'], returned_by(detector)
    highest = max(then['score_thr'], promise['score_thr'])
    most, allowed = (
        each['max_per_img'] if each['max_per_img'] > 0 else np.inf for each in (then, now)
    )
    for holds, key, limit in (
        (now['score_thr'] <= highest, 'score_thr', f'{highest} or less'),
        (allowed >= most, 'max_per_img', f'{most} or more'),
    ):
        if not holds:
            raise InputError(
                f"The checkpoint's promise of recall needs a {key} of {limit}, not {now[key]}. "
                'Restore that, or run `mmdet-uncertainty calibrate` again.'
            )


def network_of(model: ConfigDict, dataloader: ConfigDict) -> dict[str, object]:
    """The network's config, and what is done to an image on its way there."""
    load, *steps, _ = image_steps(dataloader)
    model = model['detector'] if isinstance(model.get('detector'), dict) else model  # a tracker's
    model = {**model, 'type': model.get('detector', model['type']), 'detector': None}
    loading = {key: value for key, value in load.items() if key != 'type'}
    return dict([*_flat('model', model), *_flat('test_pipeline', [loading, *steps])])


def resize_of(dataloader: ConfigDict) -> dict[str, object] | None:
    """The one step that sets the images' scale, if it is of a usual kind."""
    steps = [step for step in image_steps(dataloader) if type_name(step) in _RESIZES]
    return {k[1:]: value for k, value in _flat('', steps[0])} if len(steps) == 1 else None


@functools.lru_cache(1)
def _runner_config(text: str) -> Config:
    return Config.fromstring(text, '.py')


def _network_in_use(detector: BaseDetector) -> dict[str, object] | None:
    """From the config that ``init_detector`` leaves on a model, or that of the Runner at work."""
    hub = MessageHub.get_current_instance()
    cfg, stage = getattr(detector, 'cfg', None), 'test'
    if cfg is None and (stage := hub.get_info('loop_stage')) in ('val', 'test'):
        cfg = _runner_config(hub.get_info('cfg'))
    if cfg is None or not (cfg.get('model') and cfg.get(f'{stage}_dataloader')):
        return None
    return network_of(cfg.model, cfg[f'{stage}_dataloader'])


def check_setting(detector: BaseDetector, calibration: Calibration) -> None:
    """Refuse a calibration that was fitted for something else. It is checked on what it holds."""
    selection, network = selection_of(detector, calibration.voter_thr), _network_in_use(detector)
    if calibration.promise:
        _check_promise(detector, calibration.promise)
    if calibration.network is None:
        selection = {key: selection.get(key) for key in (*calibration.vote, 'edge_head')}
    for then, now in ((calibration.vote, selection), (calibration.network, network)):
        if not (then and now):
            continue
        for key in sorted(then | now):
            if then.get(key) != now.get(key):
                change = f'{key} {then.get(key)!r}, not {now.get(key)!r}'
                raise InputError(f"The checkpoint's calibration is for {change}. {CURE}")


@functools.lru_cache(4096)
def _scale_under(resize: str, height: int, width: int) -> tuple[float, float]:
    step = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(resize).items()}
    transform = TRANSFORMS.build(step | dict(type=f'mmdet.{step["type"]}'))
    return transform(dict(img=np.zeros((height, width, 3), np.uint8)))['scale_factor']


def check_scale(samples: Sequence[DetDataSample], calibration: Calibration) -> None:
    """A caller can also resize images by a pipeline that stands in no config."""
    if not (calibration.resize and calibration.resize.get('type') in _RESIZES):
        return
    for sample in samples:
        fitted = _scale_under(json.dumps(calibration.resize), *sample.ori_shape[:2])
        given = sample.get('scale_factor', (1, 1))
        if not np.allclose(given, fitted, rtol=0.02):
            change = f'this image at a scale of {fitted[0]:.3g}, not {given[0]:.3g}'
            raise InputError(f"The checkpoint's calibration is for {change}. {CURE}")
