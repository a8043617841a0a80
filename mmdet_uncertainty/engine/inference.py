"""Runs a loaded detector on images, with the test pipeline of its config."""

import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.models import BaseDetector
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData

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
from ..overlap import Item, Result, overlapped
from ..progress import track
from .quick import quick_copy

_MAX_WORKERS = 4  # more would wait for Python's lock
_BATCH_IMAGES, _BATCH_PIXELS = 16, 8_000_000


@dataclasses.dataclass
class Frame:
    """One image on its way through a model."""

    source: np.ndarray | Path | None
    """A file, or an ``(H, W, 3)`` BGR image. ``None`` passes through untouched."""
    about: Any = None
    """The caller's own."""
    pixels: np.ndarray | None = None
    packed: Record | None = None
    sample: DetDataSample | None = None
    fault: InputError | None = None
    """Why the image could not be read."""

    def result(self) -> DetDataSample:
        if self.fault:
            raise self.fault
        return self.sample


def _batches(frames: Iterator[Frame], limit: int) -> Iterator[list[Frame]]:
    """Runs of frames. The first is alone, so that it is not kept waiting."""
    size = 1
    while batch := list(itertools.islice(frames, size)):
        yield batch
        pixels = max((f.packed['inputs'][0].numel() for f in batch if f.packed), default=1)
        size = max(min(limit, _BATCH_PIXELS // pixels), 1)


class Inference:
    """Calls a model from ``load_detector``, whose weights must not change meanwhile.

    Args:
        fast: compute in bfloat16 where that is faster.
        keep_confidence: give each sample UnitBox's ``(H, W)`` ``confidence``, at network size.
    """

    def __init__(
        self, model: BaseDetector, fast: bool = False, keep_confidence: bool = False
    ) -> None:
        self.model, self._cores = model, torch.get_num_threads()
        self.pipeline = model.pipeline() if isinstance(model, DetectorWithStds) else None
        on_cpu = next(model.parameters()).is_cpu
        self._workers = min(self._cores, _MAX_WORKERS) if on_cpu else 1
        self._batch = 1 if on_cpu or not fast else _BATCH_IMAGES
        self._network = quick_copy(model, fast, self._cores // self._workers)
        self._last = threading.local()
        if keep_confidence:
            if not isinstance(getattr(model, 'bbox_head', None), UnitBoxHead):
                raise InputError('Only UnitBox has a confidence map. Leave out --confidence.')
            self._network.bbox_head.register_forward_hook(
                lambda _, __, out: setattr(self._last, 'logits', out[0])
            )
        load, *steps = image_steps(model.cfg.test_dataloader)
        usual = load.get('color_type', 'color') in ('color', FULL_DEPTH)
        usual &= type_name(load) in ('LoadImageFromFile', 'LoadImageFromNDArray')
        self._own_loader = None if usual else Compose([load])
        self._scales_depth = any(type_name(step) == 'ToEightBit' for step in steps)
        given = dict(type='mmdet.LoadImageFromNDArray', to_float32=load.get('to_float32', False))
        self._steps = Compose([given, *steps])

    def _packed(self, pixels: np.ndarray, path: Path | None) -> Record:
        if path and self._own_loader:
            pixels = self._own_loader(dict(img_path=str(path)))['img']
        try:
            as_given = self._own_loader or self._scales_depth
            return self._steps(
                dict(img=pixels if as_given else for_network(pixels, None), img_id=0)
            )
        except InputError as error:
            raise InputError(f'{path}: {error}' if path else error) from None

    def _load(self, frame: Frame) -> Frame:
        path = frame.source if isinstance(frame.source, Path) else None
        try:
            frame.pixels = read_pixels(path) if path else frame.source  # type: ignore[assignment]
            frame.packed = None if frame.pixels is None else self._packed(frame.pixels, path)
        except InputError as error:
            frame.fault = error
        return frame

    @torch.no_grad()
    def _forward(
        self, network: BaseDetector, packed: list[Record], pipeline: Pipeline | None
    ) -> list[DetDataSample]:
        batch = {key: [image[key] for image in packed] for key in packed[0]}
        batch, options = network.data_preprocessor(batch, False), dict(pipeline=pipeline)
        samples = network.predict(
            batch['inputs'], batch['data_samples'], **options if pipeline else {}
        )
        for n, sample in enumerate(samples) if hasattr(self._last, 'logits') else ():
            levels = enumerate(self._last.logits)
            maps = [
                network.bbox_head.confidence_map(x[n], at, sample.img_shape) for at, x in levels
            ]
            sample.confidence = torch.cat(maps).amax(dim=0).sigmoid()
        return samples

    def _predict(self, frames: list[Frame], pipeline: Pipeline | None) -> list[Frame]:
        """Only images of one shape share a batch: padding would change their results."""
        by_shape: dict[object, list[Frame]] = {}
        for frame in frames:
            if frame.packed:
                by_shape.setdefault(frame.packed['inputs'].shape, []).append(frame)
        for alike in by_shape.values():
            packed, pipeline = [frame.packed or {} for frame in alike], pipeline or self.pipeline
            try:
                samples = self._forward(self._network, packed, pipeline)
            except RuntimeError as error:
                if 'view size is not compatible' not in str(error):
                    raise
                self._network = self.model  # it takes views that channels-last maps do not allow
                samples = self._forward(self.model, packed, pipeline)
            for frame, sample in zip(alike, samples):
                frame.sample, frame.packed = sample, None
        return frames

    def _share_cores(self) -> None:
        torch.get_num_threads()  # a thread's first call would undo the next line
        torch.set_num_threads(self._cores // self._workers)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Of a function that calls ``sample``. Several calls overlap, and share the cores."""
        try:
            yield from overlapped(function, items, self._workers, self._share_cores)
        finally:
            torch.set_num_threads(torch.get_num_threads())  # new threads start from the last call

    def stream(self, frames: Iterable[Frame], pipeline: Pipeline | None = None) -> Iterator[Frame]:
        """Through ``pipeline`` or else the model's own. Reading and several images overlap."""
        readers = 1 if self._batch == 1 else 4
        batches = _batches(overlapped(self._load, frames, max(self._workers, readers)), self._batch)
        for batch in self.map(functools.partial(self._predict, pipeline=pipeline), batches):
            yield from batch

    def sample(self, image: np.ndarray | Path, pipeline: Pipeline | None = None) -> DetDataSample:
        """A file or an ``(H, W, 3)`` BGR image, through ``pipeline`` or else the model's own."""
        return self._predict([self._load(Frame(image))], pipeline)[0].result()

    def each_image(
        self, labels: Labels, title: str = 'Predicting', pipeline: Pipeline | None = None
    ) -> Iterator[InstanceData]:
        frames = (Frame(labels.path(index)) for index in range(len(labels.images)))
        for frame in track(self.stream(frames, pipeline), title, len(labels.images)):
            yield frame.result().pred_instances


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
