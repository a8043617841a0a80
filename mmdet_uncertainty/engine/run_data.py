"""Which images a run of ``fit`` trains, tunes, calibrates and reports on. No two share one."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path

from ..datasets.folder import LabelledImages, find_label_files, open_labelled_images
from ..datasets.labels import Labels, Record
from ..errors import InputError

# Shares of the training images, each with a cap past which more would add nothing.
_VAL, _TUNE, _CALIBRATE = (0.2, 2000), (0.06, 300), (0.1, 1000)


@dataclasses.dataclass(frozen=True)
class RunData:
    train: LabelledImages
    tune: LabelledImages
    calibrate: LabelledImages
    val: LabelledImages


def _count(data: LabelledImages, share: tuple[float, int]) -> int:
    return min(round(share[0] * len(data.labels.images)), share[1])


def _split(data: LabelledImages, *counts: int) -> list[LabelledImages]:
    return [data.with_labels(part) for part in data.labels.split(*counts)]


def _without(data: LabelledImages, other: LabelledImages) -> LabelledImages:
    taken = set(map(other.path, range(len(other.labels.images))))
    free = (index for index in range(len(data.labels.images)) if data.path(index) not in taken)
    return data.with_labels(data.labels.subset(free))


def _categories(labels: Labels, classes: Sequence[str] | None, source: Path) -> list[Record]:
    """The classes that have boxes, or a checkpoint's ``classes`` in order, with the data's ids."""
    used = {record['category_id'] for record in labels.annotations}
    # An unused parent category can have the name of its only child.
    by_name = {c['name']: c for c in sorted(labels.categories, key=lambda c: c['id'] in used)}
    present = [category for category in labels.categories if category['id'] in used]
    if not present:
        raise InputError(f'{source} has no usable boxes. Give labelled images.')
    if len({category['name'] for category in present}) < len(present):
        raise InputError(f'{source} has two categories with one name. Rename or merge them.')
    if classes is None:
        return [dict(id=category['id'], name=category['name']) for category in present]
    unknown = [category['name'] for category in present if category['name'] not in classes]
    if unknown:
        raise InputError(
            f"{source} has the class {unknown[0]!r}, which is not among the checkpoint's "
            f'({", ".join(classes[:8])}{", ..." * (len(classes) > 8)}). Rename it to match.'
        )
    last = max((c['id'] for c in labels.categories if isinstance(c['id'], int)), default=0)
    return [
        dict(id=by_name[name]['id'] if name in by_name else last + 1 + label, name=name)
        for label, name in enumerate(classes)
    ]


def open_with_categories(
    label_file: Path,
    categories: Sequence[Record],
    say: Callable[[str], None],
    images: Path | None = None,
) -> LabelledImages:
    """Labelled images with the model's categories, matched by name. Says what was dropped."""
    data = open_labelled_images(label_file, images)
    if not {category['name'] for category in categories} & set(data.labels.class_names):
        raise InputError(f"{label_file} has none of the model's class names. Rename its classes.")
    return _renumbered(data, categories, say)


def _renumbered(
    data: LabelledImages, categories: Sequence[Record], say: Callable[[str], None]
) -> LabelledImages:
    labels = data.labels.with_categories(categories)
    if labels.dropped:
        say(f'Dropped boxes in {data.source}: {labels.describe_dropped()}.')
    return data.with_labels(labels)


def prepare_data(
    folder: Path,
    holdout: Path | None,
    retrofit_classes: Sequence[str] | None,
    say: Callable[[str], None],
) -> RunData:
    """Split a COCO-format folder. A retrofit's detector has seen train, so val is held out."""
    train_file, val_file = find_label_files(folder)
    train = open_labelled_images(train_file)
    categories = _categories(train.labels, retrofit_classes, train_file)
    train = _renumbered(train, categories, say)
    if val_file:
        val = open_with_categories(val_file, categories, say)
    elif retrofit_classes and not holdout:
        raise InputError(
            f'A retrofit needs images that the checkpoint never saw: add a val split to {folder}, '
            'or give --holdout.'
        )
    else:
        val, train = _split(train, max(_count(train, _VAL), 1))

    if holdout:
        held = open_with_categories(find_label_files(holdout)[0], categories, say)
        tune, calibrate = _split(held, _count(held, (0.375, _TUNE[1])))
        train = _without(train, held)
    elif retrofit_classes:
        tune, calibrate, val = _split(val, _count(val, (0.2, 300)), _count(val, (0.3, 1000)))
    else:
        tune, calibrate, train = _split(train, _count(train, _TUNE), _count(train, _CALIBRATE))
    if not train.labels.annotations:
        raise InputError(f'{train_file} has too few labelled images to train on. Add more.')
    return RunData(train, tune, calibrate, val)
