"""An image is its path: two name one image only if all parts of one end the other."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from urllib.parse import unquote

Parts = tuple[str, ...]


def parts_of(path: str) -> Parts:
    """Without the root, or the way up to one. ``?d=`` starts Label Studio's local paths.

    >>> parts_of('..\\\\upload/./1.png'), parts_of('/data/local-files/?d=a/1.png')
    (('upload', '1.png'), ('a', '1.png'))
    """
    inside = re.split(r'(?:^|[/\\])\.\.(?=[/\\])|\?d=|^[A-Za-z]:', path)[-1]
    inside = unicodedata.normalize('NFC', unquote(inside))
    return tuple(part for part in re.split(r'[/\\]', inside) if part not in ('', '.'))


class PathIndex:
    """Finds which of some paths another one names.

    >>> index = PathIndex(['a/1.png', 'b/1.png', '2.png'])
    >>> [index.find(path) for path in ('1.png', 'x/a/1.png', 'c/1.png', 'c/2.png')]
    [[0, 1], [0], [], [2]]
    """

    def __init__(self, paths: Iterable[str]) -> None:
        self._whole: dict[Parts, list[int]] = defaultdict(list)
        self._ends: dict[Parts, list[int]] = defaultdict(list)
        for index, parts in enumerate(map(parts_of, paths)):
            self._whole[parts].append(index)
            for start in range(1, len(parts)):
                self._ends[parts[start:]].append(index)

    def find(self, path: str) -> list[int]:
        """The very same path if there is one, and otherwise all that match."""
        parts = parts_of(path)
        shorter = [i for n in range(1, len(parts)) for i in self._whole.get(parts[n:], ())]
        return self._whole.get(parts) or self._ends.get(parts, []) + shorter
