"""The adapter for dense heads, which predict boxes at every cell of every pyramid level.

A *row* numbers one box among all that an image has: level by level, then by y, x and anchor. The
variance branch runs only on the rows that become candidates, in training too: beside the stock
loss, it learns from the very boxes that would vote, which are many more than the assigner's
positives. σ is relative to the box's own side.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...errors import InputError
from ...ops import edge_sides
from . import taps
from .branch import VarianceBranch, box_evidence
from .cells import CellFeatures
from .head import VarianceHead, match_to_labels, split_loss_arguments, std_per_side
from .vote import VoteSettings

_TRAINING_CANDIDATES = dict(score_thr=0.05, nms_pre=300)
_HANDLER = 'handle_candidates'


class DenseVariance(VarianceHead):
    """For subclasses of ``BaseDenseHead`` whose second output is the boxes, level by level."""

    test_cfg: Any
    prior_generator: Any

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        self._hidden_channels = hidden_channels
        self._box_layer_name = box_layer
        if hasattr(self, box_layer):
            self._grow_variance()

    def _init_layers(self) -> None:
        super()._init_layers()  # type: ignore[misc]
        self._grow_variance()

    def _box_layers(self) -> list[Any]:
        """The convolution that all levels share, or one for each level."""
        found = getattr(self, self._box_layer_name, None)
        layers = list(found) if isinstance(found, nn.ModuleList) else [found]
        layers = [layer[-1] if isinstance(layer, nn.Sequential) else layer for layer in layers]
        if not all(isinstance(layer, nn.Conv2d) for layer in layers):
            raise InputError(
                f'KLLoss expects {type(self).__name__}.{self._box_layer_name} to be the Conv2d '
                'that predicts boxes, or a list of them. Name that layer with register_head().'
            )
        return layers

    def _boxes_per_cell(self, layer: nn.Conv2d) -> int:
        return layer.out_channels // 4

    def _strides(self) -> Sequence[Any]:
        return self.prior_generator.strides

    def _grow_variance(self) -> None:
        self.variance = nn.ModuleList()
        for layer in self._box_layers():
            taps.tap(layer)
            inputs, boxes = layer.weight[0].numel(), self._boxes_per_cell(layer)
            self.variance.append(VarianceBranch(inputs, boxes, self._hidden_channels))

    def _take_cells(self, detach: bool = True) -> CellFeatures:
        branches = dict(zip(self._box_layers(), self.variance))
        levels = [
            (x.detach() if detach else x, layer.kernel_size[0], branches[layer])
            for layer, x in self.take_features()
        ]
        return CellFeatures(levels, self._strides())

    # Prediction

    def _each_image(
        self,
        outs: Sequence[Any],
        metas: list[dict[str, Any]],
        cells: CellFeatures,
        finish: Callable[[int, InstanceData, Callable[..., InstanceData]], InstanceData],
        **options: Any,
    ) -> list[InstanceData]:
        """Run the stock ``predict_by_feat``, with ``finish`` as each image's last step.

        ``finish`` gets the image's index, its candidates with ``rows`` and ``evidence``, and the
        stock last step.
        """
        watcher = taps.RowWatcher()
        images = iter(range(len(metas)))

        def handle(found: InstanceData, stock_finish: Callable[..., InstanceData]) -> InstanceData:
            image = next(images)
            if 'rows' not in found:
                rows, total = watcher.take()
                if len(rows) != len(found) or total != cells.row_count:
                    raise InputError(
                        f'KLLoss cannot tell where the candidates of {type(self).__name__} come '
                        'from. Give its results a `rows` field; see docs/architecture.md.'
                    )
                found.rows = rows
            scores = found.scores * found.get('score_factors', 1)
            boxes = get_box_tensor(found.bboxes)
            found.evidence = box_evidence(boxes, cells.centres(found.rows), scores, metas[image])
            return finish(image, found, stock_finish)

        return super().predict_by_feat(  # type: ignore[misc]
            outs[0],
            self._watch(watcher, outs[1]),
            *outs[2:],
            batch_img_metas=[{**meta, _HANDLER: handle} for meta in metas],
            **options,
        )

    def _watch(self, watcher: taps.RowWatcher, box_maps: Sequence[Tensor]) -> Sequence[Tensor]:
        return watcher.watch(box_maps)

    def _bbox_post_process(
        self,
        results: InstanceData,
        cfg: Any,
        rescale: bool = False,
        with_nms: bool = True,
        img_meta: Any = None,
    ) -> InstanceData:
        stock = super()._bbox_post_process  # type: ignore[misc]

        def stock_finish(found: InstanceData, suppress: bool = True) -> InstanceData:
            return stock(found, cfg, rescale, with_nms and suppress, img_meta)

        handle = (img_meta or {}).get(_HANDLER)
        return handle(results, stock_finish) if handle else stock_finish(results)

    def predict_by_feat(
        self, *outs: Any, batch_img_metas: list[dict[str, Any]], **options: Any
    ) -> list[InstanceData]:
        settings = VoteSettings.from_test_cfg(options.get('cfg') or self.test_cfg)
        if not options.get('with_nms', True):
            settings = None
        if not self.has_stds(voting=settings is not None):
            return super().predict_by_feat(  # type: ignore[misc]
                *outs, batch_img_metas=batch_img_metas, **options
            )
        cells = self._take_cells()
        uses_evidence = self.loss_bbox.objective == 'beside'

        def finish(image: int, found: InstanceData, stock_finish: Any) -> InstanceData:
            found = stock_finish(found, suppress=settings is None)
            rows, evidence = found.pop('rows'), found.pop('evidence')
            images = torch.full_like(rows, image)
            log_var = cells.log_var(images, rows, evidence if uses_evidence else None)
            found.bbox_stds = std_per_side(log_var) * edge_sides(found.bboxes)
            return found

        batch = self._each_image(outs, batch_img_metas, cells, finish, **options)
        return settings.vote(batch) if settings else batch

    # Training

    def _as_at_test_time(self, outs: Sequence[Any]) -> Sequence[Any]:
        """The head's outputs in training, as its ``predict_by_feat`` expects them."""
        return outs

    def loss_by_feat(self, *args: Any) -> dict[str, Any]:
        self.begin_loss()
        cells = self._take_cells()
        losses = super().loss_by_feat(*args)  # type: ignore[misc]
        outs, truths, metas, _ = split_loss_arguments(args)
        outs = self._as_at_test_time(outs)

        def matches(best_only: bool) -> list[Tensor]:
            cfg = ConfigDict({**(self.test_cfg or {}), **_TRAINING_CANDIDATES})
            cfg.score_thr = 0.0 if best_only else cfg.score_thr
            with torch.no_grad():
                batch = self._each_image(outs, metas, cells, lambda _, found, __: found, cfg=cfg)
            per_image = []
            for image, (found, truth) in enumerate(zip(batch, truths)):
                chosen, targets = match_to_labels(found, truth, best_only)
                fields = (found.rows, found.evidence, found.bboxes)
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
