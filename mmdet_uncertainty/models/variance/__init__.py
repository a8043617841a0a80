"""A stock head's candidates with σ: one adapter for each family. ``families`` says which heads."""

from .families import register_head
from .head import VarianceHead, final_head
from .ssd import SSDHeadWithLoss

__all__ = ['SSDHeadWithLoss', 'VarianceHead', 'final_head', 'register_head']
