"""Error bars for every box edge of an MMDetection detector. Importing it registers everything."""

from . import compat  # isort: skip  (first: the rest imports mmcv.ops)
from . import datasets, engine, evaluation, models, ops, visualization
from .engine import VarVotingNMS
from .errors import InputError
from .models import VGG16, IoULoss, KLLoss, UnitBox, UnitBoxHead, register_head

__version__ = '0.1.0'
__all__ = [
    'VGG16',
    'InputError',
    'IoULoss',
    'KLLoss',
    'UnitBox',
    'UnitBoxHead',
    'VarVotingNMS',
    'compat',
    'datasets',
    'engine',
    'evaluation',
    'models',
    'ops',
    'register_head',
    'visualization',
]
