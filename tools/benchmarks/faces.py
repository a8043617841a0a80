"""UnitBox on wider_face: the paper's network, the quick start and FCOS, and the paper's speed."""

import dataclasses
import functools
import json
from pathlib import Path

import common
import numpy as np
import torch
import torchvision
from ablation import PLAIN, split

from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.images import read_image
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results, read_results
from mmdet_uncertainty.engine.inference import Inference, as_records, as_results
from mmdet_uncertainty.evaluation.average_precision import AveragePrecision
from mmdet_uncertainty.files import write_json
from mmdet_uncertainty.models.pipeline import Pipeline
from mmdet_uncertainty.runs.detector import load_detector
from mmdet_uncertainty.shipped import find_config

PAPER = find_config('unitbox_vgg16_5k_wider-sample')
CHECKPOINT = 'iter_5000.pth'


def scores(labels: Labels, results: Results) -> dict[str, float]:
    figures = {}
    for suffix, min_size in (('', common.FACE_SIZE), (', all sizes', 0)):
        summary = AveragePrecision(labels.ignoring_smaller_than(min_size), results).summary()
        figures |= {name + suffix: summary[name] for name in ('AP', 'AP50')}
    return figures


def run_paper_network(data: Path, run: Path) -> None:
    """``mim train`` and ``mim test``, with their minutes, and then ``predict --fast``."""
    checkpoint, options = run / CHECKPOINT, ('--work-dir', run, '--cfg-options')
    no_val = 'val_cfg=None', 'val_dataloader=None', 'val_evaluator=None'
    steps = dict(
        train=(*options, *no_val),
        test=('--checkpoint', checkpoint, *options, f'test_evaluator.outfile_prefix={run}/val'),
    )
    record = run / 'minutes.json'
    minutes = json.loads(record.read_text()) if record.exists() else {}
    for name, arguments in steps.items():
        if name not in minutes:
            seconds = common.command('mim', name, 'mmdet', PAPER, *arguments, DATA_ROOT=data)
            minutes[name] = seconds / 60
            write_json(record, minutes)
    if not (run / 'fast/results.json').exists():
        inputs, fast = (PAPER, checkpoint, data / 'val.json'), ('--fast', '--confidence')
        common.command('mmdet-uncertainty', 'predict', *inputs, *fast, '--out', run / 'fast')


def at_one_scale(run: Path, val: Labels) -> Path:
    """The results of a run without its pyramid."""
    if not (results := run / 'one_scale.json').exists():
        model = load_detector(run, calibrated=False)
        model.bbox_head.pyramid = ()
        write_json(results, as_records(val, Inference(model, fast=True).each_image(val)))
    return results


@torch.no_grad()
def speed(checkpoint: Path, image: np.ndarray) -> dict[str, float]:
    """Milliseconds for a 640×480 input."""
    model = load_detector(PAPER, checkpoint, 'cpu')
    model.cfg.test_dataloader.dataset.pipeline[1].scale_factor = 1.0
    sample = Inference(model).sample(image)
    inputs = model.data_preprocessor(dict(inputs=[torch.from_numpy(image).permute(2, 0, 1)]))[
        'inputs'
    ]
    features, plain = model.backbone(inputs), torchvision.models.vgg16().features[:30].eval()
    fast = Inference(model, fast=True)
    calls = {
        'plain fp32 VGG16': lambda: plain(inputs.contiguous()),
        'our backbone': lambda: model.backbone(inputs),
        'head and decoding': lambda: model.bbox_head.predict(features, [sample]),
        'all of predict --fast': lambda: fast.sample(image),
    }
    return {name: 1e3 * seconds for name, seconds in common.interleaved(calls, 5).items()}


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument('--only-fcos', action='store_true', help='keep the other rows as they are')
    args = parser.parse_args()
    data, paper = args.data / 'wider_face', args.work_dir / 'wider_face_paper'
    val = open_labelled_images(data / 'val.json')
    read = functools.partial(read_results, labels=val)

    def trained(name: str, config: object) -> Path:
        run = args.work_dir / f'plain_wider_face_{name}_0'
        return common.fit(run, data, '--config', config, '--no-edge-head')

    fcos = trained('fcos', common.CONFIGS / 'fcos_faces.py')
    plain = Pipeline(dataclasses.replace(PLAIN, max_num=300))(split(fcos, 'val')[1])
    models = {'stock FCOS': as_results(val, plain)}
    if not args.only_fcos:
        run_paper_network(data, paper)
        ours = trained('unitbox', 'quickstart/unitbox')
        models |= {
            "the paper's network": read(paper / 'val.bbox.json'),
            'the same, `predict --fast`': read(paper / 'fast/results.json'),
            'quickstart/unitbox': read(ours / 'val_results.json'),
            'the same, at one scale': read(at_one_scale(ours, val)),
        }
    figures = common.stored('faces')
    figures |= {title: scores(val, results) for title, results in models.items()}
    columns = list(figures['stock FCOS'])
    rows = [(title, *(f'{row[name]:.1f}' for name in columns)) for title, row in figures.items()]
    common.publish('faces', figures, ('', *columns), rows)
    if args.only_fcos:
        return
    minutes = json.loads((paper / 'minutes.json').read_text())
    header = [f'`mim {name}`, min' for name in minutes]
    common.publish('unitbox-minutes', minutes, header, [[f'{m:.1f}' for m in minutes.values()]])

    images = json.loads((data / 'val.json').read_text())['images']
    name = next(i['file_name'] for i in images if (i['width'], i['height']) == (640, 480))
    ms = speed(paper / CHECKPOINT, read_image(data / 'images' / name))
    common.publish('unitbox-speed', ms, ('640×480', 'ms'), [(k, f'{v:.1f}') for k, v in ms.items()])


if __name__ == '__main__':
    main()
