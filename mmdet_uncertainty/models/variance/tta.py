"""The mixin for MMDetection's test-time augmentation around a detector with σ."""

from typing import Any

from mmdet.structures.bbox import bbox_flip
from mmengine.structures import InstanceData
from torch import nn

from .vote import VoteSettings, as_voting

# The order in which a flipped view's σ belong to x1, y1, x2, y2.
_UNFLIPPED = dict(horizontal=[2, 1, 0, 3], vertical=[0, 3, 2, 1], diagonal=[2, 3, 0, 1])


class VotingViews(nn.Module):
    """Merges the views by voting, with ``tta_cfg``'s own suppression."""

    module: Any
    tta_cfg: Any

    def test_step(self, data: Any) -> Any:
        with self.module.raw_stds():  # a calibration holds for the errors of a single view
            return super().test_step(data)  # type: ignore[misc]

    def _merge_single_sample(self, views: list[Any]) -> Any:
        if 'bbox_stds' not in views[0].pred_instances or 'masks' in views[0].pred_instances:
            return super()._merge_single_sample(views)  # type: ignore[misc]
        candidates = []
        for view in views:
            found = view.pred_instances
            boxes, stds = found.bboxes, found.bbox_stds
            if view.flip:
                boxes = bbox_flip(boxes, view.ori_shape, view.flip_direction)
                stds = stds[:, _UNFLIPPED[view.flip_direction]]
            fields = dict(bboxes=boxes, bbox_stds=stds, scores=found.scores, labels=found.labels)
            candidates.append(InstanceData(**fields))
        settings: Any = VoteSettings.from_test_cfg(as_voting(self.tta_cfg))
        views[0].pred_instances = settings.vote([InstanceData.cat(candidates)])[0]
        return views[0]
