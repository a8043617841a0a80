"""The mixin for a detector that has a variance head: guards, retrofit and calibration.

These live in the model, not in hooks, so that they hold under every launcher and interface.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import InputError
from ...ops import edge_sides
from ...ops.calibration import Calibration, fingerprint
from ..losses.kl_loss import ERROR_UNIT
from .head import VarianceHead, match_to_labels
from .vote import all_candidates, final_head, suppression_of, voting_owners

CALIBRATION_KEY = 'calibration'


class DetectorWithStds(nn.Module):
    calibration: Calibration | None = None
    """Saved and loaded with the weights. Training drops it."""
    _stale: bool = False
    _loaded: bool = False

    def _final_head(self) -> Any:
        return final_head(voting_owners(self)[0])

    # Training

    def loss(self, batch_inputs: Tensor, batch_data_samples: Any, *args: Any, **kwargs: Any) -> Any:
        self.calibration, self._stale = None, False
        _check_labels(batch_data_samples, self._final_head().num_classes)
        if self._retrofitting():
            losses = self._retrofit_loss(batch_inputs, batch_data_samples)
        else:
            losses = super().loss(batch_inputs, batch_data_samples, *args, **kwargs)  # type: ignore[misc]
        _check_losses(losses)
        return losses

    def _retrofitting(self) -> bool:
        heads = (module for module in self.modules() if isinstance(module, VarianceHead))
        return any(head.loss_bbox.retrofit for head in heads)

    def _freeze_for_retrofit(self) -> None:
        if self._retrofitting():
            self.requires_grad_(False)
            self._final_head().variance.requires_grad_(True)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self._freeze_for_retrofit()  # a Runner's last call before DDP counts the parameters
        return super().to(*args, **kwargs)

    def train(self, mode: bool = True) -> Any:
        self._freeze_for_retrofit()
        return super().train(mode and not self._retrofitting())

    def _retrofit_loss(self, batch_inputs: Tensor, samples: Any) -> dict[str, Any]:
        """Predict exactly as at test time, and fit σ to the errors of the candidates."""
        if not self._loaded:
            raise InputError(
                'A retrofit needs a trained detector. Set load_from to its checkpoint.'
            )
        head = self._final_head()
        head.begin_loss()
        with all_candidates(self, limit=1000):
            samples = super().predict(batch_inputs, samples, rescale=False)  # type: ignore[misc]
        loss, edges = sum(0 * parameter.sum() for parameter in head.variance.parameters()), 0
        for sample in samples:
            found = sample.pred_instances
            chosen, targets = match_to_labels(found, sample.gt_instances)
            boxes, sides = found.bboxes[chosen], edge_sides(found.bboxes[chosen])
            log_var = 2 * torch.log(found.bbox_stds[chosen] / (ERROR_UNIT * sides))
            loss = loss + head.loss_bbox.edge_loss(boxes, targets, sides, log_var)
            edges += boxes.numel()
        return dict(loss_variance=loss / max(edges, 1))

    # Calibration

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        calibrated = self.checked_calibration() is not None
        samples = super().predict(*args, **kwargs)  # type: ignore[misc]
        for sample in samples if calibrated else ():
            self.apply_calibration(sample.pred_instances)
        return samples

    def apply_calibration(self, found: Any) -> Any:
        """Calibrate one image's σ and add its bands, in place, if there is a calibration."""
        if self.calibration:
            found.raw_bbox_stds = found.bbox_stds
            calibrated = self.calibration.apply(found.bboxes, found.bbox_stds, found.labels)
            found.bbox_stds, found.inner_bboxes, found.outer_bboxes = calibrated
            found.set_metainfo(dict(coverage_level=self.calibration.level))
        return found

    def checked_calibration(self) -> Calibration | None:
        if self.calibration is None or not self._final_head().has_stds(voting=False):
            return None
        cure = 'Run `mmdet-uncertainty calibrate` again, or `calibrate --remove` for raw σ.'
        if self._stale:
            raise InputError(f"The checkpoint's calibration was fitted for other weights. {cure}")
        fitted, now = self.calibration.vote, suppression_of(self)
        changes = [f'{k} {fitted.get(k)!r}, not {now[k]!r}' for k in now if fitted.get(k) != now[k]]
        if changes:
            raise InputError(f"The checkpoint's calibration is for {', '.join(changes)}. {cure}")
        return self.calibration

    @contextlib.contextmanager
    def raw_stds(self) -> Iterator[None]:
        """Predict without the calibration for a while."""
        calibration, self.calibration = self.calibration, None
        try:
            yield
        finally:
            self.calibration = calibration

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.calibration is not None:
            destination[prefix + CALIBRATION_KEY] = self.calibration.to_tensor()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        stored, self._loaded = state_dict.pop(prefix + CALIBRATION_KEY, None), True
        self.calibration = None if stored is None else Calibration.from_tensor(stored)
        own = {name: value for name, value in state_dict.items() if name.startswith(prefix)}
        self._stale = self.calibration is not None and self.calibration.weights != fingerprint(own)
        super()._load_from_state_dict(state_dict, prefix, *args)


def _check_labels(samples: Any, classes: int) -> None:
    labels = torch.cat([sample.gt_instances.labels for sample in samples])
    if len(labels) and labels.max() >= classes:
        raise InputError(
            f'The data has at least {int(labels.max()) + 1} classes, but the head has num_classes='
            f"{classes}. Set num_classes to the number of classes in the data set's metainfo."
        )


def _check_losses(losses: dict[str, Any]) -> None:
    totals = {
        name: sum(part.detach().sum() for part in (value if isinstance(value, list) else [value]))
        for name, value in losses.items()
        if 'loss' in name
    }
    if not torch.isfinite(torch.as_tensor(sum(totals.values()))):
        names = ', '.join(k for k, v in totals.items() if not torch.isfinite(torch.as_tensor(v)))
        raise InputError(
            f'Training diverged: {names} turned NaN or infinite. The last saved checkpoint is '
            'untouched. Lower the learning rate or lengthen the warm-up, then resume.'
        )
