"""What the report and the audit page share: one self-contained, escaped HTML file with crops."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from ..files import write_text
from .bands import Band, draw_boxes
from .tags import Colour

_CROP = 220


def data_url(content: bytes, kind: str = 'png') -> str:
    return f'data:image/{kind};base64,{base64.b64encode(content).decode()}'


def crop_url(
    image: np.ndarray,
    around: np.ndarray,
    boxes: Sequence[tuple[np.ndarray, Colour, Band | None]],
) -> str:
    """A square of a BGR image around an xyxy box, with ``(box, colour, band)`` drawn on it."""
    side = math.ceil(1.5 * max(*(around[2:] - around[:2]), 8))
    left, top = np.floor((around[:2] + around[2:] - side) / 2).astype(int).tolist()
    zoom = _CROP / side
    matrix = np.array([[zoom, 0, (0.5 - left) * zoom - 0.5], [0, zoom, (0.5 - top) * zoom - 0.5]])
    square = cv2.warpAffine(image, matrix, (_CROP, _CROP), borderValue=(235, 235, 235))
    square = cv2.cvtColor(square, cv2.COLOR_BGR2RGB)

    def placed(box: np.ndarray) -> np.ndarray:
        return (box[None] - (left, top, left, top)) * zoom

    for box, colour, band in boxes:
        band = band and (placed(band[0]), placed(band[1]))
        draw_boxes(square, placed(box), [colour], band, width=2, always_shaded=True)
    content = io.BytesIO()
    Image.fromarray(square).save(content, 'JPEG', quality=85, subsampling=0)
    return data_url(content.getvalue(), 'jpeg')


def write_page(path: Path, template: str, **values: object) -> None:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent / 'templates')
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, pages.get_template(template).render(**values))
