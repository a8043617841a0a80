"""The page that ``evaluate --report`` and ``fit`` write."""

from pathlib import Path

import numpy as np

from ..datasets.images import read_image
from ..datasets.labels import Labels
from ..datasets.results import Results
from ..evaluation import verdict
from ..evaluation.average_precision import IOU_THRESHOLDS, SIZES
from ..evaluation.chances import chance_curve, kinds_of
from ..evaluation.controls import CONTROLS, control_stds
from ..evaluation.matching import Pairs, judged, pair_up
from ..evaluation.scores import RELIABILITY_LEVELS, reliability, shape_for
from ..evaluation.shapes import Gaussian
from ..evaluation.summary import chance_rows, describe_matches, score_rows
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
        shape = Gaussian() if stds is raw else shape_for(pairs, stds)
        coverage[name] = RELIABILITY_LEVELS, reliability(pairs, stds, shape)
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


def _chance_chart(labels: Labels, results: Results) -> tuple[str, bytes]:
    found, ious = judged(labels, results)
    lines = {name: chance_curve(values, ious > 0) for name, values in kinds_of(found).items()}
    chart = line_chart(lines, True, xlabel='Stated chance', ylabel='Share that is real')
    return 'Is a detection real? Below the diagonal, the stated chance is too high.', chart


def _group_rows(summary: Record, by: str) -> list[Record]:
    """For each class or size: its AP, and how each promise did there."""
    bars, covers = summary.get('uncertainty', {}), summary.get('covers', {})
    sizes = {name: summary[f'AP_{name}'] for name in SIZES if summary[f'AP_{name}'] is not None}
    promises = [(bars, verdict.box_coverage, bars.get('coverage_level'))]
    promises += [(covers, verdict.cover_recall, covers.get('recall_level'))] * bool(covers)
    rows = []
    for name, ap in (summary['classes'] if by == 'class' else sizes).items():
        cells = []
        for scores, read, level in promises:
            score, count = read(scores.get(f'by_{by}', {}).get(name, {}))
            cells.append(
                dict(score=score, count=count, short=verdict.falls_short(score, count, level))
            )
        rows.append(dict(name=name, ap=ap, cells=cells))
    return rows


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
    if 'score' in summary['chances']:
        charts.append(_chance_chart(labels, results))
    if 'AP_by_iou' in summary:
        line = dict(AP=(IOU_THRESHOLDS, summary['AP_by_iou']))
        chart = line_chart(line, xlabel='IoU threshold', ylabel='AP', ylim=(0, 100))
        charts.append(('AP by IoU threshold: the right end needs exact edges.', chart))
    write_page(
        path,
        'report.html',
        summary=summary,
        images=len(labels.images),
        verdict=verdict.judge(summary),
        state=describe_matches(scores) if scores else '',
        rows=score_rows(scores),
        chance_rows=chance_rows(summary['chances']),
        groups={by: _group_rows(summary, by) for by in ('class', 'size')},
        charts=[(caption, data_url(chart)) for caption, chart in charts],
        galleries=galleries,
    )
