"""``calibrate``: turn a model's raw σ into error bars."""

import contextlib
import dataclasses
import shutil
from pathlib import Path

from mmdet.models import BaseDetector

from ..calibration import Targets
from ..datasets.folder import for_classes, open_labelled_images
from ..datasets.identity import marks_of, split, with_marks, without
from ..datasets.labels import Labels
from ..engine.tuning import calibrate_model, require_stds
from ..errors import InputError
from ..files import PathLike, Record, read_json, write_json, write_text
from ..models.detector import CALIBRATION_KEY
from ..ops.calibration import Calibration
from ..progress import say
from ..runs.checkpoints import Checkpoint, read_checkpoint
from ..runs.config import read_config
from ..runs.detector import choose_device, detector_from, trained_on
from ..runs.folder import LABELS, METRICS, MODEL, REPORT, RESULTS, RunFolder, model_files
from ..runs.scoring import write_scores

_OF_A_CALIBRATION = ('calibration', 'uncertainty', 'chances', 'covers')
_MIN_HELD_OUT = 20  # objects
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


def _held_out(run: RunFolder | None, model: BaseDetector, used: set[str]) -> list[Labels]:
    """The run's own calibration and tuning images, less the ``used``, if enough are at hand."""
    try:
        files = [run.file(f'{LABELS}/{name}.json') for name in ('calibrate', 'tune') if run]
        parts = [for_classes(open_labelled_images(file), model.categories) for file in files]
        parts = [without(with_marks(part), used) for part in parts]
    except InputError:
        return []
    return parts if parts and (~parts[0].crowd).sum() >= _MIN_HELD_OUT else []


def _calibrate(
    model: BaseDetector,
    content: Checkpoint,
    unseen: Labels,
    targets: Targets,
    run: RunFolder | None,
) -> set[str]:
    """Returns the marks of the images that it used."""
    used, held_out = marks_of(unseen), list[Labels]()
    if targets.recall:
        held_out = _held_out(run, model, used | (content.marks('trained_on') or set()))
        if not held_out:
            *held_out, unseen = split(unseen, len(unseen.images) // 3)
            say(
                f'The run has no held-out images of its own at hand, so {len(held_out[0].images)} '
                'of these scale σ and choose the threshold, and the rest make the promise.'
            )
    calibrate_model(model, content.weights, unseen, targets, held_out)
    return used.union(*map(marks_of, held_out))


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
    kept = {key: value for key, value in old.items() if key not in _OF_A_CALIBRATION}
    new = dict(calibration=model.calibration.summary()) if model.calibration else {}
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
    recall: float | None = None,
    min_size: float = 0,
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
        recall: also promise that, on average, this share of an image's objects lie wholly inside
            a cover of their class. Missed objects count.
        min_size: that promise leaves out objects with a shorter side, in pixels.
        out: a new checkpoint. Without it the run's own is replaced, and its figures with it.
        remove: go back to raw σ; takes no ``labels``.
    """
    targets = Targets(level, min_score, recall, min_size)
    if remove == bool(labels) or remove and recall:
        raise InputError('calibrate needs a run, and either labels or --remove.')
    folder, source = RunFolder(Path(run)), model_files(run, checkpoint)[1]
    in_place = out is None or Path(out).resolve() == Path(source).resolve()
    if checkpoint and in_place:
        raise InputError(f'Give --out, a new file for the result. {source} stays as it is.')
    with folder.locked() if in_place else contextlib.nullcontext():
        config, source = model_files(run, checkpoint)
        content, used, left_out = read_checkpoint(source), set[str](), 0
        earlier = content.weights.pop(CALIBRATION_KEY, None)
        model = detector_from(read_config(config), content, choose_device(device))
        require_stds(model)
        if labels:
            given = open_labelled_images(Path(labels), Path(images) if images else None)
            unseen = _unseen(with_marks(for_classes(given, model.categories)), model, content)
            used = _calibrate(model, content, unseen, targets, None if checkpoint else folder)
            left_out = len(given.images) - len(unseen.images)
            with contextlib.suppress(InputError):  # a damaged one is what `calibrate` mends
                if earlier is not None and Calibration.from_tensor(earlier).promise and not recall:
                    say('The earlier promise of recall ends here. --recall makes a new one.')
        if out and not in_place:
            content.write(Path(out))
            return CalibrationResult(Path(out), model.calibration, left_out)
        shutil.rmtree(draft := folder.path / '.calibrating', ignore_errors=True)
        content.write(draft / MODEL)
        _write_figures(folder, draft, model, used)
        folder.commit(draft)
    return CalibrationResult(folder.path / MODEL, model.calibration, left_out)
