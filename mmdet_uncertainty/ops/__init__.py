"""Tensor functions that know nothing of MMDetection. Boxes are ``(x1, y1, x2, y2)``."""

from .boxes import edge_sides
from .losses import iou_loss, kl_loss
from .voting import VotedBoxes, var_voting_nms

__all__ = ['VotedBoxes', 'edge_sides', 'iou_loss', 'kl_loss', 'var_voting_nms']
