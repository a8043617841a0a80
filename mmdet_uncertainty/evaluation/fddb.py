"""FDDB's protocol: discrete and continuous ROC curves."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..datasets.face_lists import ellipse_bounds, write_face_list
from ..errors import InputError

_SLICES = 256


@dataclasses.dataclass(frozen=True)
class Roc:
    """One point for each score threshold, from the highest down."""

    thresholds: np.ndarray
    false_positives: np.ndarray
    discrete_tpr: np.ndarray
    continuous_tpr: np.ndarray

    def curves(self) -> dict[str, np.ndarray]:
        return dict(discrete=self.discrete_tpr, continuous=self.continuous_tpr)

    def summary(self) -> dict[str, float]:
        """The last point, which has every detection."""
        return dict(
            discrete_tpr=float(self.discrete_tpr[-1]),
            continuous_tpr=float(self.continuous_tpr[-1]),
            false_positives=int(self.false_positives[-1]),
        )


def _spans(shapes: np.ndarray, is_ellipse: bool, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where the rows at heights ``y`` enter and leave each shape; equal where they miss it."""
    columns = [shapes[..., index, None] for index in range(shapes.shape[-1])]
    if not is_ellipse:
        left, top, width, height = columns[:4]
        return left + 0 * y, left + width * ((y >= top) & (y <= top + height))
    major, minor, angle, centre_x, centre_y = columns[:5]
    cos, sin, dy = np.cos(angle), -np.sin(angle), y - centre_y  # the angle runs anticlockwise
    reach = (major * sin) ** 2 + (minor * cos) ** 2
    middle = centre_x + dy * (major**2 - minor**2) * sin * cos / reach
    half = major * minor * np.sqrt((reach - dy**2).clip(0)) / reach
    return middle - half, middle + half


def overlaps(rows: np.ndarray, faces: np.ndarray, size: tuple[float, float]) -> np.ndarray:
    """``(N, G)`` IoU of rectangles ``(N, 5)`` or ellipses ``(N, 6)`` with ellipses ``(G, 5)``.

    All are clipped to an image of this ``(width, height)``, and summed in thin horizontal slices.
    """
    own_ellipses = rows.shape[1] == 6

    def slices(bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top, bottom = bounds[:, 1::2].clip(0, size[1]).T[..., None]
        return top + (bottom - top) * (np.arange(_SLICES) + 0.5) / _SLICES, (bottom - top)[:, 0]

    def area(left: np.ndarray, right: np.ndarray, height: np.ndarray) -> np.ndarray:
        return (right.clip(0, size[0]) - left.clip(0, size[0])).clip(0).mean(axis=-1) * height

    rectangles = np.concatenate([rows[:, :2], rows[:, :2] + rows[:, 2:4]], axis=1)
    own_y, own_height = slices(ellipse_bounds(rows) if own_ellipses else rectangles)
    own_area = area(*_spans(rows, own_ellipses, own_y), own_height)
    y, height = slices(ellipse_bounds(faces))
    left, right = _spans(faces, True, y)
    own_left, own_right = _spans(rows[:, None], own_ellipses, y)
    shared = area(np.maximum(left, own_left), np.minimum(right, own_right), height)
    return shared / np.maximum(own_area[:, None] + area(left, right, height) - shared, 1e-12)


def evaluate_fddb(
    folds: Mapping[str, Mapping[str, np.ndarray]],
    results: Mapping[str, np.ndarray],
    sizes: Mapping[str, tuple[int, int]] | None = None,
) -> Roc:
    """At each threshold, faces and detections are paired so as to overlap most in total.

    ``results`` maps image names to rows that end in a score; ``sizes`` maps them to ``(width,
    height)``. Where that is unknown, shapes are clipped only at x and y of 0.
    """
    truth = {name: faces for fold in folds.values() for name, faces in fold.items()}
    if not results.keys() & truth.keys():
        raise InputError("None of the results' images is in the FDDB folds.")
    # What each detection adds, as the threshold falls to its score: a miss, a hit, some overlap.
    scores, gains = [math.inf], [np.zeros(3)]
    for name in sorted(results.keys() & truth.keys()):
        rows = results[name][np.argsort(-results[name][:, -1], kind='stable')]
        iou = overlaps(rows, truth[name], (sizes or {}).get(name, (math.inf, math.inf)))
        hits, total, before = 0, 0.0, np.zeros(3)
        for count in range(1, len(rows) + 1):
            if iou[count - 1].any():
                paired = iou[:count][linear_sum_assignment(iou[:count], maximize=True)]
                hits, total = (paired > 0.5).sum(), paired.sum()
            now = np.array([count - hits, hits, total])
            gains.append(now - before)
            before = now
        scores += rows[:, -1].tolist()

    thresholds, point = np.unique(-np.array(scores), return_inverse=True)
    misses, recalled, overlap = (np.bincount(point, gain).cumsum() for gain in np.array(gains).T)
    faces = max(sum(map(len, truth.values())), 1)
    return Roc(-thresholds, misses.round().astype(int), recalled / faces, overlap / faces)


def write_fddb_submission(
    folder: Path, folds: Mapping[str, Mapping[str, np.ndarray]], results: Mapping[str, np.ndarray]
) -> None:
    """``fold-NN-out.txt`` for each fold, with its images in the fold's own order."""
    for fold, images in folds.items():
        entries = {name: results.get(name, np.zeros((0, 5))) for name in images}
        write_face_list(folder / f'{fold}-out.txt', entries)
