"""``DetInferencer``, with σ in its dictionaries, files and pictures."""

import copy
import itertools
import math
from pathlib import Path

from mmdet.apis import DetInferencer
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.visualization import Visualizer

from ..datasets.results import FIELDS, SHARED
from ..files import PathLike, Record, write_json
from ..runs.detector import choose_device, load_detector


class UncertaintyInferencer(DetInferencer):
    """Called like ``DetInferencer``. Each prediction also has ``bbox_stds`` and ``calibrated``.

    Once calibrated, it has ``inner_bboxes``, ``outer_bboxes``, ``raw_bbox_stds``,
    ``probabilities`` and ``coverage_level`` too, and with a promise of recall ``cover_bboxes``,
    which has ``None`` for a detection that is not counted.
    Boxes are xyxy. Where two images would share a file, such as a.jpg and
    a.png, the later one's gets a number: ``a-2.json``.

    Args:
        model: the ``--work-dir`` of ``fit``, or a config.
        weights: the checkpoint, if ``model`` is a config. Its own stored config is never run.
        options: as for ``DetInferencer``.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike | None = None,
        device: str | None = None,
        **options: object,
    ) -> None:
        self._detector, self._owners = load_detector(model, weights, device), dict[str, str]()
        cfg = self._detector.cfg.copy()
        cfg.visualizer = dict(cfg.get('visualizer') or {}, type='UncertaintyVisualizer')
        palette = options.get('palette', 'none')
        self._detector.dataset_meta['palette'] = 'random' if palette == 'none' else palette
        super().__init__(cfg, str(weights or model), str(choose_device(device)), **options)
        self.visualizer: Visualizer = copy.copy(self.visualizer)  # mmengine shares one by name
        draw = self.visualizer.add_datasample

        def draw_apart(*args: DetDataSample, out_file: str | None = None, **more: object) -> None:
            if out_file and args[2].get('img_path'):
                out_file = str(Path(out_file).with_stem(self._stem(args[2].img_path)))
            draw(*args, out_file=out_file, **more)

        self.visualizer.add_datasample = draw_apart

    def _init_model(self, *args: object, **kwargs: object) -> BaseDetector:
        return self._detector

    def _stem(self, image: str) -> str:
        """One that no other image has had."""
        stem, owner = Path(image).stem, str(Path(image).resolve())
        stems = itertools.chain([stem], (f'{stem}-{n}' for n in itertools.count(2)))
        return next(s for s in stems if self._owners.setdefault(s, owner) == owner)

    def pred2dict(self, data_sample: DetDataSample, pred_out_dir: str = '') -> Record:
        result, pred = super().pred2dict(data_sample), data_sample.pred_instances
        for field in (*(field for _, field, _ in FIELDS[1:]), 'probabilities'):
            if field in pred:
                result[field] = pred.get(field).tolist()
        if 'cover_bboxes' in pred:
            covers = pred.cover_bboxes.tolist()
            result['cover_bboxes'] = [None if math.isnan(box[0]) else box for box in covers]
        result['calibrated'] = 'coverage_level' in pred
        result |= {key: pred.get(key) for key in SHARED if key in pred}
        if pred_out_dir:
            image = data_sample.get('img_path') or str(self.num_predicted_imgs)
            self.num_predicted_imgs += not data_sample.get('img_path')
            write_json(Path(pred_out_dir) / 'preds' / f'{self._stem(image)}.json', result)
        return result
