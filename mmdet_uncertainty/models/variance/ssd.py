"""SSD's head has no ``loss_bbox`` to swap."""

from typing import Any

from mmdet.models import SSDHead
from mmdet.registry import MODELS


@MODELS.register_module()
class SSDHeadWithLoss(SSDHead):
    """``SSDHead`` with a place for ``KLLoss``. Its weights and own losses are the stock ones."""

    def __init__(self, loss_bbox: dict[str, Any], **options: Any) -> None:
        super().__init__(**options)
        self.loss_cls = None  # MMDetection 3.3's prediction reads it, and SSDHead has none
        self.loss_bbox = MODELS.build(loss_bbox)
