"""Draws boxes with a band of uncertainty on each edge."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ..datasets.results import Results
from ..files import Record
from ..progress import percent

if TYPE_CHECKING:
    from mmdet.structures import DetDataSample

Band = tuple[np.ndarray, np.ndarray]
"""An inner and an outer xyxy box."""
RAW_BAND_STDS = 2
PREDICTION_COLOUR, LABEL_COLOUR = (0, 190, 90), (255, 140, 0)
_COLOURS = (
    (0, 170, 80),
    (255, 150, 0),
    (200, 40, 220),
    (0, 180, 230),
    (240, 50, 70),
    (160, 170, 0),
)


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # for the font that it ships, which has most alphabets

    return ImageFont.truetype(Path(matplotlib.get_data_path()) / 'fonts/ttf/DejaVuSans.ttf', size)


def band_edges(boxes: np.ndarray, stds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The inner and outer boxes of a σ that has no calibrated ones."""
    outward = RAW_BAND_STDS * stds * (-1, -1, 1, 1)
    return boxes - outward, boxes + outward


def band_of(results: Results, index: int) -> Band | None:
    if results.inner is not None and results.outer is not None:
        return results.inner[index], results.outer[index]
    return None if results.stds is None else band_edges(results.boxes[index], results.stds[index])


def draw_box(
    picture: Image.Image,
    box: np.ndarray,
    colour: Sequence[int],
    band: Band | None = None,
    width: int = 1,
) -> None:
    """Draw one xyxy box on an RGB picture, over the band between an inner and an outer box."""
    pen = ImageDraw.Draw(picture, 'RGBA')

    def rectangle(
        x1: float, y1: float, x2: float, y2: float, fill: tuple[int, ...] | None = None
    ) -> None:
        left, top = round(min(x1, x2)), round(min(y1, y2))
        right, bottom = round(max(x1, x2)) - 1, round(max(y1, y2)) - 1
        line = None if fill else tuple(colour), max(width, max(picture.size) // 700)
        pen.rectangle((left, top, max(right, left), max(bottom, top)), fill, *line)

    x1, y1, x2, y2 = box
    if band is not None:
        inner, outer = band
        for edge in (0, 2):
            rectangle(inner[edge], y1, outer[edge], y2, fill=(*colour, 105))
            rectangle(x1, inner[edge + 1], x2, outer[edge + 1], fill=(*colour, 105))
    rectangle(x1, y1, x2, y2)


def draw_detections(
    image: np.ndarray, pred: Record, classes: Sequence[str], min_score: float = 0.3
) -> Image.Image:
    """An RGB image with ``pred_instances.to_dict()`` on it.

    A band runs from the inner to the outer box if σ is calibrated, and over ±2σ if it is raw.
    """
    picture = Image.fromarray(image)
    shown = pred['scores'] >= min_score
    fields = {k: v[shown].numpy(force=True) for k, v in pred.items() if hasattr(v, 'shape')}
    boxes, bands, legend = fields['bboxes'], None, ''
    if 'inner_bboxes' in fields:
        bands = fields['inner_bboxes'], fields['outer_bboxes']
        legend = f'bands: calibrated, {percent(pred["coverage_level"])}'
    elif 'bbox_stds' in fields:
        bands, legend = band_edges(boxes, fields['bbox_stds']), f'bands: raw σ, ±{RAW_BAND_STDS}'
    colours = [_COLOURS[label % len(_COLOURS)] for label in fields['labels']]
    for mask, colour in zip(fields.get('masks', ()), colours):
        picture.paste(colour, mask=Image.fromarray(mask.astype(np.uint8) * 70))
    for index, box in enumerate(boxes):
        draw_box(picture, box, colours[index], bands and (bands[0][index], bands[1][index]))

    font, pen = _font(max(10, max(picture.size) // 60)), ImageDraw.Draw(picture, 'RGBA')

    def write(place: tuple[float, float], text: str, anchor: str) -> None:
        text = ' '.join(text.split())
        left, top, right, bottom = pen.textbbox(place, text, font, anchor)
        pen.rectangle((left - 2, top - 2, right + 2, bottom + 2), fill=(0, 0, 0, 150))
        pen.text(place, text, 'white', font, anchor)

    for (x1, y1, x2, y2), label, score in zip(boxes, fields['labels'], fields['scores']):
        # In the middle, clear of the bands, and only where it leaves the object visible.
        for text in (f'{classes[label]} {score:.2f}', f'{score:.2f}'):
            if font.getlength(text) < 0.9 * (x2 - x1):
                write(((x1 + x2) / 2, (y1 + y2) / 2), text, 'mm')
                break
    if legend and font.getlength(legend) < picture.width / 2:
        write((4, picture.height - 3), legend, 'ld')
    return picture


def draw_confidence(image: np.ndarray, sample: 'DetDataSample', score_thr: float) -> Image.Image:
    """An RGB image under UnitBox's confidence map, with the ellipses that reach ``score_thr``."""
    confidence = cv2.resize(sample.confidence.numpy(force=True), image.shape[1::-1])
    heat = cv2.applyColorMap((255 * confidence).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    picture = Image.blend(Image.fromarray(image), Image.fromarray(heat), 0.6)
    pen, circle = ImageDraw.Draw(picture), np.linspace(0, 2 * np.pi, 48)
    detections = sample.pred_instances
    ellipses = detections[detections.scores >= score_thr].get('ellipses')
    for x, y, major, minor, angle in () if ellipses is None else ellipses.tolist():
        outline = (
            x + 1j * y + np.exp(1j * angle) * (major * np.cos(circle) + 1j * minor * np.sin(circle))
        )
        points = np.stack([outline.real, outline.imag], axis=1) / sample.scale_factor - 0.5
        pen.line(points.round().ravel().tolist(), (0, 255, 255), max(1, max(picture.size) // 700))
    return picture
