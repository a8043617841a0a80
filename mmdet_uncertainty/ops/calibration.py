"""A fitted calibration, and how it is applied and stored."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor

from ..errors import InputError
from . import offsets
from .boxes import edge_sides

FORMAT_VERSION = 3
SIZE_LIMITS = (32**2, 96**2)
"""The areas in pixels at which a box turns from small to medium, and from medium to large."""
_ODDS_KNOTS = (-1.5, 0.0, 1.5)


class Promise(TypedDict):
    """On average, ``recall`` of an image's objects lie wholly inside a cover of their class."""

    recall: float
    score_thr: float
    """A detection that scores this much has a cover."""
    margin: float
    """How many calibrated σ the cover lies outside its box."""
    min_size: float
    """Objects with a shorter side, in pixels, do not count."""
    images: int
    covers_per_object: float
    median_growth: float
    """A cover's area over its box's."""
    returned: dict[str, float]
    """The head's ``score_thr`` and ``max_per_img`` at the time: stricter ones lose covers."""


def log_pieces(values: Tensor, knots: Sequence[float]) -> Tensor:
    """``(..., len(knots) + 1)``: the logarithm, held within each span between ``knots``."""
    ends = values.new_tensor([-math.inf, *knots, math.inf])
    return values.log()[..., None].clamp(ends[:-1], ends[1:])


def size_group(sides: Tensor) -> Tensor:
    """``(N, 4)`` sides to ``(N,)``: 0 for small, 1 for medium and 2 for large."""
    areas = sides[:, 0] * sides[:, 1]
    return (areas >= SIZE_LIMITS[0]).long() + (areas >= SIZE_LIMITS[1]).long()


def chance_inputs(boxes: Tensor, scores: Tensor, stds: Tensor) -> Tensor:
    """``(N, 6)``: 1, the score's log odds, a bend in them at each knot, and log σ over the side."""
    bounded = scores.clamp(1e-4, 1 - 1e-4)
    odds = (bounded / (1 - bounded)).log()
    spread = (stds / edge_sides(boxes)).clamp(1e-3, 1).log().mean(dim=1) + 3
    bends = [(odds - knot).clamp(min=0) for knot in _ODDS_KNOTS]
    return torch.stack([torch.ones_like(odds), odds, *bends, spread], dim=1)


@dataclasses.dataclass(frozen=True)
class Calibration:
    """``σ = edge_scale * class_scale * side**size_power * f(raw σ / side)``, in pixels."""

    level: float
    min_score: float
    matches: int
    knots: list[float]
    powers: list[float]
    """``f`` is a power law whose power changes at each of ``knots``, which are logarithms."""
    size_power: float
    edge_scales: list[float]
    """For x1, y1, x2, y2."""
    class_scales: list[float]
    class_multiples: list[float]
    """By label: how many calibrated σ the inner and outer boxes lie from the box."""
    vote: dict[str, object] = dataclasses.field(default_factory=dict)
    """The settings of the suppression and vote that it was fitted after."""
    weights: str = ''
    """``fingerprint`` of the weights that it was fitted for."""
    network: dict[str, object] | None = None
    """The model's and the test pipeline's config. Format 1 lacks this field and those below."""
    resize: dict[str, object] | None = None
    """The step of that pipeline which sets the scale."""
    voter_thr: float | None = None
    """The head's ``score_thr`` at the time. Candidates above it go on voting, and no others."""
    size_factors: list[float] = dataclasses.field(default_factory=lambda: [1.0] * 3)
    """On the multiples, by ``size_group``. Format 2 lacks this field and those below."""
    error_shape: list[float] | None = None
    """An edge's error over σ is a Student-t with these degrees of freedom and this scale."""
    worst_edges: list[list[float]] | None = dataclasses.field(default=None, repr=False)
    """For each match: its worst edge's error in σ, its label and its size group."""
    chance_weights: list[float] | None = None
    chance_offsets: list[float] | None = None
    """A detection's log odds are these weights on ``chance_inputs``, plus its label's offset."""
    promise: Promise | None = None

    def summary(self) -> dict[str, Any]:
        """All that ``apply`` needs, without the long list that serves other levels."""
        return {name: value for name, value in vars(self).items() if name != 'worst_edges'}

    def apply(self, boxes: Tensor, stds: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``(N, 4)`` xyxy boxes and raw σ to calibrated σ, and the inner and outer xyxy boxes."""
        sides = edge_sides(boxes)
        scales = (
            stds.new_tensor(self.edge_scales) * stds.new_tensor(self.class_scales)[labels, None]
        )
        curve = (log_pieces(stds / sides, self.knots) * stds.new_tensor(self.powers)).sum(dim=-1)
        stds = scales * sides**self.size_power * curve.exp()
        factors = stds.new_tensor(self.size_factors)[size_group(sides)]
        margin = stds * (stds.new_tensor(self.class_multiples)[labels] * factors)[:, None]
        outward = offsets.outward(stds)
        # A matched object always holds the box's centre, so the inner box can stop there.
        return stds, boxes - outward * margin.minimum(sides / 2), boxes + outward * margin

    def probabilities(self, boxes: Tensor, scores: Tensor, stds: Tensor, labels: Tensor) -> Tensor:
        """``(N,)``: the chance of matching an object at an IoU of 0.5. σ is the calibrated one."""
        odds = (chance_inputs(boxes, scores, stds) * stds.new_tensor(self.chance_weights)).sum(1)
        return (odds + stds.new_tensor(self.chance_offsets)[labels]).sigmoid()

    def covers(self, boxes: Tensor, scores: Tensor, stds: Tensor) -> Tensor:
        """``(N, 4)`` xyxy from calibrated σ; NaN for a detection that the promise leaves out."""
        assert self.promise
        grown = boxes + offsets.outward(stds) * self.promise['margin'] * stds
        return grown.masked_fill(scores[:, None] < self.promise['score_thr'], math.nan)

    def to_tensor(self) -> Tensor:
        """JSON as bytes: a ``state_dict`` travels everywhere, and holds only tensors."""
        text = json.dumps(dict(format_version=FORMAT_VERSION, **vars(self)))
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    @classmethod
    def from_tensor(cls, stored: Tensor) -> 'Calibration':
        cure = 'Run `mmdet-uncertainty calibrate` again'
        try:
            content = json.loads(bytes(stored.tolist()))
            version = content.pop('format_version')
            if version in range(1, FORMAT_VERSION + 1):
                return cls(**content)
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InputError(f"The checkpoint's calibration is damaged. {cure}.") from None
        raise InputError(
            f"The checkpoint's calibration has format {version!r}, and this release reads "
            f'up to {FORMAT_VERSION}. Upgrade mmdet-uncertainty.'
        )


def fingerprint(weights: Mapping[str, Tensor]) -> str:
    """A digest of the floating-point tensors, whatever their device and memory layout."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        if weights[name].is_floating_point():
            digest.update(weights[name].detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()
