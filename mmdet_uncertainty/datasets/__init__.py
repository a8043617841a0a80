"""Label files, images and transforms."""

from .transforms import CropAroundObject

__all__ = ['CropAroundObject']
