"""The package's public names. Importing this module registers those that configs use."""

from . import compat  # noqa: F401  # isort: skip  (first: the rest imports mmcv.ops)
from . import ops
from .datasets.face_datasets import FDDBDataset, WiderFaceTextDataset
from .datasets.sampler import ObjectCountSampler
from .datasets.transforms import CappedZoom, CropAroundObject
from .engine.precision import BFloat16OptimWrapper
from .engine.voting_hook import VarVotingNMS
from .evaluation.metrics import CocoMetricWithStds, FDDBMetric, UncertaintyMetric, WiderFaceMetric
from .models import (
    VGG16,
    CornerBBoxCoder,
    IoULoss,
    KLLoss,
    TimmBackbone,
    UnitBox,
    UnitBoxHead,
    register_head,
)
from .visualization.visualizer import UncertaintyVisualizer

__all__ = [
    'VGG16',
    'BFloat16OptimWrapper',
    'CappedZoom',
    'CocoMetricWithStds',
    'CornerBBoxCoder',
    'CropAroundObject',
    'FDDBDataset',
    'FDDBMetric',
    'IoULoss',
    'KLLoss',
    'ObjectCountSampler',
    'TimmBackbone',
    'UncertaintyMetric',
    'UncertaintyVisualizer',
    'UnitBox',
    'UnitBoxHead',
    'VarVotingNMS',
    'WiderFaceMetric',
    'WiderFaceTextDataset',
    'ops',
    'register_head',
]
