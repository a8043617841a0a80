"""Runs a loaded detector on images, with the test pipeline of its config."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.utils import get_test_pipeline_cfg
from mmengine.structures import InstanceData

from ..datasets.folder import LabelledImages
from ..datasets.images import read_image
from ..datasets.labels import Labels, Record
from ..datasets.results import Detections, from_records, to_records
from ..errors import InputError
from ..models import UnitBoxHead
from .precision import bfloat16_layers, channels_last


def image_steps(cfg: Any) -> list[Any]:
    """The test pipeline for an image that is already loaded, and has no labels."""
    steps = get_test_pipeline_cfg(cfg)[1:]
    return [step for step in steps if not str(step['type']).endswith('LoadAnnotations')]


class Predictor:
    """Calls a model from ``load_detector``.

    Args:
        fast: compute in bfloat16 where that is faster.
        keep_confidence: give each sample UnitBox's ``(H, W)`` ``confidence``, at network size.
    """

    def __init__(self, model: Any, fast: bool = False, keep_confidence: bool = False) -> None:
        self.model, self.fast, self._logits = model, fast, list[Any]()
        if keep_confidence:
            if not isinstance(getattr(model, 'bbox_head', None), UnitBoxHead):
                raise InputError('Only UnitBox has a confidence map. Leave out --confidence.')
            model.bbox_head.register_forward_hook(lambda _, __, out: self._logits.append(out[0]))
        self._pipeline = Compose([dict(type='mmdet.LoadImageFromNDArray'), *image_steps(model.cfg)])
        if fast:
            channels_last(model)

    def sample(self, image: np.ndarray) -> Any:
        """An ``(H, W, 3)`` BGR image to its ``DetDataSample``, with ``pred_instances``."""
        packed = self._pipeline(dict(img=image, img_id=0))
        with (
            torch.no_grad(),
            bfloat16_layers(self.model) if self.fast else contextlib.nullcontext(),
        ):
            sample = self.model.test_step({key: [value] for key, value in packed.items()})[0]
        if self._logits:
            levels = enumerate(self._logits.pop())
            maps = [
                self.model.bbox_head.confidence_map(x[0], n, sample.img_shape) for n, x in levels
            ]
            sample.confidence = torch.cat(maps).amax(dim=0).sigmoid()
        return sample

    def each_image(self, data: LabelledImages) -> list[InstanceData]:
        paths = map(data.path, range(len(data.labels.images)))
        return [self.sample(read_image(path)).pred_instances for path in paths]


def as_records(labels: Labels, per_image: Iterable[InstanceData]) -> list[Record]:
    """COCO results, for labels whose categories are in the model's order."""
    ids = [category['id'] for category in labels.categories]
    return [
        record
        for image, found in zip(labels.images, per_image)
        for record in to_records(found.to_dict(), ids, image_id=image['id'])
    ]


def as_detections(data: LabelledImages, per_image: Iterable[InstanceData]) -> Detections:
    return from_records(as_records(data.labels, per_image), data.labels, data.source)
