"""``export``: one ONNX file, from an image to its final detections."""

import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from ..datasets.formats.coco import read_coco
from ..datasets.images import read_pixels
from ..engine.export import export_onnx
from ..errors import InputError
from ..files import PathLike
from ..runs.detector import load_detector
from ..runs.folder import LABELS, RunFolder

_PHOTOS = 3


@dataclasses.dataclass(frozen=True)
class ExportResult:
    path: Path
    calibrated: bool
    """Whether the file has a calibration."""


def _photos_of(run: Path) -> list[np.ndarray]:
    """A few of a run's val images, if they are still at hand."""
    with contextlib.suppress(InputError):
        val = read_coco(RunFolder(run).file(f'{LABELS}/val.json'))
        photos = [read_pixels(val.path(n)) for n in range(min(len(val.images), _PHOTOS))]
        return [photo for photo in photos if photo.dtype == np.uint8]
    return []


def export(
    run: PathLike,
    *,
    out: PathLike,
    checkpoint: PathLike | None = None,
    level: float | None = None,
    candidates: bool = False,
    device: str | None = None,
) -> ExportResult:
    """Write a file that needs only onnxruntime, after checking it against torch.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        out: a name that ends in ``.onnx``.
        level: of the inner and outer boxes, in place of the calibration's own.
        candidates: take an image that is resized already, and stop before the vote, for a runtime
            that cannot run a loop.
    """
    if Path(out).suffix != '.onnx':
        raise InputError(f'--out is {out}; give a name that ends in .onnx.')
    model = load_detector(run, checkpoint, device or 'cpu', level=level).cpu()
    about = export_onnx(model, Path(out), candidates, _photos_of(Path(run)))
    return ExportResult(Path(out), about['calibration'] is not None)
