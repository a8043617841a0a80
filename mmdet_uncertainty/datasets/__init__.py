"""Label files, result files, images and transforms."""

from .faces import FDDBDataset, WiderFaceTextDataset
from .transforms import CropAroundObject

__all__ = ['CropAroundObject', 'FDDBDataset', 'WiderFaceTextDataset']
