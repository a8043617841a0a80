"""Are the error bars true? Known noise, occlusion and blur, and the audit."""

import csv
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
from scipy import stats
from torchvision.ops import box_iou

from mmdet_uncertainty.calibration import fit_calibration
from mmdet_uncertainty.datasets.folder import open_labelled_images, read_labels
from mmdet_uncertainty.datasets.generated import generate_folder
from mmdet_uncertainty.datasets.records import corners
from mmdet_uncertainty.datasets.results import read_results
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.evaluation.audit import EDGES
from mmdet_uncertainty.evaluation.matching import Pairs, pair_up
from mmdet_uncertainty.files import write_text
from mmdet_uncertainty.runs.detector import load_detector


def conformal_coverage(pairs: Pairs, images: int) -> float:
    """The mean over 200 random halves, by image, of the coverage on the other half."""
    rng, found, covered = np.random.default_rng(0), pairs.results, []
    raw = [torch.from_numpy(array) for array in (found.boxes, found.raw_stds, found.category_of)]
    for _ in range(200):
        seen = (rng.permutation(images) < images // 2)[found.image_of]
        edges = (a[seen] for a in (pairs.errors, found.raw_stds, pairs.sides, found.category_of))
        _, inner, outer = (part.numpy() for part in fit_calibration(*edges, 2).apply(*raw))
        covered.append(
            ((pairs.truths - inner) * (pairs.truths - outer) <= 0).all(axis=1)[~seen].mean()
        )
    return float(np.mean(covered))


def known_noise(run: Path, folder: Path) -> None:
    generate_folder(folder, train=0, val=600, seed=1)
    data = open_labelled_images(folder / 'val.json')
    found = as_results(data, Inference(load_detector(run)).each_image(data))
    pairs = pair_up(data, found)
    kinds = np.array([data.annotations[index]['edge_kinds'] for index in pairs.annotation_of])

    def spread(values: np.ndarray, kind: str) -> list[float]:
        chosen = (kinds == kind) | (kind == 'all')
        return np.sqrt((values**2 * chosen).sum(axis=0) / chosen.sum(axis=0)).tolist()

    figures: Any = {
        k: dict(sigma=spread(pairs.stds, k), error=spread(pairs.errors, k))
        for k in ('all', 'clear', 'noisy', 'occluded')
    }
    rows = [
        (kind, *map('{:.2f} / {:.2f}'.format, *values.values())) for kind, values in figures.items()
    ]
    figures['mean coverage'] = conformal_coverage(pairs, len(data.images))
    rows.append((f'90% boxes cover {figures["mean coverage"]:.2%}', '', '', '', ''))
    common.publish('known-noise', figures, ('σ / error, px', *EDGES), rows)


def by_grade(run: Path) -> None:
    labels = read_labels(run / 'labels/val.json')
    pairs = pair_up(labels, read_results(run / 'val_results.json', labels))
    relative = (
        (pairs.stds / pairs.sides).mean(axis=1),
        np.sqrt(((pairs.errors / pairs.sides) ** 2).mean(axis=1)),
    )
    figures = {}
    for name in ('occlusion', 'blur'):
        grades = np.array([labels.annotations[index][name] for index in pairs.annotation_of])
        for grade in range(3):
            sigma, error = (values[grades == grade] for values in relative)
            figures[f'{name} {grade}'] = len(sigma), sigma.mean(), np.sqrt((error**2).mean())
    rows = [
        (name, n, f'{sigma:.1%}', f'{error:.1%}') for name, (n, sigma, error) in figures.items()
    ]
    common.publish('face-grades', figures, ('grade', 'faces', 'σ / side', 'error / side'), rows)


def audit(source: Path, work: Path) -> None:
    """One edge of 5% of the labels moves by a fifth of its side, before training."""
    data, rng = open_labelled_images(source), np.random.default_rng(0)
    records = data.annotations
    moved = rng.permutation(len(records)) < 0.05 * len(records)
    for number, (record, box) in enumerate(zip(records, data.boxes)):
        edge, sign = rng.integers(4), rng.choice((-1, 1))
        box[edge] += moved[number] * sign * 0.2 * record['bbox'][2 + edge % 2]
        record['bbox'] = [*box[:2], *(box[2:] - box[:2])]
    labels = work / 'moved.json'
    write_text(labels, data.as_json(image_dir=str(data.image_dir)))
    run = common.fit(work / 'run', labels, '--iterations', 400, '--no-edge-head')
    common.command('mmdet-uncertainty', 'audit', run, labels, '--out', work)

    with (work / 'audit.csv').open() as file:
        rows = sorted(csv.DictReader(file), key=lambda row: int(row['annotation_id']))
    label, suggested = (
        torch.from_numpy(corners([[row[f'{kind}_{part}'] or 0 for part in 'xywh'] for row in rows]))
        for kind in ('label', 'suggested')
    )
    # A label with no detection near it comes last in both rankings.
    judged = np.array([bool(row['sigmas']) for row in rows])
    doubts = {
        'audit, in σ': np.array([float(row['sigmas'] or 0) for row in rows]),
        '1 − IoU': judged * (1 - box_iou(label, suggested).diagonal().numpy()),
    }
    pairs = moved.sum() * (~moved).sum()
    figures = {
        name: stats.mannwhitneyu(d[moved], d[~moved]).statistic / pairs
        for name, d in doubts.items()
    }
    common.publish(
        'audit', figures, ('ranking', 'AUROC'), [(k, f'{v:.3f}') for k, v in figures.items()]
    )


def main() -> None:
    args = common.parser(__doc__).parse_args()
    work = args.work_dir
    known_noise(common.fit(work / 'demo'), work / 'generated')
    faces = args.data / 'wider_face', '--config', 'quickstart/unitbox', '--no-edge-head'
    by_grade(common.fit(work / 'plain_wider_face_unitbox_0', *faces))
    audit(args.data / 'bccd/train.json', work / 'audit')


if __name__ == '__main__':
    main()
