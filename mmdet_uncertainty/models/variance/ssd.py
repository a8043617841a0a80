"""SSD's head has no ``loss_bbox`` to swap."""

from mmdet.models import SSDHead
from mmdet.registry import MODELS

from ...config_tree import Node


@MODELS.register_module()
class SSDHeadWithLoss(SSDHead):
    """``SSDHead`` with a place for ``KLLoss``. Its weights and own losses are the stock ones."""

    def __init__(self, loss_bbox: Node, **options: object) -> None:
        super().__init__(**options)
        self.loss_cls = None  # MMDetection 3.3's prediction reads it, and SSDHead has none
        self.loss_bbox = MODELS.build(loss_bbox)
