"""The mmengine metrics: thin wrappers over the protocols and scores."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from mmdet.evaluation import CocoMetric
from mmdet.registry import METRICS
from mmengine.evaluator import BaseMetric

from ..datasets.face_lists import read_fddb_folds
from ..datasets.formats.coco import read_coco
from ..datasets.records import class_name, clean_records
from ..datasets.results import class_fields, from_records, std_fields, to_records
from ..evaluation.controls import CONTROLS
from ..evaluation.fddb import evaluate_fddb, write_fddb_submission
from ..evaluation.matching import MIN_SCORE, pair_up
from ..evaluation.scores import score_uncertainty
from ..evaluation.wider import evaluate_wider, read_ground_truth, write_wider_submission
from ..files import Record, read_json, write_json
from ..visualization.plots import save_roc


@METRICS.register_module()
class CocoMetricWithStds(CocoMetric):
    """``CocoMetric``, whose results JSON (``outfile_prefix``) keeps ``bbox_std`` and the rest.

    Args:
        min_size: score labels whose shorter side is under this many pixels as crowds.
    """

    def __init__(self, min_size: float = 0, **options: object) -> None:
        super().__init__(**options)
        self.min_size = min_size
        for record in self._coco_api.anns.values() if self._coco_api else ():
            if min(record['bbox'][2:]) < min_size:
                record['iscrowd'] = 1

    def gt_to_coco_json(self, gt_dicts: Sequence[Record], outfile_prefix: str) -> str:
        """With no ``ann_file``, the labels come with the samples."""
        for instance in (instance for image in gt_dicts for instance in image['anns']):
            x1, y1, x2, y2 = instance['bbox']
            if min(x2 - x1, y2 - y1) < self.min_size:
                instance['ignore_flag'] = 1
        return super().gt_to_coco_json(gt_dicts, outfile_prefix)

    def process(self, data_batch: object, data_samples: Sequence[Record]) -> None:
        for sample in data_samples:
            super().process(data_batch, [sample])
            self.results[-1][1]['std_fields'] = std_fields(sample['pred_instances'])

    def results2json(self, results: Sequence[Record], outfile_prefix: str) -> dict[str, str]:
        files = super().results2json(results, outfile_prefix)
        extras = [fields for result in results for fields in result['std_fields']]
        for path in map(Path, set(files.values())):
            records = clean_records(path, 'results', read_json(path), dict)
            for record, extra in zip(records, extras):
                category = self._coco_api.cats[record['category_id']]
                record.update(extra, **class_fields(category))
            write_json(path, records)
        return files


@METRICS.register_module()
class UncertaintyMetric(BaseMetric):
    """The scores of ``mmdet-uncertainty evaluate``, to list beside a COCO metric.

    Args:
        ann_file: the COCO labels of the data set under test.
        min_score: only detections that score this much are judged.
        levels: the levels at which to report each edge's coverage and width.
    """

    default_prefix = 'uncertainty'

    def __init__(
        self,
        ann_file: str,
        min_score: float = MIN_SCORE,
        levels: Sequence[float] = (0.9,),
        **options: object,
    ) -> None:
        super().__init__(**options)
        self.ann_file, self.min_score, self.levels = Path(ann_file), min_score, levels
        self.labels = read_coco(self.ann_file).without_empty_boxes()

    def process(self, data_batch: object, data_samples: Sequence[Record]) -> None:
        # `CocoDataset` numbers its classes in the label file's order.
        names = set(map(class_name, self.dataset_meta['classes']))
        categories = [c for c in self.labels.categories if c['name'] in names]
        for sample in data_samples:
            pred = {k: v for k, v in sample['pred_instances'].items() if k != 'masks'}
            records = to_records(pred, categories, image_id=sample['img_id'])
            self.results.append([record for record in records if record['score'] >= self.min_score])

    def compute_metrics(self, results: list[list[Record]]) -> dict[str, float]:
        records = [record for per_image in results for record in per_image]
        pairs = pair_up(self.labels, from_records(records, self.labels), self.min_score)
        scores = score_uncertainty(self.labels, pairs, self.levels)
        figures = dict(matches=scores['matches'], calibrated=float(scores['calibrated']))
        for name, prefix in (('model', ''), *((name, f'{name}_') for name in CONTROLS)):
            figures |= {prefix + key: score['value'] for key, score in scores.get(name, {}).items()}
        return figures


FaceResult = tuple[str, np.ndarray, tuple[int, int]]
"""An image's name, its ``(N, 5)`` xywh and scores, and its width and height."""


class _FaceMetric(BaseMetric):
    def process(self, data_batch: object, data_samples: Sequence[Record]) -> None:
        for sample in data_samples:
            pred = sample['pred_instances']
            boxes, scores = pred['bboxes'].numpy(force=True), pred['scores'].numpy(force=True)
            rows = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores])
            self.results.append((sample['img_id'], rows.astype(float), sample['ori_shape'][1::-1]))


@METRICS.register_module()
class WiderFaceMetric(_FaceMetric):
    """Easy, medium and hard AP, for ``WiderFaceTextDataset``.

    Args:
        ground_truth: the folder of the official ``.mat`` files. The test set has none.
        out_dir: where to write the submission.
    """

    default_prefix = 'wider'

    def __init__(
        self, ground_truth: str | None, out_dir: str | None = None, **options: object
    ) -> None:
        super().__init__(**options)
        self.truth = read_ground_truth(Path(ground_truth)) if ground_truth else None
        self.out_dir = out_dir

    def compute_metrics(self, results: list[FaceResult]) -> dict[str, float]:
        by_image = {name: rows for name, rows, _ in results}
        if self.out_dir:
            write_wider_submission(Path(self.out_dir), by_image)
        return evaluate_wider(self.truth, by_image) if self.truth else {}


@METRICS.register_module()
class FDDBMetric(_FaceMetric):
    """The last point of the discrete and continuous ROC, for ``FDDBDataset``.

    Args:
        folds: the folder of ``FDDB-fold-NN-ellipseList.txt``.
        out_dir: where to write the submission and ``roc.png``.
    """

    default_prefix = 'fddb'

    def __init__(self, folds: str, out_dir: str | None = None, **options: object) -> None:
        super().__init__(**options)
        self.folds, self.out_dir = read_fddb_folds(Path(folds)), out_dir

    def compute_metrics(self, results: list[FaceResult]) -> dict[str, float]:
        by_image = {name: rows for name, rows, _ in results}
        roc = evaluate_fddb(self.folds, by_image, {name: size for name, _, size in results})
        if self.out_dir:
            write_fddb_submission(Path(self.out_dir), self.folds, by_image)
            save_roc(Path(self.out_dir) / 'roc.png', roc.false_positives, roc.curves())
        return roc.summary()
