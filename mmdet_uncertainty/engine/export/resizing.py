"""A test pipeline's steps on an ``(H, W, 3)`` 8-bit image, in ops that ONNX has.

A size is a ``(2,)`` float64 tensor of height and width, which a trace does not freeze.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...config_tree import Node, type_name
from ...errors import InputError
from ...ops.maps import shape_of

_KEYS = dict(
    Resize={'scale', 'scale_factor', 'keep_ratio', 'clip_object_border'},
    CappedZoom={'scale_factor', 'max_side'},
    Pad={'size', 'size_divisor', 'pad_to_square', 'pad_val'},
    ToEightBit={'low', 'high'},  # it leaves 8 bits as they are
)
_USUAL = dict(backend='cv2', interpolation='bilinear', padding_mode='constant')


def check_steps(load: Node, steps: Sequence[Node]) -> None:
    unknown = [f'color_type={kind!r}' for kind in {load.get('color_type', 6)} - {'color', 6}]
    unknown += ['to_float32'] * bool(load.get('to_float32'))
    for step in steps:
        name, own = type_name(step), {k for k, v in step.items() if v != _USUAL.get(k)}
        others = sorted(own - _KEYS.get(name, own) - {'type', '_scope_'})
        unknown += [f'{name} with {others[0]}'] if others else [name] * (name not in _KEYS)
    if unknown:
        raise InputError(
            f'The test pipeline has {unknown[0]}, which export cannot write. Use `predict`, or '
            '--candidates, whose file takes an image that is prepared already.'
        )


def _along(image: Tensor, dim: int, wanted: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around each new one, each with its weight in 2048ths."""
    given = shape_of(image)[dim].double()
    centres = torch.arange(wanted.long()).double() + 0.5  # type: ignore[call-overload]
    # The exporter takes a tensor of no dimensions for a float32, and that moves a few pixels.
    step = torch.ones(1, dtype=torch.float64) / (wanted[None] / given[None])
    exact = (centres * step - 0.5).float()
    low, last = exact.floor(), given.float() - 1
    share = exact - low
    if dim == 1:
        share = share * ((low >= 0) & (low < last))
    shape = (-1, 1, 1)[: 3 - dim]
    return [
        (
            image.index_select(dim, places.clamp(min=0).minimum(last).long()).int(),
            (weights * 2048).round().int().view(shape),
        )
        for places, weights in ((low, 1 - share), (low + 1, share))
    ]


def resize(image: Tensor, size: Tensor) -> Tensor:
    """``cv2.resize`` to the last bit, since one grey level can move a box by half a pixel."""

    def shifted(values: Tensor, bits: int) -> Tensor:
        return torch.div(values, 2**bits, rounding_mode='floor')

    (left, a), (right, b) = _along(image, 1, size[1])
    (upper, c), (lower, d) = _along(shifted(left * a + right * b, 4), 0, size[0])
    return shifted(shifted(upper * c, 16) + shifted(lower * d, 16) + 2, 2)


def _pair(value: float | Sequence[float]) -> Tensor:
    """A config's number, or its width and height, as a size."""
    return torch.tensor(np.broadcast_to(value, 2).tolist()[::-1], dtype=torch.float64)


def _fitted(size: Tensor, frame: Tensor) -> Tensor:
    factors = frame.sort().values / size.sort().values
    return (size * torch.minimum(factors[:1], factors[1:]) + 0.5).floor()


def _new_size(step: Node, size: Tensor) -> Tensor:
    scale, zoom = step.get('scale'), step.get('scale_factor')
    frame = _pair(scale) if scale else (size * _pair(zoom or 1) + 0.5).floor()
    if type_name(step) == 'CappedZoom':
        longest = step.get('max_side', 4096)
        return _fitted(size, torch.where(size.max() <= longest / zoom, frame, _pair(longest)))
    return _fitted(size, frame) if step.get('keep_ratio') else frame


def _padded(image: Tensor, step: Node, size: Tensor) -> Tensor:
    wanted = size.max().expand(2) if step.get('pad_to_square') else size
    wanted = _pair(step['size']) if step.get('size') else wanted
    if divisor := step.get('size_divisor'):
        wanted = (wanted / divisor).ceil() * divisor
    fill = step.get('pad_val', 0)
    fill = torch.tensor(fill.get('img', 0) if isinstance(fill, dict) else fill).int()
    down, across = (wanted - size).clamp(min=0).long().unbind()
    return F.pad(image - fill, (0, 0, 0, across, 0, down)) + fill  # type: ignore[arg-type]


def prepared(image: Tensor, steps: Sequence[Node]) -> tuple[Tensor, Tensor]:
    """The image after ``steps``, and the ``(4,)`` factors by which they scale an xyxy box."""
    scale = torch.ones(2, dtype=torch.float64)
    for step in steps:
        size = shape_of(image)[:2].double()
        if type_name(step) == 'Pad':
            image = _padded(image.int(), step, size)
        elif type_name(step) != 'ToEightBit':
            wanted = _new_size(step, size).clamp(min=1)
            image, scale = resize(image, wanted), scale * wanted / size
    return image, scale[[1, 0, 1, 0]].float()
