"""Detections on many images as arrays, and as COCO results JSON with our extra fields."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_masks

from ..errors import InputError
from ..files import Record, read_json
from .labels import Labels, own_id
from .paths import PathIndex, parts_of
from .records import class_name, clean_records, corners, four_numbers, id_key, xywh

FIELDS = (
    ('boxes', 'bboxes', 'bbox'),
    ('stds', 'bbox_stds', 'bbox_std'),
    ('raw_stds', 'raw_bbox_stds', 'raw_bbox_std'),
    ('inner', 'inner_bboxes', 'bbox_inner'),
    ('outer', 'outer_bboxes', 'bbox_outer'),
)
"""Each one's name in ``Results`` and ``Detections``, in ``pred_instances``, and in the JSON."""
COVER = 'cover', 'cover_bboxes', 'bbox_cover'
"""NaN in an array, and absent from the JSON, for a detection that the promise leaves out."""
SHARED = ('coverage_level', 'error_shape', 'recall_level', 'recall_min_size')
"""What a calibration says of all its detections, in ``pred_instances``' metainfo and the JSON."""


@dataclasses.dataclass(frozen=True)
class Results:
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
    error_shape: Sequence[float] | None = None
    probabilities: np.ndarray | None = None
    cover: np.ndarray | None = None
    """Only with a promise, like ``recall_level``."""
    recall_level: float | None = None
    recall_min_size: float = 0
    masks: np.ndarray | None = None
    """COCO's run-length codes."""
    dropped: Counter[str] = dataclasses.field(default_factory=Counter)
    """How many records were left out, by reason."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray) -> 'Results':
        arrays = {k: v[rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **arrays)


def std_fields(pred: Record) -> list[Record]:
    """Each detection's JSON fields besides COCO's own. ``pred`` is ``pred_instances.to_dict()``."""
    columns = {}
    for _, field, key in FIELDS[1:]:
        if field in pred:
            rows = pred[field].tolist()
            columns[key] = rows if 'std' in key else [xywh(*row) for row in rows]
    if not columns:
        return [{} for _ in range(len(pred['scores']))]
    if 'probabilities' in pred:
        columns['probability'] = pred['probabilities'].tolist()
    shared = dict(calibrated='coverage_level' in pred) | {k: pred[k] for k in SHARED if k in pred}
    records = [dict(zip(columns, values), **shared) for values in zip(*columns.values())]
    for record, box in zip(records, pred[COVER[1]].tolist() if COVER[1] in pred else ()):
        if not math.isnan(box[0]):
            record[COVER[2]] = xywh(*box)
    return records


def class_fields(category: Record) -> Record:
    return dict(category_id=own_id(category), category_name=category['name'])


def to_records(pred: Record, categories: Sequence[Record], **image: object) -> list[Record]:
    """One image's ``pred_instances.to_dict()`` as COCO results. ``image`` goes into each."""
    columns = (pred[field].tolist() for field in ('labels', 'bboxes', 'scores'))
    records = [
        dict(image, **class_fields(categories[label]), bbox=xywh(*box), score=score, **extra)
        for label, box, score, extra in zip(*columns, std_fields(pred))
    ]
    for record, mask in zip(records, pred.get('masks', ())):
        code = coco_masks.encode(np.asfortranarray(mask.cpu().numpy(), np.uint8))
        record['segmentation'] = dict(size=code['size'], counts=code['counts'].decode())
    return records


def to_arrays(records: Sequence[Record], classes: Sequence[str]) -> Record:
    """The reverse of ``to_records``, in numpy."""
    first, none = records[0] if records else dict(bbox=None), [math.nan] * 4
    pred: Record = {key: first[key] for key in SHARED if key in first}
    pred['scores'] = np.array([record['score'] for record in records], np.float32)
    pred['labels'] = np.array([classes.index(r['category_name']) for r in records], int)
    for _, field, key in (*FIELDS, COVER):
        if key in first or key == COVER[2] and 'recall_level' in first:
            values = [record.get(key, none) for record in records]
            pred[field] = np.array(values) if 'std' in key else corners(values)
    if 'segmentation' in first:
        masks = coco_masks.decode([record['segmentation'] for record in records])
        pred['masks'] = masks.transpose(2, 0, 1).astype(bool)
    return pred


def finite_score(record: Record) -> float:
    if not math.isfinite(float(record['score'])):
        raise ValueError(f'score is {record["score"]!r}')
    return float(record['score'])


def _check_record(record: Record, keys: Sequence[str]) -> None:
    finite_score(record)
    for key in keys:
        if min(four_numbers(record, key)) <= 0 and 'std' in key:
            raise ValueError(f'{key} is {record[key]!r}, but σ must be above 0')


def _images_by_name(names: set[str], labels: Labels, source: Path) -> dict[str, int]:
    """The image that each path names. A path that fits several is refused, on either side."""
    own = [image.get('file_name', '') for image in labels.images]
    index, claims = PathIndex(own), dict[int, list[str]]()
    for name in sorted(names):
        if len(fits := index.find(name)) > 1:
            both = f'{own[fits[0]]} and {own[fits[1]]} in {labels.source}'
            raise InputError(
                f'{source}: {name} fits both {both}. Predict on the labels themselves.'
            )
        for image in fits:
            claims.setdefault(image, []).append(name)
    for image, rivals in claims.items():
        if len(rivals) > 1:
            whole = PathIndex([str(labels.path(image))] * bool(labels.image_dir))
            same = [name for name in rivals if parts_of(name) == parts_of(own[image])]
            claims[image] = same or [name for name in rivals if whole.find(name)]
            if len(claims[image]) != 1:
                raise InputError(
                    f'{source}: both {rivals[0]} and {rivals[1]} fit {own[image]} in '
                    f'{labels.source}. Predict on the labels themselves.'
                )
    return {rivals[0]: image for image, rivals in claims.items()}


