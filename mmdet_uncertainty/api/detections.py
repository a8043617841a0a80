"""One image's detections."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from mmengine.structures import InstanceData

from ..datasets.results import COVER, FIELDS
from ..errors import InputError
from ..files import Record

if TYPE_CHECKING:
    import supervision


@dataclasses.dataclass(frozen=True, eq=False)
class Detections:
    """``N`` detections, best first. Boxes are xyxy, and all is in the original image's pixels.

    Indexing filters every field, as it would an array.

    >>> boxes, scores = np.array([[0, 0, 9, 9], [2, 2, 5, 5]]), np.array([0.9, 0.2])
    >>> both = Detections(boxes, scores, np.array([1, 0]), np.array(['dog', 'cat']))
    >>> both[both.scores > 0.5].names.tolist(), len(both[1])
    (['dog'], 1)
    """

    boxes: np.ndarray
    """``(N, 4)``."""
    scores: np.ndarray
    labels: np.ndarray
    """``(N,)`` indices of the model's classes."""
    names: np.ndarray
    """``(N,)`` those classes' names."""
    stds: np.ndarray | None = None
    """``(N, 4)`` σ of x1, y1, x2, y2, unless the model has none."""
    raw_stds: np.ndarray | None = None
    """σ before calibration. Only once calibrated, like ``inner``, ``outer`` and ``level``."""
    inner: np.ndarray | None = None
    outer: np.ndarray | None = None
    """``(N, 4)``: for ``level`` of the boxes, all four true edges lie between these two."""
    level: float | None = None
    probabilities: np.ndarray | None = None
    """``(N,)``, once calibrated: the chance of being a real object of that class."""
    cover: np.ndarray | None = None
    """``(N, 4)``, with a promise: on average, ``recall`` of an image's objects lie inside one of
    their class. A row is NaN where the promise does not count the detection."""
    recall: float | None = None
    masks: np.ndarray | None = None
    """``(N, H, W)`` booleans, from a model that has them."""
    path: Path | None = None
    """The image's file, if it came from one."""
    frame: int | None = None
    time: float | None = None
    """In a video: the frame's number from 0, and the seconds since the first."""

    @classmethod
    def from_instances(cls, instances: InstanceData, classes: Sequence[str]) -> 'Detections':
        """From MMDetection's ``pred_instances``."""
        names = [field[:2] for field in (*FIELDS, COVER)]
        names += [(name, name) for name in ('scores', 'labels', 'probabilities', 'masks')]
        arrays = {
            ours: instances.get(own).numpy(force=True) for ours, own in names if own in instances
        }
        arrays |= dict(level=instances.get('coverage_level'), recall=instances.get('recall_level'))
        return cls(names=np.array(classes)[arrays['labels']], **arrays)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: int | slice | Sequence[int] | np.ndarray) -> 'Detections':
        chosen = np.atleast_1d(np.arange(len(self))[rows])
        arrays: Record = {k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def to_supervision(self) -> 'supervision.Detections':
        """``data`` has ``class_name``, ``stds``, and what a calibration adds."""
        try:
            import supervision
        except ImportError:
            raise InputError(
                'to_supervision needs one more package: pip install supervision'
            ) from None
        data = dict(class_name=self.names, stds=self.stds, inner=self.inner, outer=self.outer)
        data |= dict(probabilities=self.probabilities, cover=self.cover)
        present: Record = {name: values for name, values in data.items() if values is not None}
        return supervision.Detections(
            self.boxes, self.masks, self.scores, self.labels, data=present
        )  # type: ignore[arg-type]
