"""UnitBox (Yu et al., 2016): a per-pixel detector with no anchors."""

from .detector import UnitBox
from .head import UnitBoxHead
from .vgg import VGG16

__all__ = ['VGG16', 'UnitBox', 'UnitBoxHead']
