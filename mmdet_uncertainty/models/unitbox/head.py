"""UnitBox's two branches: a confidence map and four distances per pixel.

Shapes: ``B`` images, ``K`` classes. Distances are left, top, right, bottom, in pixels.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from mmcv.cnn import ConvModule
from mmdet.models import IoULoss as StockIoULoss
from mmdet.models.dense_heads.base_dense_head import BaseDenseHead
from mmdet.models.utils import filter_scores_and_topk
from mmdet.registry import MODELS
from mmdet.structures.bbox import bbox_overlaps, get_box_tensor
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...config_tree import Node
from ...errors import InputError, reject_unknown
from ...ops.boxes import clip_to_image
from ...ops.ellipses import fit_ellipses
from ...ops.maps import boxes_around, read_at, upsample_and_crop
from .targets import IGNORED, paint_owners

_TEST_DEFAULTS = dict(
    decoding='ellipse',
    score_thr=0.05,
    blob_thr=0.5,
    nms_pre=1000,
    min_bbox_size=0,
    nms=dict(type='nms', iou_threshold=0.5),
    max_per_img=1000,
)
_TYPICAL_AREA = 40**2  # of an object whose pixels `size_balance` leaves alone


@MODELS.register_module()
class UnitBoxHead(BaseDenseHead):
    """The paper's head by default: confidence from conv4, boxes from conv5.

    Args:
        num_classes: one confidence map each. They share the distances.
        in_channels: of the confidence and the box branch's inputs; one number if they are equal.
        strides: of the input maps.
        levels: pairs of input indices, the confidence branch's and the box branch's. With an FPN,
            one pair for each level; they share their weights.
        size_limits: longer sides, in pixels, at which objects pass from one level to the next.
        pyramid: outside training, the image also runs shrunk by each of these factors. That finds
            objects which are larger than the training crops, or than the network can see.
        reach: with a pyramid, longer side in a view's own pixels past which a box is left to the
            smaller views.
        stacked_convs: hidden convolutions in each branch. The paper has none.
        feat_channels: their width.
        norm_cfg: their normalisation.
        per_pixel: train on the upsampled maps, as in the paper, or only on their cells.
        positive_radius: axes of an object's positive ellipse, as a share of its sides.
        min_size: objects with a shorter side, in pixels, are ignored in training.
        background_size: objects with a shorter side count as background instead.
        size_balance: a positive pixel counts in proportion to its object's area to the minus this
            power. At 0, the paper's, large objects outweigh the small; at 1 all count alike.
        quality_aware: the confidence learns the IoU of the pixel's box with a focal loss, and small
            objects' boxes count more. Otherwise it is the paper's cross-entropy.
        confidence_weight: the confidence loss's weight in the sum.
        loss_bbox: given the boxes ``(-l, -t, r, b)``; ``MSELoss`` is the paper's L2 baseline.
        test_cfg: ``decoding`` is ``'ellipse'`` (one box per blob above ``blob_thr``) or ``'dense'``
            (every cell above ``score_thr`` proposes one); the other keys are MMDetection's. With
            several ``blob_thr``, each blob is cut at the highest one below its peak.
    """

    def __init__(
        self,
        num_classes: int = 1,
        in_channels: int | Sequence[int] = 512,
        strides: Sequence[int] = (8, 16),
        levels: Sequence[Sequence[int]] = ((0, 1),),
        size_limits: Sequence[float] = (),
        pyramid: Sequence[int] = (),
        reach: float = 140,
        stacked_convs: int = 0,
        feat_channels: int = 64,
        norm_cfg: Node | None = None,
        per_pixel: bool = True,
        positive_radius: float = 0.6,
        min_size: float = 0,
        background_size: float = 0,
        size_balance: float = 0,
        quality_aware: bool = False,
        confidence_weight: float = 1.0,
        loss_bbox: Node | None = None,
        train_cfg: Node | None = None,
        test_cfg: Node | None = None,
        init_cfg: Node | None = None,
    ) -> None:
        super().__init__(init_cfg)
        if len(size_limits) != len(levels) - 1 or np.max(levels) >= len(strides):
            raise InputError(
                'UnitBoxHead: levels must index strides, with one of size_limits between each two.'
            )
        self.num_classes, self.size_limits, self.pyramid = num_classes, size_limits, pyramid
        # Each view of the pyramid repeats the levels, on maps that follow those of the last view.
        self.levels, self.confidence_strides, self.box_strides, self.reaches = [], [], [], []
        factors = (1, *pyramid)
        for (view, factor), pair in itertools.product(enumerate(factors), levels):
            self.levels.append([view * len(strides) + index for index in pair])
            self.confidence_strides.append(factor * strides[pair[0]])
            self.box_strides.append(factor * strides[pair[1]])
            self.reaches.append(factor * reach if factor < max(factors) else math.inf)
        self.per_pixel, self.positive_radius, self.min_size = per_pixel, positive_radius, min_size
        self.quality_aware, self.confidence_weight = quality_aware, confidence_weight
        self.background_size, self.size_balance = background_size, size_balance
        self.train_cfg = train_cfg
        reject_unknown("UnitBoxHead's test_cfg", test_cfg or {}, _TEST_DEFAULTS)
        self.test_cfg = ConfigDict(_TEST_DEFAULTS | dict(test_cfg or {}))
        if self.test_cfg.decoding not in ('ellipse', 'dense'):
            raise InputError("UnitBoxHead: test_cfg's decoding must be 'ellipse' or 'dense'.")
        thresholds = np.atleast_1d(self.test_cfg.blob_thr)
        if not (len(thresholds) and all(0 < threshold < 1 for threshold in thresholds)):
            raise InputError("UnitBoxHead: test_cfg's blob_thr must be above 0 and below 1.")

        def branch(channels: int, outputs: int, bias: float) -> tuple[nn.Module, nn.Conv2d]:
            widths = [channels] + [feat_channels] * stacked_convs
            tower = [
                ConvModule(c, feat_channels, 3, padding=1, norm_cfg=norm_cfg) for c in widths[:-1]
            ]
            last = nn.Conv2d(widths[-1], outputs, 3, padding=1)
            nn.init.normal_(last.weight, std=1e-3)
            nn.init.constant_(last.bias, bias)  # type: ignore[arg-type]
            return nn.Sequential(*tower), last

        channels = [in_channels] * 2 if isinstance(in_channels, int) else in_channels
        self.confidence_tower, self.confidence_conv = branch(
            channels[0], num_classes, -math.log(99)
        )
        # With a zero bias most outputs of the ReLU start dead, and stay so.
        self.box_tower, self.box_conv = branch(channels[1], 4, 1.5)
        self.loss_bbox = MODELS.build(loss_bbox or dict(type='mmdet_uncertainty.IoULoss'))
        if isinstance(getattr(self.loss_bbox, 'box_loss', self.loss_bbox), StockIoULoss):
            raise InputError(
                "UnitBoxHead was given MMDetection's IoULoss, which has no gradient for an empty "
                "box. Write type='mmdet_uncertainty.IoULoss'."
            )

    def forward(self, feats: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """For each level, ``(B, K, h, w)`` confidence logits and ``(B, 4, h', w')`` distances."""
        logits, distances = [], []
        for (for_confidence, for_box), stride in zip(self.levels, self.box_strides):
            if for_box >= len(feats):  # training has no pyramid
                break
            confidence_input = self.confidence_tower(feats[for_confidence])
            box_input = self.box_tower(feats[for_box])
            logits.append(self.confidence_conv(confidence_input).float())
            with torch.autocast(box_input.device.type, enabled=False):  # bf16 has three digits
                distances.append(F.relu(self.box_conv(box_input.float())) * stride)
        return logits, distances

    def _owners(
        self,
        level: int,
        grid_size: Sequence[int],
        step: int,
        boxes: Tensor,
        ignored: InstanceData | None,
        meta: Node,
    ) -> Tensor:
        """``paint_owners`` for one image and level."""
        labelled = boxes.numpy(force=True)
        sides = labelled[:, 2:] - labelled[:, :2]
        background = sides.min(axis=1) < self.background_size
        too_small = background | (sides.min(axis=1) < self.min_size)
        # An object near a limit is taught to both levels, so that neither has to draw a line.
        low, high = [0, *self.size_limits, math.inf][level : level + 2]
        wanted = ~too_small & (sides.max(axis=1) >= 0.8 * low) & (sides.max(axis=1) < high / 0.8)
        regions = [labelled[too_small & ~background]]
        if ignored is not None:
            regions.append(get_box_tensor(ignored.bboxes).numpy(force=True))
        owners = paint_owners(
            labelled,
            np.concatenate(regions),
            meta['img_shape'],
            grid_size,
            step,
            self.positive_radius,
            wanted,
        )
        return torch.from_numpy(owners).to(boxes.device)

    def loss_by_feat(
        self,
        logits: list[Tensor],
        distances: list[Tensor],
        batch_gt_instances: list[InstanceData],
        batch_img_metas: list[Node],
        batch_gt_instances_ignore: list[InstanceData | None] | None = None,
    ) -> dict[str, Tensor]:
        ignored = batch_gt_instances_ignore or [None] * len(batch_img_metas)
        confidence_loss, positives = logits[0].new_zeros(()), []
        for level, stride in enumerate(self.confidence_strides[: len(self.size_limits) + 1]):
            step = 1 if self.per_pixel else stride
            grid_size = [side * stride // step for side in logits[level].shape[2:]]
            upsampled = upsample_and_crop(logits[level], stride // step, grid_size)
            wanted, counted = torch.zeros_like(upsampled), torch.ones_like(upsampled[:, :1])
            for image, (truth, meta) in enumerate(zip(batch_gt_instances, batch_img_metas)):
                boxes = get_box_tensor(truth.bboxes)
                owners = self._owners(level, grid_size, step, boxes, ignored[image], meta)
                y, x = (owners >= 0).nonzero().unbind(1)
                owner, points = owners[y, x], (torch.stack([x, y], dim=1) + 0.5) * step
                read = read_at(distances[level][image], self.box_strides[level], points)
                pred = boxes_around(torch.zeros_like(points), read)
                target = boxes[owner] - points.repeat(1, 2)
                areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
                weight = balance = (areas[owner] / _TYPICAL_AREA) ** -self.size_balance
                quality = torch.ones_like(weight)
                counted[image, 0] = owners != IGNORED
                counted[image, 0, y, x] = balance
                if self.quality_aware:
                    quality = bbox_overlaps(pred.detach(), target, is_aligned=True)
                    weight = weight / torch.bincount(owner, minlength=1)[owner].sqrt()
                wanted[image, truth.labels[owner], y, x] = quality
                positives.append((pred, target, weight, balance))
            loss = F.binary_cross_entropy_with_logits(upsampled, wanted, reduction='none')
            if self.quality_aware:
                loss = loss * (upsampled.sigmoid() - wanted) ** 2
            confidence_loss = confidence_loss + (loss * counted).sum()

        pred, target, weight, balance = (torch.cat(part) for part in zip(*positives))
        # A floor, or a batch with next to no positives would outweigh all the others.
        floor = len(batch_img_metas) * (self.confidence_strides[0] ** 2 if self.per_pixel else 1)
        box_loss = pred.sum()
        if len(pred):
            per_edge = weight[:, None].expand(-1, 4)
            box_loss = self.loss_bbox(pred, target, per_edge, avg_factor=weight.sum())
        return dict(
            loss_confidence=self.confidence_weight * confidence_loss / balance.sum().clamp(floor),
            loss_bbox=box_loss,
        )

    def confidence_map(self, logits: Tensor, level: int, size: Sequence[int]) -> Tensor:
        """One image's ``(K, h, w)`` logits of a level as ``(K, *size)`` logits at every pixel."""
        return upsample_and_crop(logits[None], self.confidence_strides[level], size)[0]

    def _seeds(
        self, logits: Tensor, level: int, size: Sequence[int], cfg: ConfigDict
    ) -> InstanceData:
        """The ``points`` of one image and level at which to read a box, with scores and labels."""
        if cfg.decoding == 'ellipse':
            thresholds = [math.log(p / (1 - p)) for p in np.atleast_1d(cfg.blob_thr)]
            seeds = []
            for label, class_logits in enumerate(logits):
                # Upsampling cannot raise a map above its own peak.
                there = class_logits.max() > min(thresholds)
                pixels = self.confidence_map(class_logits[None], level, size)[0] if there else None
                blobs = fit_ellipses(
                    class_logits[:1, :1] if pixels is None else pixels, *thresholds
                )
                labels = torch.full_like(blobs.peaks, label, dtype=torch.long)
                seeds.append((blobs.points, blobs.peaks.sigmoid(), labels, blobs.ellipses))
            points, scores, labels, ellipses = (torch.cat(part) for part in zip(*seeds))
            blob_seeds = InstanceData(
                points=points, scores=scores, labels=labels, ellipses=ellipses
            )
            return blob_seeds[scores.argsort(descending=True, stable=True)[: cfg.nms_pre]]
        stride = self.confidence_strides[level]
        inside = logits[:, : (size[0] + stride - 1) // stride, : (size[1] + stride - 1) // stride]
        per_cell = inside.flatten(1).T.sigmoid()
        scores, labels, cells, _ = filter_scores_and_topk(per_cell, cfg.score_thr, cfg.nms_pre)
        points = torch.stack([cells % inside.shape[2], cells // inside.shape[2]], dim=1)
        return InstanceData(points=(points + 0.5) * stride, scores=scores, labels=labels)

    def _with_rows(self, candidates: InstanceData, rows: Tensor) -> InstanceData:
        """The variance adapter keeps ``rows``: the box maps' cell that each candidate lies in."""
        return candidates

    def predict_by_feat(
        self,
        logits: list[Tensor],
        distances: list[Tensor],
        batch_img_metas: list[Node],
        cfg: ConfigDict | None = None,
        rescale: bool = False,
        with_nms: bool = True,
    ) -> list[InstanceData]:
        """Detections per image. Ellipse decoding adds ``ellipses``, in the network's pixels."""
        cfg = self.test_cfg if cfg is None else cfg
        results = []
        for image, meta in enumerate(batch_img_metas):
            size = meta['img_shape'][:2]
            per_level, start = [], 0
            for level, stride in enumerate(self.box_strides[: len(logits)]):
                candidates = self._seeds(logits[level][image].detach(), level, size, cfg)
                points, maps = candidates.pop('points'), distances[level][image].detach()
                boxes = boxes_around(points, read_at(maps, stride, points))
                candidates.bboxes = clip_to_image(boxes, size)
                height, width = maps.shape[1:]
                x, y = (points / stride).long().unbind(1)
                rows = y.clamp(max=height - 1) * width + x.clamp(max=width - 1)
                candidates = self._with_rows(candidates, start + rows)
                if self.pyramid and len(logits) == len(self.levels):
                    longer = torch.maximum(*(boxes[:, 2:] - boxes[:, :2]).unbind(1))
                    candidates = candidates[(longer < self.reaches[level]).nonzero()[:, 0]]
                per_level.append(candidates)
                start = start + height * width
            candidates = InstanceData.cat(per_level)
            results.append(self._bbox_post_process(candidates, cfg, rescale, with_nms, meta))
        return results
