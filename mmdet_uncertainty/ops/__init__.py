"""Tensor functions that know nothing of MMDetection. Boxes are ``(x1, y1, x2, y2)``."""

from .boxes import edge_sides
from .calibration import Calibration
from .losses import iou_loss, kl_loss
from .voting import var_voting_nms, var_voting_nms_batch, vote_detections
from .voting_terms import VotedBoxes

__all__ = [
    'Calibration',
    'VotedBoxes',
    'edge_sides',
    'iou_loss',
    'kl_loss',
    'var_voting_nms',
    'var_voting_nms_batch',
    'vote_detections',
]
