"""Which images a run of ``fit`` trains, tunes, calibrates and reports on. No two share a photo."""

import dataclasses
from collections.abc import Collection, Sequence
from pathlib import Path

from ..datasets.folder import checked, for_classes, open_labelled_images, with_images
from ..datasets.formats import find_splits
from ..datasets.identity import marks_of, split, with_marks, without
from ..datasets.labels import Labels
from ..errors import InputError
from ..files import Record
from ..progress import say

# Shares of the training images, each with a cap past which more would add nothing.
_VAL, _TUNE, _CALIBRATE = (0.2, 2000), (0.06, 300), (0.1, 1000)
PROMISE_SHARE = 2 / 3
"""Of the calibration images, for the margin of a promise of recall. The others scale σ."""


@dataclasses.dataclass(frozen=True)
class RunData:
    train: Labels
    tune: Labels
    calibrate: Labels
    val: Labels


def _count(labels: Labels, share: float, cap: int) -> int:
    return min(round(share * len(labels.images)), cap)


def _less(labels: Labels, marks: Collection[str], name: str, why: str) -> Labels:
    rest = without(labels, marks)
    if left_out := len(labels.images) - len(rest.images):
        say(f'Left {left_out} of {len(labels.images)} images out of {name}: they are {why}.')
    return rest


def categories_of(labels: Labels, classes: Sequence[str] | None, fixed: bool) -> list[Record]:
    """The classes that have boxes, with the data's ids. A checkpoint's ``classes`` give their
    order if they are the same ones, or if they are ``fixed``."""
    used = {record['category_id'] for record in labels.annotations}
    ids = {category['name']: category['id'] for category in labels.categories}
    names = [name for name in ids if ids[name] in used]
    if not names:
        raise InputError(f'{labels.source} has no usable boxes. Give labelled images.')
    if classes and (fixed or set(classes) == set(names)):
        for name in sorted(set(names) - set(classes)):
            raise InputError(
                f"{labels.source} has the class {name!r}, which is not among the checkpoint's "
                f'({", ".join(classes[:8])}{", ..." * (len(classes) > 8)}). Rename it to match.'
            )
        names = list(classes)
    return [dict(id=ids.get(name), name=name) for name in names]


def open_data(folder: Path, images: Path | None) -> tuple[Labels, Labels | None]:
    """The labels for training, and those for validation if there are any."""
    splits = find_splits(folder, images)
    train = splits.get('train') or splits.get('all')
    val = splits.get('val') or splits.get('test')
    if not train and len(splits) > 1:
        raise InputError(f'{folder} has no labels for training. Name that split `train`.')
    parts = [read() for read in (train, val) if read]
    parts = [with_marks(checked(with_images(labels, images))) for labels in parts]
    return parts[0], parts[1] if len(parts) > 1 else None


def open_holdout(path: Path, images: Path | None) -> Labels:
    """Its images lie where it says, or else in the data set's ``images``."""
    try:
        return with_marks(open_labelled_images(path))
    except InputError:
        if not images:
            raise
        return with_marks(open_labelled_images(path, images))


def _calibration_count(train: Labels, recall: float | None) -> int:
    """A promise spends 1 / (n + 1) of its loss on caution. That should be a quarter at most."""
    usual = _count(train, *_CALIBRATE)
    wanted = round(4 / (1 - recall) / PROMISE_SHARE) if recall else 0
    return max(usual, _count(train, 0.3, wanted))


def split_data(
    train: Labels,
    val: Labels | None,
    holdout: Labels | None,
    categories: Sequence[Record],
    seen: Collection[str] = (),
    train_is_seen: bool = False,
    recall: float | None = None,
) -> RunData:
    """``seen`` marks what a checkpoint trained on. With ``train_is_seen``, that is all of train."""
    train = for_classes(train, categories)
    held = holdout and for_classes(holdout, categories)
    if held:
        held = _less(held, seen, 'the holdout', "among the checkpoint's training images")
        train = _less(train, marks_of(held), 'train', 'in the holdout')
    if val:
        val = _less(for_classes(val, categories), {*seen, *marks_of(train)}, 'val', 'trained on')
        if held and not without(val, marks_of(held)).images:
            say('The holdout is the val split, so half of it is kept apart to report on.')
            val = split(val, len(val.images) // 2)[0]
            held = without(held, marks_of(val))
        val = _less(val, marks_of(held), 'val', 'in the holdout') if held else val
    if not (val and val.images) and train_is_seen:
        if not held:
            raise InputError(
                'A retrofit needs images that the checkpoint never saw: add a val split to '
                f'{train.source}, or give --holdout.'
            )
        val, held = split(held, len(held.images) // 2)
    elif not (val and val.images):
        val, train = split(train, max(_count(train, *_VAL), 1), seen=seen)

    if held:
        tune, calibrate = split(held, _count(held, 0.375, _TUNE[1]))
    elif train_is_seen:
        tune, calibrate, val = split(val, _count(val, 0.2, 300), _count(val, 0.3, 1000))
    else:  # a few images more for a small set, or the edge head's gain could not be told
        tuning = max(_count(train, *_TUNE), _count(train, 0.15, 8))
        tune, calibrate, train = split(train, tuning, _calibration_count(train, recall), seen=seen)
    if train.crowd.all() or not val.images:
        raise InputError(f'{train.source} has too few different, labelled images. Add more.')
    return RunData(train, tune, calibrate, val)
