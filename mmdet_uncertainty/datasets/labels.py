"""COCO label files, as people's tools really write them."""

import dataclasses
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import read_json

Record = dict[str, Any]


def id_key(value: Any) -> str:
    """Ids compare as text, since tools disagree on ``7``, ``7.0`` and ``"7"``."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def four_numbers(record: Record, key: str) -> list[float]:
    values = record[key]
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(f'{key} is {values!r}, which is not four finite numbers')
    return numbers


def corners(xywh: Any) -> np.ndarray:
    """``(N, 4)`` COCO boxes to xyxy."""
    boxes = np.array(xywh, dtype=float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


@dataclasses.dataclass(frozen=True)
class Labels:
    """Clean COCO records. The array properties have one row per annotation."""

    images: list[Record]
    categories: list[Record]
    annotations: list[Record]
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many annotations were left out, by reason."""
    image_dir: Path | None = None
    """From ``info``, in the label files that ``fit`` writes."""

    @cached_property
    def image_index(self) -> dict[str, int]:
        return {id_key(image['id']): index for index, image in enumerate(self.images)}

    @cached_property
    def category_index(self) -> dict[str, int]:
        return {id_key(category['id']): index for index, category in enumerate(self.categories)}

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

    @property
    def class_names(self) -> list[str]:
        return [category['name'] for category in self.categories]

    def subset(self, image_indices: Iterable[int]) -> 'Labels':
        images = [self.images[index] for index in sorted(image_indices)]
        ids = {image['id'] for image in images}
        return Labels(
            images, self.categories, [a for a in self.annotations if a['image_id'] in ids]
        )

    def split(self, *counts: int) -> list['Labels']:
        """Random parts with these numbers of images, and then the rest. Always the same parts."""
        order = np.random.RandomState(0).permutation(len(self.images))
        return [self.subset(part) for part in np.split(order, np.cumsum(counts))]

    def with_categories(self, categories: Sequence[Record]) -> 'Labels':
        """Renumbered to ``categories``, by name. Boxes of other classes are dropped and counted."""
        wanted = {category['name']: category['id'] for category in categories}
        names = {category['id']: category['name'] for category in self.categories}
        annotations, dropped = [], Counter(self.dropped)
        for record in self.annotations:
            name = names[record['category_id']]
            if name in wanted:
                annotations.append(record | dict(category_id=wanted[name]))
            else:
                dropped[f'of class {name!r}, which the model does not have'] += 1
        return Labels(self.images, list(categories), annotations, dropped)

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


def _clean_image(record: Record) -> Record:
    image = record | dict(id=record['id'])
    if 'file_name' in record:
        image['file_name'] = str(record['file_name']).replace('\\', '/')
    for key in ('width', 'height'):
        image[key] = int(float(record.get(key) or 0))  # 0: not stated
    return image


def _clean_category(record: Record) -> Record:
    return record | dict(id=record['id'], name=str(record.get('name', record['id'])))


def _clean_annotation(record: Record) -> Record:
    box = four_numbers(record, 'bbox')
    return record | dict(
        image_id=record['image_id'],
        category_id=record['category_id'],
        bbox=box,
        area=float(record.get('area') or box[2] * box[3]),
        iscrowd=int(float(record.get('iscrowd') or 0)),
    )


def clean_records(path: Path, name: str, records: Any, clean: Any) -> list[Any]:
    """Apply ``clean`` to each record of a JSON list, and name the first that it cannot read."""
    if not isinstance(records, list):
        raise InputError(f'{path} has no list of {name}. It must be in COCO format.')
    cleaned = []
    for index, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise ValueError('it is not an object')
            cleaned.append(clean(record))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            fault = f'it has no {error}' if isinstance(error, KeyError) else error
            raise InputError(f'{path}, {name}[{index}]: {fault}. Correct or remove it.') from None
    return cleaned


def read_labels(path: Path) -> Labels:
    """Read a COCO label file. Boxes with no area inside their image are dropped and counted."""
    content = read_json(path)
    content = content if isinstance(content, dict) else {}
    images = clean_records(path, 'images', content.get('images'), _clean_image)
    categories = clean_records(path, 'categories', content.get('categories'), _clean_category)
    image_dir = isinstance(content.get('info'), dict) and content['info'].get('image_dir')
    labels = Labels(images, categories, [], image_dir=Path(str(image_dir)) if image_dir else None)
    for name, records in (('images', images), ('categories', categories)):
        for repeated, count in Counter(id_key(record['id']) for record in records).most_common(1):
            if count > 1:
                raise InputError(f'{path}: {count} {name} have the id {repeated}. Renumber them.')

    for record in clean_records(path, 'annotations', content.get('annotations'), _clean_annotation):
        image_index = labels.image_index.get(id_key(record['image_id']))
        category_index = labels.category_index.get(id_key(record['category_id']))
        if category_index is None:
            raise InputError(
                f'{path}: annotation {record.get("id")} has category_id {record["category_id"]!r}, '
                'which is not among the categories. Add that category.'
            )
        if image_index is None:
            labels.dropped['on an image that is not listed'] += 1
            continue
        image, (x, y, width, height) = images[image_index], record['bbox']
        right, bottom = image['width'] or math.inf, image['height'] or math.inf
        if width <= 0 or height <= 0:
            labels.dropped['with no area'] += 1
        elif x >= right or y >= bottom or x + width <= 0 or y + height <= 0:
            labels.dropped['outside their image'] += 1
        else:
            ids = dict(image_id=image['id'], category_id=categories[category_index]['id'])
            labels.annotations.append(record | ids)
    return labels
