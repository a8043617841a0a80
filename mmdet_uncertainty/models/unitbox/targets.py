"""UnitBox's per-pixel targets."""

import math
from collections.abc import Sequence

import numpy as np

NEGATIVE, IGNORED = -1, -2


def paint_owners(
    boxes: np.ndarray,
    ignored: np.ndarray,
    image_size: Sequence[int],
    grid_size: Sequence[int],
    stride: int,
    radius: float,
    wanted: np.ndarray | None = None,
) -> np.ndarray:
    """Say for each point of a grid which box it should predict.

    A box's positive region is its central ellipse, and the rest of it is negative, which keeps the
    blobs of touching objects apart. Where boxes overlap, the smaller wins.

    Args:
        boxes: ``(G, 4)`` xyxy.
        ignored: ``(I, 4)`` xyxy regions that are neither positive nor negative.
        image_size: ``(height, width)`` in pixels. The padding beyond it is ignored.
        grid_size: ``(rows, columns)``; point ``i`` lies at ``(i + 0.5) * stride``.
        stride: pixels between points.
        radius: the ellipse's axes as a share of the box's sides.
        wanted: ``(G,)`` which boxes this grid is to detect; all by default.

    Returns:
        ``(rows, columns)`` indices into ``boxes``, or ``NEGATIVE`` or ``IGNORED``.
    """
    owners = np.full(grid_size, NEGATIVE, np.int64)
    ys, xs = ((np.arange(count) + 0.5) * stride for count in grid_size)

    def window(box: Sequence[float]) -> tuple[slice, slice]:
        """The points inside a box, and at least the one nearest to its centre."""
        spans = []
        for start, end in ((box[1], box[3]), (box[0], box[2])):
            centre = math.floor((start + end) / 2 / stride)
            first = min(math.ceil(start / stride - 0.5), centre)
            spans.append(slice(max(first, 0), max(math.ceil(end / stride - 0.5), centre + 1, 0)))
        return spans[0], spans[1]

    for box in ignored.tolist():
        owners[window(box)] = IGNORED
    sizes = boxes[:, 2:] - boxes[:, :2]
    for index in np.argsort(-sizes.prod(axis=1), kind='stable'):
        x1, y1, x2, y2 = box = boxes[index].tolist()
        rows, columns = window(box)
        region = owners[rows, columns]
        if region.size == 0 or x2 <= x1 or y2 <= y1 or (wanted is not None and not wanted[index]):
            continue
        across, down = (2 * xs[columns] - x1 - x2) / (x2 - x1), (2 * ys[rows] - y1 - y2) / (y2 - y1)
        distance = down[:, None] ** 2 + across**2
        region[region >= 0] = NEGATIVE
        region[distance <= max(radius**2, distance.min())] = index
    owners[ys >= image_size[0]] = IGNORED
    owners[:, xs >= image_size[1]] = IGNORED
    return owners
