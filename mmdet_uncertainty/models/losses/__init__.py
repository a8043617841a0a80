from .iou_loss import IoULoss
from .kl_loss import KLLoss

__all__ = ['IoULoss', 'KLLoss']
