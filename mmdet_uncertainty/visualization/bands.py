"""Draws boxes with an error bar on each edge, lightly enough for a hundred in one picture."""

import colorsys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from ..datasets.results import Results
from ..evaluation.matching import MIN_SCORE
from ..files import Record
from ..progress import percent
from .tags import Colour, Tagger

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

Band = tuple[np.ndarray, np.ndarray]
"""An inner and an outer xyxy box, or ``(N, 4)`` of each."""
RAW_BAND_STDS = 2
PREDICTION_COLOUR, LABEL_COLOUR = (0, 190, 90), (255, 140, 0)
_COLOURS = (
    (0, 200, 90), (255, 150, 0), (0, 110, 255), (240, 40, 70), (0, 215, 230), (230, 70, 240),
    (245, 225, 0), (130, 70, 220),
)  # fmt: skip
_BAND_OPACITY, _MASK_OPACITY = 0.22, 0.27
_MAX_SHADED = 0.3  # of the picture; bands that would tint more are left to their whiskers
_TINY = 24  # pixels; whiskers would hide such a box's object, so it has only its band
_MAX_NAMED = 25  # with more boxes, their colours say the class


def class_colour(label: int) -> Colour:
    if label < len(_COLOURS):
        return _COLOURS[label]
    hue, saturation = label * 0.618034 % 1, (1, 0.55)[label % 2]
    red, green, blue = (round(255 * v) for v in colorsys.hsv_to_rgb(hue, saturation, 0.95))
    return red, green, blue


