"""YOLO: for each image a text file of ``class cx cy w h`` rows, or of polygons, in fractions."""

import functools
import os
import re
from collections import Counter
from pathlib import Path

import yaml

from ...errors import InputError
from ...files import Record, list_files, read_lines, read_text
from ..images import image_size, list_images
from ..labels import Labels, annotation
from ..paths import parts_of
from ..records import class_name, xywh
from .splits import Splits, by_split, split_of, subfolders

_CLASS_FILES = ('data.yaml', '*.yaml', '*.yml', 'classes.txt', '*.names', '*.labels')


def _description(file: Path) -> Record:
    """A data.yaml's content, or the same for a plain list of classes."""
    if file.suffix not in ('.yaml', '.yml'):
        return dict(names={number - 1: line for number, line in read_lines(file)})
    try:
        content = yaml.load(read_text(file), yaml.BaseLoader)  # as text: a class can be `no`
    except (yaml.YAMLError, RecursionError) as error:
        fault = ' '.join(str(error).split())
        raise InputError(f'{file} is not valid YAML: {fault} Correct it.') from None
    return content if isinstance(content, dict) else {}


def _class_file(path: Path) -> Path | None:
    if path.suffix.lower() in ('.yaml', '.yml'):
        return path
    folder = path.absolute() if path.is_dir() else path.absolute().parent
    upwards = list(folder.parents)[:2] if split_of(folder.name) or folder.name == 'labels' else []
    places = [
        folder,
        folder / 'labels',
        *(f for f in subfolders(folder) if split_of(f.name)),
        *upwards,
    ]
    files = (f for place in places for name in _CLASS_FILES for f in sorted(place.glob(name)))
    return next((f for f in files if f.name[0] != '.' and _description(f).get('names')), None)


def _swapped(path: Path, old: str, new: str) -> Path:
    """With its last folder that is called ``old`` renamed."""
    before, there, after = f'{path.absolute().as_posix()}/'.rpartition(f'/{old}/')
    return Path(f'{before}/{new}/{after}') if there else path.absolute()


def _located(name: str, roots: list[Path], source: Path) -> Path:
    """A path that may start on another machine. A copy's own files come before the original's."""
    parts = parts_of(name)
    ends = [root.joinpath(*parts[n:]) for n in range(len(parts)) for root in roots]
    nearer = len(roots) * max(len(parts) - 1, 1)  # a bare name is the weakest evidence
    for path in (*ends[:nearer], *(root / name for root in roots), *ends[nearer:]):
        if path.exists():
            return path
    raise InputError(f'{source} names {name}, which is not there. Correct it, or give --images.')


def _has_rows(folder: Path) -> bool:
    apart = _swapped(folder, 'images', 'labels')
    texts = list_files(apart if apart.is_dir() else folder, ('.txt',))
    return any(file.name != 'classes.txt' and 'ImageSets' not in file.parts for file in texts)


def find_splits(path: Path, images: Path | None) -> Splits:
    if (
        'ImageSets' in path.parts
        or path.suffix.lower() == '.xml'
        or not (file := _class_file(path))
    ):
        return {}
    if path.is_dir() and file.suffix not in ('.yaml', '.yml') and not _has_rows(path):
        return {}  # tools leave a list of classes beside other formats too
    about, root = _description(file), file.absolute().parent
    home = path.absolute() if path.is_dir() else root
    roots = [root, root / str(about.get('path') or '')]
    entries: dict[str, object]
    if path.is_file() and not path.samefile(file):
        entries = dict(all=path.absolute())
    elif home == root and (stated := {k: v for k, v in about.items() if split_of(k) and v}):
        entries = {str(split_of(key)): value for key, value in stated.items()}
    else:
        lists = (
            f for f in home.glob('*.txt') if f.stem.lower() in ('train', 'val', 'valid', 'test')
        )
        groups = lists, subfolders(home / 'labels'), subfolders(home)
        entries = dict(next(filter(None, (by_split(home, g) for g in groups)), dict(all=home)))

    def read(entry: object) -> Labels:
        named = entry if isinstance(entry, list) else [entry]
        if images:  # the images' own folders may be gone, but the labels' are there
            named = [
                re.sub(r'\bimages\b(?!.*(images|txt))', 'labels', e) if isinstance(e, str) else e
                for e in named
            ]
        places = [e if isinstance(e, Path) else _located(str(e), roots, file) for e in named]
        pairs = [pair for place in places for pair in _pairs(place, roots, images)]
        return _read(places[0], pairs, _class_names(file, about))

    return {split: functools.partial(read, entry) for split, entry in entries.items()}


