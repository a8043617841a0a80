"""Runs of `fit` on short schedules, for the benchmarks that need a whole run.

python short_runs.py DATA [NAME...]
"""

import pickle
from pathlib import Path

import common
from detr_weights import detr_weights

from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results, read_results
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.files import write_text
from mmdet_uncertainty.runs.checkpoints import Checkpoint
from mmdet_uncertainty.runs.detector import load_detector

RECIPES = {
    'gfl': ('bccd', '--iterations', 800),
    'faster-rcnn': ('bccd', '--config', common.CONFIGS / 'faster-rcnn_small.py'),
    'unitbox': (
        'wider_face',
        '--config',
        'quickstart/unitbox',
        '--iterations',
        600,
        '--no-edge-head',
    ),
    'unitbox-small': (
        'wider_face',
        '--config',
        common.CONFIGS / 'unitbox_small.py',
        '--no-edge-head',
    ),
    'detr': (
        'coco',
        '--config',
        common.CONFIGS / 'detr.py',
        '--iterations',
        600,
        '--batch-size',
        1,
    ),
}


def short_run(name: str, data: Path, work: Path) -> Path:
    (folder, *options), run = RECIPES[name], work / f'short_{name}'
    if name == 'detr' and not (run / 'metrics.json').exists():
        # It never saw this sample's train split, so a part of that leaves val whole.
        held = open_labelled_images(data / folder / 'train.json').subset(range(90))
        write_text(work / 'held.json', held.as_json(image_dir=str(held.image_dir)))
        Checkpoint(detr_weights()).write(work / 'detr.pth')
        options += '--retrofit', work / 'detr.pth', '--holdout', work / 'held.json'
    return common.fit(run, data / folder, *options)


def results_on(run: Path, split: str) -> tuple[Labels, Results]:
    """One of a run's splits, and its calibrated detections there."""
    labels, kept = open_labelled_images(run / f'labels/{split}.json'), run / f'{split}.pkl'
    if split == 'val':
        return labels, read_results(run / 'val_results.json', labels)
    if not kept.exists():
        found = as_results(labels, Inference(load_detector(run)).each_image(labels))
        kept.write_bytes(pickle.dumps(found))
    return labels, pickle.loads(kept.read_bytes())


if __name__ == '__main__':
    parser = common.parser(__doc__)
    parser.add_argument('names', nargs='*', default=RECIPES)
    args = parser.parse_args()
    for name in args.names:
        short_run(name, args.data, args.work_dir)
