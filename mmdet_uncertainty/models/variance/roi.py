"""The adapter for the second stage of R-CNN detectors."""

import inspect
from collections.abc import Sequence

import torch
from mmdet.models.task_modules import BaseBBoxCoder
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from mmengine.config import ConfigDict
from mmengine.model import BaseModule
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import Node
from ...ops import edge_sides
from ..suppression import VoteSettings
from . import taps
from .branch import VarianceBranch, box_evidence
from .head import VarianceHead, final_head, std_per_side

# A training batch does not say how large each image is, so RoI heads go without the border.
_NO_BORDER = dict(img_shape=(float('inf'), float('inf')))


class RoIVariance(VarianceHead):
    """For ``BBoxHead`` and its subclasses. As in the paper, σ is over the proposal's side."""

    objectives = ('tempered', 'paper', 'beside')
    kl_weight = 0.5
    bbox_coder: BaseBBoxCoder
    loss_cls: BaseModule
    num_classes: int

    def prepare_variance(self, box_layer: str, hidden_channels: int) -> None:
        self._hidden_channels = hidden_channels
        if hasattr(self, box_layer):
            self.grow_variance(getattr(self, box_layer))

    def grow_variance(self, box_layer: BaseModule) -> None:
        """Called whenever ``fc_reg`` is assigned: subclasses replace their base's."""
        taps.tap(box_layer)
        groups = box_layer.out_features // 4
        self.variance = VarianceBranch(box_layer.in_features, groups, self._hidden_channels)

    def _log_var(
        self, features: Tensor, proposals: Tensor, boxes: Tensor, scores: Tensor, labels: Tensor
    ) -> Tensor:
        evidence = box_evidence(boxes, proposals, scores, _NO_BORDER)
        groups = torch.zeros_like(labels) if self.reg_class_agnostic else labels
        return self.variance(features, evidence, groups)

    def _of_class(self, per_class: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
        """``(R, 4)`` or ``(R, 4 * classes)`` to the ``(N, 4)`` of the given rows and labels."""
        if self.reg_class_agnostic:
            return per_class[rows]
        return per_class.view(-1, self.num_classes, 4)[rows, labels]

    @torch.compiler.disable
    def loss(
        self,
        cls_score: Tensor,
        bbox_pred: Tensor,
        rois: Tensor,
        labels: Tensor,
        label_weights: Tensor,
        bbox_targets: Tensor,
        bbox_weights: Tensor,
        reduction_override: str | None = None,
    ) -> dict[str, Tensor]:
        stock_args = (cls_score, bbox_pred, rois, labels, label_weights, bbox_targets, bbox_weights)
        losses = super().loss(*stock_args, reduction_override)  # type: ignore[misc]
        if bbox_pred is None:  # a sampler that mines by class loss
            return losses
        self.variance_is_trained = True
        beside = self.loss_bbox.objective == 'beside'
        rows = ((labels >= 0) & (labels < self.num_classes)).nonzero()[:, 0]
        features = self.take_features()[0][1][rows]
        proposals, labels, targets = rois[rows, 1:], labels[rows], bbox_targets[rows]
        deltas = self._of_class(bbox_pred, rows, labels).float()
        boxes = get_box_tensor(self.bbox_coder.decode(proposals, deltas))
        if not self.reg_decoded_bbox:
            targets = get_box_tensor(self.bbox_coder.decode(proposals, targets))
        logits = cls_score[rows].detach().float()
        scores = (
            self.loss_cls.get_activation(logits) if self.custom_cls_channels else logits.softmax(1)
        )
        scores = scores.gather(1, labels[:, None])[:, 0]

        features = features.detach() if beside else features
        log_var = self._log_var(features, proposals, boxes, scores, labels)
        loss = self.loss_bbox.edge_loss(boxes, targets, edge_sides(proposals, 1), log_var)
        if beside:
            losses['loss_variance'] = loss / max(4 * len(rows), 1)
        else:
            losses['loss_bbox'] = loss / max(len(rois), 1)
        return losses

    @torch.compiler.disable
    def predict_by_feat(
        self,
        rois: tuple[Tensor, ...],
        cls_scores: tuple[Tensor, ...],
        bbox_preds: tuple[Tensor, ...],
        batch_img_metas: list[Node],
        rcnn_test_cfg: ConfigDict | None = None,
        rescale: bool = False,
    ) -> list[InstanceData]:
        stock = super().predict_by_feat  # type: ignore[misc]
        pipeline = self.pipeline_for(batch_img_metas, rcnn_test_cfg)
        voting = isinstance(pipeline.suppression, VoteSettings)
        if rcnn_test_cfg is None or not self.has_stds(voting):
            return stock(rois, cls_scores, bbox_preds, batch_img_metas, rcnn_test_cfg, rescale)
        # With no config, the stock method gives every class's box and score for every proposal.
        decoded = stock(rois, cls_scores, bbox_preds, batch_img_metas, None, rescale)
        features = self.take_features()[0][1].split([len(per_image) for per_image in rois])
        threshold = getattr(pipeline.suppression, 'candidate_thr', rcnn_test_cfg.score_thr)
        images = zip(decoded, rois, features, batch_img_metas)
        return pipeline.select([self.candidates(*image, threshold, rescale) for image in images])

    def candidates(
        self,
        decoded: InstanceData,
        rois: Tensor,
        features: Tensor,
        meta: Node,
        score_thr: float,
        rescale: bool,
    ) -> InstanceData:
        rows, labels = (decoded.scores[:, :-1] > score_thr).nonzero().unbind(1)
        scores, proposals = decoded.scores[rows, labels], rois[rows, 1:]
        boxes = self._of_class(decoded.bboxes, rows, labels) if len(rows) else rois.new_zeros(0, 4)
        scale = rois.new_tensor(meta['scale_factor'] if rescale else (1, 1)).repeat(2)
        log_var = self._log_var(features[rows], proposals, boxes * scale, scores, labels)
        stds = std_per_side(log_var) * edge_sides(proposals, 1) / scale
        return InstanceData(bboxes=boxes, scores=scores, labels=labels, bbox_stds=stds)


class RoIHeadWithStds(nn.Module):
    """For the RoI head around a ``RoIVariance``: mends the two places where it drops σ."""

    def predict(
        self,
        x: Sequence[Tensor],
        rpn_results_list: list[InstanceData],
        batch_data_samples: list[DetDataSample],
        rescale: bool = False,
    ) -> list[InstanceData]:
        batch = super().predict(x, rpn_results_list, batch_data_samples, rescale)  # type: ignore[misc]
        has_stds = getattr(final_head(self), 'variance_is_trained', False)
        for results, sample in zip(batch, batch_data_samples):
            if 'bbox_stds' not in results:
                if len(results) == 0 and has_stds:  # no proposals
                    results.bbox_stds = results.scores.new_zeros(0, 4)
            elif rescale and self.with_mask and 'masks' in results:  # they rescale the boxes, late
                scale = results.bbox_stds.new_tensor(sample.scale_factor).repeat(2)
                results.bbox_stds = results.bbox_stds / scale
        return batch

    def predict_mask(self, *args: object, **kwargs: object) -> list[InstanceData]:
        """Candidates are many, and whoever asks for them has no use for their masks."""
        given = inspect.signature(super().predict_mask).bind(*args, **kwargs).arguments  # type: ignore[misc]
        pipeline = given['batch_img_metas'][0].get('pipeline')
        if pipeline and not pipeline.suppression:
            return given['results_list']
        return super().predict_mask(*args, **kwargs)  # type: ignore[misc]
