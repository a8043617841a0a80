"""Crops and zooms for small objects."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import autocast_box_type


@TRANSFORMS.register_module()
class CropAroundObject(BaseTransform):
    """Zoom at random and cut a square that holds a random object. For boxes, not masks.

    Faces fill little of a photograph, so small crops around them train many times faster.

    Args:
        size: the crop's side in pixels.
        zoom: range of the log-uniform zoom. It is lowered until the chosen object fits.
        min_size: prefer objects whose shorter side is at least this after the zoom.
        background: share of crops that are placed anywhere.
        min_visible: objects with less of their area in the crop are marked as ignored.
    """

    def __init__(
        self,
        size: int = 192,
        zoom: Sequence[float] = (0.7, 1.6),
        min_size: float = 14,
        background: float = 0.15,
        min_visible: float = 0.6,
    ) -> None:
        self.size, self.zoom, self.min_size = size, zoom, min_size
        self.background, self.min_visible = background, min_visible

    def _place(self, boxes: np.ndarray, image_size: np.ndarray) -> tuple[float, np.ndarray]:
        """The zoom, and the crop's top left corner in the zoomed image."""
        zoom = math.exp(np.random.uniform(*np.log(self.zoom)))
        low, high = np.full(2, -np.inf), np.full(2, np.inf)
        if len(boxes) and np.random.rand() >= self.background:
            sides = boxes[:, 2:] - boxes[:, :2]
            odds = np.clip(sides.min(axis=1) * zoom / self.min_size, 1e-3, 1).astype(float) ** 8
            chosen = np.random.choice(len(boxes), p=odds / odds.sum())
            zoom = min(zoom, 0.9 * self.size / max(sides[chosen].max(), 1))
            low, high = boxes[chosen, 2:] * zoom - self.size, boxes[chosen, :2] * zoom
        slack = np.maximum(image_size * zoom - self.size, 0)
        return zoom, np.random.uniform(np.clip(low, 0, slack), np.clip(high, 0, slack)).round()

    @autocast_box_type()
    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        image, boxes = results['img'], results['gt_bboxes']
        ignored = results['gt_ignore_flags']
        zoom, corner = self._place(boxes.numpy()[~ignored], np.array(image.shape[1::-1]))
        # OpenCV's coordinates are those of pixel centres.
        matrix = np.column_stack([zoom * np.eye(2), (zoom - 1) / 2 - corner])
        crop_size = (self.size, self.size)
        results['img'] = cv2.warpAffine(image, matrix, crop_size, borderValue=(114, 114, 114))
        results['img_shape'] = crop_size

        boxes.rescale_((zoom, zoom))
        boxes.translate_(tuple(-corner))
        areas = boxes.areas
        boxes.clip_(crop_size)
        visible = (boxes.areas / areas).numpy()
        kept = visible > 0
        results['gt_bboxes'] = boxes[kept]
        results['gt_bboxes_labels'] = results['gt_bboxes_labels'][kept]
        results['gt_ignore_flags'] = (ignored | (visible < self.min_visible))[kept]
        return results


@TRANSFORMS.register_module()
class CappedZoom(BaseTransform):
    """Resize by ``scale_factor``, but to a longer side of at most ``max_side`` pixels."""

    def __init__(self, scale_factor: float, max_side: int = 4096) -> None:
        self._longest_zoomed = max_side / scale_factor
        self._zoom = Resize(scale_factor=float(scale_factor), keep_ratio=True)
        self._fit = Resize(scale=(max_side, max_side), keep_ratio=True)

    def transform(self, results: dict[str, Any]) -> dict[str, Any]:
        fits = max(results['img'].shape[:2]) <= self._longest_zoomed
        return (self._zoom if fits else self._fit)(results)