def band_edges(boxes: np.ndarray, stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inner and outer boxes of a σ that has no calibrated ones."""
    outward = RAW_BAND_STDS * stds * (-1, -1, 1, 1)
    return boxes - outward, boxes + outward


def band_of(results: Results, index: int) -> Band | None:
    if results.inner is not None and results.outer is not None:
        return results.inner[index], results.outer[index]
    return None if results.stds is None else band_edges(results.boxes[index], results.stds[index])


def _pixels(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values).clip(-30_000, 30_000).round().astype(np.int32)


def _rings(boxes: np.ndarray) -> np.ndarray:
    """``(N, 4)`` xyxy to ``(N, 4, 2)``: the corners' pixels, clockwise from the top left."""
    return _pixels(boxes - (0, 0, 1, 1))[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def _whiskers(boxes: np.ndarray, band: Band, cap: float) -> np.ndarray:
    """``(N, 12, 2, 2)`` lines: across the middle of each edge, with a cap at both ends."""
    middles = np.tile((boxes[:, :2] + boxes[:, 2:])[:, ::-1] / 2, 2)
    caps = np.tile((boxes[:, 2:] - boxes[:, :2])[:, ::-1] / 10, 2).clip(max=cap)
    inner, outer = (ends - (0, 0, 1, 1) for ends in band)
    across = np.stack([inner, outer, inner, inner, outer, outer], axis=-1)
    along = middles[..., None] + caps[..., None] * (0, 0, -1, 1, -1, 1)
    points = np.stack([across, along], axis=-1)
    points[:, 1::2] = points[:, 1::2, :, ::-1]
    return _pixels(points).reshape(len(boxes), 12, 2, 2)


def _corner_marks(boxes: np.ndarray) -> np.ndarray:
    """``(N, 4, 3, 2)``: a short angle at each corner."""
    rings = _rings(boxes)
    before, after = (rings + (np.roll(rings, n, axis=1) - rings) / 6 for n in (1, -1))
    return _pixels(np.stack([before, rings, after], axis=2))


def draw_boxes(
    picture: np.ndarray,
    boxes: np.ndarray,
    colours: Sequence[Colour],
    band: Band | None = None,
    width: int = 1,
    always_shaded: bool = False,
) -> None:
    """``(N, 4)`` xyxy boxes on an RGB picture. Bands that overlap do not darken each other."""
    rings = _rings(boxes)
    if band is not None:
        inner, outer = map(_rings, band)
        area = sum(map(cv2.contourArea, outer)) - sum(map(cv2.contourArea, inner))
        roomy = always_shaded or area < _MAX_SHADED * picture[..., 0].size
        tiny = (boxes[:, 2:] - boxes[:, :2]).max(axis=1) < _TINY
        if roomy or tiny.any():
            shaded = picture.copy()
            for row in np.flatnonzero(tiny | roomy).tolist():
                cv2.fillPoly(shaded, [inner[row], outer[row]], colours[row])
            cv2.addWeighted(picture, 1 - _BAND_OPACITY, shaded, _BAND_OPACITY, 0, picture)
        whiskers = _whiskers(boxes, band, 2.5 * width)
        for row in np.flatnonzero(~tiny).tolist():
            cv2.polylines(picture, list(whiskers[row]), False, colours[row], (width + 1) // 2)
    for ring, colour in zip(rings, colours):
        cv2.polylines(picture, [ring], True, colour, width)


def _write_names(picture: np.ndarray, fields: Record, classes: Sequence[str], key: str) -> None:
    tagger, labels = Tagger(picture), fields['labels'].tolist()
    boxes, present = _pixels(fields['bboxes']).tolist(), list(dict.fromkeys(labels))
    legend = [(classes[n], class_colour(n)) for n in present] * (len(classes) > 1)
    tagger.legend([(text, (40, 40, 40)) for text in key.splitlines()] + legend)
    for box in boxes:
        if max(box[2] - box[0], box[3] - box[1]) < 4 * tagger.size:
            tagger.keep_clear(box)
    named = len(classes) > 1 and (len(boxes) <= _MAX_NAMED or len(present) > 4)
    for box, label, score in zip(boxes, labels, fields['scores'].tolist()):
        texts = [(classes[label], f'{score:.2f}')] * named + [(f'{score:.2f}',)]
        tagger.name(box, texts, class_colour(label))


def draw_detections(
    image: np.ndarray, pred: Record, classes: Sequence[str], min_score: float | None = None
) -> np.ndarray:
    """A copy of an RGB image with ``pred_instances.to_dict()`` on it.

    A whisker, and a band where there is room, runs from the inner to the outer box if σ is
    calibrated, and over ±2σ if it is raw. Four corners mark a cover. Without a ``min_score``, a
    detection is drawn if it scores 0.3 or has a cover.
    """
    fields = {
        k: v if isinstance(v, np.ndarray) else v.numpy(force=True)
        for k, v in pred.items()
        if hasattr(v, 'shape')
    }
    covered = ~np.isnan(fields.get('cover_bboxes', np.nan * fields['bboxes'])[:, 0])
    shown = fields['scores'] >= (MIN_SCORE if min_score is None else min_score)
    rows = np.flatnonzero(shown | covered if min_score is None else shown)
    rows = rows[np.argsort(-fields['scores'][rows], kind='stable')]
    fields, covered = {name: values[rows] for name, values in fields.items()}, covered[rows]
    picture, boxes, band, key = image.copy(), fields['bboxes'], None, ''
    if 'inner_bboxes' in fields:
        band = fields['inner_bboxes'], fields['outer_bboxes']
        key = f'bars: calibrated, {percent(pred["coverage_level"])}'
    elif 'bbox_stds' in fields:
        band, key = band_edges(boxes, fields['bbox_stds']), f'bars: raw σ, ±{RAW_BAND_STDS}'
    colours = [class_colour(label) for label in fields['labels'].tolist()]
    for mask, colour in zip(fields.get('masks', ()), colours):
        picture[mask] = picture[mask] + _MASK_OPACITY * (np.array(colour) - picture[mask])
    width = max(1, round(picture[..., 0].size ** 0.5 / 650))
    draw_boxes(picture, boxes, colours, band, width)
    if 'cover_bboxes' in fields:
        key += f'\ncorners: covers, {percent(pred["recall_level"])} recall'
        for row, marks in zip(
            np.flatnonzero(covered), _corner_marks(fields['cover_bboxes'][covered])
        ):
            cv2.polylines(picture, list(marks), False, colours[row], width)
    _write_names(picture, fields, classes, key)
    return picture


def draw_confidence(image: np.ndarray, sample: 'DetDataSample', score_thr: float) -> np.ndarray:
    """An RGB image under UnitBox's confidence map, with the ellipses that reach ``score_thr``."""
    confidence = cv2.resize(sample.confidence.numpy(force=True), image.shape[1::-1])
    heat = cv2.applyColorMap((255 * confidence).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    picture = cv2.addWeighted(image, 0.4, heat, 0.6, 0)
    detections, circle = sample.pred_instances, np.linspace(0, 2 * np.pi, 48)
    ellipses = detections[detections.scores >= score_thr].get('ellipses')
    for x, y, major, minor, angle in () if ellipses is None else ellipses.tolist():
        outline = (
            x + 1j * y + np.exp(1j * angle) * (major * np.cos(circle) + 1j * minor * np.sin(circle))
        )
        points = np.stack([outline.real, outline.imag], axis=1) / sample.scale_factor - 0.5
        cv2.polylines(picture, [_pixels(points)], True, (0, 255, 255), max(1, len(image) // 600))
    return picture
