"""The page that ``evaluate --report`` and ``fit`` write."""

from pathlib import Path

import numpy as np

from ..datasets.images import read_image
from ..datasets.labels import Labels
from ..datasets.results import Results
from ..evaluation.average_precision import IOU_THRESHOLDS
from ..evaluation.controls import CONTROLS, control_stds
from ..evaluation.matching import Pairs, pair_up
from ..evaluation.scores import RELIABILITY_LEVELS, reliability
from ..evaluation.summary import describe_matches, score_rows
from ..files import Record
from .bands import LABEL_COLOUR, PREDICTION_COLOUR, band_of
from .pages import crop_url, data_url, write_page
from .plots import line_chart

_GALLERY = 12


def _std_charts(labels: Labels, pairs: Pairs) -> list[tuple[str, bytes]]:
    raw = pairs.results.raw_stds
    kinds = {'raw σ': pairs.stds} if raw is None else {'calibrated σ': pairs.stds, 'raw σ': raw}
    kinds |= {CONTROLS[name]: stds for name, stds in control_stds(labels, pairs).items()}
    coverage, spread = {}, {}
    for name, stds in kinds.items():
        coverage[name] = RELIABILITY_LEVELS, reliability(pairs.errors, stds)
        tenths = np.array_split(np.argsort(stds, axis=None), 10)
        spread[name] = tuple(
            [np.sqrt(np.mean(values.ravel()[tenth] ** 2)) for tenth in tenths]
            for values in (stds, pairs.errors)
        )
    return [
        (
            'Reliability: below the diagonal, the error bars are too narrow.',
            line_chart(coverage, True, xlabel='Promised share of edges', ylabel='Observed share'),
        ),
        (
            'Error against σ, by tenths of the edges: a longer line tells more edges apart.',
            line_chart(spread, True, xlabel='σ, px', ylabel='Root mean square error, px'),
        ),
    ]


def _gallery(labels: Labels, pairs: Pairs) -> list[dict[str, str]]:
    cards = []
    for index, box in enumerate(pairs.results.boxes):
        image = pairs.results.image_of[index]
        drawn = [
            (box, PREDICTION_COLOUR, band_of(pairs.results, index)),
            (pairs.truths[index], LABEL_COLOUR, None),
        ]
        share = np.mean(pairs.stds[index] / pairs.sides[index])
        text = f'{labels.class_names[pairs.results.category_of[index]]}, σ {share:.1%} of the side'
        url = crop_url(read_image(labels.path(image)), box, drawn)
        cards.append(dict(url=url, text=text, name=labels.images[image]['file_name']))
    return cards


def write_report(
    path: Path, labels: Labels, results: Results, summary: Record, has_images: bool
) -> None:
    """``summary`` comes from ``summarise``. Without the images there are no galleries."""
    scores, charts, galleries = summary.get('uncertainty', {}), [], {}
    if 'model' in scores:
        pairs = pair_up(labels, results, scores['min_score'])
        charts += _std_charts(labels, pairs)
        order = np.argsort((pairs.stds / pairs.sides).mean(axis=1))
        for title, rows in (('The surest boxes', order), ('The least sure boxes', order[::-1])):
            if has_images:
                galleries[title] = _gallery(labels, pairs[rows[:_GALLERY]])
    if 'AP_by_iou' in summary:
        line = dict(AP=(IOU_THRESHOLDS, summary['AP_by_iou']))
        chart = line_chart(line, xlabel='IoU threshold', ylabel='AP', ylim=(0, 100))
        charts.append(('AP by IoU threshold: the right end needs exact edges.', chart))
    write_page(
        path,
        'report.html',
        summary=summary,
        images=len(labels.images),
        state=describe_matches(scores) if scores else 'These results have no σ.',
        rows=score_rows(scores),
        groups={title: scores.get(f'by_{title}') for title in ('class', 'size')},
        charts=[(caption, data_url(chart)) for caption, chart in charts],
        galleries=galleries,
    )
