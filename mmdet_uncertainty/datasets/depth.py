"""Brings images of more than 8 bits to 8, by one scaling for a whole data set."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from ..errors import InputError


def as_bgr(pixels: np.ndarray) -> np.ndarray:
    """Grey, or with an alpha channel, to ``(H, W, 3)``."""
    if pixels.ndim not in (2, 3) or not pixels.size or pixels[0, 0].size > 4:
        raise InputError(f'An image must have the shape (H, W, 3), not {pixels.shape}.')
    pixels = np.atleast_3d(pixels)
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def extremes(pixels: np.ndarray) -> np.ndarray:
    """The lowest and the highest value, a few dead or hot pixels aside."""
    values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == 'f' else pixels
    return np.quantile(values if values.size else [0.0], (1e-4, 1 - 1e-4), method='nearest')


def range_of(images: Sequence[np.ndarray]) -> tuple[float, float]:
    """The values that become 0 and 255, for these images or their ``extremes``.

    >>> range_of([np.uint16([30, 3900])]), range_of([np.uint16([7000, 8000])])
    ((0.0, 4095.0), (7000.0, 8000.0))
    """
    low, high = min(float(i.min()) for i in images), max(float(i.max()) for i in images)
    if not math.isfinite(high - low):
        return range_of([extremes(image) for image in images])
    if low < high and (low < 0 or low > high / 2):  # signed, or a narrow band as in thermal images
        return low, high
    if all(image.dtype.kind in 'iu' for image in images):
        return 0.0, float(2 ** max(int(high).bit_length(), 8) - 1)
    return 0.0, next((full for full in (1.0, 255.0) if full / 2 < high <= full), high or 1.0)


def to_eight_bit(pixels: np.ndarray, low: float, high: float) -> np.ndarray:
    values = np.nan_to_num(pixels.astype(np.float32), nan=low).clip(low, high)
    return cv2.convertScaleAbs(values - low, alpha=255 / (high - low))


def for_network(pixels: np.ndarray, scaling: tuple[float, float] | None) -> np.ndarray:
    """``(H, W, 3)`` in 8 bits, by a run's ``scaling`` or else by the whole range of their type."""
    pixels = as_bgr(pixels)
    if pixels.dtype == np.uint8:
        return pixels
    low, high = scaling or (0, 1 if pixels.dtype.kind == 'f' else 65535)
    image = to_eight_bit(pixels, low, high)
    middle = np.median(np.nan_to_num(pixels[::4, ::4], nan=low))
    washed_out = not 2 * low - high <= middle <= 2 * high - low
    too_dark = not scaling and pixels.any() and image.max() <= 64
    if washed_out or too_dark:
        raise InputError(
            f'The image has {pixels.dtype} values up to {np.nanmax(pixels):g}, and the model takes '
            f'those from {low:g} to {high:g}. Convert it to 8 bits, or `fit` on such images.'
        )
    return image
