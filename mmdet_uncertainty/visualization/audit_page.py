"""The page and the CSV that ``audit`` writes."""

import csv
import io
from pathlib import Path

from ..datasets.images import read_image
from ..datasets.labels import Labels
from ..evaluation.audit import EDGES, Audit
from ..files import write_text
from .bands import LABEL_COLOUR, PREDICTION_COLOUR, band_of
from .pages import crop_url, write_page

_COLUMNS = ['annotation_id', 'image_id', 'file_name', 'class', 'label_x', 'label_y', 'label_w']
_COLUMNS += ['label_h', 'sigmas', 'edge', 'score', *(f'suggested_{part}' for part in 'xywh')]


def _as_text(value: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(('=', '+', '-', '@'))
    return f"'{value}" if is_formula else value


def write_audit(folder: Path, labels: Labels, audit: Audit, shown: int) -> None:
    """``audit.csv`` with every label, the unmatched last, and ``audit.html`` with the first few."""
    pairs = audit.pairs
    rows, cards = [], []
    for rank, index in enumerate([*pairs.annotation_of, *audit.unmatched]):
        record, image = labels.annotations[index], labels.image_of[index]
        name, kind = (
            labels.images[image]['file_name'],
            labels.class_names[labels.category_of[index]],
        )
        rows.append([record.get('id'), record['image_id'], name, kind, *record['bbox']])
        if rank >= len(pairs):
            rows[-1] += [''] * (len(_COLUMNS) - len(rows[-1]))
            continue
        box, distances = pairs.results.boxes[rank], audit.distances[rank]
        edge, suggested = EDGES[distances.argmax()], [*box[:2], *(box[2:] - box[:2])]
        figures = [
            round(float(v), 3) for v in (distances.max(), pairs.results.scores[rank], *suggested)
        ]
        rows[-1] += [figures[0], edge, *figures[1:]]
        if rank < shown:
            pixels, label = read_image(labels.path(image)), pairs.truths[rank]
            around = box.copy()
            around[:2], around[2:] = box[:2].clip(max=label[:2]), box[2:].clip(min=label[2:])
            views = (
                (label, LABEL_COLOUR, None),
                (box, PREDICTION_COLOUR, band_of(pairs.results, rank)),
            )
            text = f'{kind}: the {edge} edge is {distances.max():.1f} σ away'
            urls = [crop_url(pixels, around, [view]) for view in views]
            cards.append(dict(urls=urls, text=text, name=name, id=record.get('id')))

    table = io.StringIO()
    csv.writer(table).writerows([_COLUMNS, *(map(_as_text, row) for row in rows)])
    write_text(folder / 'audit.csv', table.getvalue())
    counts = dict(judged=len(pairs), unmatched=len(audit.unmatched))
    state = 'raw' if pairs.results.level is None else 'calibrated'
    write_page(folder / 'audit.html', 'audit.html', cards=cards, state=state, **counts)
