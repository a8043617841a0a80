"""What σ and voting cost a whole model, and how fast σ is scored, each beside its peer."""

import contextlib
import io
import json
import tracemalloc
from pathlib import Path
from typing import Any

import common
import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.dataset import pseudo_collate
from mmengine.registry import DATASETS
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch.profiler import profile

from mmdet_uncertainty.config_tree import final_head_cfg, final_test_cfg
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import from_records
from mmdet_uncertainty.evaluation.matching import pair_up
from mmdet_uncertainty.evaluation.scores import score_uncertainty
from mmdet_uncertainty.runs.detector import load_detector


def peak_bytes(call: Any) -> int:
    with profile(profile_memory=True) as profiler:
        call()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(np.cumsum([event.nbytes() for event in events if event.name() == '[memory]']).max())


def whole_model(run: Path, stock_loss: dict[str, Any]) -> dict[str, float]:
    """Ours over stock, with the same trained weights on the same real batches."""
    ours = load_detector(run, device='cpu')
    cfg = ours.cfg
    final_head_cfg(cfg.model).loss_bbox = stock_loss
    final_test_cfg(cfg.model).nms = dict(type='nms', iou_threshold=0.5)
    stock = MODELS.build(cfg.model)
    stock.load_state_dict(ours.state_dict(), strict=False)
    np.random.seed(0)
    train, test = (
        DATASETS.build(cfg[name].dataset) for name in ('train_dataloader', 'test_dataloader')
    )
    batch, image = pseudo_collate([train[n] for n in range(4)]), pseudo_collate([test[0]])

    def step(model: Any) -> None:
        model.zero_grad()
        model.parse_losses(model(**model.data_preprocessor(batch, True), mode='loss'))[0].backward()

    figures = {}
    for name, work, rounds in (
        ('predict', torch.no_grad()(lambda m: m.test_step(image)), 41),
        ('training step', step, 11),
    ):
        calls = {m.train(work is step): lambda m=m, work=work: work(m) for m in (ours, stock)}
        seconds = common.interleaved(calls, rounds)
        figures[name] = seconds[ours] / seconds[stock] - 1
        figures[f'{name}, peak memory'] = peak_bytes(calls[ours]) / peak_bytes(calls[stock]) - 1
    return figures


def scoring(images: int = 5000) -> dict[str, float]:
    """100 detections an image on 7 objects of 80 classes, as on COCO's validation set."""
    rng, annotations, results = np.random.default_rng(0), [], []
    for image in range(images):
        boxes, classes = (
            np.hstack([rng.uniform(0, 500, (7, 2)), rng.uniform(15, 200, (7, 2))]),
            rng.integers(80, size=7).tolist(),
        )
        annotations += [
            dict(image_id=image, category_id=c, bbox=b, area=b[2] * b[3], iscrowd=0)
            for b, c in zip(boxes.tolist(), classes)
        ]
        owners, stds = rng.integers(7, size=100), rng.uniform(0.5, 3, (100, 4))
        columns = (
            owners.tolist(),
            rng.normal(boxes[owners], stds).tolist(),
            stds.tolist(),
            rng.random(100).tolist(),
        )
        results += [
            dict(image_id=image, category_id=classes[o], bbox=b, bbox_std=s, score=p)
            for o, b, s, p in zip(*columns)
        ]
    labels = Labels(
        [dict(id=n) for n in range(images)],
        [dict(id=n, name=str(n)) for n in range(80)],
        annotations,
    )

    def ours() -> None:
        score_uncertainty(labels, pair_up(labels, from_records(results, labels)))

    def peer() -> None:
        with contextlib.redirect_stdout(io.StringIO()):
            truth = COCO()
            truth.dataset = json.loads(labels.as_json())
            truth.createIndex()
            evaluator = COCOeval(truth, truth.loadRes([dict(r) for r in results]), 'bbox')
            evaluator.evaluate()
            evaluator.accumulate()

    seconds = common.interleaved({'all scores of σ, s': ours, "pycocotools' AP, s": peer}, 1)
    tracemalloc.start()
    ours()
    return seconds | {'our peak memory, MB': tracemalloc.get_traced_memory()[1] / 1e6}


def main() -> None:
    args = common.parser(__doc__).parse_args()
    data, small = args.data / 'bccd', common.CONFIGS / 'faster-rcnn_small.py'
    figures = {
        'GFL R18': whole_model(
            common.fit(args.work_dir / 'plain_bccd_gfl_0', data, '--no-edge-head'),
            dict(type='GIoULoss'),
        ),
        'Faster R-CNN R18': whole_model(
            common.fit(
                args.work_dir / 'plain_bccd_faster-rcnn_0',
                data,
                '--config',
                small,
                '--no-edge-head',
            ),
            dict(type='L1Loss'),
        ),
    }
    rows = [(name, *(f'{value:+.1%}' for value in row.values())) for name, row in figures.items()]
    common.publish('overhead', figures, ('over stock', *figures['GFL R18']), rows)
    scored = scoring()
    common.publish('scoring', scored, list(scored), [[f'{value:.1f}' for value in scored.values()]])


if __name__ == '__main__':
    main()
