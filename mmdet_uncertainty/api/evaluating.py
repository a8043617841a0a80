"""``evaluate``: score a results file against labels. It needs no model, and loads no torch."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ..datasets.face_lists import read_face_results, read_fddb_folds
from ..datasets.folder import read_labels, with_images_if_there
from ..datasets.images import image_size
from ..datasets.results import read_results
from ..errors import InputError, check_range
from ..evaluation import fddb, wider
from ..evaluation.summary import summarise
from ..files import PathLike, Record
from ..progress import say
from ..visualization.plots import save_roc
from ..visualization.report import write_report


@dataclasses.dataclass(frozen=True)
class Evaluation:
    protocol: str
    figures: Record
    """All that ``--json`` prints."""

    @property
    def ap(self) -> float | None:
        """COCO's, from 0 to 100."""
        return self.figures.get('AP')

    @property
    def uncertainty(self) -> Record | None:
        """The scores of σ, if the results have one. See docs/trusting-sigma.md."""
        return self.figures.get('uncertainty')


def _wider(labels: Path, results: Path, submission: Path | None) -> Record:
    truth, faces = wider.read_ground_truth(labels), read_face_results(results, (5,))
    figures = wider.evaluate_wider(truth, faces)
    if submission:
        wider.write_wider_submission(submission, wider.for_each_image(truth, faces))
    return figures


def _fddb(
    labels: Path, results: Path, images: Path | None, plot: Path | None, submission: Path | None
) -> Record:
    folds, faces = read_fddb_folds(labels), read_face_results(results, (5, 6))
    faces = {name.removesuffix('.jpg'): rows for name, rows in faces.items()}
    sizes = {name: image_size(images / f'{name}.jpg') for name in faces} if images else None
    roc = fddb.evaluate_fddb(folds, faces, sizes)
    if plot:
        save_roc(plot, roc.false_positives, roc.curves())
    if submission:
        fddb.write_fddb_submission(submission, folds, faces)
    return roc.summary()


def evaluate(
    labels: PathLike,
    results: PathLike,
    *,
    protocol: str = 'coco',
    images: PathLike | None = None,
    report: PathLike | None = None,
    min_score: float = 0.3,
    levels: Sequence[float] = (0.5, 0.9, 0.95),
    min_size: float = 0,
    plot: PathLike | None = None,
    submission: PathLike | None = None,
) -> Evaluation:
    """AP, and the scores of σ if the results have one.

    Args:
        labels: COCO, YOLO or Pascal VOC labels; WIDER's ground_truth folder; or FDDB's folds.
        results: results JSON, or a face benchmark's text file or folder.
        protocol: ``'coco'``, ``'wider'`` or ``'fddb'``.
        images: their folder, where the labels do not tell.
        report: coco: a self-contained HTML page to write.
        min_score: coco: judge σ from this score on.
        levels: coco: at which to report each edge's coverage.
        min_size: coco: score labels with a shorter side, in pixels, as crowds.
        plot: fddb: a PNG of the two ROC curves to write.
        submission: wider, fddb: a folder to write the benchmark's format to.
    """
    labels, results = Path(labels), Path(results)
    images, report, plot, submission = (
        Path(p) if p else None for p in (images, report, plot, submission)
    )
    if protocol not in ('coco', 'wider', 'fddb'):
        raise InputError(f'--protocol is {protocol!r}; choose from coco, wider, fddb.')
    check_range('--min-score', min_score, 0, 1)
    for level in levels:
        check_range('--levels', level, 0.01, 0.9999)
    outputs = (
        ('report', report, 'coco'),
        ('plot', plot, 'fddb'),
        ('submission', submission, 'wider or fddb'),
    )
    for option, output, protocols in outputs:
        if output and protocol not in protocols:
            raise InputError(f'--{option} needs --protocol {protocols}.')
        if output and output.resolve() in (labels.resolve(), results.resolve()):
            raise InputError(f'--{option} would overwrite {output}. Choose another path.')
    if protocol == 'wider':
        return Evaluation(protocol, _wider(labels, results, submission))
    if protocol == 'fddb':
        return Evaluation(protocol, _fddb(labels, results, images, plot, submission))

    truth = read_labels(labels, images).ignoring_smaller_than(min_size)
    detections = read_results(results, truth)
    if truth.dropped:
        say(f'Dropped boxes in {labels}: {truth.describe_dropped()}.')
    for kind, count in detections.dropped.items():
        say(f'Dropped {count} detections of {kind} that {labels} does not list.')
    figures = summarise(truth, detections, min_score, levels)
    if report:
        if not (located := with_images_if_there(truth, images)):
            say('The images are not beside the labels, so there are no galleries; give --images.')
        write_report(report, located or truth, detections, figures, has_images=bool(located))
    return Evaluation(protocol, figures)
