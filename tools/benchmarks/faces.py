"""UnitBox on wider_face: the paper's network, the quick start and FCOS, and the paper's speed."""

import json
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
import torchvision

from mmdet_uncertainty.datasets.images import read_image
from mmdet_uncertainty.datasets.labels import read_labels
from mmdet_uncertainty.datasets.results import read_results
from mmdet_uncertainty.engine.loading import load_detector
from mmdet_uncertainty.engine.predicting import Predictor
from mmdet_uncertainty.evaluation.precision import AveragePrecision
from mmdet_uncertainty.shipped import find_config

PAPER = find_config('unitbox_vgg16_2k_wider-sample')


def scores(labels_file: Path, results: Path) -> dict[str, float]:
    figures = {}
    for suffix, min_size in (('', common.FACE_SIZE), (', all sizes', 0)):
        labels = read_labels(labels_file).ignoring_smaller_than(min_size)
        summary = AveragePrecision(labels, read_results(results, labels)).summary()
        figures |= {name + suffix: summary[name] for name in ('AP', 'AP50')}
    return figures


@torch.no_grad()
def speed(checkpoint: Path, image: np.ndarray) -> dict[str, float]:
    """Milliseconds for a 640×480 input."""
    model = load_detector(PAPER, checkpoint, 'cpu')
    model.cfg.test_dataloader.dataset.pipeline[1].scale_factor = 1.0
    sample = Predictor(model).sample(image)
    inputs = model.data_preprocessor(dict(inputs=[torch.from_numpy(image).permute(2, 0, 1)]))[
        'inputs'
    ]
    features, plain = model.backbone(inputs), torchvision.models.vgg16().features[:30].eval()
    fast = Predictor(model, fast=True)
    calls = {
        'plain fp32 VGG16': lambda: plain(inputs.contiguous()),
        'our backbone': lambda: model.backbone(inputs),
        'head and decoding': lambda: model.bbox_head.predict(features, [sample]),
        'all of predict --fast': lambda: fast.sample(image),
    }
    return {name: 1e3 * seconds for name, seconds in common.interleaved(calls, 5).items()}


def main() -> None:
    args = common.parser(__doc__).parse_args()
    data, paper = args.data / 'wider_face', args.work_dir / 'wider_face_paper'
    checkpoint, work = paper / 'iter_2000.pth', ('--work-dir', paper)
    if not checkpoint.exists():
        no_val = 'val_cfg=None', 'val_dataloader=None', 'val_evaluator=None'
        common.command(
            'mim', 'train', 'mmdet', PAPER, *work, '--cfg-options', *no_val, DATA_ROOT=data
        )
    if not (paper / 'val.bbox.json').exists():
        options = '--cfg-options', f'test_evaluator.outfile_prefix={paper}/val'
        common.command(
            'mim',
            'test',
            'mmdet',
            PAPER,
            '--checkpoint',
            checkpoint,
            *work,
            *options,
            DATA_ROOT=data,
        )
    if not (paper / 'fast/results.json').exists():
        options = '--fast', '--confidence', '--out', paper / 'fast'
        common.command(
            'mmdet-uncertainty', 'predict', PAPER, checkpoint, data / 'val.json', *options
        )

    models: dict[str, Any] = {
        "the paper's network": (paper / 'val.bbox.json', paper),
        'the same, `predict --fast`': (paper / 'fast/results.json', paper),
    }
    for title, name, config in (
        ('quickstart/unitbox', 'unitbox', 'quickstart/unitbox'),
        ('FCOS, with σ, soft-NMS and voting', 'fcos', common.CONFIGS / 'fcos_faces.py'),
    ):
        run = common.fit(args.work_dir / f'wider_face_{name}_0', data, '--config', config)
        models[title] = run / 'val_results.json', run / 'log'
    figures = {
        title: scores(data / 'val.json', results) | {'training, min': common.training_minutes(log)}
        for title, (results, log) in models.items()
    }
    rows = [(title, *(f'{value:.1f}' for value in row.values())) for title, row in figures.items()]
    common.publish('faces', figures, ('', *figures['quickstart/unitbox']), rows)

    images = json.loads((data / 'val.json').read_text())['images']
    name = next(i['file_name'] for i in images if (i['width'], i['height']) == (640, 480))
    ms = speed(checkpoint, read_image(data / 'images' / name))
    common.publish('unitbox-speed', ms, ('640×480', 'ms'), [(k, f'{v:.1f}') for k, v in ms.items()])


if __name__ == '__main__':
    main()
