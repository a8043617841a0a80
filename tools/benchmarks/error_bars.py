"""Are the error bars true? Known noise, and occlusion and blur."""

from pathlib import Path
from typing import Any

import common
import numpy as np
import torch

from mmdet_uncertainty.calibration import fit_calibration
from mmdet_uncertainty.datasets.folder import open_labelled_images, read_labels
from mmdet_uncertainty.datasets.generated import generate_folder
from mmdet_uncertainty.datasets.results import read_results
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.evaluation.audit import EDGES
from mmdet_uncertainty.evaluation.matching import Pairs, pair_up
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


def main() -> None:
    args = common.parser(__doc__).parse_args()
    work = args.work_dir
    known_noise(common.fit(work / 'demo'), work / 'generated')
    faces = args.data / 'wider_face', '--config', 'quickstart/unitbox', '--no-edge-head'
    by_grade(common.fit(work / 'plain_wider_face_unitbox_0', *faces))


if __name__ == '__main__':
    main()
