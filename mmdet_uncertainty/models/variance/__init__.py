"""Gives a stock head a variance branch. ``attach`` explains how; ``families`` says which heads."""

from . import attach
from .detector import CALIBRATION_KEY, DetectorWithStds
from .families import register_head
from .head import VarianceHead
from .ssd import SSDHeadWithLoss
from .vote import (
    VoteSettings,
    all_candidates,
    final_head,
    suppression_of,
    switch_voting_on,
    voting_owners,
)

__all__ = [
    'CALIBRATION_KEY',
    'DetectorWithStds',
    'SSDHeadWithLoss',
    'VarianceHead',
    'VoteSettings',
    'all_candidates',
    'attach',
    'final_head',
    'register_head',
    'suppression_of',
    'switch_voting_on',
    'voting_owners',
]
