"""The part of a detector that gives its final boxes, and switching the vote on there."""

from mmdet.models import BaseDetector
from mmengine.model import BaseModule
from torch import nn

from ..errors import InputError
from .suppression import NMS_TYPE, as_voting, names_vote, vote_settings
from .variance import VarianceHead, final_head


def box_stage(detector: nn.Module) -> BaseModule | None:
    """The RoI head, or else the dense head. Its ``test_cfg`` governs the final boxes."""
    return getattr(detector, 'roi_head', None) or getattr(detector, 'bbox_head', None)


def variance_head(detector: nn.Module) -> VarianceHead | None:
    head = final_head(box_stage(detector))
    return head if isinstance(head, VarianceHead) else None


def check_voting(stage: BaseModule) -> None:
    """Raise if a part of a detector is set to vote and cannot."""
    test_cfg, head = getattr(stage, 'test_cfg', None), final_head(stage)
    if not (isinstance(test_cfg, dict) and names_vote(test_cfg.get('nms'))):
        return
    vote_settings(test_cfg)
    if not isinstance(head, VarianceHead):
        raise InputError(
            f'{NMS_TYPE} needs a variance to vote by, and {type(head).__name__} has none. Set '
            "loss_bbox=dict(type='KLLoss') in the head that gives the final boxes, and train it."
        )
    if not head.has_nms:
        raise InputError(f'{type(head).__name__} has no NMS to vote in. Remove {NMS_TYPE}.')


def switch_voting_on(model: nn.Module, **options: object) -> None:
    """Make each detector in ``model`` vote, with its own suppression unless ``options`` say so."""
    detectors = (module for module in model.modules() if isinstance(module, BaseDetector))
    stages = [stage for stage in map(box_stage, detectors) if stage]
    if not stages:
        raise InputError(f'{NMS_TYPE} found no box head in {type(model).__name__}. Remove it.')
    for stage in stages:
        stage.test_cfg = as_voting(stage.test_cfg, **options)
        check_voting(stage)
