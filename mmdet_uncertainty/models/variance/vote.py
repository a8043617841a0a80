"""``VarVotingNMS`` as a ``test_cfg`` NMS type: its settings, and the vote on candidates."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mmdet.models import BaseDetector, BaseRoIHead
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import nn

from ... import ops
from ...errors import InputError, reject_unknown
from ...ops.voting import check_vote_settings
from ...ops.voting_terms import NO_VOTE
from .head import VarianceHead

NMS_TYPE = 'VarVotingNMS'
# The replaced NMS's keys that have no meaning here.
_LEFTOVER_KEYS = ('type', 'split_thr', 'offset', '_scope_')
_ALIASES = dict(iou_thr='iou_threshold', score_threshold='min_score')


@dataclasses.dataclass(frozen=True)
class VoteSettings:
    """The options of ``VarVotingNMS``. See :func:`ops.vote_detections` for their meaning."""

    method: str = 'gaussian'
    iou_threshold: float = 0.5
    sigma: float = 0.5
    sigma_t: float = 0.02
    min_score: float = 0.0
    max_num: int = -1
    weight_by_score: bool = False
    spread_weight: float = 1.0
    class_agnostic: bool = False

    def __post_init__(self) -> None:
        if not self.spread_weight >= 0:
            raise InputError(f'spread_weight is {self.spread_weight}; it must be 0 or more.')
        check_vote_settings(
            self.method, self.iou_threshold, self.sigma, self.sigma_t, self.min_score
        )

    @staticmethod
    def is_named_by(cfg: Mapping[str, Any]) -> bool:
        """Whether an NMS's or a hook's config has our type, by name or as the class."""
        named = cfg.get('type')
        return str(getattr(named, '__name__', named)).removeprefix('mmdet.') == NMS_TYPE

    @classmethod
    def from_test_cfg(cls, test_cfg: Mapping[str, Any] | None) -> 'VoteSettings | None':
        """The vote that a head's ``test_cfg`` asks for, or ``None``."""
        nms = (test_cfg or {}).get('nms') or {}
        if test_cfg is None or not cls.is_named_by(nms):
            return None
        options = {_ALIASES.get(k, k): v for k, v in nms.items() if k not in _LEFTOVER_KEYS}
        reject_unknown(NMS_TYPE, options, (field.name for field in dataclasses.fields(cls)))
        options.setdefault('min_score', test_cfg.get('score_thr', 0.0))
        if options.get('method') == 'naive':  # mmcv's soft-NMS calls hard NMS that
            options['method'] = 'hard'
        limits = [n for n in (options.get('max_num'), test_cfg.get('max_per_img')) if n and n > 0]
        options['max_num'] = min(limits, default=-1)
        return cls(**options)

    def vote(self, batch: Sequence[InstanceData]) -> list[InstanceData]:
        """Suppress and vote on each image's ``bboxes``, ``scores``, ``labels``, ``bbox_stds``."""
        images = [(found.bboxes, found.scores, found.bbox_stds, found.labels) for found in batch]
        results = []
        for found, (*voted, keep) in zip(batch, ops.vote_detections(images, **vars(self))):
            picked = found[keep]
            picked.bboxes, picked.scores, picked.bbox_stds = voted
            results.append(picked)
        return results


def final_head(owner: nn.Module) -> Any:
    """The head whose boxes ``owner``, a dense head or an RoI head, returns."""
    head = getattr(owner, 'bbox_head', None) if isinstance(owner, BaseRoIHead) else owner
    return head[-1] if isinstance(head, nn.ModuleList) else head


def check_voting(owner: nn.Module) -> None:
    """Raise if a part of a detector is set to vote and cannot."""
    test_cfg = getattr(owner, 'test_cfg', None)
    if not isinstance(test_cfg, Mapping) or VoteSettings.from_test_cfg(test_cfg) is None:
        return
    head = final_head(owner)
    if not isinstance(head, VarianceHead):
        raise InputError(
            f'{NMS_TYPE} needs a variance to vote by, and {type(head).__name__} has none. Set '
            "loss_bbox=dict(type='KLLoss') in the head that gives the final boxes, and train it."
        )
    if not head.has_nms:
        raise InputError(f'{type(head).__name__} has no NMS to vote in. Remove {NMS_TYPE}.')


def voting_owners(model: nn.Module) -> list[Any]:
    """The parts of ``model`` whose ``test_cfg`` governs the final boxes; one per detector."""
    detectors = [module for module in model.modules() if isinstance(module, BaseDetector)]
    parts = (getattr(d, 'roi_head', getattr(d, 'bbox_head', None)) for d in detectors)
    return [part for part in parts if part is not None]


def as_voting(test_cfg: Mapping[str, Any] | None, **options: Any) -> ConfigDict:
    """A copy of ``test_cfg`` that votes, with its own suppression unless ``options`` change it."""
    voting = ConfigDict(test_cfg or {})
    nms = dict(voting.get('nms') or {})
    nms = {_ALIASES.get(key, key): value for key, value in nms.items()}
    if nms.get('type') == 'soft_nms':
        nms = dict(method='linear', iou_threshold=0.3, min_score=1e-3) | nms  # mmcv's defaults
    elif VoteSettings.from_test_cfg(voting) is None and options.get('method', 'hard') == 'hard':
        nms = dict(method='hard', min_score=0.0) | nms
    voting['nms'] = nms | options | dict(type=NMS_TYPE)
    return voting


def switch_voting_on(model: nn.Module, **options: Any) -> None:
    """Make ``model`` vote, with its config's own suppression unless ``options`` say otherwise."""
    owners = voting_owners(model)
    if not owners:
        raise InputError(f'{NMS_TYPE} found no box head in {type(model).__name__}. Remove it.')
    for owner in owners:
        owner.test_cfg = as_voting(owner.test_cfg, **options)
        check_voting(owner)


def suppression_of(detector: nn.Module) -> dict[str, Any]:
    """The settings that decide where a detector's boxes end up, in one spelling for all forms."""
    test_cfg = voting_owners(detector)[0].test_cfg
    settings = dict(vars(VoteSettings.from_test_cfg(as_voting(test_cfg))))
    # These only cut off the boxes that score lowest.
    del settings['max_num'], settings['min_score']
    del settings['iou_threshold' if settings['method'] == 'gaussian' else 'sigma']
    return dict(settings, voting=VoteSettings.from_test_cfg(test_cfg) is not None)


@contextlib.contextmanager
def all_candidates(detector: nn.Module, limit: int = -1) -> Iterator[None]:
    """For a while, ``detector`` predicts its candidates, unsuppressed and unmoved, and no masks."""
    owner = voting_owners(detector)[0]
    saved = {
        name: getattr(owner, name) for name in ('test_cfg', 'mask_head') if hasattr(owner, name)
    }
    if final_head(owner).has_nms:
        untouched = dict(
            method='hard', iou_threshold=1.0, sigma_t=NO_VOTE, min_score=0.0, spread_weight=0
        )
        changes = dict(nms=dict(untouched, type=NMS_TYPE), max_per_img=limit)
        owner.test_cfg = ConfigDict({**owner.test_cfg, **changes})
    if 'mask_head' in saved:
        owner.mask_head = None
    try:
        yield
    finally:
        for name, value in saved.items():
            setattr(owner, name, value)
