"""Small pieces of box arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor


def upcast(tensor: Tensor) -> Tensor:
    """At least float32: areas and ``exp`` overflow in half precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def edge_sides(boxes: Tensor, minimum: float = 1e-2) -> Tensor:
    """``(..., 4)`` xyxy boxes to ``(w, h, w, h)``: the side along which each edge moves."""
    size = (boxes[..., 2:] - boxes[..., :2]).clamp(min=minimum)
    return torch.cat([size, size], dim=-1)


def clip_to_image(boxes: Tensor, size: Sequence[int]) -> Tensor:
    """``(..., 4)`` xyxy boxes, held within an image of this ``(height, width)``."""
    limits = (size[1], size[0]) * 2
    edges = boxes.clamp(min=0).unbind(-1)
    return torch.stack([edge.clamp(max=limit) for edge, limit in zip(edges, limits)], dim=-1)
