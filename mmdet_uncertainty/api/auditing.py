"""``audit``: find misplaced edges, missing labels, labels with nothing there, and wrong classes."""

import dataclasses
from pathlib import Path

from ..datasets.folder import for_classes, open_labelled_images
from ..datasets.identity import with_marks, without
from ..datasets.labels import Labels
from ..datasets.results import Results
from ..engine.inference import Inference, as_results
from ..engine.tuning import require_stds
from ..errors import InputError, check_range
from ..evaluation.audit import KINDS, audit_labels
from ..files import PathLike, Record
from ..progress import say
from ..runs.checkpoints import read_checkpoint
from ..runs.config import read_config
from ..runs.detector import choose_device, detector_from, trained_on
from ..runs.folder import model_files
from ..visualization.audit_page import rows_of, write_audit
from .folds import Recipe, out_of_fold_results


@dataclasses.dataclass(frozen=True)
class AuditResult:
    out: Path
    ranked: list[Record]
    """The annotations, the most likely to be misplaced first, each with its ``doubt`` and the
    ``sigmas`` of its worst edge."""
    unmatched: list[Record]
    """Those that no detection of their class came near."""
    tables: dict[str, list[Record]]
    """Each CSV's rows, under ``moved``, ``missing``, ``spurious`` and ``wrong_class``."""
    seen: int | None
    """How many of the images were judged by a model that trained on them; ``None`` if unknown."""


def _about_seen(seen: int | None, images: int) -> str:
    cure = '`audit --folds 3` trains models that have not seen the images that they judge.'
    if seen is None:
        return f'The checkpoint does not say whether it trained on these images. {cure}'
    if not seen:
        return 'Each image was judged by a model that never trained on it.'
    return (
        f'The model trained on {seen} of these {images} images, and may have learned their faults, '
        f'which it then cannot find. {cure}'
    )


def _by_the_model(
    run: PathLike, checkpoint: PathLike | None, given: Labels, device: str | None
) -> tuple[Labels, Results, int | None]:
    config, source = model_files(run, checkpoint)
    content = read_checkpoint(source)
    model = detector_from(read_config(config), content, choose_device(device))
    require_stds(model)
    data = for_classes(given, model.categories)
    marks = trained_on(model.cfg, content, data)
    seen = len(data.images) - len(without(data, marks).images) if marks else None
    return data, as_results(data, Inference(model).each_image(data)), seen


def audit(
    run: PathLike,
    labels: PathLike,
    *,
    out: PathLike,
    checkpoint: PathLike | None = None,
    images: PathLike | None = None,
    top: int = 60,
    folds: int | None = None,
    iterations: int | None = None,
    init: PathLike | None = None,
    device: str | None = None,
) -> AuditResult:
    """Write a ranked CSV for each kind of fault, and ``out/audit.html`` with the first of each.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        labels: in any format. Of a whole data set, its train split is used.
        images: their folder, where the labels do not tell.
        top: at most this many of each kind are on the page.
        folds: train this many models with the run's config, in ``out/folds``, so that each image
            is judged by one that never saw it. The run's weights are not used.
        iterations: with ``folds``, each model's training steps.
        init: with ``folds``, a run or a checkpoint to start from, which never saw these images.
    """
    check_range('--top', top, 0, 5000)
    check_range('--folds', folds, 2, 20)
    if (iterations or init) and not folds:
        raise InputError('--iterations and --init are for the models of --folds. Add that.')
    given = open_labelled_images(Path(labels), Path(images) if images else None, prefer='train')
    data, out = with_marks(given), Path(out)
    seen: int | None
    if folds:
        recipe = Recipe(model_files(run, checkpoint)[0], iterations, init, device)
        results, seen = out_of_fold_results(data, folds, recipe, out / 'folds'), 0
    else:
        data, results, seen = _by_the_model(run, checkpoint, data, device)
    say(note := _about_seen(seen, len(data.images)))
    outcome = audit_labels(data, results)
    tables = {kind: rows_of(data, outcome, kind) for kind in KINDS}
    write_audit(out, data, outcome, tables, top, note)
    moved = [
        (data.annotations[index], row)
        for index, row in zip(outcome.findings['moved'].annotation_of, tables['moved'])
    ]
    ranked = [a | dict(sigmas=r['sigmas'], doubt=r['doubt']) for a, r in moved if 'sigmas' in r]
    return AuditResult(out, ranked, [a for a, row in moved if 'sigmas' not in row], tables, seen)
