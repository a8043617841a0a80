"""A generated data set in which the true uncertainty of every edge is known.

Each object is a coloured rectangle, and each of its edges is one of three kinds:

- ``clear``: sharp, and labelled exactly.
- ``occluded``: somewhere behind a striped bar, uniformly, and labelled exactly.
- ``noisy``: faded, and labelled with Gaussian noise.

Annotations record their ``edge_kinds``, in the order x1, y1, x2, y2.
"""

from pathlib import Path

import numpy as np
from PIL import Image

from ..files import Record, write_text
from .labels import Labels

SIZE = 320
_CELL = SIZE // 2  # at most one object in each quarter
_COLOURS = dict(red=(205, 70, 60), blue=(60, 110, 205))
_KINDS, _ODDS = ('clear', 'occluded', 'noisy'), (0.64, 0.22, 0.14)
_BAR, _NOISE, _FADE = 28, 4.0, 10


def _draw_object(canvas: np.ndarray, rng: np.random.Generator) -> Record:
    """Draw on one ``(_CELL, _CELL, 3)`` quarter, and return the label in its coordinates."""
    size = rng.uniform(70, 100, 2)
    start = rng.uniform(_BAR, _CELL - _BAR - size)
    edges = np.concatenate([start, start + size]).round()
    kinds = rng.choice(_KINDS, 4, p=_ODDS)
    category = int(rng.integers(len(_COLOURS)))
    colour = np.array(list(_COLOURS.values())[category]) + rng.uniform(-25, 25, 3)

    y, x = np.mgrid[:_CELL, :_CELL] + 0.5
    depths = np.stack([x - edges[0], y - edges[1], edges[2] - x, edges[3] - y])
    softness = np.where(kinds == 'noisy', 2 * _FADE, 1)[:, None, None]
    opacity = (depths / softness + 0.5).clip(0, 1).prod(axis=0)[..., None]
    canvas += opacity * (colour - canvas)
    stripes = np.where((x + y) // 6 % 2, 70.0, 110.0)[..., None]
    for edge in np.flatnonzero(kinds == 'occluded'):
        near = depths[edge] + rng.uniform(0, _BAR)
        # Its ends overhang at random, or they would give away the neighbouring edges.
        along = [depths[(edge + turn) % 4] > -rng.uniform(2, _BAR) for turn in (1, 3)]
        bar = (near > 0) & (near < _BAR) & along[0] & along[1]
        canvas[bar] = stripes[bar]

    label = edges + (kinds == 'noisy') * rng.normal(0, _NOISE, 4)
    return dict(category_id=category + 1, bbox=label, edge_kinds=list(kinds))


def generate_folder(folder: Path, train: int = 1200, val: int = 100, seed: int = 0) -> None:
    """Write ``train.json``, ``val.json`` and ``images/<split>/`` with these numbers of images."""
    rng = np.random.default_rng(seed)
    categories = [dict(id=number, name=name) for number, name in enumerate(_COLOURS, 1)]
    for split, count in (('val', val), ('train', train)):
        (folder / 'images' / split).mkdir(parents=True, exist_ok=True)
        labels = Labels([], categories, [])
        for image_id in range(1, count + 1):
            canvas = np.full((SIZE, SIZE, 3), rng.uniform(205, 240) + rng.uniform(-8, 8, 3))
            for quarter in rng.permutation(4)[: rng.choice(5, p=(0.02, 0.03, 0.1, 0.25, 0.6))]:
                top, left = quarter // 2 * _CELL, quarter % 2 * _CELL
                record = _draw_object(canvas[top : top + _CELL, left : left + _CELL], rng)
                x1, y1, x2, y2 = record['bbox'].tolist()
                box = [x1 + int(left), y1 + int(top), x2 - x1, y2 - y1]
                record.update(image_id=image_id, bbox=box, area=box[2] * box[3], iscrowd=0)
                labels.annotations.append(record)
            name = f'{image_id:04}.jpg'
            pixels = canvas.clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(folder / 'images' / split / name, quality=92)
            labels.images.append(dict(id=image_id, file_name=name, width=SIZE, height=SIZE))
        write_text(folder / f'{split}.json', labels.as_json())
