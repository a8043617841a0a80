"""Losses, heads and backbones."""

from . import attach, pretrained
from .losses import IoULoss, KLLoss
from .task_modules import CornerBBoxCoder
from .timm_backbone import TimmBackbone
from .unitbox import VGG16, UnitBox, UnitBoxHead
from .variance import register_head
from .with_edge_head import WithEdgeHead

__all__ = [
    'VGG16',
    'CornerBBoxCoder',
    'IoULoss',
    'KLLoss',
    'TimmBackbone',
    'UnitBox',
    'UnitBoxHead',
    'WithEdgeHead',
    'attach',
    'pretrained',
    'register_head',
]
