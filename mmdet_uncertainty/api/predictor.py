"""A model to call on images."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from mmdet.models import BaseDetector
from torch import Tensor

from ..engine.inference import Inference
from ..errors import InputError
from ..files import PathLike
from ..runs.detector import load_detector
from ..visualization.pictures import list_photos
from .detections import Detections

Image = PathLike | np.ndarray


class Predictor:
    """Yields one ``Detections`` for each image, in order, as it is asked for.

    ``device`` is by default a GPU if there is one. ``fast`` uses bfloat16 where that is faster.
    """

    def __init__(self, model: BaseDetector, fast: bool = False) -> None:
        self.model, self._inference = model, Inference(model, fast)
        self.classes: list[str] = model.dataset_meta['classes']

    @classmethod
    def from_run(
        cls, run: PathLike, *, device: str | None = None, fast: bool = False
    ) -> 'Predictor':
        """From the ``work_dir`` of ``fit``."""
        return cls(load_detector(run, device=device), fast)

    @classmethod
    def from_files(
        cls,
        config: PathLike,
        checkpoint: PathLike,
        *,
        device: str | None = None,
        fast: bool = False,
    ) -> 'Predictor':
        """From any MMDetection config, and a checkpoint's file or URL."""
        return cls(load_detector(config, checkpoint, device), fast)

    def __call__(self, images: Image | Iterable[Image]) -> Iterator[Detections]:
        """``images`` is a file, a folder, an ``(H, W, 3)`` BGR array, or an iterable of these."""
        if isinstance(images, str | os.PathLike):
            for path in list_photos(Path(images)):
                yield self._detect(path)
        elif isinstance(images, np.ndarray) and images.ndim < 4:
            yield self._detect(images)
        elif isinstance(images, Iterable) and not isinstance(images, Tensor | bytes):
            for image in images:
                yield from self(image)
        else:
            raise InputError(f'An image is a path or a BGR array, not {type(images).__name__}.')

    def _detect(self, image: Path | np.ndarray) -> Detections:
        instances = self._inference.sample(image).pred_instances
        return Detections.from_instances(
            instances, self.classes, image if isinstance(image, Path) else None
        )
