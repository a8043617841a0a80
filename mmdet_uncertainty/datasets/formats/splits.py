"""What the formats share: how people name their splits."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ...errors import InputError
from ..labels import Labels

Splits = dict[str, Callable[[], Labels]]
"""A reader for each of ``train``, ``val`` and ``test`` that there is, or one for ``all``."""
_WORDS = dict(train='train|training', val='val|valid|validation', test='test|testing')


def split_of(name: str) -> str | None:
    """
    >>> [split_of(name) for name in ('instances_Train2017.json', 'valid', 'interval')]
    ['train', 'val', None]
    """
    named = (
        s for s, words in _WORDS.items() if re.search(f'(?i)(?<![a-z])({words})(?![a-z])', name)
    )
    return next(named, None)


def by_split(folder: Path, paths: Iterable[Path]) -> dict[str, Path]:
    """Those of the ``paths`` under ``folder`` that are named after a split."""
    named: dict[str, Path] = {}
    for path in sorted(paths):
        split = split_of(path.relative_to(folder).as_posix())
        if split in named and split != 'test':
            raise InputError(
                f'{folder} has two {split} splits: {named[split]} and {path}. Keep one.'
            )
        if split:
            named.setdefault(split, path)
    return named


def subfolders(folder: Path) -> list[Path]:
    return [path for path in folder.glob('[!.]*') if path.is_dir()]