def _images_by_id(labels: Labels, own_ids: bool) -> Mapping[str, int]:
    """YOLO and VOC have no ids, and their tools write the file's stem for one."""
    if own_ids or labels.format == 'COCO':
        return labels.image_index
    stems = [Path(image['file_name']).stem for image in labels.images]
    stems = [str(int(stem)) if stem.isdecimal() else stem for stem in stems]
    counts = Counter(stems)
    return {stem: index for index, stem in enumerate(stems) if counts[stem] == 1}


def _owners(records: object, labels: Labels, source: Path, own_ids: bool) -> np.ndarray:
    """``(N, 2)``: each record's image and class in ``labels``, or -1. Names come before ids."""
    names = clean_records(source, 'results', records, lambda record: record.get('file_name'))
    by_path = _images_by_name({str(name) for name in names if name}, labels, source)
    by_id, by_name = (
        _images_by_id(labels, own_ids),
        {n: i for i, n in enumerate(labels.class_names)},
    )
    has_paths = any('file_name' in image for image in labels.images)

    def indices(record: Record) -> tuple[int, int]:
        if 'category_name' in record:
            category = by_name.get(class_name(record['category_name']), -1)
        elif labels.format == 'VOC':
            raise ValueError('it has no category_name, and VOC labels have no ids')
        elif (category := labels.category_index.get(id_key(record['category_id']), -1)) < 0:
            raise ValueError(f'category_id {record["category_id"]!r} is not in the labels')
        if has_paths and record.get('file_name'):
            return by_path.get(str(record['file_name']), -1), category
        return by_id.get(id_key(record['image_id']), -1), category

    return np.array(clean_records(source, 'results', records, indices), int).reshape(-1, 2)


def _promised(records: list[Record], present: set[str], source: Path) -> Record:
    """The fields of ``Results`` that a calibration adds, besides σ and the bands."""

    def share(record: Record, key: str) -> float:
        if not 0 <= float(record[key]) <= 1:
            raise ValueError(f'{key} is {record[key]!r}, which is not from 0 to 1')
        return float(record[key])

    def shape(record: Record) -> tuple[float, float]:
        dof, scale = map(float, record['error_shape'])
        if not (1 < dof < math.inf and 0 < scale < math.inf):
            raise ValueError(f'error_shape is {record["error_shape"]!r}')
        return dof, scale

    def each(clean: Callable[[Record], object]) -> np.ndarray:
        return np.array(clean_records(source, 'results', records, clean), float)

    def common(key: str, read: Callable[[Record, str], float] = share) -> float | None:
        if key not in present:
            return None
        if len({str(record.get(key)) for record in records}) > 1:
            raise InputError(f'{source} mixes several {key}. Score each on its own.')
        return clean_records(source, 'results', records[:1], lambda r: r[key] and read(r, key))[0]

    fields: Record = dict(level=common('coverage_level'), recall_level=common('recall_level'))
    fields['recall_min_size'] = common('recall_min_size', lambda r, key: float(r[key])) or 0
    if 'error_shape' in present:
        fields['error_shape'] = tuple(np.median(each(shape), axis=0).tolist())
    if 'probability' in present:
        fields['probabilities'] = each(lambda record: share(record, 'probability'))
    if (key := COVER[2]) in present:
        none = [math.nan] * 4
        fields['cover'] = corners(each(lambda r: four_numbers(r, key) if r.get(key) else none))
    return fields


def from_records(records: list[Record], labels: Labels, file: Path | None = None) -> Results:
    """COCO results as arrays. Those of images or classes that ``labels`` lacks are dropped."""
    source = file or Path('the detections')
    owners = _owners(records, labels, source, own_ids=file is None)
    present = set().union(*records) | {'bbox'}
    keys = {field: key for field, _, key in FIELDS if key in present}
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
        check = functools.partial(_check_record, keys=list(keys.values()))
        clean_records(source, 'results', records, check)
    arrays = {field: a if 'std' in field else corners(a) for field, a in arrays.items()}
    if records and all(isinstance(record.get('segmentation'), dict) for record in records):
        arrays['masks'] = np.array([record['segmentation'] for record in records], object)
    strays = (owners < 0).sum(axis=0).tolist()
    dropped = +Counter(dict(zip(('images', 'classes'), strays)))
    fields: Record = dict(arrays, dropped=dropped) | _promised(records, present, source)
    results = Results(owners[:, 0], owners[:, 1], scores, **fields)
    return results[owners.min(axis=1) >= 0]


def read_results(path: Path, labels: Labels) -> Results:
    records = clean_records(path, 'results', read_json(path), lambda record: record)
    results = from_records(records, labels, path)
    for kind, count in results.dropped.items():
        if count == len(records):
            raise InputError(f'None of the {kind} in {path} is in the labels. Use matching files.')
    return results
