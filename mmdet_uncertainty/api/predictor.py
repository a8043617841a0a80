"""A model to call on images."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from mmdet.models import BaseDetector
from torch import Tensor

from ..datasets.video import is_video, read_frames
from ..engine.inference import Frame, Inference
from ..errors import InputError
from ..files import PathLike
from ..runs.detector import load_detector
from ..visualization.pictures import list_photos
from .detections import Detections

Image = PathLike | np.ndarray


class Predictor:
    """Yields one ``Detections`` for each image, in order, and works a few images ahead.

    ``device`` is by default a GPU if there is one. ``fast`` uses bfloat16 where that is faster.
    ``level`` is that of the inner and outer boxes, in place of the calibration's own.
    """

    def __init__(self, model: BaseDetector, fast: bool = False) -> None:
        self.model, self._inference = model, Inference(model, fast)
        self.classes: list[str] = model.dataset_meta['classes']

    @classmethod
    def from_run(
        cls,
        run: PathLike,
        *,
        device: str | None = None,
        fast: bool = False,
        level: float | None = None,
    ) -> 'Predictor':
        """From the ``work_dir`` of ``fit``."""
        return cls(load_detector(run, device=device, level=level), fast)

    @classmethod
    def from_files(
        cls,
        config: PathLike,
        checkpoint: PathLike,
        *,
        device: str | None = None,
        fast: bool = False,
        level: float | None = None,
    ) -> 'Predictor':
        """From any MMDetection config, and a checkpoint's file or URL."""
        return cls(load_detector(config, checkpoint, device, level=level), fast)

    def __call__(self, images: Image | Iterable[Image]) -> Iterator[Detections]:
        """``images`` is a file, a video, a folder, an ``(H, W, 3)`` BGR array, or an iterable."""
        for frame in self._inference.stream(_frames(images)):
            found = Detections.from_instances(frame.result().pred_instances, self.classes)
            yield dataclasses.replace(found, **frame.about)


def _frames(images: Image | Iterable[Image]) -> Iterator[Frame]:
    if isinstance(images, str | os.PathLike) and is_video(path := Path(images)):
        for each in read_frames(path):
            yield Frame(each.pixels, dict(path=path, frame=each.number, time=each.time))
    elif isinstance(images, str | os.PathLike):
        yield from (Frame(path, dict(path=path)) for path in list_photos(Path(images)))
    elif isinstance(images, np.ndarray) and images.ndim < 4:
        yield Frame(images.copy(), {})  # a camera may refill its array before we get to it
    elif isinstance(images, Iterable) and not isinstance(images, Tensor | bytes):
        for image in images:
            yield from _frames(image)
    else:
        raise InputError(f'An image is a path or a BGR array, not {type(images).__name__}.')
