"""The UnitBox detector."""

import torch.nn.functional as F
from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from torch import Tensor

from ...config_tree import Node


@MODELS.register_module()
class UnitBox(SingleStageDetector):
    """A backbone, an optional neck and a ``UnitBoxHead``.

    Args:
        box_backbone: a second network, for the paper's separately trained branches. Its outputs
            follow the first's, so that the head's ``levels`` can give it the box branch.
        options: as for MMDetection's ``SingleStageDetector``.
    """

    def __init__(self, box_backbone: Node | None = None, **options: object) -> None:
        super().__init__(**options)
        self.box_backbone = MODELS.build(box_backbone) if box_backbone else None

    def _extract_view(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        features = tuple(super().extract_feat(batch_inputs))
        return features + tuple(self.box_backbone(batch_inputs)) if self.box_backbone else features

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        """The image's maps, and then those of each view of the head's pyramid."""
        features = self._extract_view(batch_inputs)
        for factor in () if self.training else self.bbox_head.pyramid:
            features += self._extract_view(F.avg_pool2d(batch_inputs, factor, ceil_mode=True))
        return features
