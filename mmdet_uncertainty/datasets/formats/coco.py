"""COCO JSON, as people's tools really write it."""

import functools
import re
from collections import Counter
from pathlib import Path

import numpy as np

from ...errors import InputError
from ...files import Record, read_json
from ..labels import Labels
from ..records import class_name, clean_records, four_numbers, id_key, xywh
from .splits import Splits, by_split

_PATTERNS = ('*.json', 'annotations/*.json', '*/_annotations.coco.json', '*/labels.json')
_NO_BOXES = re.compile(r'captions|keypoints|image_info|panoptic|stuff|(^|/)(\.|notes\.json)')
# Each marks a region where neither a detection nor a miss counts.
_CROWD_FLAGS = ('iscrowd', 'is_crowd', 'ignore', 'difficult', 'IsGroupOf')


def _files_in(folder: Path) -> list[Path]:
    near = {file for pattern in _PATTERNS for file in folder.glob(pattern)}
    return sorted(f for f in near if not _NO_BOXES.search(f.relative_to(folder).as_posix()))


def find_named_splits(path: Path, images: Path | None) -> Splits:
    if path.is_file():
        other = path.suffix.lower() in ('.txt', '.xml', '.yaml', '.yml', '.names')
        return {} if other else dict(all=functools.partial(read_coco, path))
    return {s: functools.partial(read_coco, f) for s, f in by_split(path, _files_in(path)).items()}


def find_lone_file(path: Path, images: Path | None) -> Splits:
    if len(files := _files_in(path)) > 1:
        names = ', '.join(file.name for file in files[:5])
        raise InputError(f'{path} has several JSON files ({names}). Give the one with the labels.')
    return dict(all=functools.partial(read_coco, files[0])) if files else {}


def _is_set(flag: object) -> bool:
    return bool(flag) and str(flag).lower() not in ('0', '0.0', 'false', 'no')


def _clean_image(record: Record) -> Record:
    image = record | dict(id=record['id'])
    if 'file_name' in record:
        image['file_name'] = str(record['file_name']).replace('\\', '/')
    for key in ('width', 'height'):
        image[key] = max(int(float(record.get(key) or 0)), 0)  # 0: not stated
    return image


def _clean_category(record: Record) -> Record:
    return record | dict(id=record['id'], name=class_name(record.get('name', record['id'])))


def _box(record: Record) -> list[float]:
    outline = record.get('segmentation')
    if not record.get('bbox') and outline and isinstance(outline, list):
        points = np.hstack(outline).astype(float).reshape(-1, 2)
        record['bbox'] = xywh(*points.min(axis=0).tolist(), *points.max(axis=0).tolist())
    box, mode = four_numbers(record, 'bbox'), record.pop('bbox_mode', 1)  # Detectron2's
    if mode not in (0, 1):
        raise ValueError(f'its bbox_mode is {mode!r}, and only 0 and 1 are boxes in pixels')
    return box if mode else xywh(*box)


def _clean_annotation(record: Record) -> Record:
    more = record.get('attributes')
    stated = more | record if isinstance(more, dict) else record
    if float(stated.get('rotation') or 0) % 180:
        raise ValueError(f'its box has a rotation of {stated["rotation"]}, and must be upright')
    crowd = any(_is_set(stated[flag]) for flag in _CROWD_FLAGS if flag in stated)
    box = [0.0] * 4 if _is_set(stated.get('outside')) else _box(record)  # CVAT: out of view
    area = max(float(record.get('area') or 0), 0) or box[2] * box[3]
    ids = dict(image_id=record['image_id'], category_id=record['category_id'])
    record.update(ids, bbox=box, area=area, iscrowd=int(crowd))
    return record


def _one_for_each_name(path: Path, listed: list[Record], used: set[str]) -> list[Record]:
    """A class is its name. VIA lists it for each box, and Roboflow names a parent after it."""
    names: dict[str, str] = {}
    for category in listed:
        if (name := names.setdefault(id_key(category['id']), category['name'])) != category['name']:
            both = f'{name!r} and {category["name"]!r}'
            raise InputError(f'{path}: {both} have the id {category["id"]}. Renumber them.')
    kept: dict[str, Record] = {}
    for category in sorted(listed, key=lambda c: id_key(c['id']) not in used):
        first = kept.setdefault(category['name'], category)
        if category['id'] not in (first['id'], *first.get('other_ids', ())):
            first.setdefault('other_ids', []).append(category['id'])
    return [category for category in listed if kept[category['name']] is category]


def read_coco(path: Path) -> Labels:
    content = read_json(path)
    content = content if isinstance(content, dict) else {}
    images = clean_records(path, 'images', content.get('images'), _clean_image)
    listed = clean_records(path, 'categories', content.get('categories'), _clean_category)
    boxes = clean_records(path, 'annotations', content.get('annotations'), _clean_annotation)
    for repeated, count in Counter(id_key(image['id']) for image in images).most_common(1):
        if count > 1:
            raise InputError(f'{path}: {count} images have the id {repeated}. Renumber them.')
    categories = _one_for_each_name(path, listed, {id_key(box['category_id']) for box in boxes})
    stated = isinstance(content.get('info'), dict) and content['info'].get('image_dir')
    image_dir = path.parent / str(stated) if stated else None  # in the files that `fit` writes
    labels = Labels(images, categories, boxes, image_dir=image_dir, source=path)

    for record in boxes:
        image = labels.image_index.get(id_key(record['image_id']))
        category = labels.category_index.get(id_key(record['category_id']))
        if category is None:
            raise InputError(
                f'{path}: annotation {record.get("id")} has category_id {record["category_id"]!r}, '
                'which is not among the categories. Add that category.'
            )
        record['image_id'] = None if image is None else images[image]['id']
        record['category_id'] = categories[category]['id']
    return labels


def check_box_form(labels: Labels) -> None:
    """Refuse boxes that are plainly something other than x, y, width and height in pixels."""
    cure = 'COCO wants x, y, width and height in pixels; convert them.'
    values = np.array([record['bbox'] for record in labels.annotations]).reshape(-1, 4)
    if values.any() and np.quantile(values.max(axis=1), 0.9) <= 1.05:
        raise InputError(
            f'{labels.source}: the boxes are normalised, fractions of the image. {cure}'
        )
    known = {i['id']: (i['width'] or np.inf, i['height'] or np.inf) for i in labels.images}
    sizes = [known.get(record['image_id'], (np.inf, np.inf)) for record in labels.annotations]
    start, end, limits = values[:, :2], values[:, 2:], np.reshape(sizes, (-1, 2))
    if len(values) < 3 or ((end >= start) & (end <= limits + 2)).all(axis=1).mean() < 0.95:
        return
    areas = np.array([record['area'] for record in labels.annotations])
    area_tells = np.isclose(areas, (end - start).prod(axis=1), 0.01) & (areas < 0.9 * end.prod(1))
    if (area_tells | (start + end > 1.05 * limits).any(axis=1)).mean() > 0.2:
        raise InputError(f'{labels.source}: the boxes are corners, xyxy. {cure}')
