"""What the edge head adds to four frozen detectors, over three seeds, and with few images.

It runs the steps of `fit`, but keeps each detector's maps on disk for all seeds to share.
"""

import dataclasses
import functools
import json
import pickle
import time
from collections.abc import Callable
from pathlib import Path

import common
import numpy as np
import torch
from detr_weights import detr_weights

from mmdet_uncertainty.calibration import Targets, calibrate_results
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.engine import edge_training
from mmdet_uncertainty.engine.edge_training import Example, Schedule
from mmdet_uncertainty.engine.inference import Inference, as_results
from mmdet_uncertainty.evaluation.average_precision import AveragePrecision, resampled_weights
from mmdet_uncertainty.evaluation.matching import pair_up
from mmdet_uncertainty.evaluation.scores import score_uncertainty
from mmdet_uncertainty.files import write_json
from mmdet_uncertainty.models.edges import EdgeHead
from mmdet_uncertainty.models.pipeline import Pipeline
from mmdet_uncertainty.ops import Calibration
from mmdet_uncertainty.runs import plan, splits
from mmdet_uncertainty.runs.checkpoints import Checkpoint, read_checkpoint
from mmdet_uncertainty.runs.config import read_config
from mmdet_uncertainty.runs.detector import class_names, detector_from, load_detector

# Data, and the config that `fit` trains. DETR comes trained.
STUDIES = {
    'DETR-R50, coco': ('coco', 'detr', common.CONFIGS / 'detr.py'),
    'GFL, bccd': ('bccd', 'gfl', 'quickstart/gfl'),
    'Faster R-CNN, bccd': ('bccd', 'faster-rcnn', common.CONFIGS / 'faster-rcnn_small.py'),
    'UnitBox, wider_face': ('wider_face', 'unitbox', 'quickstart/unitbox'),
}
SEEDS, FEW, DRAWS = (0, 1, 2), (20, 50, 150), 300


class Study:
    """A frozen detector with its own suppression and vote, and its examples."""

    def __init__(self, title: str, data: Path, work: Path) -> None:
        name, detector, config = STUDIES[title]
        self.folder = work / f'edges_{name}_{detector}'
        self.min_size = common.FACE_SIZE * (name == 'wider_face')
        if detector == 'detr':  # it never saw this sample's train split, which can thus be split
            cfg, checkpoint = read_config(config), Checkpoint(detr_weights())
            train, val = splits.open_data(data / name, None)
            classes = splits.categories_of(train, class_names(cfg, checkpoint), fixed=True)
            self.labels = vars(splits.split_data(train, val, None, classes))
        else:
            run = common.fit(work / f'{name}_{detector}_0', data / name, '--config', config)
            cfg, checkpoint = read_config(run / 'config.py'), read_checkpoint(run / 'model.pth')
            self.labels = {f.stem: open_labelled_images(f) for f in run.glob('labels/*.json')}
        own = {k: v for k, v in checkpoint.weights.items() if not k.startswith(('edge', 'calib'))}
        cfg = plan.with_edge_head(cfg, plan.take_off_edge_head(cfg.model))
        self.model = detector_from(cfg, Checkpoint(own, checkpoint.meta), torch.device('cpu'))
        quick = Inference(self.model, fast=detector != 'detr')
        exact = quick if detector == 'unitbox' else Inference(self.model)
        self.inferences = dict.fromkeys(self.labels, exact) | dict(train=quick)
        self.folder.mkdir(parents=True, exist_ok=True)

    def example(self, split: str, image: int) -> Example:
        if not (path := self.folder / f'{split}-{image}.pt').exists():
            example = edge_training.example_of(self.inferences[split], self.labels[split], image)
            torch.save(example, path.with_suffix('.partial'))
            path.with_suffix('.partial').rename(path)
        return torch.load(path, weights_only=False, mmap=True)

    def sources(self, split: str) -> list[Callable[[], Example]]:
        images = np.unique(self.labels[split].image_of[~self.labels[split].crowd])
        return [functools.partial(self.example, split, image) for image in images]

    @torch.no_grad()
    def results(self, split: str, pipeline: Pipeline) -> Results:
        examples = (self.example(split, n) for n in range(len(self.labels[split].images)))
        batch = (pipeline.finish([e.detections], [e.view_in(torch.float32)])[0] for e in examples)
        return as_results(self.labels[split], batch)

    def train(self, seed: int, images: int | None = None) -> tuple[EdgeHead, float]:
        """A head, and the CPU seconds that its training took."""
        torch.manual_seed(seed)
        head = EdgeHead(self.model.edge_head.sources)
        if (path := self.folder / f'head-{seed}-{images}.pt').exists():
            weights, seconds = torch.load(path)
            head.load_state_dict(weights)
            return head.eval(), seconds
        sources, tune = self.sources('train')[:images], self.sources('tune')
        if images:  # as many as `fit` would hold out beside them
            tune = tune[: max(round(images * 0.06 / 0.84), min(round(images * 0.2), 8))]
        for source in sources:
            source()
        start = time.process_time()
        schedule = Schedule(edge_training.usual_steps(len(sources)))
        snapshots = edge_training.train_edge_head(head, sources, schedule)
        seconds = time.process_time() - start
        edge_training.choose_weights(head, snapshots, (source() for source in tune))
        torch.save((head.state_dict(), seconds), path)
        return head, seconds

    def raw(self, split: str) -> tuple[Labels, Results]:
        """A split's labels, and the uncalibrated results of the first seed's head."""
        if not (path := self.folder / f'raw-{split}.pkl').exists():
            path.write_bytes(pickle.dumps(self.results(split, Pipeline(edges=self.train(0)[0]))))
        return self.labels[split], pickle.loads(path.read_bytes())

    def calibration(self, head: EdgeHead | None) -> Calibration:
        labelled = self.labels['calibrate'], self.results('calibrate', Pipeline(edges=head))
        return calibrate_results(labelled, Targets(), well_shaped=bool(head))

    def scores(self, head: EdgeHead | None) -> dict[str, object]:
        """On val: AP for the data and for each resampling of it, and the scores of σ."""
        val: Labels = self.labels['val']
        has_stds = head or self.model.has_stds()
        results = self.results('val', Pipeline(None, head, has_stds and self.calibration(head)))
        precision = AveragePrecision(val.ignoring_smaller_than(self.min_size), results)
        weights = np.vstack([np.ones(len(val.images)), resampled_weights(len(val.images), DRAWS)])
        figures: dict[str, object] = dict(AP=[precision.by_threshold(w).mean() for w in weights])
        if has_stds:
            scores = score_uncertainty(val, pair_up(val, results))
            for name, prefix in (
                ('model', ''),
                ('size_only', 'size '),
                ('score_size_border', 'control '),
            ):
                figures |= {prefix + key: score['value'] for key, score in scores[name].items()}
        return figures

    def outcome(self, seed: int | None, images: int | None = None) -> dict[str, object]:
        """With no seed, of the detector as it is."""
        if not (path := self.folder / f'outcome-{seed}-{images}.json').exists():
            head, seconds = (None, 0) if seed is None else self.train(seed, images)
            write_json(
                path, self.scores(head) | dict(seconds=seconds, moves=bool(head and head.moves))
            )
        return json.loads(path.read_text())


