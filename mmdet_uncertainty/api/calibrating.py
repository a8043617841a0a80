"""``calibrate``: turn a model's raw σ into error bars."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

from mmdet.models import BaseDetector

from ..datasets.folder import for_classes, open_labelled_images
from ..datasets.identity import marks_of, with_marks, without
from ..datasets.labels import Labels
from ..engine.tuning import calibrate_model, require_stds
from ..errors import InputError, check_range
from ..files import PathLike, Record, read_json, write_json, write_text
from ..models.detector import CALIBRATION_KEY
from ..ops.calibration import Calibration
from ..progress import say
from ..runs.checkpoints import Checkpoint, read_checkpoint
from ..runs.config import read_config
from ..runs.detector import choose_device, detector_from, trained_on
from ..runs.folder import LABELS, METRICS, MODEL, REPORT, RESULTS, RunFolder, model_files
from ..runs.scoring import write_scores

_NO_FIGURES = (
    'The run has no val images at hand that its calibration has not seen, so its error bars have '
    'no scores. `predict` and `evaluate` on other images give them.'
)


@dataclasses.dataclass(frozen=True)
class CalibrationResult:
    checkpoint: Path
    calibration: Calibration | None
    """``None`` after ``remove``."""
    left_out: int = 0
    """How many of the images the model had seen."""


def _unseen(labels: Labels, model: BaseDetector, checkpoint: Checkpoint) -> Labels:
    seen = trained_on(model.cfg, checkpoint, labels) | (checkpoint.marks('tuned_on') or set())
    unseen = without(labels, seen)
    if not unseen.images:
        raise InputError(
            f'The model was trained or tuned on all images of {labels.source}, and errs too little '
            'on them. Give images that it has never seen.'
        )
    if left_out := len(labels.images) - len(unseen.images):
        say(f'Left out {left_out} of {len(labels.images)} images, which the model has seen.')
    return unseen


def _write_figures(run: RunFolder, folder: Path, model: BaseDetector, used: set[str]) -> None:
    """The run's figures for its new calibration, on the val images that did not make it."""
    old = read_json(run.file(METRICS)) if run.file(METRICS).exists() else {}
    old = old if isinstance(old, dict) else {}
    about: Record = {key: old[key] for key in ('images', 'vote', 'edge_head') if key in old}
    try:
        whole = for_classes(open_labelled_images(run.file(f'{LABELS}/val.json')), model.categories)
        val = without(with_marks(whole), used)
    except InputError:
        val = None
    if val and val.images:
        if len(val.images) < len(whole.images):
            say(f'The figures now cover the {len(val.images)} val images that did not calibrate.')
        about['images'] = about.get('images', {}) | dict(val=len(val.images))
        write_scores(folder, model, val, about)
        return
    say(_NO_FIGURES)
    (folder / 'log').mkdir()
    for name in (METRICS, REPORT, RESULTS):
        if run.file(name).exists():
            shutil.copy(run.file(name), folder / 'log' / f'earlier-{name}')
    kept = {key: value for key, value in old.items() if key not in ('calibration', 'uncertainty')}
    new = dict(calibration=vars(model.calibration)) if model.calibration else {}
    write_json(folder / METRICS, kept | new, indent=1)
    write_json(folder / RESULTS, [])
    write_text(folder / REPORT, f'<!doctype html><meta charset="utf-8"><p>{_NO_FIGURES}</p>\n')


def calibrate(
    run: PathLike,
    labels: PathLike | None = None,
    *,
    checkpoint: PathLike | None = None,
    images: PathLike | None = None,
    level: float = 0.9,
    min_score: float = 0.3,
    out: PathLike | None = None,
    remove: bool = False,
    device: str | None = None,
) -> CalibrationResult:
    """Fit error bars on labelled images. Those that the model has seen are left out.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        labels: in any format. Of a whole data set, its val split is used.
        images: their folder, where the labels do not tell.
        level: the share of boxes to cover.
        min_score: of the detections to cover.
        out: a new checkpoint. Without it the run's own is replaced, and its figures with it.
        remove: go back to raw σ; takes no ``labels``.
    """
    check_range('--level', level, 0.01, 0.9999)
    check_range('--min-score', min_score, 0, 1)
    if remove == bool(labels):
        raise InputError('calibrate needs a run, and either labels or --remove.')
    folder, source = RunFolder(Path(run)), model_files(run, checkpoint)[1]
    in_place = out is None or Path(out).resolve() == Path(source).resolve()
    if checkpoint and in_place:
        raise InputError(f'Give --out, a new file for the result. {source} stays as it is.')
    with folder.locked() if in_place else contextlib.nullcontext():
        config, source = model_files(run, checkpoint)
        content, used, left_out = read_checkpoint(source), set[str](), 0
        content.weights.pop(CALIBRATION_KEY, None)
        model = detector_from(read_config(config), content, choose_device(device))
        require_stds(model)
        if labels:
            given = open_labelled_images(Path(labels), Path(images) if images else None)
            unseen = _unseen(with_marks(for_classes(given, model.categories)), model, content)
            calibrate_model(model, content.weights, unseen, level, min_score)
            used, left_out = marks_of(unseen), len(given.images) - len(unseen.images)
        if out and not in_place:
            content.write(Path(out))
            return CalibrationResult(Path(out), model.calibration, left_out)
        shutil.rmtree(draft := folder.path / '.calibrating', ignore_errors=True)
        content.write(draft / MODEL)
        _write_figures(folder, draft, model, used)
        folder.commit(draft)
    return CalibrationResult(folder.path / MODEL, model.calibration, left_out)
