"""Steps for a pipeline: crops and zooms for small objects, and images of more than 8 bits."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
from mmcv.transforms import BaseTransform
from mmdet.datasets.transforms import Resize
from mmdet.registry import TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes, autocast_box_type

from ..files import Record
from .depth import for_network


@TRANSFORMS.register_module()
class CropAroundObject(BaseTransform):
    """Zoom at random and cut a square that holds a random object. For boxes, not masks.

    Faces fill little of a photograph, so small crops around them train many times faster.

    Args:
        size: the crop's side in pixels.
        zoom: range of the log-uniform zoom.
        min_size: prefer objects whose shorter side is at least this after the zoom.
        max_size: the zoom is lowered until the chosen object's longer side is at most this; by
            default, until it fits. Above ``size``, boxes are not clipped to the crop, so that a
            network learns a large object's size from a part of it.
        turn: the largest rotation, in degrees. A box follows the ellipse inside it.
        background: share of crops that are placed anywhere.
        min_visible: objects with less of their area in the crop are marked as ignored, unless
            they fill that share of the crop.
    """

    def __init__(
        self,
        size: int = 192,
        zoom: Sequence[float] = (0.7, 1.6),
        min_size: float = 14,
        max_size: float | None = None,
        turn: float = 0,
        background: float = 0.15,
        min_visible: float = 0.6,
    ) -> None:
        self.size, self.zoom, self.turn = size, zoom, turn
        self.min_size, self.max_size = min_size, max_size or 0.9 * size
        self.background, self.min_visible = background, min_visible

    def _place(self, boxes: np.ndarray, image_size: np.ndarray) -> tuple[float, np.ndarray]:
        """The zoom, and the crop's top left corner in the zoomed image."""
        zoom = math.exp(np.random.uniform(*np.log(self.zoom)))
        low, high = np.full(2, -np.inf), np.full(2, np.inf)
        if len(boxes) and np.random.rand() >= self.background:
            sides = boxes[:, 2:] - boxes[:, :2]
            odds = np.clip(sides.min(axis=1) * zoom / self.min_size, 1e-3, 1).astype(float) ** 8
            chosen = np.random.choice(len(boxes), p=odds / odds.sum())
            zoom = min(zoom, self.max_size / max(sides[chosen].max(), 1))
            low, high = np.sort([boxes[chosen, 2:] * zoom - self.size, boxes[chosen, :2] * zoom], 0)
        slack = np.maximum(image_size * zoom - self.size, 0)
        return zoom, np.random.uniform(np.clip(low, 0, slack), np.clip(high, 0, slack)).round()

    @autocast_box_type()
    def transform(self, results: Record) -> Record:
        image, ignored = results['img'], results['gt_ignore_flags']
        labelled = results['gt_bboxes'].numpy()
        zoom, corner = self._place(labelled[~ignored], np.array(image.shape[1::-1]))
        angle = np.random.triangular(-1, 0, 1) * self.turn if self.turn else 0
        rotation = cv2.getRotationMatrix2D((self.size / 2, self.size / 2), angle, 1)
        linear, shift = zoom * rotation[:, :2], rotation @ [*-corner, 1]
        # OpenCV's coordinates are those of pixel centres.
        matrix = np.column_stack([linear, shift + (linear.sum(axis=1) - 1) / 2])
        crop_size = (self.size, self.size)
        results['img'] = cv2.warpAffine(image, matrix, crop_size, borderValue=(114, 114, 114))
        results['img_shape'] = crop_size

        centres = (labelled[:, :2] + labelled[:, 2:]) / 2 @ linear.T + shift
        radii = np.sqrt((labelled[:, 2:] - labelled[:, :2]) ** 2 @ linear.T**2) / 2
        whole = HorizontalBoxes(np.hstack([centres - radii, centres + radii]).astype(np.float32))
        inside = whole.clone()
        inside.clip_(crop_size)
        visible = (inside.areas / whole.areas.clamp(max=self.size**2)).numpy()
        kept = visible > 0
        results['gt_bboxes'] = (whole if self.max_size > self.size else inside)[kept]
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

    def transform(self, results: Record) -> Record:
        fits = max(results['img'].shape[:2]) <= self._longest_zoomed
        return (self._zoom if fits else self._fit)(results)


@TRANSFORMS.register_module()
class ToEightBit(BaseTransform):
    """Scale an image so that ``low`` becomes 0 and ``high`` 255. One of 8 bits stays as it is.

    It follows ``LoadImageFromFile`` with ``color_type=6``, which keeps a file's own depth.
    """

    def __init__(self, low: float, high: float) -> None:
        self.scaling = low, high

    def transform(self, results: Record) -> Record:
        return results | dict(img=for_network(results['img'], self.scaling))
