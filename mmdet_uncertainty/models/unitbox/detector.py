"""The UnitBox detector."""

from typing import Any

from mmdet.models import SingleStageDetector
from mmdet.registry import MODELS
from torch import Tensor


@MODELS.register_module()
class UnitBox(SingleStageDetector):
    """A backbone, an optional neck and a ``UnitBoxHead``.

    Args:
        box_backbone: a second network, for the paper's separately trained branches. Its outputs
            follow the first's, so that the head's ``levels`` can give it the box branch.
        options: as for MMDetection's ``SingleStageDetector``.
    """

    def __init__(self, box_backbone: dict[str, Any] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.box_backbone = MODELS.build(box_backbone) if box_backbone else None

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        features = tuple(super().extract_feat(batch_inputs))
        return features + tuple(self.box_backbone(batch_inputs)) if self.box_backbone else features
