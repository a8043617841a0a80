"""The edge head: it looks again at each edge of each final box, and says where that edge lies.

Shapes: ``N`` boxes, xyxy in the network's pixels, with edges in the order x1, y1, x2, y2.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from mmengine.dist import all_reduce
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...ops import edge_sides, offsets
from ...ops.maps import CellTable
from ..matching import match_to_labels
from .backbone_maps import MapSource, View

_ACROSS, _ALONG, _INSIDE = 17, 7, 5  # points of a strip, and of a side of the grid inside a box
_PRIOR_SCALE = 0.04
_JITTER = (0.03, 0.1)
_OWN_BOXES, _JITTERED_BOXES = 8, 16  # at most, from one image in one step
_DROPOUT = 0.4
_CAUTION = 0.85  # of the way to the median: on new images the head is a little too sure
_NARROW = 16  # channels
_MIN_TRAINING_SCORE = 0.1  # the prior must also know the boxes that are not looked at
_CHUNK = 256  # boxes
STATISTICS_BATCHES = 16


def _boxes_of(detections: InstanceData) -> Tensor:
    """A head that decodes by ``exp`` can overflow."""
    return detections.bboxes.float().nan_to_num().clamp(-1e6, 1e6)


class _Projection(nn.Linear):
    """A 1×1 convolution of a map whose channels are standardised, by statistics that it keeps."""

    moments: Tensor

    def __init__(self, channels: int, width: int) -> None:
        super().__init__(channels, width)
        self.register_buffer('moments', torch.stack([torch.zeros(channels), torch.ones(channels)]))

    def forward(self, level: Tensor) -> Tensor:
        """``(C, h, w)`` to ``(h, w, width)``."""
        mean, std = self.moments[0], (self.moments[1] - self.moments[0] ** 2).clamp(min=0).sqrt()
        gains = F.dropout(1 / (std + 0.1 * std.mean() + 1e-6), _DROPOUT, self.training)
        # Adam moves each weight alike, so without this a wide map would learn far too fast.
        gains = gains * min(_NARROW / self.in_features, 1)
        weight = self.weight * gains  # on the weights, which are far fewer than the cells
        bias = self.bias - (weight * mean).sum(1)
        cells = F.linear(level.flatten(1).T, weight.to(level.dtype), bias.to(level.dtype))
        return cells.view(level.shape[1], level.shape[2], -1)


class EdgeHead(nn.Module):
    """A posterior for each edge: a prior from the box alone, times evidence from the maps.

    Args:
        sources: the backbone's maps.
        channels: the width of every layer.
        score_thr: a box that scores less is not looked at. It stays, and gets the prior's σ.
    """

    batches_seen: Tensor
    """Of training. With none, the head is left out."""
    moves: Tensor
    """Whether boxes move. ``fit`` clears it where held-out images show no gain."""

    def __init__(
        self, sources: Sequence[MapSource], channels: int = 32, score_thr: float = 0.25
    ) -> None:
        super().__init__()
        self.sources, self.score_thr = sources, score_thr
        self.projections = nn.ModuleList(_Projection(s.channels, channels) for s in sources)
        self.turns = nn.Parameter(torch.eye(channels).repeat(4, 1, 1))
        self.whose = nn.Linear(channels, channels)
        self.strip = nn.Sequential(
            nn.Conv2d(2 * channels, channels, (1, 3), padding=(0, 1)),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, padding=1),
            nn.ReLU(),
        )
        self.profile = nn.Conv1d(2 * channels, channels, 3, padding=1)
        self.between_edges = nn.Linear(4 * channels, 4 * channels)
        last = nn.Conv1d(channels, 1, 3, padding=1), nn.Linear(32, 3), self.between_edges
        self.likelihood = nn.Sequential(
            nn.Conv1d(channels, channels, 3, padding=1), nn.ReLU(), last[0]
        )
        self.prior = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), last[1])
        for parameter in (parameter for layer in last for parameter in layer.parameters()):
            nn.init.zeros_(parameter)
        self.register_buffer('batches_seen', torch.tensor(0))
        self.register_buffer('moves', torch.tensor(True))

    def _table(self, view: View) -> CellTable:
        maps = [project(level) for project, level in zip(self.projections, view.maps)]
        return CellTable(maps, [source.stride for source in self.sources])

    def _strips(self, table: CellTable, boxes: Tensor) -> Tensor:
        """``(N, 4, along, across, 2C)``, each turned so that outward is positive."""
        sides = edge_sides(boxes)

        def spread(count: int) -> Tensor:
            parts = (torch.arange(count, device=boxes.device) + 0.5) / count
            return boxes[:, :2, None] + sides[:, :2, None] * parts

        steps = (sides * offsets.outward(boxes))[..., None] * offsets.centres(boxes, _ACROSS)
        across, along, grid = boxes[..., None] + steps, spread(_ALONG), spread(_INSIDE)
        upright, level, inside = table.read(
            (across[:, 0::2].flatten(1), along[:, 1]),
            (along[:, 0], across[:, 1::2].flatten(1)),
            (grid[:, 0], grid[:, 1]),
        )
        channels = self.whose.in_features
        upright = upright.view(-1, _ALONG, 2, _ACROSS, channels).transpose(1, 2)
        level = level.view(-1, 2, _ACROSS, _ALONG, channels).transpose(2, 3)
        strips = torch.stack([upright, level], dim=2).flatten(1, 2)
        # Times what is inside the box, a neighbour's outline differs from the object's own.
        whose = self.whose(inside.mean(dim=(1, 2)))
        # A channel means one thing at a left edge, and another at a top one.
        strips = (strips.flatten(2, 3) @ self.turns).view(strips.shape)
        return torch.cat([strips, strips * whose[:, None, None, None]], dim=-1)

    def _evidence(self, table: CellTable, boxes: Tensor) -> Tensor:
        """``(N, 4, BINS)`` log-likelihoods."""
        x = self.strip(self._strips(table, boxes).flatten(0, 1).permute(0, 3, 1, 2))
        x = F.relu(self.profile(torch.cat([x.max(2).values, x.mean(2)], dim=1)))
        x = x + self.between_edges(x.mean(2).view(-1, 4 * x.shape[1])).view(-1, x.shape[1], 1)
        # Linear upsampling as a product, since `interpolate` has no deterministic gradient on CUDA.
        points = torch.eye(_ACROSS, device=x.device)[None]
        upsample = F.interpolate(points, offsets.BINS, mode='linear', align_corners=True)[0]
        return self.likelihood(x).view(-1, 4, _ACROSS).float() @ upsample

    def _priors(self, detections: InstanceData, view: View) -> Tensor:
        """``(N, 4, 3)``: the prior's centre and log scale, and the log weight of the evidence."""
        boxes = _boxes_of(detections) * view.scale
        sides = edge_sides(boxes, 1)
        borders = torch.cat([boxes[:, :2], view.limits[2:] - boxes[:, 2:]], dim=1) / sides
        voted = torch.zeros_like(sides)
        if 'bbox_stds' in detections:
            voted = (detections.bbox_stds * view.scale / sides).clamp(1e-3, 1).log() + 3
        scores = 2 * detections.scores.float()[:, None].expand(-1, 4) - 1
        logs, borders = sides.log() - 4, borders.clamp(0, offsets.REACH)
        clipped = 2 * torch.exp(-borders / 0.02)
        inputs = torch.stack([logs, logs.flip(1), scores, 5 * borders, clipped, voted], dim=-1)
        edges = torch.eye(4, device=boxes.device).expand(boxes.shape[0], 4, 4)
        return self.prior(torch.cat([inputs, edges], dim=-1)).float()

    @staticmethod
    def _posterior(priors: Tensor, evidence: Tensor) -> Tensor:
        centre, scale, trust = priors.clamp(-6, 6)[..., None].unbind(2)
        return offsets.student_t(0.05 * centre, _PRIOR_SCALE * scale.exp()) + trust.exp() * evidence

    def log_odds(self, detections: InstanceData, view: View) -> Tensor:
        """``(N, 4, BINS)``: where each edge lies. See ``ops.offsets``."""
        boxes = _boxes_of(detections) * view.scale + view.origin
        evidence = boxes.new_zeros(boxes.shape[0], 4, offsets.BINS)
        if len(looked_at := (detections.scores >= self.score_thr).nonzero()[:, 0]):
            table = self._table(view)
            for rows in [looked_at] if torch.jit.is_tracing() else looked_at.split(_CHUNK):
                seen = self._evidence(table, boxes[rows]).float()
                evidence = evidence.scatter(0, rows[:, None, None].expand_as(seen), seen)
        return self._posterior(self._priors(detections, view), evidence)

    def forward(self, detections: InstanceData, view: View) -> InstanceData:
        """The same detections, with new ``bboxes`` and raw ``bbox_stds``."""
        log_odds, boxes = self.log_odds(detections, view), _boxes_of(detections)
        refined = detections.clone()
        refined.bboxes = boxes
        if self.moves:
            looked_at = detections.scores[:, None] >= self.score_thr
            shifts = _CAUTION * offsets.median(log_odds) * looked_at
            inside = offsets.moved(boxes, shifts).clamp(min=0).minimum(view.limits / view.scale)
            refined.bboxes = inside
        deviations = offsets.mean_deviation(log_odds, offsets.offsets_to(refined.bboxes, boxes))
        refined.bbox_stds = deviations * edge_sides(boxes)
        return refined

    # Training

    def observe(self, views: Sequence[View]) -> None:
        """Count a batch. The first few give each channel's mean and spread."""
        self.batches_seen += 1
        for n, layer in enumerate(
            self.projections if self.batches_seen <= STATISTICS_BATCHES else ()
        ):
            cells = torch.cat([view.maps[n].flatten(1).float() for view in views], dim=1)
            moments = torch.stack([cells.mean(1), cells.square().mean(1)])
            all_reduce(moments, 'mean')
            layer.get_buffer('moments').lerp_(moments, 1 / self.batches_seen)

    def matched(self, detections: InstanceData, truth: InstanceData) -> InstanceData:
        """Those that overlap a label of their class by half, with ``targets``."""
        detections = detections[detections.scores >= min(self.score_thr, _MIN_TRAINING_SCORE)]
        finite = InstanceData(bboxes=_boxes_of(detections), labels=detections.labels)
        chosen, targets = match_to_labels(finite, truth)
        matches = detections[chosen]
        matches.targets = targets
        return matches

    def losses(self, matches: InstanceData, labelled: Tensor, view: View) -> Tensor:
        """Each edge's negative log-likelihood, for some matches and jittered ``labelled`` boxes.

        A detector errs too little on its own training images to teach what an edge looks like.
        """
        if len(labelled) == 0:
            return labelled.new_zeros(0)
        matches = matches[torch.randperm(len(matches))[:_OWN_BOXES]] if len(matches) else matches
        labelled = labelled[torch.randperm(len(labelled)).repeat(3)[:_JITTERED_BOXES]]
        noise = labelled.new_empty(len(labelled), 1).uniform_(*_JITTER)
        shifts = noise * torch.distributions.StudentT(3.0).sample(labelled.shape).to(noise)
        jittered = offsets.moved(labelled, shifts.clamp(-offsets.REACH, offsets.REACH))
        known = F.pad((noise / _PRIOR_SCALE).log(), (1, 1))[:, None].expand(-1, 4, -1)

        boxes = torch.cat([matches.bboxes.float(), jittered])
        evidence = self._evidence(self._table(view), boxes * view.scale + view.origin)
        log_odds = self._posterior(torch.cat([self._priors(matches, view), known]), evidence)
        wanted = offsets.offsets_to(torch.cat([matches.targets, labelled]), boxes)
        return -offsets.log_likelihood(log_odds, wanted).flatten()
