"""Losses, heads and backbones."""

from . import pretrained
from .losses import IoULoss, KLLoss
from .task_modules import CornerBBoxCoder
from .timm_backbone import TimmBackbone
from .unitbox import VGG16, UnitBox, UnitBoxHead
from .variance import register_head

__all__ = [
    'VGG16',
    'CornerBBoxCoder',
    'IoULoss',
    'KLLoss',
    'TimmBackbone',
    'UnitBox',
    'UnitBoxHead',
    'pretrained',
    'register_head',
]
