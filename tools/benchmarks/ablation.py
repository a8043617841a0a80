"""Train the ablation's detectors, and write its table. Test-time rows share one training.

A run with objective 'beside' trains the stock detector bit for bit, so it gives the stock rows.
"""

import dataclasses
import itertools
import json
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch

from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.engine.inference import as_results
from mmdet_uncertainty.engine.tuning import candidates_of
from mmdet_uncertainty.evaluation.average_precision import AveragePrecision, resampled_weights
from mmdet_uncertainty.models.pipeline import Batch, Pipeline
from mmdet_uncertainty.models.suppression import VoteSettings
from mmdet_uncertainty.ops import edge_sides
from mmdet_uncertainty.runs.detector import load_detector

# Data, detector, config, seeds. A dense head's default objective is 'beside'.
STUDIES = (
    ('bccd', 'faster-rcnn', common.CONFIGS / 'faster-rcnn_small.py', (0, 1, 2)),
    ('wider_face', 'faster-rcnn', common.CONFIGS / 'faster-rcnn_faces.py', (0,)),
    ('bccd', 'gfl', 'quickstart/gfl', (0,)),
    ('wider_face', 'fcos', common.CONFIGS / 'fcos_faces.py', (0,)),
)
SOFT = VoteSettings(max_num=100, score_thr=0.05, voter_thr=0.05)
HARD = dataclasses.replace(SOFT, method='hard')
PLAIN = dataclasses.replace(HARD, vote=False)
CONTROLS = ('control: equal variances', 'control: score alone')
DRAWS = 300


def split(run: Path, name: str, min_size: float = 0) -> tuple[Labels, Batch]:
    """One of a run's splits, and the model's candidates on it."""
    labels, cache = (
        open_labelled_images(run / f'labels/{name}.json'),
        run / f'{name}_candidates.pkl',
    )
    if not cache.exists():
        cache.write_bytes(pickle.dumps(candidates_of(load_detector(run, calibrated=False), labels)))
    return labels.ignoring_smaller_than(min_size), pickle.loads(cache.read_bytes())


def precision_after(settings: VoteSettings, labels: Labels, candidates: Batch) -> AveragePrecision:
    return AveragePrecision(labels, as_results(labels, Pipeline(settings)(candidates)))


def tune_vote(
    start: VoteSettings,
    labels: Labels,
    candidates: Batch,
    by_score: tuple[bool, ...] = (False, True),
) -> VoteSettings:
    """With the ``sigma_t`` and ``weight_by_score`` of the best AP."""
    grid = itertools.product((0.01, 0.02, 0.05, 0.1), by_score)
    choices = [start, *(dataclasses.replace(start, sigma_t=t, weight_by_score=w) for t, w in grid)]
    return max(choices, key=lambda c: precision_after(c, labels, candidates).by_threshold().mean())


def without_sigma(labels: Labels, candidates: Batch) -> tuple[Labels, Batch]:
    blind = [image.clone() for image in candidates]
    for image in blind:
        image.bbox_stds = edge_sides(image.bboxes)
    return labels, blind


def rows_of(stock: Path, swapped: Path, min_size: float) -> dict[str, Any]:
    """Each row's ``AveragePrecision`` on val. What is tuned is tuned on a part of train."""
    stock_val, val, tune = (
        split(stock, 'val', min_size),
        split(swapped, 'val', min_size),
        split(swapped, 'tune'),
    )
    soft = dataclasses.replace(SOFT, vote=False)
    rows = {
        'stock': precision_after(PLAIN, *stock_val),
        'stock, soft-NMS': precision_after(soft, *stock_val),
        'KL loss': precision_after(PLAIN, *val),
        'KL loss, voting': precision_after(HARD, *val),
        'KL loss, soft-NMS, voting': precision_after(SOFT, *val),
        'tuned vote': precision_after(tune_vote(SOFT, *tune), *val),
    }
    for name, by_score in zip(CONTROLS, (False, True)):
        start = dataclasses.replace(SOFT, weight_by_score=by_score)
        tuned = tune_vote(start, *without_sigma(*tune), by_score=(by_score,))
        rows[name] = precision_after(tuned, *without_sigma(*val))
    return rows


def study(
    args: Any, data: str, detector: str, config: Any, seeds: tuple[int, ...]
) -> dict[str, Any]:
    samples, correlations = defaultdict(list), []
    for seed in seeds:
        options = [args.data / data, '--config', config, '--seed', seed, '--no-edge-head']
        stock = swapped = common.fit(args.work_dir / f'plain_{data}_{detector}_{seed}', *options)
        if detector == 'faster-rcnn':
            beside = '--cfg-options', 'model.roi_head.bbox_head.loss_bbox.objective=beside'
            stock = common.fit(Path(f'{swapped}_beside'), *options, *beside)
        metrics = json.loads((swapped / 'metrics.json').read_text())
        correlations.append(metrics['uncertainty']['model']['rank_correlation']['value'])
        images = metrics['images']['val']
        weights = np.vstack([np.ones(images), resampled_weights(images, DRAWS)])
        for name, precision in rows_of(
            stock, swapped, common.FACE_SIZE * (data == 'wider_face')
        ).items():
            samples[name].append([precision.by_threshold(draw) for draw in weights])

    # Each is (seeds, the data and its resamplings, thresholds); all share their resamplings.
    ap = {name: np.array(values) for name, values in samples.items()}

    def gain(name: str, base: str) -> list[float]:
        difference = (ap[name] - ap[base]).mean(axis=(0, 2))
        return [difference[0], *np.percentile(difference[1:], (2.5, 97.5))]

    rows = {
        name: dict(
            AP=v[:, 0].mean(),
            AP75=v[:, 0, 5].mean(),
            AP90=v[:, 0, 8].mean(),
            by_seed=v[:, 0].mean(axis=1).tolist(),
            gain=gain(name, 'stock'),
        )
        for name, v in ap.items()
    }
    control = max(CONTROLS, key=lambda name: rows[name]['AP'])
    margins = {
        'stock, soft-NMS': gain('tuned vote', 'stock, soft-NMS'),
        'the better control': gain('tuned vote', control),
    }
    return dict(rows=rows, best_over=margins, rank_correlation=np.mean(correlations))


@torch.no_grad()
def main() -> None:
    args = common.parser(__doc__).parse_args()
    figures = {f'{s[1]}, {s[0]}': study(args, *s) for s in STUDIES}
    interval, table = '{:+.1f} ({:+.1f}, {:+.1f})'.format, []
    for title, result in figures.items():
        table.append([f'**{title}**', '', '', '', ''])
        for name, row in result['rows'].items():
            spread = f' ± {np.std(row["by_seed"], ddof=1):.1f}' if len(row['by_seed']) > 1 else ''
            gain = interval(*row['gain']) * (name != 'stock')
            table.append(
                [name, f'{row["AP"]:.1f}{spread}', f'{row["AP75"]:.1f}', f'{row["AP90"]:.1f}', gain]
            )
        table += [
            [f'*tuned vote over {name}*', '', '', '', interval(*gain)]
            for name, gain in result['best_over'].items()
        ]
        table.append(
            [
                '*rank correlation of σ with the error*',
                '',
                '',
                '',
                f'{result["rank_correlation"]:.2f}',
            ]
        )
    common.publish('ablation', figures, ('', 'AP', 'AP75', 'AP90', 'AP over stock'), table)


if __name__ == '__main__':
    main()
