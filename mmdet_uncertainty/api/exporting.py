"""``export``: a dense detector as ONNX."""

import dataclasses
from pathlib import Path

from ..engine.export import export_onnx
from ..errors import InputError
from ..files import PathLike
from ..runs.detector import load_detector


@dataclasses.dataclass(frozen=True)
class ExportResult:
    path: Path
    calibrated: bool
    """Whether the file's metadata has a calibration."""


def export(
    run: PathLike, *, out: PathLike, checkpoint: PathLike | None = None, device: str | None = None
) -> ExportResult:
    """Write a file that takes an image of any size, and gives the candidates before the vote.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        out: a name that ends in ``.onnx``.
    """
    if Path(out).suffix != '.onnx':
        raise InputError(f'--out is {out}; give a name that ends in .onnx.')
    about = export_onnx(load_detector(run, checkpoint, device or 'cpu').cpu(), Path(out))
    return ExportResult(Path(out), about['calibration'] is not None)
