"""Detections as arrays, and as COCO results JSON with our extra fields."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..files import read_json
from .labels import Labels, Record, clean_records, corners, four_numbers, id_key

# Field of `Detections`, field of `pred_instances`, and key in the JSON.
_FIELDS = (
    ('boxes', 'bboxes', 'bbox'),
    ('stds', 'bbox_stds', 'bbox_std'),
    ('raw_stds', 'raw_bbox_stds', 'raw_bbox_std'),
    ('inner', 'inner_bboxes', 'bbox_inner'),
    ('outer', 'outer_bboxes', 'bbox_outer'),
)


@dataclasses.dataclass(frozen=True)
class Detections:
    """One row per detection. Boxes are xyxy; images and categories index a ``Labels``."""

    image_of: np.ndarray
    category_of: np.ndarray
    scores: np.ndarray
    boxes: np.ndarray
    stds: np.ndarray | None = None
    raw_stds: np.ndarray | None = None
    """Only once calibrated, like ``inner``, ``outer`` and ``level``."""
    inner: np.ndarray | None = None
    outer: np.ndarray | None = None
    level: float | None = None

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Any) -> 'Detections':
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **arrays)


def std_fields(pred: Mapping[str, Any]) -> list[Record]:
    """Each detection's JSON fields besides COCO's own. ``pred`` is ``pred_instances.to_dict()``."""
    records: list[Record] = [{} for _ in range(len(pred['scores']))]
    for _, field, key in _FIELDS[1:]:
        if field in pred:
            for record, values in zip(records, pred[field].tolist()):
                record[key] = values if 'std' in key else _xywh(values)
    if 'bbox_stds' in pred:
        level = pred.get('coverage_level')
        state = dict(calibrated=True, coverage_level=level) if level else dict(calibrated=False)
        for record in records:
            record.update(state)
    return records


def _xywh(box: Sequence[float]) -> list[float]:
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


def to_records(pred: Mapping[str, Any], category_ids: Sequence[Any], **image: Any) -> list[Record]:
    """One image's ``pred_instances.to_dict()`` as COCO results. ``image`` goes into each."""
    columns = (pred[field].tolist() for field in ('labels', 'bboxes', 'scores'))
    return [
        dict(image, category_id=category_ids[label], bbox=_xywh(box), score=score, **extra)
        for label, box, score, extra in zip(*columns, std_fields(pred))
    ]


def finite_score(record: Record) -> float:
    if not math.isfinite(float(record['score'])):
        raise ValueError(f'score is {record["score"]!r}')
    return float(record['score'])


def _check_record(record: Record, keys: Sequence[str]) -> None:
    finite_score(record)
    for key in keys:
        if min(four_numbers(record, key)) <= 0 and 'std' in key:
            raise ValueError(f'{key} is {record[key]!r}, but σ must be above 0')


def _image_finder(labels: Labels) -> Any:
    """``predict`` knows no ids, so its records are matched by file name, or by its last part."""
    by_name: dict[str, int | None] = {}
    for index, image in enumerate(labels.images):
        name = image.get('file_name', '').rpartition('/')[2]
        by_name[name] = None if name in by_name else index
    by_name |= {image.get('file_name', ''): index for index, image in enumerate(labels.images)}

    def find(record: Record) -> int | None:
        if 'file_name' not in record:
            return labels.image_index.get(id_key(record['image_id']))
        name = str(record['file_name']).replace('\\', '/')
        return by_name.get(name, by_name.get(name.rpartition('/')[2]))

    return find


def from_records(records: Any, labels: Labels, source: Path) -> Detections:
    """COCO results as arrays. Those on images that ``labels`` lacks have an ``image_of`` of -1."""
    find_image = _image_finder(labels)

    def indices(record: Record) -> tuple[int, int]:
        category = labels.category_index.get(id_key(record['category_id']))
        if category is None:
            raise ValueError(f'category_id {record["category_id"]!r} is not in the labels')
        image = find_image(record)
        return -1 if image is None else image, category

    where = np.array(clean_records(source, 'results', records, indices), int).reshape(-1, 2)
    if len(records) and where[:, 0].max() < 0:
        raise InputError(f'None of the images in {source} is in the labels. Use matching files.')
    present = set().union(*records) | {'bbox'}
    keys = {field: key for field, _, key in _FIELDS if key in present}
    try:
        scores = np.array([record['score'] for record in records], float)
        arrays = {
            field: np.array([record[key] for record in records], float).reshape(len(records), 4)
            for field, key in keys.items()
        }
        sound = all(np.isfinite(array).all() for array in (scores, *arrays.values()))
        sound &= all((array > 0).all() for field, array in arrays.items() if 'std' in field)
    except (KeyError, TypeError, ValueError):
        sound = False
    if not sound:  # only now is it worth going through the records, to name the bad one
        clean_records(source, 'results', records, lambda r: _check_record(r, list(keys.values())))
    arrays = {field: a if 'std' in field else corners(a) for field, a in arrays.items()}
    level = records[0].get('coverage_level') if records else None
    return Detections(where[:, 0], where[:, 1], scores, level=level and float(level), **arrays)


def read_results(path: Path, labels: Labels) -> Detections:
    return from_records(read_json(path), labels, path)
