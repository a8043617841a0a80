"""How well the probability and the error's shape are calibrated, on the edge head's studies."""

import dataclasses

import common
import torch
from edge_head import Study

from mmdet_uncertainty.calibration import Targets, at_level, calibrate_results
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.evaluation.chances import score_chances
from mmdet_uncertainty.evaluation.matching import pair_up
from mmdet_uncertainty.evaluation.scores import score_uncertainty
from mmdet_uncertainty.ops import Calibration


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


def publish(chances: dict, shapes: dict) -> None:
    keys = 'ece', 'ece_from_min_score', 'laece', 'brier'
    cells = [f'{{0[probability][{key}]:.3f}} / {{0[score][{key}]:.3f}}' for key in keys]
    header = 'probability / score', 'ECE', 'ECE from a score of 0.3', 'LaECE', 'Brier'
    common.publish('probability', chances, header, common.formatted(chances, *cells))
    header = '', 'degrees of freedom', 'calibration error: Gaussian', 'Student-t'
    header += '50% boxes cover', '90%', '99%'
    cells = '{0[dof]:.1f}', '{0[gaussian]:.3f}', '{0[shaped]:.3f}'
    cells += '{0[0.5]:.1%}', '{0[0.9]:.1%}', '{0[0.99]:.1%}'
    common.publish('shape', shapes, header, common.formatted(shapes, *cells))


def main() -> None:
    args, chances, shapes = common.parser(__doc__).parse_args(), {}, {}
    for title in ('GFL, bccd', 'UnitBox, wider_face', 'DETR-R50, coco'):
        study = Study(title, args.data, args.work_dir)
        calibration = calibrate_results(study.raw('calibrate'), Targets(), well_shaped=True)
        val, raw = study.raw('val')
        chances[title] = score_chances(val, calibrated(calibration, raw), 0.3)
        shapes[title] = shape(calibration, val, raw)
    publish(chances, shapes)


if __name__ == '__main__':
    main()
