"""Finding and reading images, the way that training reads them."""

import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import InputError
from ..files import list_files, read_bytes
from .depth import as_bgr, range_of, to_eight_bit

MAX_PIXELS = 100_000_000
SUFFIXES = (
    '.avif', '.bmp', '.gif', '.jfif', '.jp2', '.jpe', '.jpeg', '.jpg', '.pgm', '.png', '.pnm',
    '.ppm', '.tif', '.tiff', '.webp',
)  # fmt: skip
# Listed too, so that they are refused by name and not passed over.
_UNREADABLE = ('.cr2', '.dcm', '.dng', '.exr', '.heic', '.heif', '.jxl', '.nef')
FULL_DEPTH = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR
_EXIF_ORIENTATION = 0x0112


def list_images(source: Path) -> list[Path]:
    """One image, or those anywhere under a folder. Hidden and other files are passed over."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f'There is no image or folder {source}. Check the path.')
    return list_files(source, SUFFIXES + _UNREADABLE)


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', Image.DecompressionBombWarning)  # we have our own limit
        return Image.open(path)


def _decode(path: Path) -> np.ndarray:
    try:
        pixels = cv2.imdecode(np.frombuffer(read_bytes(path), np.uint8), FULL_DEPTH)
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(
            f'{path} is damaged, or of a kind that OpenCV cannot read. Replace or remove it, or '
            'convert it to PNG.'
        )
    return pixels


def image_size(path: Path) -> tuple[int, int]:
    """``(width, height)`` as displayed, so after EXIF rotation. Reads only the header."""
    too_large = InputError(f'{path} is past the limit of {MAX_PIXELS:,} pixels. Scale or tile it.')
    try:
        with _open(path) as image:
            width, height = image.size
            # Pillow would decode a whole PNG in search of EXIF data.
            turned = 'exif' in image.info and image.getexif().get(_EXIF_ORIENTATION) in (5, 6, 7, 8)
    except Image.DecompressionBombError:
        raise too_large from None
    except FileNotFoundError:
        raise InputError(f'There is no image {path}. Restore it, or correct its name.') from None
    except (OSError, ValueError):  # Pillow lacks some depths of TIFF
        (height, width), turned = _decode(path).shape[:2], False
    if width * height > MAX_PIXELS:
        raise too_large
    return (height, width) if turned else (width, height)


def _is_cut_short(path: Path) -> bool:
    """Older OpenCV fills the rest of a JPEG with grey. Pillow tells, from a quick draft."""
    try:
        with _open(path) as image:
            if image.draft(None, (1, 1)):
                image.load()
    except OSError as error:
        return not isinstance(error, Image.UnidentifiedImageError)
    return False


def read_pixels(path: Path) -> np.ndarray:
    """``(H, W, 3)`` BGR, as displayed, in the file's own depth."""
    image_size(path)
    if _is_cut_short(path):
        raise InputError(f'{path} is cut short. Replace or remove it.')
    return as_bgr(_decode(path))


def read_image(path: Path) -> np.ndarray:
    return viewable(read_pixels(path))


def viewable(pixels: np.ndarray) -> np.ndarray:
    """In 8 bits, for looking at: a deeper image is scaled by its own range."""
    return pixels if pixels.dtype == np.uint8 else to_eight_bit(pixels, *range_of([pixels]))
