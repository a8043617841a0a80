"""Runs a loaded detector on images, with the test pipeline of its config."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor

from ..config_tree import image_steps, type_name
from ..datasets.depth import for_network
from ..datasets.images import FULL_DEPTH, read_pixels
from ..datasets.labels import Labels
from ..datasets.results import Results, from_records, to_records
from ..errors import InputError
from ..files import Record
from ..models import UnitBoxHead
from ..models.detector import DetectorWithStds
from ..models.pipeline import Pipeline
from ..progress import track
from .bfloat16 import bfloat16_layers, channels_last


class Inference:
    """Calls a model from ``load_detector``.

    Args:
        fast: compute in bfloat16 where that is faster.
        keep_confidence: give each sample UnitBox's ``(H, W)`` ``confidence``, at network size.
    """

    def __init__(
        self, model: BaseDetector, fast: bool = False, keep_confidence: bool = False
    ) -> None:
        self.model, self.fast, self._logits = model, fast, list[list[Tensor]]()
        self._own_pipeline = model.pipeline() if isinstance(model, DetectorWithStds) else None
        if keep_confidence:
            if not isinstance(getattr(model, 'bbox_head', None), UnitBoxHead):
                raise InputError('Only UnitBox has a confidence map. Leave out --confidence.')
            model.bbox_head.register_forward_hook(lambda _, __, out: self._logits.append(out[0]))
        load, *steps = image_steps(model.cfg.test_dataloader)
        usual = load.get('color_type', 'color') in ('color', FULL_DEPTH)
        usual &= type_name(load) in ('LoadImageFromFile', 'LoadImageFromNDArray')
        self._own_loader = None if usual else Compose([load])
        self._scales_depth = any(type_name(step) == 'ToEightBit' for step in steps)
        given = dict(type='mmdet.LoadImageFromNDArray', to_float32=load.get('to_float32', False))
        self._steps = Compose([given, *steps])
        if fast:
            channels_last(model)

    def _packed(self, image: np.ndarray | Path) -> Record:
        if isinstance(image, np.ndarray):
            pixels = image
        else:
            pixels = read_pixels(image)
            pixels = (
                self._own_loader(dict(img_path=str(image)))['img'] if self._own_loader else pixels
            )
        try:
            as_given = self._own_loader or self._scales_depth
            return self._steps(
                dict(img=pixels if as_given else for_network(pixels, None), img_id=0)
            )
        except InputError as error:
            raise InputError(f'{image}: {error}' if isinstance(image, Path) else error) from None

    @torch.no_grad()
    def sample(self, image: np.ndarray | Path, pipeline: Pipeline | None = None) -> DetDataSample:
        """A file or an ``(H, W, 3)`` BGR image, through ``pipeline`` or else the model's own."""
        batch = {key: [value] for key, value in self._packed(image).items()}
        batch, pipeline = self.model.data_preprocessor(batch, False), pipeline or self._own_pipeline
        options = dict(pipeline=pipeline) if pipeline else {}
        with bfloat16_layers(self.model) if self.fast else contextlib.nullcontext():
            sample = self.model.predict(batch['inputs'], batch['data_samples'], **options)[0]
        if self._logits:
            head, levels = self.model.bbox_head, enumerate(self._logits.pop())
            maps = [head.confidence_map(x[0], n, sample.img_shape) for n, x in levels]
            sample.confidence = torch.cat(maps).amax(dim=0).sigmoid()
        return sample

    def each_image(
        self, labels: Labels, title: str = 'Predicting', pipeline: Pipeline | None = None
    ) -> Iterator[InstanceData]:
        for index in track(range(len(labels.images)), title, len(labels.images)):
            yield self.sample(labels.path(index), pipeline).pred_instances


def as_records(labels: Labels, per_image: Iterable[InstanceData]) -> list[Record]:
    """COCO results, for labels whose categories are in the model's order."""
    return [
        record
        for detections, image in zip(per_image, labels.images)
        for record in to_records(detections.to_dict(), labels.categories, image_id=image['id'])
    ]


def boxes_only(detections: InstanceData) -> InstanceData:
    """Without masks, which are large, and on the CPU."""
    fields = {name: values.cpu() for name, values in detections.items() if name != 'masks'}
    return InstanceData(metainfo=detections.metainfo, **fields)


def as_results(labels: Labels, per_image: Iterable[InstanceData]) -> Results:
    return from_records(as_records(labels, map(boxes_only, per_image)), labels)
