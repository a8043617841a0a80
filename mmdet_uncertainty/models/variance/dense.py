"""The adapter for dense heads, which predict boxes at every cell of every pyramid level.

A *row* numbers one box among all that an image has: level by level, then by y, x and anchor. The
variance branch runs only on the rows that become candidates, in training too: beside the stock
loss, it learns from the very boxes that would vote, which are many more than the assigner's
positives. σ is relative to the box's own side.
"""

from collections.abc import Callable, Sequence

import torch
from mmdet.models.task_modules import MlvlPointGenerator
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import Node
from ...errors import InputError
from ...ops import edge_sides
from ..guards import Losses
from ..matching import match_to_labels
from ..pipeline import Pipeline
from ..suppression import VoteSettings
from . import taps
from .branch import VarianceBranch, box_evidence
from .cells import CellFeatures, Strides
from .head import (
    Outputs,
    VarianceHead,
    full_precision,
    in_float32,
    split_loss_arguments,
    std_per_side,
)

_TRAINING_CANDIDATES = dict(score_thr=0.05, nms_pre=300, min_bbox_size=-1)
_ANNOTATE = 'annotate_candidates'


class DenseVariance(VarianceHead):
    """For subclasses of ``BaseDenseHead`` whose second output is the boxes, level by level."""

    test_cfg: ConfigDict
    prior_generator: MlvlPointGenerator

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        self._hidden_channels = hidden_channels
        self._box_layer_name = box_layer
        if hasattr(self, box_layer):
            self._grow_variance()

    def _init_layers(self) -> None:
        super()._init_layers()  # type: ignore[misc]
        self._grow_variance()

    def _box_layers(self) -> list[nn.Conv2d]:
        """The convolution that all levels share, or one for each level."""
        named: nn.Module | None = getattr(self, self._box_layer_name, None)
        layers = list(named) if isinstance(named, nn.ModuleList) else [named]
        layers = [layer[-1] if isinstance(layer, nn.Sequential) else layer for layer in layers]
        if not all(isinstance(layer, nn.Conv2d) for layer in layers):
            raise InputError(
                f'KLLoss expects {type(self).__name__}.{self._box_layer_name} to be the Conv2d '
                'that predicts boxes, or a list of them. Name that layer with register_head().'
            )
        return layers  # type: ignore[return-value]

    def _boxes_per_cell(self, layer: nn.Conv2d) -> int:
        return layer.out_channels // 4

    def _strides(self) -> Strides:
        return self.prior_generator.strides

    def _grow_variance(self) -> None:
        self.variance = nn.ModuleList()
        for layer in self._box_layers():
            taps.tap(layer)
            inputs, boxes = layer.weight[0].numel(), self._boxes_per_cell(layer)
            self.variance.append(VarianceBranch(inputs, boxes, self._hidden_channels))

    def _take_cells(self, detach: bool = True) -> CellFeatures:
        branches: dict[nn.Module, tuple[int, VarianceBranch]] = {
            layer: (layer.kernel_size[0], branch)
            for layer, branch in zip(self._box_layers(), self.variance)
        }
        levels = [
            (x.detach() if detach else x, *branches[layer]) for layer, x in self.take_features()
        ]
        return CellFeatures(levels, self._strides())

    # Prediction

    def _candidates(
        self, outs: Outputs, metas: list[Node], cells: CellFeatures, **options: object
    ) -> list[InstanceData]:
        """The stock ``predict_by_feat`` up to its NMS, with ``rows`` and ``evidence``."""
        watcher = taps.RowWatcher()

        def annotate(candidates: InstanceData, meta: Node) -> None:
            if 'rows' not in candidates:
                rows, total = watcher.take()
                if len(rows) != len(candidates) or total != cells.row_count:
                    raise InputError(
                        f'KLLoss cannot tell where the candidates of {type(self).__name__} come '
                        'from. Give its results a `rows` field; see docs/architecture.md.'
                    )
                candidates.rows = rows
            if 'score_factors' in candidates:
                candidates.centerness = candidates.score_factors
            scores = candidates.scores * candidates.get('centerness', 1)
            boxes, origins = get_box_tensor(candidates.bboxes), cells.centres(candidates.rows)
            candidates.evidence = box_evidence(boxes, origins, scores, meta)

        with full_precision(outs[1][0]):
            outs = in_float32(outs)
            return super().predict_by_feat(  # type: ignore[misc]
                outs[0],
                self._watch(watcher, outs[1]),
                *outs[2:],
                batch_img_metas=[{**meta, _ANNOTATE: annotate} for meta in metas],
                **options | dict(with_nms=False),
            )

    def _watch(self, watcher: taps.RowWatcher, box_maps: Sequence[Tensor]) -> Sequence[Tensor]:
        return watcher.watch(box_maps)

    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: ConfigDict,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Node | None = None,
    ) -> InstanceData:
        if img_meta and _ANNOTATE in img_meta:
            annotate: Callable[[InstanceData, Node], None] = img_meta[_ANNOTATE]
            annotate(results, img_meta)
        return super()._bbox_post_process(results, cfg, rescale, with_nms, img_meta)  # type: ignore[misc]

    @torch.compiler.disable
    def predict_by_feat(
        self,
        *outs: Sequence[Tensor],
        batch_img_metas: list[Node],
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        cfg = cfg or self.test_cfg
        pipeline = self.pipeline_for(batch_img_metas, cfg) if with_nms else Pipeline()
        if not self.has_stds(voting=isinstance(pipeline.suppression, VoteSettings)):
            return super().predict_by_feat(  # type: ignore[misc]
                *outs, batch_img_metas=batch_img_metas, cfg=cfg, rescale=rescale, with_nms=with_nms
            )
        if pipeline.suppression:
            cfg = ConfigDict(cfg, score_thr=pipeline.suppression.candidate_thr)
        cells, uses_evidence = self._take_cells(), self.loss_bbox.objective == 'beside'
        batch = self._candidates(outs, batch_img_metas, cells, cfg=cfg, rescale=rescale)
        for image, candidates in enumerate(batch):
            rows, evidence = candidates.pop('rows'), candidates.pop('evidence')
            images = torch.full_like(rows, image)
            log_var = cells.log_var(images, rows, evidence if uses_evidence else None)
            candidates.bbox_stds = std_per_side(log_var) * edge_sides(candidates.bboxes)
        batch = pipeline.select(batch)
        for detections in batch:
            detections.pop('centerness', None)
        return batch

    # Training

    def _as_at_test_time(self, outs: Outputs) -> Outputs:
        """The head's outputs in training, as its ``predict_by_feat`` expects them."""
        return outs

    @torch.compiler.disable
    def loss_by_feat(self, *args: object) -> Losses:
        self.variance_is_trained = True
        cells = self._take_cells()
        losses = super().loss_by_feat(*args)  # type: ignore[misc]
        outs, truths, metas, _ = split_loss_arguments(args)
        outs = self._as_at_test_time(outs)

        def matches(best_only: bool) -> list[Tensor]:
            cfg = ConfigDict({**(self.test_cfg or {}), **_TRAINING_CANDIDATES})
            cfg.score_thr = 0.0 if best_only else cfg.score_thr
            with torch.no_grad():
                batch = self._candidates(outs, metas, cells, cfg=cfg)
            per_image = []
            for image, (candidates, truth) in enumerate(zip(batch, truths)):
                chosen, targets = match_to_labels(candidates, truth, best_only)
                fields = (candidates.rows, candidates.evidence, candidates.bboxes)
                per_image.append(
                    [torch.full_like(chosen, image), *(f[chosen] for f in fields), targets]
                )
            return [torch.cat(field) for field in zip(*per_image)]

        images, rows, evidence, boxes, targets = matches(best_only=False)
        if len(rows) == 0 and any(len(truth) for truth in truths):  # the first steps of a training
            images, rows, evidence, boxes, targets = matches(best_only=True)
        log_var = cells.log_var(images, rows, evidence)
        loss = self.loss_bbox.edge_loss(boxes, targets, edge_sides(boxes), log_var)
        losses['loss_variance'] = loss / max(4 * len(rows), 1)
        return losses
