"""Our child registry, for names that MMDetection already uses: ``mmdet_uncertainty.IoULoss``."""

from mmengine.registry import MODELS as ROOT_MODELS
from mmengine.registry import Registry

MODELS = Registry('model', parent=ROOT_MODELS, scope='mmdet_uncertainty')
