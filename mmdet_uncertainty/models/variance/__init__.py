"""Gives a stock head a variance branch. ``attach`` explains how; ``families`` says which heads."""

from . import attach
from .families import register_head
from .head import VarianceHead
from .ssd import SSDHeadWithLoss
from .vote import VoteSettings, switch_voting_on, voting_owners

__all__ = [
    'SSDHeadWithLoss',
    'VarianceHead',
    'VoteSettings',
    'attach',
    'register_head',
    'switch_voting_on',
    'voting_owners',
]
