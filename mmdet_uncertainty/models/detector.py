"""The mixin for a detector that gives σ: it runs the pipeline, and holds the calibration.

This lives in the model, not in hooks, so that it holds under every launcher and interface.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

import torch
from mmdet.structures import DetDataSample
from torch import Tensor, nn

from ..errors import InputError
from ..ops import edge_sides
from ..ops.calibration import Calibration, fingerprint
from .box_stage import box_stage, variance_head
from .edges import EdgeHead, View
from .guards import DivergenceGuard, LoadReport, Losses, check_labels
from .losses.kl_loss import ERROR_UNIT
from .matching import match_to_labels
from .pipeline import Pipeline
from .setting import CURE, check_scale, check_setting
from .suppression import StockNMS, VoteSettings
from .variance import VarianceHead, final_head

CALIBRATION_KEY = 'calibration'
Samples = Sequence[DetDataSample]


class DetectorWithStds(nn.Module):
    calibration: Calibration | None = None
    """Saved and loaded with the weights. Training drops it."""
    saves_calibration = True
    _other_weights = False
    _load_report: LoadReport | None = None

    # Prediction

    def suppression(self) -> VoteSettings | StockNMS | None:
        """A head with no variance suppresses by itself."""
        head = variance_head(self)
        return head.suppression(getattr(box_stage(self), 'test_cfg', None)) if head else None

    def edges(self) -> EdgeHead | None:
        return None

    @contextlib.contextmanager
    def views_of(self, samples: Samples, rescale: bool) -> Iterator[list[View]]:
        """Yields a list that gets what an edge head needs, as the block ends."""
        yield []

    def has_stds(self) -> bool:
        head = variance_head(self)
        return bool(self.edges() or head and head.has_stds(voting=False))

    def pipeline(self, calibrated: bool = True) -> Pipeline:
        """The stages that the config and the checkpoint ask for."""
        if self._load_report:
            self._load_report.check()
        suppression = self.suppression()
        calibration = self.calibration if calibrated and self.has_stds() else None
        if calibration:
            if self._other_weights:
                raise InputError(f"The checkpoint's calibration is for other weights. {CURE}")
            check_setting(self, calibration)
            if isinstance(suppression, VoteSettings) and calibration.voter_thr is not None:
                suppression = dataclasses.replace(suppression, voter_thr=calibration.voter_thr)
        return Pipeline(suppression, self.edges(), calibration)

    def predict(
        self,
        batch_inputs: Tensor,
        batch_data_samples: Samples,
        rescale: bool = True,
        pipeline: Pipeline | None = None,
        **options: object,
    ) -> Samples:
        """The stock prediction, through ``pipeline``; by default, through the detector's own."""
        # A calibration holds for the errors of a single view, and not for merged ones.
        pipeline = pipeline or self.pipeline(not batch_data_samples[0].get('is_one_of_views'))
        if pipeline.calibration and rescale:
            check_scale(batch_data_samples, pipeline.calibration)
        for sample in batch_data_samples:
            sample.set_field(pipeline, 'pipeline', field_type='metainfo')
        try:
            with self.views_of(batch_data_samples, rescale) as views:
                samples = super().predict(batch_inputs, batch_data_samples, rescale, **options)  # type: ignore[misc]
        finally:
            for sample in batch_data_samples:
                del sample.pipeline
        # A panoptic detector returns no boxes.
        batch = [sample.pred_instances for sample in samples if 'pred_instances' in sample]
        for sample, detections in zip(samples, pipeline.finish(batch, views)):
            sample.pred_instances = detections
        return samples

    # Training

    def loss(self, batch_inputs: Tensor, batch_data_samples: Samples, **options: object) -> Losses:
        self.calibration = None
        if classes := getattr(final_head(box_stage(self)), 'num_classes', None):
            check_labels(batch_data_samples, classes)
        losses = self.unguarded_loss(batch_inputs, batch_data_samples, **options)
        vars(self).setdefault('_guard', DivergenceGuard())(losses, batch_inputs.device)
        return losses

    def unguarded_loss(self, images: Tensor, samples: Samples, **options: object) -> Losses:
        if (head := variance_head(self)) and head.loss_bbox.retrofit:
            return self._retrofit_loss(head, images, samples)
        self._load_report = None  # a start from weights that fit in part is as it should be
        return super().loss(images, samples, **options)  # type: ignore[misc]

    def trained_alone(self) -> nn.Module | None:
        """The part that a retrofit trains."""
        head = variance_head(self)
        return head.variance if head and head.loss_bbox.retrofit else None

    def _freeze(self) -> nn.Module | None:
        if (part := self.trained_alone()) is not None:
            self.requires_grad_(False)
            part.requires_grad_(True)
        return part

    def to(self, *args: object, **kwargs: object) -> 'DetectorWithStds':  # type: ignore[override]
        self._freeze()  # a Runner's last call before DDP counts the parameters
        return super().to(*args, **kwargs)  # type: ignore[call-overload]

    def train(self, mode: bool = True) -> 'DetectorWithStds':
        if (part := self._freeze()) is None:
            return super().train(mode)
        super().train(False)
        part.train(mode)
        return self

    def check_trained(self) -> None:
        if not self._load_report:
            raise InputError(
                'A retrofit needs a trained detector. Set load_from to its checkpoint.'
            )
        self._load_report.check()

    def _retrofit_loss(self, head: VarianceHead, images: Tensor, samples: Samples) -> Losses:
        """Predict exactly as at test time, and fit σ to the errors of the candidates."""
        self.check_trained()
        head.variance_is_trained = True
        terms, edges = [0 * parameter.sum() for parameter in head.variance.parameters()], 0
        for sample in self.predict(images, samples, rescale=False, pipeline=Pipeline()):
            candidates = sample.pred_instances
            best = candidates[candidates.scores.argsort(descending=True, stable=True)[:1000]]
            chosen, targets = match_to_labels(best, sample.gt_instances)
            boxes, sides = best.bboxes[chosen], edge_sides(best.bboxes[chosen])
            log_var = 2 * torch.log(best.bbox_stds[chosen] / (ERROR_UNIT * sides))
            terms.append(head.loss_bbox.edge_loss(boxes, targets, sides, log_var))
            edges += boxes.numel()
        return dict(loss_variance=torch.stack(terms).sum() / max(edges, 1))

    # Checkpoints

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep)
        if self.calibration and self.saves_calibration:
            destination[prefix + CALIBRATION_KEY] = self.calibration.to_tensor()

    def _load_from_state_dict(
        self,
        weights: dict[str, Tensor],
        prefix: str,
        metadata: object,
        strict: bool,
        missing: list[str],
        surplus: list[str],
        errors: list[str],
    ) -> None:
        stored = weights.pop(prefix + CALIBRATION_KEY, None)
        self.calibration = None if stored is None else Calibration.from_tensor(stored)
        own = {name: value for name, value in weights.items() if name.startswith(prefix)}
        self._other_weights = bool(
            self.calibration and self.calibration.weights != fingerprint(own)
        )
        report = LoadReport.of(self, own, prefix)
        self._load_report = dataclasses.replace(report, missing=missing, surplus=surplus)
        super()._load_from_state_dict(weights, prefix, metadata, strict, missing, surplus, errors)
