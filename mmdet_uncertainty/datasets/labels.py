"""Labels, whatever format they came in."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np

from ..files import Record
from .records import corners, id_key


@dataclasses.dataclass(frozen=True)
class Labels:
    """Clean COCO records. The array properties have one row per annotation."""

    images: list[Record]
    categories: list[Record]
    annotations: list[Record]
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many annotations were left out, by reason."""
    image_dir: Path | None = None
    """What each ``file_name`` is relative to, once that is known."""
    source: Path = Path()
    """The file or folder to name in a message."""
    format: str = 'COCO'

    def path(self, image_index: int) -> Path:
        return (self.image_dir or Path()) / self.images[image_index]['file_name']

    @cached_property
    def image_index(self) -> dict[str, int]:
        return {id_key(image['id']): index for index, image in enumerate(self.images)}

    @cached_property
    def category_index(self) -> dict[str, int]:
        return {
            id_key(number): index
            for index, category in enumerate(self.categories)
            for number in (category['id'], *category.get('other_ids', ()))
        }

    @cached_property
    def boxes(self) -> np.ndarray:
        """``(G, 4)`` xyxy."""
        return corners([record['bbox'] for record in self.annotations])

    @cached_property
    def image_of(self) -> np.ndarray:
        return np.array([self.image_index[id_key(a['image_id'])] for a in self.annotations], int)

    @cached_property
    def category_of(self) -> np.ndarray:
        index = self.category_index
        return np.array([index[id_key(a['category_id'])] for a in self.annotations], int)

    @cached_property
    def crowd(self) -> np.ndarray:
        return np.array([record['iscrowd'] for record in self.annotations], bool)

    @cached_property
    def listed(self) -> np.ndarray:
        """By class: whether the labels know it. If not, its detections cannot be judged."""
        return np.array([not category.get('unlisted') for category in self.categories], bool)

    @property
    def class_names(self) -> list[str]:
        return [category['name'] for category in self.categories]

    def subset(self, image_indices: Iterable[int]) -> 'Labels':
        images = [self.images[index] for index in sorted(image_indices)]
        ids = {image['id'] for image in images}
        annotations = [record for record in self.annotations if record['image_id'] in ids]
        return dataclasses.replace(self, images=images, annotations=annotations, dropped=Counter())

    def with_categories(self, categories: Sequence[Record]) -> 'Labels':
        """Renumbered to ``categories``, by name. Boxes of other classes are dropped and counted.

        A category whose id is ``None`` keeps its place under a negative one, marked ``no_id``.
        """
        lowest = min([0, *(c['id'] for c in categories if isinstance(c['id'], int))])
        categories = [
            c | dict(id=lowest - place, no_id=True) if c['id'] is None else c
            for place, c in enumerate(categories, 1)
        ]
        known = {name for name, listed in zip(self.class_names, self.listed) if listed}
        categories = [c if c['name'] in known else c | dict(unlisted=True) for c in categories]
        wanted = {category['name']: category['id'] for category in categories}
        names = {category['id']: category['name'] for category in self.categories}
        annotations, dropped = [], Counter(self.dropped)
        for record in self.annotations:
            name = names[record['category_id']]
            if name in wanted:
                annotations.append(record | dict(category_id=wanted[name]))
            else:
                dropped[f'of class {name!r}, which the model does not have'] += 1
        return dataclasses.replace(
            self, categories=categories, annotations=annotations, dropped=dropped
        )

    def without_empty_boxes(self) -> 'Labels':
        """Boxes with no area inside their image are dropped and counted."""
        sizes = {i['id']: (i['width'] or math.inf, i['height'] or math.inf) for i in self.images}
        annotations, dropped = [], Counter(self.dropped)
        for record in self.annotations:
            (x, y, width, height), size = record['bbox'], sizes.get(record['image_id'])
            if size is None:
                dropped['on an image that is not listed'] += 1
            elif width <= 0 or height <= 0:
                dropped['with no area'] += 1
            elif x >= size[0] or y >= size[1] or x + width <= 0 or y + height <= 0:
                dropped['outside their image'] += 1
            else:
                annotations.append(record)
        return dataclasses.replace(self, annotations=annotations, dropped=dropped)

    def ignoring_smaller_than(self, side: float) -> 'Labels':
        """With boxes whose shorter side is under ``side`` pixels marked as crowds."""
        marked = [a | dict(iscrowd=1) if min(a['bbox'][2:]) < side else a for a in self.annotations]
        return dataclasses.replace(self, annotations=marked)

    def as_json(self, **info: str) -> str:
        annotations = [record | dict(id=n) for n, record in enumerate(self.annotations, 1)]
        parts = dict(images=self.images, categories=self.categories, annotations=annotations)
        return json.dumps(dict(info=info, **parts))

    def describe_dropped(self) -> str:
        return '; '.join(f'{count} {reason}' for reason, count in self.dropped.items())


def own_id(category: Record) -> object:
    """A category's id, or ``None`` where ``with_categories`` gave it only a placeholder."""
    return None if category.get('no_id') else category['id']


def annotation(number: int, image: int, category: int, box: list[float], crowd: bool) -> Record:
    """A clean record, for a format that has only these. ``box`` is xywh."""
    ids = dict(id=number, image_id=image, category_id=category)
    return dict(ids, bbox=box, area=box[2] * box[3], iscrowd=int(crowd))
