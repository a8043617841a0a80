"""Knows an image by its content, so that no copy of one lands in two splits."""

import dataclasses
import hashlib
import re
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from scipy import sparse

from ..progress import track
from .depth import extremes
from .images import read_pixels
from .labels import Labels

_ROBOFLOW_COPY = re.compile(r'(?:.*/)?(.+?)\.rf\.\w+')


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def with_marks(labels: Labels) -> Labels:
    """Read every image, and so find a damaged one. Each gets ``marks``, which its copies share.

    They are digests of its file, of its pixels, and of the photo that Roboflow made it from. An
    image of more than 8 bits also gets its ``extremes``.
    """

    def marked(index: int) -> dict[str, object]:
        image, path = labels.images[index], labels.path(index)
        pixels, photo = read_pixels(path), _ROBOFLOW_COPY.match(image['file_name'])
        contents = [path.read_bytes(), pixels.tobytes(), *([photo[1].encode()] if photo else [])]
        deep = {} if pixels.dtype == np.uint8 else dict(extremes=extremes(pixels).tolist())
        return image | deep | dict(marks=list(map(_digest, contents)))

    pool, count = ThreadPoolExecutor(), len(labels.images)
    try:
        images = list(track(pool.map(marked, range(count)), 'Checking images', count))
    finally:
        pool.shutdown(cancel_futures=True)
    return dataclasses.replace(labels, images=images)


def marks_of(labels: Labels) -> set[str]:
    return {mark for image in labels.images for mark in image['marks']}


def marks_of_copies(labels: Labels, among: Labels) -> set[str]:
    """Enough marks of ``labels`` to know their copies ``among`` others, with few files read."""
    sizes, marks = {among.path(n).stat().st_size for n in range(len(among.images))}, set()
    for index, image in enumerate(labels.images):
        if 'file_name' not in image:
            continue
        marks.update(image.get('marks', ()))
        if photo := _ROBOFLOW_COPY.match(image['file_name']):
            marks.add(_digest(photo[1].encode()))
        if (path := labels.path(index)).is_file() and path.stat().st_size in sizes:
            marks.add(_digest(path.read_bytes()))
    return marks


def _groups(labels: Labels) -> np.ndarray:
    """For each image, the number of its group of copies."""
    first: dict[str, int] = {}
    links = [(n, first.setdefault(m, n)) for n, i in enumerate(labels.images) for m in i['marks']]
    count, ends = len(labels.images), np.array(links, int).reshape(-1, 2).T
    graph = sparse.coo_array((np.ones(len(links)), tuple(ends)), shape=(count, count))
    return sparse.csgraph.connected_components(graph, directed=False)[1] if count else ends[0]


def _is_among(labels: Labels, marks: Collection[str]) -> np.ndarray:
    known = np.array([any(m in marks for m in image['marks']) for image in labels.images], bool)
    groups = _groups(labels)
    return np.isin(groups, groups[known])


def without(labels: Labels, marks: Collection[str]) -> Labels:
    """Less the images that have one of these marks, and their copies."""
    return labels.subset(np.flatnonzero(~_is_among(labels, marks)))


def split(labels: Labels, *counts: int, seen: Collection[str] = ()) -> list[Labels]:
    """Random parts with about these numbers of images, and then the rest. Always the same parts.

    Copies stay together, and images with a mark in ``seen`` stay in the rest. If that leaves too
    few, all the parts shrink alike.
    """
    groups = _groups(labels)
    sizes, barred = np.bincount(groups), np.unique(groups[_is_among(labels, seen)])
    order = np.random.RandomState(0).permutation(len(sizes))
    order = order[~np.isin(order, barred)]
    ends = np.cumsum(counts) * min(1, sizes[order].sum() / max(sum(counts), 1))
    part_of = np.full(len(sizes), len(counts))
    part_of[order] = np.searchsorted(ends, sizes[order].cumsum() - sizes[order], 'right')
    return [labels.subset(np.flatnonzero(part_of[groups] == n)) for n in range(len(counts) + 1)]
