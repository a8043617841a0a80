"""Short texts on a picture, placed so that none hides another."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

Colour = tuple[int, int, int]
_MAX_LETTERS = 40


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    import matplotlib  # for the font that it ships, which has most alphabets

    return ImageFont.truetype(Path(matplotlib.get_data_path()) / 'fonts/ttf/DejaVuSans.ttf', size)


@functools.lru_cache(1024)
def tag(text: str, size: int, colour: Colour) -> np.ndarray:
    """``(h, w, 3)`` RGB: one line, in black or white, on ``colour``."""
    text, font = ' '.join(text.split())[:_MAX_LETTERS], _font(size)
    picture = Image.new('RGB', (round(font.getlength(text)) + 4, round(1.2 * size)), colour)
    ink = 'black' if np.dot(colour, (0.3, 0.59, 0.11)) > 125 else 'white'
    ImageDraw.Draw(picture).text((2, picture.height / 2), text, ink, font, 'lm')
    return np.asarray(picture)


class Tagger:
    """Writes on an ``(H, W, 3)`` RGB picture, and remembers what must stay visible."""

    def __init__(self, picture: np.ndarray) -> None:
        self._picture, self._taken = picture, np.zeros(picture.shape[:2], bool)
        self.size = max(10, round((picture.shape[0] * picture.shape[1]) ** 0.5 / 52))

    def keep_clear(self, box: Sequence[int]) -> None:
        x1, y1, x2, y2 = (max(edge, 0) for edge in box)
        self._taken[y1:y2, x1:x2] = True

    def put(self, sprite: np.ndarray, x: int, y: int) -> bool:
        """With its top left corner there, if that place is within the picture and free."""
        place = np.s_[y : y + sprite.shape[0], x : x + sprite.shape[1]]
        taken = self._taken[place]
        if min(x, y) < 0 or taken.shape != sprite.shape[:2] or taken.any():
            return False
        self._picture[place], self._taken[place] = sprite, True
        return True

    def name(self, box: Sequence[int], texts: Sequence[Sequence[str]], colour: Colour) -> None:
        """The first of ``texts`` that suits the xyxy box's width, at its first free corner."""
        x1, y1, x2, y2 = box
        for words in texts:
            sprite = np.hstack([tag(word, self.size, colour) for word in words])
            height, width = sprite.shape[:2]
            rows = (y1 - height, y2, *([y1, y2 - height] * (y2 - y1 > 3 * height)))
            corners = ((x, y) for y in rows for x in (x1, x2 - width))
            if width <= 1.25 * (x2 - x1) and any(self.put(sprite, *at) for at in corners):
                return

    def legend(self, entries: Sequence[tuple[str, Colour]]) -> None:
        """Along the bottom, as far as they fit."""
        x = 0
        for text, colour in entries:
            sprite = tag(text, self.size, colour)
            if not self.put(sprite, x, len(self._picture) - len(sprite)):
                return
            x += sprite.shape[1]
