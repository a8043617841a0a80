"""``audit``: find the labels that lie furthest from the model's boxes."""

import dataclasses
from pathlib import Path

from ..datasets.folder import for_classes, open_labelled_images
from ..engine.inference import Inference, as_results
from ..engine.tuning import require_stds
from ..errors import check_range
from ..evaluation.audit import audit_labels
from ..files import PathLike, Record
from ..runs.detector import load_detector
from ..visualization.audit_page import write_audit


@dataclasses.dataclass(frozen=True)
class AuditResult:
    out: Path
    ranked: list[Record]
    """The annotations, the most doubtful first, each with the ``sigmas`` of its worst edge."""
    unmatched: list[Record]
    """Those that no detection came near."""


def audit(
    run: PathLike,
    labels: PathLike,
    *,
    out: PathLike,
    checkpoint: PathLike | None = None,
    images: PathLike | None = None,
    top: int = 60,
    device: str | None = None,
) -> AuditResult:
    """Write ``out/audit.csv`` with every label, and ``out/audit.html`` with the first ``top``.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        labels: in any format. Of a whole data set, its train split is used.
        images: their folder, where the labels do not tell.
    """
    check_range('--top', top, 0, 5000)
    model = load_detector(run, checkpoint, device)
    require_stds(model)
    given = open_labelled_images(Path(labels), Path(images) if images else None, prefer='train')
    data = for_classes(given, model.categories)
    outcome = audit_labels(data, as_results(data, Inference(model).each_image(data)))
    write_audit(Path(out), data, outcome, top)
    doubts = zip(outcome.pairs.annotation_of, outcome.distances.max(axis=1).tolist())
    ranked = [data.annotations[index] | dict(sigmas=sigmas) for index, sigmas in doubts]
    return AuditResult(Path(out), ranked, [data.annotations[index] for index in outcome.unmatched])
