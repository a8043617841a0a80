"""The adapter for DETR and its descendants. σ is read from the last decoder layer's queries."""

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from ...config_tree import Node
from ...ops import edge_sides
from ...ops.boxes import clip_to_image
from ..matching import match_to_labels
from . import taps
from .branch import VarianceBranch, box_evidence
from .head import Outputs, VarianceHead, split_loss_arguments, std_per_side


class DETRVariance(VarianceHead):
    """σ is relative to the box's own side."""

    has_nms = False
    embed_dims: int

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        self._hidden_channels = hidden_channels

    def _init_layers(self) -> None:
        super()._init_layers()  # type: ignore[misc]
        self.variance = VarianceBranch(self.embed_dims, 1, self._hidden_channels)

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, *args: object) -> Outputs:
        outputs = super().forward(hidden_states, *args)
        taps.notes(self)['features'] = [(self, hidden_states[-1])]
        return outputs

    def detections(
        self, scores: Tensor, boxes: Tensor, metas: list[Node]
    ) -> list[tuple[InstanceData, Tensor]]:
        """Each image's stock detections in the network's pixels, with their ``log σ²``."""
        queries = self.take_features()[0][1].detach()[:, -boxes.shape[2] :]
        watcher, batch = taps.RowWatcher(), []
        for image, meta in enumerate(metas):
            watched = watcher.watch([boxes[-1, image].detach().float()])[0]
            top = self._predict_by_feat_single(scores[-1, image].detach(), watched, meta, False)  # type: ignore[operator]
            rows = watcher.take()[0]
            top.bboxes = clip_to_image(top.bboxes, meta['img_shape'])  # again, for a trace
            centres = ((top.bboxes[:, :2] + top.bboxes[:, 2:]) / 2).repeat(1, 2)
            evidence = box_evidence(top.bboxes, centres, top.scores, meta)
            batch.append((top, self.variance(queries[image, rows], evidence, 0 * rows)))
        return batch

    @torch.compiler.disable
    def predict_by_feat(
        self, scores: Tensor, boxes: Tensor, batch_img_metas: list[Node], rescale: bool = True
    ) -> list[InstanceData]:
        results = super().predict_by_feat(scores, boxes, batch_img_metas, rescale)  # type: ignore[misc]
        if self.has_stds(voting=False):
            for top, (_, log_var) in zip(results, self.detections(scores, boxes, batch_img_metas)):
                top.bbox_stds = std_per_side(log_var) * edge_sides(top.bboxes)
        return results

    @torch.compiler.disable
    def loss_by_feat(self, *args: object) -> dict[str, Tensor]:
        self.variance_is_trained = True
        losses = super().loss_by_feat(*args)  # type: ignore[misc]
        (scores, boxes, *_), truths, metas, rest = split_loss_arguments(args)
        # DINO puts its denoising queries first; they exist only in training.
        first = rest[0]['num_denoising_queries'] if rest and isinstance(rest[0], dict) else 0
        batch = self.detections(scores[:, :, first:], boxes[:, :, first:], metas)
        for best_only in (False, True):  # the second round is for the first steps of a training
            parts = []
            for (top, log_var), truth in zip(batch, truths):
                chosen, targets = match_to_labels(top, truth, best_only)
                parts.append((top.bboxes[chosen], targets, log_var[chosen]))
            matched, targets, log_var = (torch.cat(part) for part in zip(*parts))
            if len(matched):
                break
        loss = self.loss_bbox.edge_loss(matched, targets, edge_sides(matched), log_var)
        return losses | dict(loss_variance=loss / max(matched.numel(), 1))
