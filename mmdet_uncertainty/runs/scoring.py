"""A run's figures on its val split: metrics.json, val_results.json and report.html."""

from pathlib import Path

from mmdet.models import BaseDetector

from ..datasets.labels import Labels
from ..datasets.results import from_records
from ..engine.comparing import compare_stages
from ..evaluation.summary import summarise
from ..files import Record, write_json
from ..visualization.report import write_report
from .folder import METRICS, REPORT, RESULTS


def write_scores(folder: Path, model: BaseDetector, val: Labels, about: Record) -> Record:
    """Returns the metrics, which begin with ``about``."""
    records, comparison = compare_stages(model, val)
    results, names = from_records(records, val), {i['id']: i['file_name'] for i in val.images}
    metrics = about | dict(comparison=comparison) | summarise(val, results)
    if model.calibration:
        metrics['calibration'] = model.calibration.summary()
    write_json(folder / RESULTS, [r | dict(file_name=names[r['image_id']]) for r in records])
    write_report(folder / REPORT, val, results, metrics, has_images=True)
    write_json(folder / METRICS, metrics, indent=1)
    return metrics
