"""One reader for each format of labels. The format is told from the file or the folder."""

from pathlib import Path

from ...errors import InputError
from . import coco, voc, yolo
from .splits import Splits


def find_splits(path: Path, images: Path | None = None) -> Splits:
    """The splits in a label file or a data set's folder. ``images`` is where their images are."""
    for given in (path, images):
        if given and not given.exists():
            raise InputError(f'There is no folder or file {given}. Check the path.')
    # A JSON file with no split in its name may be a stray one beside labels of another format.
    for find in (coco.find_named_splits, yolo.find_splits, voc.find_splits, coco.find_lone_file):
        if splits := find(path, images):
            return splits
    raise InputError(
        f'{path} holds no labels. Give COCO JSON, YOLO files with a data.yaml or classes.txt, or '
        'Pascal VOC XML files.'
    )
