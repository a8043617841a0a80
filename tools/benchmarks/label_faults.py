"""Finding four kinds of faulty label in bccd, beside cleanlab (`pip install cleanlab`).

Both get the same detections. cleanlab runs with its own thresholds and with lower ones, and each
kind is ranked by whichever of its scores, under whichever threshold, finds that kind best.
"""

import dataclasses
import itertools

import common
import numpy as np
from cleanlab.object_detection import rank
from short_runs import results_on, short_run

from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.records import xywh
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.evaluation.audit import KINDS, audit_labels
from mmdet_uncertainty.evaluation.matching import overlaps

SHARE, SEEDS = 0.05, range(10)


@dataclasses.dataclass
class Spoiled:
    labels: Labels
    fault_of: np.ndarray
    """Each annotation's kind of fault, or ''."""
    dropped: Labels


def spoil(clean: Labels, seed: int) -> Spoiled:
    """``SHARE`` of the labels for each kind. One edge moves by a fifth of its side; an invented
    label is a copy of another at a random place."""
    rng, count = np.random.default_rng(seed), round(SHARE * len(clean.annotations))
    faults = np.array([*KINDS, ''])[(rng.permutation(len(clean.boxes)) // count).clip(max=4)]
    ids, kept, dropped = [category['id'] for category in clean.categories], [], []
    for record, box, image, fault in zip(
        clean.annotations, clean.boxes.copy(), clean.image_of, faults
    ):
        size = np.tile(box[2:] - box[:2], 2)
        if fault == 'moved':
            edge = rng.integers(4)
            box[edge] += rng.choice((-0.2, 0.2)) * size[edge]
            record = record | dict(bbox=xywh(*box))
        elif fault == 'wrong_class':
            others = [number for number in ids if number != record['category_id']]
            record = record | dict(category_id=int(rng.choice(others)))
        elif fault == 'spurious':
            room = np.array([clean.images[image][side] for side in ('width', 'height')]) - size[:2]
            kept.append((record | dict(bbox=[*rng.random(2) * room, *size[:2]]), fault))
            fault = ''
        (dropped if fault == 'missing' else kept).append((record, fault))
    labels, gone = (
        dataclasses.replace(clean, annotations=[record for record, _ in part])
        for part in (kept, dropped)
    )
    return Spoiled(labels, np.array([fault for _, fault in kept]), gone)


def hits_of(
    kind: str, order: np.ndarray, spoiled: Spoiled, found: Results
) -> tuple[np.ndarray, int]:
    """Whether each ranked label or detection is a fault of that kind, and how many there are."""
    if kind != 'missing':
        return spoiled.fault_of[order] == kind, (spoiled.fault_of == kind).sum()
    gone, hits, taken = spoiled.dropped, np.zeros(len(order), bool), set()
    ious = overlaps(found.boxes[order, None], gone.boxes) * (
        found.image_of[order, None] == gone.image_of
    )
    for place in np.flatnonzero(ious.max(axis=1) >= 0.5):
        hits[place] = (label := ious[place].argmax()) not in taken
        taken.add(label)
    return hits, len(gone.boxes)


def figures_of(hits: np.ndarray, total: int) -> tuple[float, float]:
    """Average precision, and the false alarms on the way to half of the faults."""
    found = hits.cumsum()
    alarms = (~hits).cumsum()[np.searchsorted(found, total / 2).clip(max=len(hits) - 1)]
    return (hits * found / np.arange(1, len(hits) + 1)).sum() / total, alarms


def cleanlab_rankings(labels: Labels, found: Results) -> dict[str, dict[str, np.ndarray]]:
    """For detections and for labels: each of its rankings, the worst first."""
    images, classes = range(len(labels.images)), range(len(labels.categories))
    own = [np.flatnonzero(labels.image_of == image) for image in images]
    rows = [
        [np.flatnonzero((found.image_of == i) & (found.category_of == c)) for c in classes]
        for i in images
    ]
    given = dict(
        labels=[dict(bboxes=labels.boxes[g], labels=labels.category_of[g]) for g in own],
        predictions=[
            [np.column_stack([found.boxes[r], found.scores[r]]) for r in each] for each in rows
        ],
    )
    inputs = dict(auxiliary_inputs=rank._get_valid_inputs_for_compute_scores(0.9, **given))
    rankings = dict(detections={}, labels={})
    for name, key, usual in (
        ('overlooked', 'high_probability_threshold', 0.95),
        ('badloc', 'low_probability_threshold', 0.5),
        ('swap', 'high_probability_threshold', 0.95),
    ):
        kind, index = (
            ('detections', itertools.chain(*rows)) if name == 'overlooked' else ('labels', own)
        )
        index = np.concatenate(list(index))
        for threshold in sorted({usual, 0.7, 0.5, 0.3, 0.1}):
            scores = getattr(rank, f'compute_{name}_box_scores')(**inputs, **{key: threshold})
            scores = np.nan_to_num(np.concatenate(scores), nan=2)
            title = f'{name} {"default" if threshold == usual else threshold}'
            rankings[kind][title] = index[
                np.lexsort((np.random.default_rng(0).random(len(index)), scores))
            ]
    return rankings


def compare(cases: list[tuple[Spoiled, Results]]) -> dict[str, dict]:
    figures = {kind: {} for kind in KINDS}
    for spoiled, found in cases:
        theirs, ours = cleanlab_rankings(spoiled.labels, found), audit_labels(spoiled.labels, found)
        for kind, findings in ours.findings.items():
            missing = kind == 'missing'
            orders = theirs['detections' if missing else 'labels'] | dict(
                ours=findings.detection_of if missing else findings.annotation_of
            )
            for name, order in orders.items():
                scores = figures_of(*hits_of(kind, order, spoiled, found))
                figures[kind].setdefault(name, []).append(scores)
    table = {}
    for kind, all_scores in figures.items():
        means = {name: np.mean(scores, axis=0).tolist() for name, scores in all_scores.items()}
        ours = means.pop('ours')
        usual = max(scores for name, scores in means.items() if 'default' in name)
        table[kind] = dict(
            ours=ours, default=usual, best=max(means.values()), by=max(means, key=means.get)
        )
    return table


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument('--held-out', action='store_true', help='only print, for choosing settings')
    args = parser.parse_args()
    run = short_run('gfl', args.data, args.work_dir)
    parts = [results_on(run, s) for s in (('calibrate', 'tune') if args.held_out else ('val',))]
    figures = compare([(spoil(labels, seed), found) for labels, found in parts for seed in SEEDS])
    if args.held_out:
        return print(*figures.items(), sep='\n')
    cells = [f'{{0[{key}][0]:.2f}}' for key in ('ours', 'default', 'best')]
    rows = common.formatted(figures, *cells, '{0[ours][1]:.0f} / {0[best][1]:.0f}')
    header = 'fault', '`audit`', 'cleanlab', 'at its best', 'false alarms, ours / its best'
    common.publish('label-faults', figures, header, rows)


if __name__ == '__main__':
    main()
