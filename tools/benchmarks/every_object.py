"""The promise of recall over 200 random splits, the probability, and the error's shape."""

import dataclasses

import common
import numpy as np
import torch
from edge_head import Study

from mmdet_uncertainty.calibration import Targets, at_level, calibrate_results, recall
from mmdet_uncertainty.calibration.stages import rescaled
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.evaluation.chances import score_chances
from mmdet_uncertainty.evaluation.matching import pair_up
from mmdet_uncertainty.evaluation.scores import score_uncertainty
from mmdet_uncertainty.ops import Calibration

# The higher level is the highest twentieth that the held-out images accept with a threshold.
LEVELS = {
    'GFL, bccd': (0.8, 0.9),
    'UnitBox, wider_face': (0.6, 0.7),
    'DETR-R50, coco': (0.65, 0.75),
}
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


def promise(study: Study, calibration: Calibration, level: float) -> dict[str, float]:
    *held_out, (val, found) = [
        (labels.ignoring_smaller_than(study.min_size), rescaled(calibration, raw))
        for labels, raw in map(study.raw, ('calibrate', 'tune', 'val'))
    ]
    chooser, rng, rows = recall.Sample.of(*held_out), np.random.default_rng(0), []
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


def calibrated(calibration: Calibration, raw: Results) -> Results:
    boxes, scores, stds, labels = map(
        torch.from_numpy, (raw.boxes, raw.scores, raw.stds, raw.category_of)
    )
    stds, inner, outer = calibration.apply(boxes, stds, labels)
    chances = calibration.probabilities(boxes, scores, stds, labels)
    fields = dict(stds=stds, inner=inner, outer=outer, probabilities=chances)
    shared = dict(level=calibration.level, error_shape=calibration.error_shape)
    return dataclasses.replace(raw, **{k: v.numpy() for k, v in fields.items()}, **shared)


def shape(calibration: Calibration, val: Labels, raw: Results) -> dict[str, float]:
    def score(results: Results, key: str) -> float:
        return score_uncertainty(val, pair_up(val, results))['model'][key]['value']

    found = calibrated(calibration, raw)
    figures = dict(
        dof=calibration.error_shape[0],
        gaussian=score(dataclasses.replace(found, error_shape=None), 'calibration_error'),
        shaped=score(found, 'calibration_error'),
    )
    for level in (0.5, 0.9, 0.99):
        figures[str(level)] = score(calibrated(at_level(calibration, level), raw), 'box_coverage')
    return figures


def main() -> None:
    args, promises, chances, shapes = common.parser(__doc__).parse_args(), {}, {}, {}
    for title, levels in LEVELS.items():
        study = Study(title, args.data, args.work_dir)
        calibration = calibrate_results(study.raw('calibrate'), Targets(), well_shaped=True)
        promises |= {
            f'{title}, {level:.0%}': promise(study, calibration, level) for level in levels
        }
        val, raw = study.raw('val')
        chances[title] = score_chances(val, calibrated(calibration, raw), 0.3)
        shapes[title] = shape(calibration, val, raw)

    def rows(figures: dict, *cells: str) -> list[list[str]]:
        return [[name, *(cell.format(f) for cell in cells)] for name, f in figures.items()]

    header = '', 'n', 'accepted', 'mean recall', 'from score', 'covers per object', 'median growth'
    header += 'less area than pixels', 'than box sides'
    cells = '{0[n]}', '{0[accepted]}', '{0[recall]:.1%} ± {0[error]:.1%}', '{0[threshold]}'
    cells += '{0[covers]:.2f}', '{0[growth]:.2f}', '{0[under_pixels]:.0%}', '{0[under_sides]:.0%}'
    common.publish('recall', promises, header, rows(promises, *cells))
    keys = 'ece', 'ece_from_min_score', 'laece', 'brier'
    cells = [f'{{0[probability][{key}]:.3f}} / {{0[score][{key}]:.3f}}' for key in keys]
    header = 'probability / score', 'ECE', 'ECE from a score of 0.3', 'LaECE', 'Brier'
    common.publish('probability', chances, header, rows(chances, *cells))
    header = '', 'degrees of freedom', 'calibration error: Gaussian', 'Student-t'
    header += '50% boxes cover', '90%', '99%'
    cells = '{0[dof]:.1f}', '{0[gaussian]:.3f}', '{0[shaped]:.3f}'
    cells += '{0[0.5]:.1%}', '{0[0.9]:.1%}', '{0[0.99]:.1%}'
    common.publish('shape', shapes, header, rows(shapes, *cells))


if __name__ == '__main__':
    main()
