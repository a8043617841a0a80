"""The page and the tables that ``audit`` writes."""

import csv
import functools
import io
from pathlib import Path

import numpy as np

from ..datasets.images import read_image
from ..datasets.labels import Labels
from ..datasets.records import xywh
from ..evaluation.audit import EDGES, Audit
from ..files import Record, write_text
from .bands import LABEL_COLOUR, PREDICTION_COLOUR, band_of
from .pages import crop_url, write_page

TABLES = dict(
    moved='audit.csv', missing='missing.csv', spurious='spurious.csv', wrong_class='wrong_class.csv'
)
_COLUMNS = ['annotation_id', 'image_id', 'file_name', 'class', 'label_x', 'label_y', 'label_w']
_COLUMNS += ['label_h', 'sigmas', 'edge', 'score', *(f'suggested_{part}' for part in 'xywh')]
_COLUMNS += ['suggested_class', 'doubt']
_CAPTIONS = dict(
    moved='{class}: the {edge} edge is {sigmas:.1f} σ away',
    missing='{suggested_class} with no label',
    spurious='{class} with no detection of its own',
    wrong_class='{class}, or rather {suggested_class}',
)


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(('=', '+', '-', '@'))
    return f"'{value}" if is_formula else value


def rows_of(labels: Labels, audit: Audit, kind: str) -> list[Record]:
    """The table of one kind of fault. A row lacks the columns of a box that it does not have."""
    found, findings, names, rows = audit.results, audit.findings[kind], labels.class_names, []
    for doubt, label, row in zip(*(column.tolist() for column in vars(findings).values())):
        image = labels.images[labels.image_of[label] if label >= 0 else found.image_of[row]]
        cells = dict(image_id=image['id'], file_name=image['file_name'], doubt=round(doubt, 4))
        if label >= 0:
            record = labels.annotations[label]
            cells['annotation_id'] = record.get('id')
            cells.update(zip(_COLUMNS[3:8], (names[labels.category_of[label]], *record['bbox'])))
        if row >= 0:
            figures = [round(float(v), 3) for v in (found.scores[row], *xywh(*found.boxes[row]))]
            cells.update(zip(_COLUMNS[10:16], (*figures, names[found.category_of[row]])))
        if min(label, row) >= 0:
            distances = audit.distances(labels, label, row)
            cells.update(sigmas=round(float(distances.max()), 3), edge=EDGES[distances.argmax()])
        rows.append(cells)
    return rows


def worth_a_look(kind: str, rows: list[Record]) -> int:
    """False detections are far more common than faulty labels, so they need more doubt."""
    return sum(row['doubt'] >= (0.5 if kind == 'missing' else 0.2) for row in rows)


def _cards(labels: Labels, audit: Audit, kind: str, rows: list[Record]) -> list[Record]:
    found, findings, cards = audit.results, audit.findings[kind], []
    read = functools.lru_cache(4)(read_image)
    for cells, label, row in zip(rows, findings.annotation_of, findings.detection_of):
        image = labels.image_of[label] if label >= 0 else found.image_of[row]
        views: list[tuple] = [(labels.boxes[label], LABEL_COLOUR, None)] if label >= 0 else []
        views += [(found.boxes[row], PREDICTION_COLOUR, band_of(found, row))] if row >= 0 else []
        boxes = np.array([view[0] for view in views])
        around = np.append(boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0))
        # A missing label can be judged only beside those that are there.
        there = labels.boxes[labels.image_of == image] if label < 0 else ()
        context = [(box, LABEL_COLOUR, None) for box in there]
        urls = [crop_url(read(labels.path(image)), around, [*context, view]) for view in views]
        cards.append(dict(cells, urls=urls, text=_CAPTIONS[kind].format_map(cells)))
    return cards


def write_audit(
    folder: Path, labels: Labels, audit: Audit, tables: dict[str, list[Record]], top: int, note: str
) -> None:
    """A CSV for each of ``tables``, and ``audit.html`` with at most ``top`` of each."""
    lists = {}
    for kind, rows in tables.items():
        text = io.StringIO()
        cells = ([_as_text(row.get(column, '')) for column in _COLUMNS] for row in rows)
        csv.writer(text).writerows([_COLUMNS, *cells])
        write_text(folder / TABLES[kind], text.getvalue())
        count = worth_a_look(kind, rows)
        cards = _cards(labels, audit, kind, rows[: min(top, count)])
        lists[kind] = dict(count=count, cards=cards, file=TABLES[kind])
    counts = dict(labels=int((~labels.crowd).sum()), images=len(labels.images))
    write_page(folder / 'audit.html', 'audit.html', lists=lists, note=note, **counts)
