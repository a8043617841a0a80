"""The pictures of ``predict`` carry a comment, so that none is taken for the user's own."""

from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from ..datasets.images import list_images
from ..datasets.video import comment_of, is_video
from ..errors import InputError
from ..files import replacing

FOLDERS = ('pictures', 'confidence')
COMMENT = 'Drawn by mmdet-uncertainty'


def picture_name(name: str) -> Path:
    """Within the pictures' folder, for an image or a video of this name."""
    path = Path(*(part for part in Path(name).parts if part not in ('..', Path(name).anchor)))
    if is_video(path):
        return path if path.suffix.lower() == '.mp4' else Path(f'{path}.mp4')
    return path if path.suffix.lower() in ('.jpg', '.jpeg', '.png') else Path(f'{path}.png')


def save_picture(picture: np.ndarray, path: Path) -> None:
    text = PngImagePlugin.PngInfo()
    text.add_text('comment', COMMENT)
    with replacing(path) as partial:
        # Without subsampling, a line of one pixel keeps its colour.
        Image.fromarray(picture).save(
            partial, quality=90, subsampling=0, compress_level=1, comment=COMMENT, pnginfo=text
        )


def is_drawn_by_us(path: Path) -> bool:
    if is_video(path):
        return comment_of(path) == COMMENT
    try:
        with Image.open(path) as image:
            return image.info.get('comment') in (COMMENT, COMMENT.encode())
    except (OSError, Image.DecompressionBombError):
        return False


def list_photos(source: Path) -> list[Path]:
    """One image or video, or the images under a folder, less our own pictures of them."""
    paths = list_images(source)
    if source.is_dir():
        paths = [
            p for p in paths if not (set(FOLDERS) & set(p.absolute().parts) and is_drawn_by_us(p))
        ]
    if not paths:
        raise InputError(
            f"{source} holds no images, `predict`'s own aside. Give a folder of photos, or name "
            'each video.'
        )
    return paths
