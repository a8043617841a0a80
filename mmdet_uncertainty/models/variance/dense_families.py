"""Where a family of dense heads differs from ``DenseVariance``."""

from collections.abc import Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import Node
from ...errors import InputError
from ...ops import edge_sides
from ..guards import Losses
from ..suppression import StockNMS, VoteSettings
from . import taps
from .branch import DistributionSpread
from .cells import CellFeatures
from .dense import DenseVariance
from .head import Outputs, full_precision, in_float32


class AssignedVariance(DenseVariance):
    """Heads whose positives can be read from ``get_targets``, so that boxes can learn from σ too.

    They all hand ``loss_bbox`` their positives level by level, then by image and row.
    """

    objectives = ('beside', 'paper', 'tempered')
    kl_weight = 0.05
    num_classes: int

    def get_targets(self, *args: object, **kwargs: object) -> Outputs:
        targets = super().get_targets(*args, **kwargs)  # type: ignore[misc]
        if self.loss_bbox.objective != 'beside':
            per_level = (part for part in targets if isinstance(part, list))
            taps.notes(self)['labels'] = next(p for p in per_level if p[0].dtype == torch.long)
        return targets

    @torch.compiler.disable
    def loss_by_feat(self, *args: Outputs) -> Losses:
        if self.loss_bbox.objective == 'beside':
            return super().loss_by_feat(*args)
        self.variance_is_trained = True
        cells = self._take_cells(detach=False)
        taps.tap(self.loss_bbox)
        with taps.recorded_calls() as calls, full_precision(args[1][0]):
            losses = super(DenseVariance, self).loss_by_feat(*map(in_float32, args))  # type: ignore[misc]

        positives, start = [], 0
        for labels in taps.notes(self).pop('labels'):
            labels = labels.reshape(len(args[0][0]), -1)
            images, rows = ((labels >= 0) & (labels < self.num_classes)).nonzero().unbind(1)
            positives.append((images, rows + start))
            start += labels.shape[1]
        images, rows = (torch.cat(part) for part in zip(*positives))

        # The empty start touches the box layers on a batch with no positives, for DDP.
        nothing = torch.cat([level.flatten()[:0] for level in args[1]]).float().view(0, 4)
        pairs = [(nothing, nothing.detach())]
        for _, (pred, target, *weight) in calls:  # anchor heads pass every anchor, with weights
            chosen = weight[0][:, 0] > 0 if weight else slice(None)
            pairs.append((pred[chosen], target[chosen]))
        boxes, targets = (torch.cat(part) for part in zip(*pairs))
        if len(boxes) != len(rows):
            raise InputError(f"{type(self).__name__} needs KLLoss's objective='beside'.")
        log_var = cells.log_var(images, rows, None)
        loss = self.loss_bbox.edge_loss(boxes, targets, edge_sides(targets), log_var)
        return losses | dict(loss_bbox=loss / max(len(rows), 1))


class FCOSVariance(AssignedVariance):
    strides: Sequence[int]

    def _as_at_test_time(self, outs: Outputs) -> Outputs:
        if not (self.norm_on_bbox and self.training):
            return outs
        in_pixels = [level * stride for level, stride in zip(outs[1], self.strides)]
        return outs[0], in_pixels, *outs[2:]


class GFLVariance(AssignedVariance):
    def _boxes_per_cell(self, layer: nn.Conv2d) -> int:
        return 1  # its channels are the bins of four distributions


class GFLDistributions(DenseVariance):
    """GFL with ``objective='distribution'``: σ is the spread of its own outputs, untrained."""

    objectives = ('distribution',)

    def _grow_variance(self) -> None:
        self.variance = DistributionSpread()

    @torch.compiler.disable
    def forward(self, x: Sequence[Tensor]) -> Outputs:
        outs = super().forward(x)
        taps.notes(self)['features'] = [(self, level) for level in outs[1]]
        return outs

    def _take_cells(self, detach: bool = True) -> CellFeatures:
        levels = [(logits.detach(), 1, self.variance) for _, logits in self.take_features()]
        return CellFeatures(levels, self._strides())

    def loss_by_feat(self, *args: object) -> Losses:
        return super(DenseVariance, self).loss_by_feat(*args)  # type: ignore[misc]


class YOLOXVariance(DenseVariance):
    def suppression(self, test_cfg: Node | None) -> VoteSettings | StockNMS | None:
        return super().suppression({**(test_cfg or {}), 'max_per_img': -1})  # stock ignores it


class VFNetVariance(DenseVariance):
    def _as_at_test_time(self, outs: Outputs) -> Outputs:
        return outs[0], outs[-1]  # training also has the boxes before their refinement


class UnitBoxVariance(DenseVariance):
    """``UnitBoxHead`` reads boxes between cells, and names their rows itself."""

    box_strides: Sequence[int]

    def _strides(self) -> Sequence[int]:
        return self.box_strides

    def _watch(self, watcher: taps.RowWatcher, box_maps: Sequence[Tensor]) -> Sequence[Tensor]:
        return box_maps

    def _with_rows(self, candidates: InstanceData, rows: Tensor) -> InstanceData:
        candidates.rows = rows
        return candidates
