"""Finding and reading images, the way that training reads them."""

import warnings
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..errors import InputError
from ..files import read_bytes

MAX_PIXELS = 100_000_000
SUFFIXES = ('.bmp', '.jfif', '.jpeg', '.jpg', '.pgm', '.png', '.ppm', '.tif', '.tiff', '.webp')
_EXIF_ORIENTATION = 0x0112


def list_images(source: Path) -> list[Path]:
    """One image, or those anywhere under a folder. Hidden and other files are passed over."""
    if source.is_file():
        return [source]
    if not source.is_dir():
        raise InputError(f'There is no image or folder {source}. Check the path.')
    return sorted(
        path
        for path in source.rglob('*')
        if path.suffix.lower() in SUFFIXES
        and not path.is_dir()
        and not any(part.startswith('.') for part in path.relative_to(source).parts)
    )


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', Image.DecompressionBombWarning)  # we have our own limit
        return Image.open(path)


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
    except (OSError, ValueError):
        raise InputError(f'{path} is not a readable image. Replace or remove it.') from None
    if width * height > MAX_PIXELS:
        raise too_large
    return (height, width) if turned else (width, height)


def _is_cut_short(path: Path) -> bool:
    """Older OpenCV fills the rest of a JPEG with grey. Pillow tells, from a quick draft."""
    try:
        with _open(path) as image:
            if image.draft(None, (1, 1)):
                image.load()
    except OSError:
        return True
    return False


def read_image(path: Path) -> np.ndarray:
    """``(H, W, 3)`` 8-bit BGR, as displayed, whatever the file's depth and channels."""
    image_size(path)
    image = cv2.imdecode(np.frombuffer(read_bytes(path), np.uint8), cv2.IMREAD_COLOR)
    if image is None or _is_cut_short(path):
        raise InputError(f'{path} is damaged or cut short. Replace or remove it.')
    return image
