"""The promise of recall over 200 random splits.

The levels are the highest twentieth that a run's held-out images accept, and ten points less.
"""

import dataclasses

import common
import numpy as np
from short_runs import results_on, short_run

from mmdet_uncertainty.calibration import recall
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results

TITLES = dict(gfl='GFL, bccd', unitbox='UnitBox, wider_face', detr='DETR-R50, coco')
SPLITS = 200


def part(labels: Labels, results: Results, images: np.ndarray) -> tuple[Labels, Results]:
    images = np.sort(images)
    own = results[np.isin(results.image_of, images)]
    own = dataclasses.replace(own, image_of=np.searchsorted(images, own.image_of))
    return labels.subset(images), own


def added_area(
    labels: Labels, results: Results, units: np.ndarray, column: int, loss: float
) -> float:
    """By covers with a margin in ``units``, just wide enough for this mean loss."""
    sample = recall.Sample.of((labels, dataclasses.replace(results, stds=units)))
    return (
        sample.cover_areas(column, sample.margin(column, loss)) - sample.cover_areas(column, 0)
    ).sum()


def promise(chooser: recall.Sample, val: Labels, found: Results, level: float) -> dict[str, float]:
    rng, rows = np.random.default_rng(0), []
    images = np.unique(val.image_of[~val.crowd])
    for _ in range(SPLITS):
        halves = np.split(rng.permutation(images), [len(images) // 2])
        own, other = (recall.Sample.of(part(val, found, half)) for half in halves)
        if made := recall.attempt(chooser, own, level):
            column = recall.THRESHOLDS.tolist().index(made['score_thr'])
            covers = other.cover_areas(column, made['margin'])
            growth = np.median(covers / other.cover_areas(column, 0))
            reached = 1 - other.losses(column, made['margin']).mean()
            rows.append((reached, growth, len(covers) / len(other.image_of)))
    reached, growth, covers = np.mean(rows, axis=0)
    sides = np.tile(found.boxes[:, 2:] - found.boxes[:, :2], 2) + 1e-3
    ours, *controls = (
        added_area(val, found, units, column, 1 - reached)
        for units in (found.stds, np.ones_like(sides), sides)
    )
    return dict(
        n=len(images) // 2, accepted=len(rows), recall=reached, threshold=recall.THRESHOLDS[column],
        error=np.std([row[0] for row in rows]) / len(rows) ** 0.5, growth=growth, covers=covers,
        under_pixels=1 - ours / controls[0], under_sides=1 - ours / controls[1],
    )  # fmt: skip


def main() -> None:
    args, promises = common.parser(__doc__).parse_args(), {}
    for name, title in TITLES.items():
        run = short_run(name, args.data, args.work_dir)
        *held_out, (val, found) = [
            (labels.ignoring_smaller_than(common.FACE_SIZE * (name == 'unitbox')), results)
            for labels, results in (results_on(run, s) for s in ('calibrate', 'tune', 'val'))
        ]
        chooser, n = recall.Sample.of(*held_out), len(np.unique(val.image_of[~val.crowd])) // 2
        top = max(
            r for r in range(5, 100, 5) if recall.choose_column(chooser, r / 100, n) is not None
        )
        for level in (top - 10, top):
            promises[f'{title}, {level}%'] = promise(chooser, val, found, level / 100)
    header = '', 'n', 'accepted', 'mean recall', 'from score', 'covers per object', 'median growth'
    header += 'less area than pixels', 'than box sides'
    cells = '{0[n]}', '{0[accepted]}', '{0[recall]:.1%} ± {0[error]:.1%}', '{0[threshold]}'
    cells += '{0[covers]:.2f}', '{0[growth]:.2f}', '{0[under_pixels]:.0%}', '{0[under_sides]:.0%}'
    common.publish('recall', promises, header, common.formatted(promises, *cells))


if __name__ == '__main__':
    main()
