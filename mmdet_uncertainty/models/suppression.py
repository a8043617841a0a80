"""The pipeline's first stage, as a head's ``test_cfg`` asks for it: a stock NMS, or the vote."""

import dataclasses
from collections.abc import Sequence

from mmcv.ops import batched_nms
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor

from .. import ops
from ..config_tree import Node, type_name
from ..errors import InputError, reject_unknown
from ..ops.voting import check_vote_settings

NMS_TYPE = 'VarVotingNMS'
# The replaced NMS's keys that have no meaning here.
_LEFTOVER_KEYS = ('type', 'split_thr', 'offset', '_scope_')
_ALIASES = dict(iou_thr='iou_threshold', score_threshold='min_score')


@dataclasses.dataclass(frozen=True)
class StockNMS:
    """mmcv's suppression, exactly as the stock head runs it."""

    nms: Node
    max_num: int
    candidate_thr: float

    def __call__(self, batch: Sequence[InstanceData]) -> list[InstanceData]:
        return [self._suppress(image) if len(image) else image for image in batch]

    def _suppress(self, candidates: InstanceData) -> InstanceData:
        kept, keep = batched_nms(candidates.bboxes, candidates.scores, candidates.labels, self.nms)
        picks = candidates[keep]
        picks.scores = kept[:, -1]
        return picks[: self.max_num] if self.max_num > 0 else picks


@dataclasses.dataclass(frozen=True)
class VoteSettings:
    """The options of ``VarVotingNMS``. See :func:`ops.vote_detections` for their meaning."""

    method: str = 'gaussian'
    iou_threshold: float = 0.5
    sigma: float = 0.5
    sigma_t: float = 0.02
    min_score: float | None = None
    max_num: int = -1
    weight_by_score: bool = False
    spread_weight: float = 1.0
    class_agnostic: bool = False
    vote: bool = True
    score_thr: float = 0.0
    """The head's own."""
    voter_thr: float = 0.0
    """Candidates above it vote. It is ``score_thr``, or what that was at calibration."""

    def __post_init__(self) -> None:
        if not self.spread_weight >= 0:
            raise InputError(f'spread_weight is {self.spread_weight}; it must be 0 or more.')
        floor = self.min_score or 0
        check_vote_settings(self.method, self.iou_threshold, self.sigma, self.sigma_t, floor)

    @property
    def candidate_thr(self) -> float:
        return min(self.score_thr, self.voter_thr)

    def __call__(self, batch: Sequence[InstanceData]) -> list[InstanceData]:
        if self.score_thr == self.voter_thr:
            return self._pick(batch, self.score_thr)
        # The voters stay the calibrated ones, so that `score_thr` only chooses what is returned.
        voted = self._pick([c[_reach(c, self.voter_thr)] for c in batch], self.voter_thr)
        if self.score_thr > self.voter_thr:
            return [picks[_reach(picks, self.score_thr)] for picks in voted]
        merged = (
            InstanceData.cat([a[a.scores >= self.voter_thr], b[b.scores < self.voter_thr]])
            for a, b in zip(voted, self._pick(batch, self.score_thr))
        )
        return [picks[: self.max_num] if self.max_num > 0 else picks for picks in merged]

    def options(self, score_thr: float) -> dict[str, object]:
        """The keywords of :func:`ops.vote_detections`, for candidates above ``score_thr``."""
        options = vars(self) | dict(score_thr=score_thr)
        del options['voter_thr'], options['min_score' if self.min_score is None else 'score_thr']
        return options

    def _pick(self, batch: Sequence[InstanceData], score_thr: float) -> list[InstanceData]:
        images = [(c.bboxes, c.scores, c.bbox_stds, c.labels) for c in batch]
        votes = ops.vote_detections(images, **self.options(score_thr))  # type: ignore[arg-type]
        results = []
        for candidates, (*voted, keep) in zip(batch, votes):
            picks = candidates[keep]
            picks.bboxes, picks.scores, picks.bbox_stds = voted
            results.append(picks)
        return results


def _reach(boxes: InstanceData, score_thr: float) -> Tensor:
    """As the head judges it: before centerness."""
    return boxes.scores >= score_thr * boxes.get('centerness', 1)


def names_vote(node: Node | None) -> bool:
    """Whether an NMS's or a hook's config has our type."""
    return type_name(node or {}) == NMS_TYPE


def vote_hook_options(cfg: Node) -> list[dict[str, object]]:
    """The options of each of a config's ``custom_hooks`` that has our type."""
    hooks = filter(names_vote, cfg.get('custom_hooks') or ())
    return [{k: v for k, v in hook.items() if k not in ('type', 'priority')} for hook in hooks]


def _cap(*limits: int | None) -> int:
    return min((limit for limit in limits if limit and limit > 0), default=-1)


def vote_settings(test_cfg: Node) -> VoteSettings:
    """Of a ``test_cfg`` whose ``nms`` has our type."""
    options = {_ALIASES.get(k, k): v for k, v in test_cfg['nms'].items() if k not in _LEFTOVER_KEYS}
    reject_unknown(NMS_TYPE, options, vars(VoteSettings()).keys() - {'score_thr', 'voter_thr'})
    if options.get('method') == 'naive':  # mmcv's soft-NMS calls hard NMS that
        options['method'] = 'hard'
    options['max_num'] = _cap(options.get('max_num'), test_cfg.get('max_per_img'))
    threshold = test_cfg.get('score_thr', 0.0)
    return VoteSettings(**options, score_thr=threshold, voter_thr=threshold)


def suppression_of(test_cfg: Node | None) -> VoteSettings | StockNMS | None:
    if not (test_cfg and test_cfg.get('nms')):
        return None
    if names_vote(test_cfg['nms']):
        return vote_settings(test_cfg)
    return StockNMS(
        test_cfg['nms'], _cap(test_cfg.get('max_per_img')), test_cfg.get('score_thr', 0)
    )


def as_voting(test_cfg: Node | None, **options: object) -> ConfigDict:
    """A copy of ``test_cfg`` that votes, with its own suppression unless ``options`` change it."""
    voting = ConfigDict(test_cfg or {})
    nms = {_ALIASES.get(key, key): value for key, value in (voting.get('nms') or {}).items()}
    if type_name(nms) == 'soft_nms':
        nms = dict(method='linear', iou_threshold=0.3, min_score=1e-3) | nms  # mmcv's defaults
    elif not names_vote(nms):
        nms = dict(method='hard') | nms
    voting['nms'] = nms | options | dict(type=NMS_TYPE)
    return voting


def as_soft_nms(test_cfg: Node) -> dict[str, object]:
    """The ``nms`` of ``test_cfg`` with gaussian suppression, voting or not as it did."""
    if names_vote(test_cfg['nms']):
        return dict(test_cfg['nms'], method='gaussian')
    floor = test_cfg.get('score_thr') or 1e-3
    return dict(test_cfg['nms'], type='soft_nms', method='gaussian', sigma=0.5, min_score=floor)
