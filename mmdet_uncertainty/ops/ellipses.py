"""UnitBox's decoding: threshold a confidence map and fit an ellipse to each blob."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Blobs(NamedTuple):
    ellipses: Tensor
    """``(K, 5)``: centre x and y, major and minor radius, and the major axis's angle in radians."""
    points: Tensor
    """``(K, 2)``: where to read the box. The centre, or a hollow blob's nearest pixel."""
    peaks: Tensor
    """``(K,)``: the map's largest value in the blob."""


def fit_ellipses(confidence: Tensor, *thresholds: float) -> Blobs:
    """Fit each connected region of an ``(H, W)`` map above a threshold by its second moments.

    Each peak is cut at the highest threshold below it. A high one parts clear neighbours, and a
    low one finds the faint.

    >>> import torch
    >>> confidence = torch.zeros(8, 8)
    >>> confidence[2:4, 1:7] = 0.9
    >>> fit_ellipses(confidence, 0.5).points
    tensor([[4., 3.]])
    """
    values, levels = confidence.numpy(force=True), sorted(thresholds)
    found = []
    for threshold, ceiling in zip(levels, [*levels[1:], np.inf]):
        ellipses, points, peaks = _blobs_above(values, threshold)
        found.append([part[peaks <= ceiling] for part in (ellipses, points, peaks)])
    return Blobs(*(confidence.new_tensor(np.concatenate(parts)) for parts in zip(*found)))


def _blobs_above(values: np.ndarray, threshold: float) -> tuple[np.ndarray, ...]:
    import cv2

    mask = values > threshold
    count, blob_of = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
    count -= 1  # the background
    pixels = np.flatnonzero(mask)
    blob = blob_of.ravel()[pixels].astype(int) - 1
    y, x = (part + 0.5 for part in np.divmod(pixels, values.shape[1]))
    area = np.bincount(blob, minlength=count)

    def mean(per_pixel: np.ndarray) -> np.ndarray:
        return np.bincount(blob, per_pixel, count) / area

    centre_x, centre_y = mean(x), mean(y)
    dx, dy = x - centre_x[blob], y - centre_y[blob]
    # A pixel is a unit square, with a second moment of its own.
    xx, yy, xy = mean(dx * dx) + 1 / 12, mean(dy * dy) + 1 / 12, mean(dx * dy)
    spread = np.hypot(xx - yy, 2 * xy)
    major, minor = np.sqrt(2 * (xx + yy + spread)), np.sqrt(2 * (xx + yy - spread))
    angle = np.arctan2(2 * xy, xx - yy) / 2

    points = np.stack([centre_x, centre_y], axis=1)
    hollow = blob_of[centre_y.astype(int), centre_x.astype(int)] != np.arange(1, count + 1)
    for index in np.flatnonzero(hollow):
        own = np.flatnonzero(blob == index)
        nearest = own[np.argmin(dx[own] ** 2 + dy[own] ** 2)]
        points[index] = x[nearest], y[nearest]
    peaks = np.full(count, threshold, values.dtype)
    np.maximum.at(peaks, blob, values[mask])
    ellipses = np.stack([centre_x, centre_y, major, minor, angle], axis=1)
    return ellipses, points, peaks
