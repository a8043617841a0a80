"""Error bars for every box edge of an MMDetection detector. Importing it registers everything."""

from . import compat  # noqa: F401  # isort: skip  (first: the rest imports mmcv.ops)
from . import ops
from .api.auditing import AuditResult, audit
from .api.calibrating import CalibrationResult, calibrate
from .api.detections import Detections
from .api.evaluating import Evaluation, evaluate
from .api.exporting import ExportResult, export
from .api.fitting import FitResult, fit
from .api.predicting import PredictionResult, predict
from .api.predictor import Predictor
from .datasets.face_datasets import FDDBDataset, WiderFaceTextDataset
from .datasets.sampler import ObjectCountSampler
from .datasets.transforms import CappedZoom, CropAroundObject, ToEightBit
from .engine.bfloat16 import BFloat16OptimWrapper
from .engine.metrics import CocoMetricWithStds, FDDBMetric, UncertaintyMetric, WiderFaceMetric
from .engine.voting_hook import VarVotingNMS
from .errors import InputError
from .models import (
    VGG16,
    CornerBBoxCoder,
    IoULoss,
    KLLoss,
    TimmBackbone,
    UnitBox,
    UnitBoxHead,
    WithEdgeHead,
    register_head,
)
from .visualization.visualizer import UncertaintyVisualizer

__version__ = '0.2.0'
__all__ = [
    'VGG16', 'AuditResult', 'BFloat16OptimWrapper', 'CalibrationResult', 'CappedZoom',
    'CocoMetricWithStds', 'CornerBBoxCoder', 'CropAroundObject', 'Detections', 'Evaluation',
    'ExportResult', 'FDDBDataset', 'FDDBMetric', 'FitResult', 'InputError', 'IoULoss', 'KLLoss',
    'ObjectCountSampler', 'PredictionResult', 'Predictor', 'TimmBackbone', 'ToEightBit',
    'UncertaintyMetric', 'UncertaintyVisualizer', 'UnitBox', 'UnitBoxHead', 'VarVotingNMS',
    'WiderFaceMetric', 'WiderFaceTextDataset', 'WithEdgeHead', 'audit', 'calibrate', 'evaluate',
    'export', 'fit', 'ops', 'predict', 'register_head',
]  # fmt: skip


def __getattr__(name: str) -> object:
    if name == 'UncertaintyInferencer':  # on first use: `mmdet.apis` is slow to import
        from .api.inferencer import UncertaintyInferencer

        return UncertaintyInferencer
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
