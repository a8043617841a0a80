"""The UnitBox paper's two claims: IoU loss converges better than L2, and bears changes of scale."""

import functools
from pathlib import Path
from typing import Any

import common

from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.identity import split, with_marks
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.evaluation.average_precision import AveragePrecision
from mmdet_uncertainty.files import write_text
from mmdet_uncertainty.runs.detector import load_detector
from mmdet_uncertainty.visualization.plots import line_chart

CONFIG = common.CONFIGS / 'unitbox_small.py'
LOSSES = {'IoU loss': ('mmdet_uncertainty.IoULoss', 2.0), 'L2 loss': ('MSELoss', 0.003)}
RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)
STEPS, SCALES = (100, 200, 300, 400), (0.5, 1.0, 1.5, 2.0, 3.0)


def precision(
    checkpoint: Path, data: Any, scale: float = 1.0, min_size: float = common.FACE_SIZE
) -> Any:
    model = load_detector(CONFIG, checkpoint)
    model.cfg.test_dataloader.dataset.pipeline[1].scale_factor = scale
    results = as_results(data, Inference(model, fast=True).each_image(data))
    return AveragePrecision(data.ignoring_smaller_than(min_size), results).summary()


def main() -> None:
    args = common.parser(__doc__).parse_args()
    folder, work = args.data / 'wider_face', args.work_dir.resolve() / 'iou_against_l2'
    train, val = (open_labelled_images(folder / f'{name}.json') for name in ('train', 'val'))
    held_out, rest = split(with_marks(train), 80)
    write_text(work / 'train.json', rest.as_json())

    @functools.cache
    def trained(loss: str, weight: float, rate: float) -> Path:
        run = work / f'{loss}_{rate}'
        if not (run / f'iter_{STEPS[-1]}.pth').exists():
            options = (
                f'train_dataloader.dataset.ann_file={work}/train.json',
                f'optim_wrapper.optimizer.lr={rate}',
                f'model.bbox_head.loss_bbox.type={loss}',
                f'model.bbox_head.loss_bbox.loss_weight={weight}',
            )
            arguments = 'train', 'mmdet', CONFIG, '--work-dir', run, '--cfg-options', *options
            common.command('mim', *arguments, DATA_ROOT=folder)
        return run

    figures, last = {}, f'iter_{STEPS[-1]}.pth'
    for name, loss in LOSSES.items():
        tuning = {r: precision(trained(*loss, r) / last, held_out)['AP'] for r in RATES}
        rate = max(tuning, key=tuning.__getitem__)
        run, some = trained(*loss, rate), split(with_marks(val), 80)[0]
        figures[name] = dict(
            held_out_by_rate=tuning,
            rate=rate,
            by_step=[precision(run / f'iter_{step}.pth', val) for step in STEPS],
            by_scale=[precision(run / last, some, scale, 2 * common.FACE_SIZE) for scale in SCALES],
        )
    for key, x, label in (
        ('by_step', STEPS, 'Training step'),
        ('by_scale', SCALES, 'Scale of the test image'),
    ):
        lines = {name: (x, [point['AP'] for point in f[key]]) for name, f in figures.items()}
        (common.ROOT / f'docs/results/iou-{key.replace("_", "-")}.png').write_bytes(
            line_chart(lines, xlabel=label, ylabel='AP', ylim=(0, None))
        )
    columns = ('AP', 'AP50', 'AP75')
    rows = [
        (name, f['rate'], *(f'{f["by_step"][-1][c]:.1f}' for c in columns))
        for name, f in figures.items()
    ]
    common.publish('iou-against-l2', figures, ('', 'learning rate', *columns), rows)


if __name__ == '__main__':
    main()
