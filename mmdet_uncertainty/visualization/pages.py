"""What the report and the audit page share: one self-contained, escaped HTML file with crops."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ..files import write_text
from .bands import Band, draw_box

_CROP = 220


def data_url(content: bytes, kind: str = 'png') -> str:
    return f'data:image/{kind};base64,{base64.b64encode(content).decode()}'


def crop_url(
    image: np.ndarray,
    around: np.ndarray,
    boxes: Sequence[tuple[np.ndarray, Sequence[int], Band | None]],
) -> str:
    """A square of a BGR image around an xyxy box, with ``(box, colour, band)`` drawn on it."""
    side = math.ceil(1.5 * max(*(around[2:] - around[:2]), 8))
    left, top = np.floor((around[:2] + around[2:] - side) / 2).astype(int).tolist()
    square = Image.fromarray(image).crop((left, top, left + side, top + side))
    square = Image.merge('RGB', square.resize((_CROP, _CROP)).split()[::-1])

    def placed(box: np.ndarray) -> np.ndarray:
        return (box - (left, top, left, top)) * _CROP / side

    for box, colour, band in boxes:
        draw_box(square, placed(box), colour, band and (placed(band[0]), placed(band[1])), width=2)
    content = io.BytesIO()
    square.save(content, 'JPEG', quality=85, subsampling=0)
    return data_url(content.getvalue(), 'jpeg')


def write_page(path: Path, template: str, **values: object) -> None:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).parent / 'templates')
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    write_text(path, pages.get_template(template).render(**values))