def _class_names(file: Path, about: Record) -> dict[int, str]:
    names = about.get('names')
    try:
        numbered = names.items() if isinstance(names, dict) else enumerate(names + [])  # type: ignore[operator]
        return dict(sorted((int(number), class_name(name)) for number, name in numbered))
    except (TypeError, ValueError):
        raise InputError(f'{file} must list its classes under `names`. Add them.') from None


def _label_file(image: Path) -> Path:
    apart = _swapped(image, 'images', 'labels').with_suffix('.txt')
    return apart if apart.exists() else image.with_suffix('.txt')


def _pairs(place: Path, roots: list[Path], images: Path | None) -> list[tuple[Path, Path]]:
    """Each image of a list or a folder, with its label file, which need not exist."""
    if place.is_file():
        roots = [images] if images else [place.parent, *roots]
        listed = [_located(line, roots, place) for _, line in read_lines(place)]
        own = [place.parent / 'labels' / f'{path.stem}.txt' for path in listed]
        return [(p, o if images and o.exists() else _label_file(p)) for p, o in zip(listed, own)]
    if (place / 'labels').is_dir():
        place = place / 'labels'
    texts = next(p for p in (_swapped(place, 'images', 'labels'), place) if p.is_dir())
    folders = [_swapped(place, 'labels', 'images'), place]
    folders = [images / place.name, images] if images else folders
    folder = next(folder for folder in folders if folder.is_dir())
    pairs = [(p, texts / p.relative_to(folder).with_suffix('.txt')) for p in list_images(folder)]
    # With --images, the folder can hold other splits' images too.
    shared = images and folder == images and split_of(place.name)
    return [pair for pair in pairs if not shared or pair[1].exists()]


def _row(line: str, names: dict[int, str]) -> tuple[int, list[float]]:
    """The class, and the xyxy box in fractions of the image."""
    number, *values = map(float, line.split())
    if number not in names:
        raise ValueError(f'class {number:g} is not among the {len(names)} names')
    if not all(-0.5 <= value <= 1.5 for value in values):
        raise ValueError('its numbers are not fractions of the image')
    if len(values) == 4:
        x, y, width, height = values
        return int(number), [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f'it has {len(values)} numbers after the class, so is no box or polygon')
    xs, ys = values[::2], values[1::2]
    return int(number), [min(xs), min(ys), max(xs), max(ys)]


def _read(source: Path, pairs: list[tuple[Path, Path]], names: dict[int, str]) -> Labels:
    pairs = list(dict.fromkeys(pairs))
    used = Counter(text for _, text in pairs if text.exists())
    if not used:
        raise InputError(f'{source} has no image with a label file. Check it, or give --images.')
    for text, count in used.most_common(1):
        if count > 1:
            raise InputError(f'{text} fits {count} images of one name. Rename or remove one.')
    ids = {name: number for number, name in reversed(names.items())}
    folder = Path(os.path.commonpath([image.absolute().parent for image, _ in pairs]))
    images, boxes = [], list[Record]()
    for image_id, (image, text) in enumerate(pairs, 1):
        (width, height), name = image_size(image), image.absolute().relative_to(folder).as_posix()
        images.append(dict(id=image_id, file_name=name, width=width, height=height))
        for line_number, line in read_lines(text) if text in used else ():
            try:
                number, (x1, y1, x2, y2) = _row(line, names)
            except ValueError as error:
                raise InputError(f'{text}, line {line_number}: {error}. Correct it.') from None
            box = xywh(x1 * width, y1 * height, x2 * width, y2 * height)
            boxes.append(annotation(len(boxes) + 1, image_id, ids[names[number]], box, False))
    beside = list_files(next(iter(used)).parent, ('.txt',)) if source.is_dir() else []
    lost = [
        f for f in beside if f not in used and any(r[0].isdigit() for _, r in read_lines(f)[:1])
    ]
    dropped = Counter({'on an image that is not there': sum(len(read_lines(f)) for f in lost)})
    categories = [dict(id=n, name=name) for n, name in names.items() if ids[name] == n]
    return Labels(images, categories, boxes, +dropped, folder, source, 'YOLO')
