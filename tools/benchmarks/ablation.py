"""Train the ablation's detectors, and write its table. Test-time rows share one training.

A run with objective 'beside' trains the stock detector bit for bit, so it gives the stock rows.
"""

import dataclasses
import itertools
import pickle
from collections import defaultdict
from pathlib import Path
from typing import Any

import common
import edge_head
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
DRAWS = edge_head.DRAWS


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
    samples = defaultdict(list)
    for seed in seeds:
        options = [args.data / data, '--config', config, '--seed', seed, '--no-edge-head']
        stock = swapped = common.fit(args.work_dir / f'plain_{data}_{detector}_{seed}', *options)
        if detector == 'faster-rcnn':
            beside = '--cfg-options', 'model.roi_head.bbox_head.loss_bbox.objective=beside'
            stock = common.fit(Path(f'{swapped}_beside'), *options, *beside)
        images = len(split(swapped, 'val')[0].images)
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
    if detector == 'gfl':  # the very same weights, which `fit` trains with or without a head
        edges = edge_head.Study('GFL, bccd', args.data, args.work_dir)
        after = np.array([edges.outcome(seed)['AP'] for seed in edge_head.SEEDS])
        over = after.mean(axis=0) - ap['stock'].mean(axis=(0, 2))
        rows['KL loss, soft-NMS, voting, edge head'] = dict(
            AP=after[:, 0].mean(),
            by_seed=after[:, 0].tolist(),
            gain=[over[0], *np.percentile(over[1:], (2.5, 97.5))],
        )
    return dict(rows=rows, best_over=margins)


@torch.no_grad()
def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument('--only', nargs='+', help='these detectors; the other blocks stay')
    args = parser.parse_args()
    figures = common.stored('ablation')
    chosen = [each for each in STUDIES if each[1] in (args.only or each)]
    figures |= {f'{each[1]}, {each[0]}': study(args, *each) for each in chosen}
    interval, table = '{:+.1f} ({:+.1f}, {:+.1f})'.format, []
    for title, result in figures.items():
        table.append([f'**{title}**', '', '', '', ''])
        for name, row in result['rows'].items():
            spread = f' ± {np.std(row["by_seed"], ddof=1):.1f}' if len(row['by_seed']) > 1 else ''
            gain = interval(*row['gain']) * (name != 'stock')
            exact = (f'{row[key]:.1f}' if key in row else '' for key in ('AP75', 'AP90'))
            table.append([name, f'{row["AP"]:.1f}{spread}', *exact, gain])
        table += [
            [f'*tuned vote over {name}*', '', '', '', interval(*gain)]
            for name, gain in result['best_over'].items()
        ]
    common.publish('ablation', figures, ('', 'AP', 'AP75', 'AP90', 'AP over stock'), table)


if __name__ == '__main__':
    main()
