"""The layers that predict ``log σ²``."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...config_tree import Node
from ...ops import edge_sides
from ..losses.kl_loss import ERROR_UNIT

MAX_LOG_VAR = 6.0
"""σ stays between 0.5% and 200% of the side. Unbounded, ``exp(-log σ²)`` overflows."""
EVIDENCE_SIZE = 16


def box_evidence(boxes: Tensor, origins: Tensor, scores: Tensor, meta: Node) -> Tensor:
    """What is known of a prediction besides its features, as ``(N, EVIDENCE_SIZE)`` numbers.

    They are its score and size, how far each edge lies from where it was regressed from, and
    whether the edge is at the image's border, where label and prediction are clipped alike.

    Args:
        boxes: ``(N, 4)`` predicted xyxy, in pixels of the network's input.
        origins: ``(N, 4)`` xyxy of the proposals, or of the cells' centres.
        scores: ``(N,)`` from 0 to 1.
        meta: has ``img_shape``.
    """
    boxes, scores = boxes.detach().float(), scores.detach().float()[:, None]
    sides = edge_sides(boxes, 1)
    reach = 4 * ((boxes - origins) / sides).clamp(-1, 1)
    height, width = meta['img_shape'][:2]
    x1, y1, x2, y2 = boxes.unbind(1)
    at_border = torch.stack([x1 < 1, y1 < 1, x2 > width - 1, y2 > height - 1], dim=1).float()
    size = (sides[:, :2] / 48).log()
    certainty = [4 * scores - 2, scores.clamp(min=1e-2).log() + 1]
    return torch.cat([*certainty, size, reach, reach.abs(), 3 * at_border], dim=1)


class VarianceBranch(nn.Module):
    """From the box layer's input to four ``log σ²`` per class or anchor.

    Args:
        in_features: length of the box layer's input at one location.
        groups: how many boxes the box layer predicts there.
        hidden_channels: 0 for the paper's single linear layer, which sees the features alone.
    """

    def __init__(self, in_features: int, groups: int, hidden_channels: int) -> None:
        super().__init__()
        # Plain parameters escape the head's `init_cfg`, and a generator of their own leaves the
        # detector's random numbers exactly as they are in the stock model.
        generator = torch.Generator().manual_seed(torch.initial_seed())

        def normal(rows: int, columns: int, std: float) -> nn.Parameter:
            return nn.Parameter(std * torch.randn(rows, columns, generator=generator))

        self.groups, self.hidden_channels = groups, hidden_channels
        if hidden_channels:
            self.feature_weight = normal(hidden_channels, in_features, 0.03)
            self.evidence_weight = normal(hidden_channels, EVIDENCE_SIZE, 0.15)
            self.hidden_bias = nn.Parameter(torch.zeros(hidden_channels))
        self.weight = normal(4 * groups, hidden_channels or in_features, 1e-4)
        self.bias = nn.Parameter(torch.zeros(4 * groups))

    def forward(self, features: Tensor, evidence: Tensor | None, groups: Tensor) -> Tensor:
        """``(N, F)`` features, ``(N, E)`` evidence and ``(N,)`` groups to ``(N, 4)`` ``log σ²``."""
        with torch.autocast(features.device.type, enabled=False):
            x = features.to(self.weight.dtype)
            if self.hidden_channels:
                # The same length for every head, so that one learning rate suits them all.
                x = F.linear(16 * F.normalize(x, dim=1, eps=1e-6), self.feature_weight)
                if evidence is None:
                    evidence = x.new_zeros(x.shape[0], EVIDENCE_SIZE)
                x = F.silu(x + F.linear(evidence.to(x), self.evidence_weight, self.hidden_bias))
            edges = 4 * groups[:, None] + torch.arange(4, device=groups.device)
            raw = F.linear(x, self.weight, self.bias).gather(1, edges)
            return MAX_LOG_VAR * torch.tanh(raw / MAX_LOG_VAR)


class DistributionSpread(nn.Module):
    """Stands in for a ``VarianceBranch`` where the head predicts a distribution for each edge."""

    groups = 1

    def forward(self, logits: Tensor, evidence: Tensor | None, groups: Tensor) -> Tensor:
        """``(N, 4 * bins)`` logits of the left, top, right and bottom distance to ``log σ²``."""
        odds = logits.float().reshape(-1, 4, logits.shape[1] // 4).softmax(dim=2)
        bins = torch.arange(odds.shape[2], device=odds.device)
        mean = (odds * bins).sum(dim=2)
        variance = (odds * (bins - mean[..., None]) ** 2).sum(dim=2)
        sides = (mean[:, :2] + mean[:, 2:]).repeat(1, 2).clamp(min=1e-3)
        return (variance / (ERROR_UNIT * sides) ** 2).log().clamp(-MAX_LOG_VAR, MAX_LOG_VAR)
