"""A fitted calibration, and how it is applied and stored."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..errors import InputError
from . import offsets
from .boxes import edge_sides

FORMAT_VERSION = 2


def log_pieces(values: Tensor, knots: Sequence[float]) -> Tensor:
    """``(..., len(knots) + 1)``: the logarithm, held within each span between ``knots``."""
    ends = values.new_tensor([-math.inf, *knots, math.inf])
    return values.log()[..., None].clamp(ends[:-1], ends[1:])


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

    def apply(self, boxes: Tensor, stds: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """``(N, 4)`` xyxy boxes and raw σ to calibrated σ, and the inner and outer xyxy boxes."""
        sides = edge_sides(boxes)
        scales = (
            stds.new_tensor(self.edge_scales) * stds.new_tensor(self.class_scales)[labels, None]
        )
        curve = (log_pieces(stds / sides, self.knots) * stds.new_tensor(self.powers)).sum(dim=-1)
        stds = scales * sides**self.size_power * curve.exp()
        margin = stds * stds.new_tensor(self.class_multiples)[labels, None]
        outward = offsets.outward(stds)
        # A matched object always holds the box's centre, so the inner box can stop there.
        return stds, boxes - outward * margin.minimum(sides / 2), boxes + outward * margin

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
            if version in (1, FORMAT_VERSION):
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
