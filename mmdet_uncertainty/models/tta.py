"""The mixin for MMDetection's test-time augmentation around a detector with σ."""

from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_flip
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import nn

from .pipeline import Pipeline
from .suppression import as_voting, vote_settings

# The order in which a flipped view's σ belong to x1, y1, x2, y2.
_UNFLIPPED = dict(horizontal=[2, 1, 0, 3], vertical=[0, 3, 2, 1], diagonal=[2, 3, 0, 1])


class VotingViews(nn.Module):
    """Merges the views by voting, with ``tta_cfg``'s own suppression."""

    tta_cfg: ConfigDict

    def test_step(self, data: dict[str, list[list[DetDataSample]]]) -> list[DetDataSample]:
        for view in data['data_samples']:
            for sample in view:
                sample.set_metainfo(dict(is_one_of_views=True))
        return super().test_step(data)  # type: ignore[misc]

    def _merge_single_sample(self, views: list[DetDataSample]) -> DetDataSample:
        if 'bbox_stds' not in views[0].pred_instances or 'masks' in views[0].pred_instances:
            return super()._merge_single_sample(views)  # type: ignore[misc]
        candidates = []
        for view in views:
            own = view.pred_instances
            boxes, stds = own.bboxes, own.bbox_stds
            if view.flip:
                boxes = bbox_flip(boxes, view.ori_shape, view.flip_direction)
                stds = stds[:, _UNFLIPPED[view.flip_direction]]
            fields = dict(bboxes=boxes, bbox_stds=stds, scores=own.scores, labels=own.labels)
            candidates.append(InstanceData(**fields))
        pipeline = Pipeline(vote_settings(as_voting(self.tta_cfg)))
        views[0].pred_instances = pipeline([InstanceData.cat(candidates)])[0]
        return views[0]
