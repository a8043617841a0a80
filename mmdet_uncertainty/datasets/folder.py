"""Finds the labels and images in a COCO-format folder, however it is laid out."""

import dataclasses
import re
from pathlib import Path

from ..errors import InputError
from .images import image_size
from .labels import Labels, read_labels

_PATTERNS = ('*.json', 'annotations/*.json', '*/_annotations.coco.json', '*/labels.json')
_OTHER_TASKS = re.compile('captions|keypoints|image_info|panoptic|stuff')
_SPLIT_NAMES = dict(train='train|training', val='val|valid|validation', test='test')


@dataclasses.dataclass(frozen=True)
class LabelledImages:
    labels: Labels
    image_dir: Path
    source: Path
    """The label file."""

    def path(self, image_index: int) -> Path:
        return self.image_dir / self.labels.images[image_index]['file_name']

    def with_labels(self, labels: Labels) -> 'LabelledImages':
        return dataclasses.replace(self, labels=labels)


def find_image_dir(label_file: Path, labels: Labels) -> Path | None:
    """The folder near ``label_file`` that has its first images."""
    split, folder = label_file.stem.removeprefix('instances_'), label_file.absolute().parent
    subfolders = (f'images/{split}', split, 'images', 'data', '')
    places = [root / sub for root in (folder, folder.parent) for sub in subfolders]
    places[:0] = [labels.image_dir] if labels.image_dir else []
    names = [image.get('file_name', '') for image in labels.images[:20]]
    hits = [sum((place / name).is_file() for name in names) for place in places]
    return places[hits.index(max(hits))] if any(hits) else None


def open_labelled_images(label_file: Path, image_dir: Path | None = None) -> LabelledImages:
    """Read a label file, and check that each image is there and has the size that it states."""
    labels = read_labels(label_file)
    if not labels.images or not all('file_name' in image for image in labels.images):
        raise InputError(f'{label_file} must list images, each with a file_name.')
    image_dir = image_dir or find_image_dir(label_file, labels)
    if image_dir is None:
        raise InputError(
            f'{label_file} names the image {labels.images[0]["file_name"]!r}, which is neither '
            'beside it nor in images/. Put the images in one of those folders.'
        )
    for image in labels.images:
        path = image_dir / image['file_name']
        size, stated = image_size(path), (image['width'], image['height'])
        if all(stated) and stated != size:
            cure = 'Correct the labels, or use the image that was labelled.'
            if stated == size[::-1]:
                cure = (
                    'If it was labelled without its EXIF rotation, remove that tag from the image.'
                )
            raise InputError(
                f'{path} is {size[0]}×{size[1]} as displayed, but {label_file} says '
                f'{stated[0]}×{stated[1]}. {cure}'
            )
        image['width'], image['height'] = size
    return LabelledImages(labels, image_dir.resolve(), label_file)


def find_label_files(folder: Path) -> tuple[Path, Path | None]:
    """The training labels, and those for validation if there are any."""
    if folder.is_file():
        return folder, None
    if not folder.is_dir():
        raise InputError(f'There is no folder {folder}. Check the path.')
    names = {p.relative_to(folder).as_posix() for glob in _PATTERNS for p in folder.glob(glob)}
    files = sorted(n for n in names if not _OTHER_TASKS.search(n) and Path(n).name[0] != '.')

    def named(split: str) -> Path | None:
        word = re.compile(f'(?<![a-z])({_SPLIT_NAMES[split]})(?![a-z])', re.IGNORECASE)
        found = [name for name in files if word.search(name)]
        if len(found) > 1:
            raise InputError(f'{folder} has several {split} files: {", ".join(found)}. Keep one.')
        return folder / found[0] if found else None

    train = named('train')
    if train is not None:
        return train, named('val') or named('test')
    if len(files) == 1:
        return folder / files[0], None
    raise InputError(
        f'{folder} has no COCO labels for training. Expected train.json, '
        'annotations/instances_train*.json, train/_annotations.coco.json, or a single JSON file.'
    )
