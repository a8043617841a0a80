"""Hooks, and the steps of training and predicting."""

from .precision import BFloat16OptimWrapper
from .voting_hook import VarVotingNMS

__all__ = ['BFloat16OptimWrapper', 'VarVotingNMS']
