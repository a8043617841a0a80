"""The bands, wherever MMDetection draws: ``--show-dir`` and the inferencer."""

from collections.abc import Sequence

import numpy as np
from mmdet.registry import VISUALIZERS
from mmdet.visualization import DetLocalVisualizer
from mmengine.structures import InstanceData

from .bands import draw_detections


@VISUALIZERS.register_module()
class UncertaintyVisualizer(DetLocalVisualizer):
    """``DetLocalVisualizer``, with a band on each edge of the boxes that have a σ."""

    def _draw_instances(
        self,
        image: np.ndarray,
        instances: InstanceData,
        classes: Sequence[str] | None,
        palette: object,
    ) -> np.ndarray:
        if 'bbox_stds' not in instances:
            return super()._draw_instances(image, instances, classes, palette)
        names = classes or [str(label) for label in range(max(instances.labels, default=0) + 1)]
        return draw_detections(image, instances.to_dict(), names, min_score=0)
