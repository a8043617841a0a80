"""``DetInferencer``, with σ in its dictionaries, files and pictures."""

from pathlib import Path
from typing import Any

from mmdet.apis import DetInferencer

from ..files import write_json
from .loading import load_detector, model_files


class UncertaintyInferencer(DetInferencer):
    """Called like ``DetInferencer``. Each prediction also has ``bbox_stds`` and ``calibrated``.

    Once calibrated, it has ``inner_bboxes``, ``outer_bboxes``, ``raw_bbox_stds`` and
    ``coverage_level`` too. Boxes are xyxy.

    Args:
        model: the ``--work-dir`` of ``fit``, or a config.
        weights: the checkpoint, if ``model`` is a config. Its own stored config is never run.
        options: as for ``DetInferencer``.
    """

    def __init__(
        self,
        model: str | Path,
        weights: str | Path | None = None,
        device: Any = None,
        **options: Any,
    ) -> None:
        config, checkpoint = model_files([Path(path) for path in (model, weights) if path])
        self._detector = load_detector(config, checkpoint, device)
        cfg = self._detector.cfg.copy()
        cfg.visualizer = dict(cfg.get('visualizer') or {}, type='UncertaintyVisualizer')
        palette = options.get('palette', 'none')
        self._detector.dataset_meta['palette'] = 'random' if palette == 'none' else palette
        super().__init__(cfg, str(checkpoint), device, **options)

    def _init_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._detector

    def pred2dict(self, data_sample: Any, pred_out_dir: str = '') -> dict[str, Any]:
        name = Path(data_sample.get('img_path') or str(self.num_predicted_imgs)).stem
        result = super().pred2dict(data_sample, pred_out_dir)
        pred = data_sample.pred_instances
        for field in ('bbox_stds', 'raw_bbox_stds', 'inner_bboxes', 'outer_bboxes'):
            if field in pred:
                result[field] = pred.get(field).tolist()
        result['calibrated'] = 'coverage_level' in pred
        if result['calibrated']:
            result['coverage_level'] = pred.coverage_level
        if pred_out_dir:
            write_json(Path(pred_out_dir) / 'preds' / f'{name}.json', result)
        return result