@torch.no_grad()
def cost(run: Path) -> None:
    """Of the edge head in a whole prediction, from reading the file on, taking turns."""
    model = load_detector(run, device='cpu')
    inference, val = Inference(model), open_labelled_images(run / 'labels/val.json')
    pipelines = {
        'with': model.pipeline(),
        'without': dataclasses.replace(model.pipeline(), edges=None),
    }
    times = [
        common.interleaved(
            {k: functools.partial(inference.sample, val.path(n), p) for k, p in pipelines.items()},
            3,
        )
        for n in range(30)
    ]
    ms = {name: 1e3 * np.mean([each[name] for each in times]) for name in pipelines}
    row = f'{ms["without"]:.0f}', f'{ms["with"]:.0f}', f'{ms["with"] / ms["without"] - 1:+.1%}'
    common.publish(
        'edge-head-cost', ms, ('GFL on bccd, ms an image', 'with the edge head', 'cost'), [row]
    )


def summary(before: dict, after: list[dict]) -> dict[str, object]:
    gains = np.array([outcome['AP'] for outcome in after]) - before['AP']
    means = {key: np.mean([outcome[key] for outcome in after]) for key in after[0] if key != 'AP'}
    widths = [means[f'{kind}width_at_equal_coverage'] for kind in ('', 'size ', 'control ')]
    return dict(
        before=before['AP'][0],
        gain=[gains[:, 0].mean(), *np.percentile(gains.mean(axis=0)[1:], (2.5, 97.5))],
        by_seed=gains[:, 0].tolist(),
        correlation=[before.get('rank_correlation'), means['rank_correlation']],
        control_correlation=means['control rank_correlation'],
        narrower=[1 - widths[0] / width for width in widths[1:]],
        coverage=[outcome['box_coverage'] for outcome in after],
        moves=means['moves'],
        minutes=means['seconds'] / 60,
    )


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument('--only', help='run just the studies with this in their title')
    args, figures, few = parser.parse_args(), {}, {}
    for title in (title for title in STUDIES if (args.only or '') in title):
        study = Study(title, args.data, args.work_dir)
        before = study.outcome(None)
        figures[title] = summary(before, [study.outcome(seed) for seed in SEEDS])
        print(title, figures[title], flush=True)
        for images in FEW if title.startswith('GFL') else ():
            few[images] = summary(before, [study.outcome(0, images)])
    if args.only:
        return
    cost(args.work_dir / 'bccd_gfl_0')
    gain = '{:+.1f} ({:+.1f}, {:+.1f})'.format
    rows = [
        (
            t,
            f'{f["before"]:.1f}',
            gain(*f['gain']),
            ', '.join(map('{:+.1f}'.format, f['by_seed'])),
            f'{f["minutes"]:.1f}',
        )
        for t, f in figures.items()
    ]
    common.publish(
        'edge-head', figures, ('', 'AP before', 'AP gained', 'by seed', 'training, min'), rows
    )
    rows = [
        (
            title,
            '' if f['correlation'][0] is None else f'{f["correlation"][0]:.2f}',
            *map('{:.2f}'.format, (f['control_correlation'], f['correlation'][1])),
            *map('{:.0%}'.format, f['narrower']),
            f'{min(f["coverage"]):.1%} to {max(f["coverage"]):.1%}',
        )
        for title, f in figures.items()
    ]
    header = (
        '',
        'rank correlation: KL loss',
        'control',
        'edge head',
        'narrower than size only',
        'than the control',
        '90% boxes cover',
    )
    common.publish('edge-head-sigma', None, header, rows)
    rows = [(images, gain(*f['gain']), 'yes' if f['moves'] else 'no') for images, f in few.items()]
    common.publish('edge-head-few', few, ('training images', 'AP gained', 'boxes move'), rows)


if __name__ == '__main__':
    main()
