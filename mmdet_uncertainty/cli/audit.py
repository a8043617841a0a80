"""Rank a data set's labels by how far they lie from the model's boxes. Changes no label."""

import argparse
from pathlib import Path

from .common import add_labels_arguments, add_model_arguments, bounded, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_labels_arguments(parser, 'the COCO labels to check')
    add = parser.add_argument
    add('--out', type=Path, required=True, metavar='DIR', help='gets audit.html and audit.csv')
    add('--top', type=bounded(int, 0, 5000), default=60, help='labels on the page (default: 60)')


def run(args: argparse.Namespace) -> None:
    from ..engine.calibrating import require_stds
    from ..engine.loading import load_detector, model_files
    from ..engine.predicting import Predictor, as_detections
    from ..engine.run_data import open_with_categories
    from ..evaluation.audit import audit_labels
    from ..visualization.audit_page import write_audit

    model = load_detector(*model_files(args.model), args.device)
    require_stds(model)
    data = open_with_categories(args.labels, model.categories, say, args.images)
    audit = audit_labels(data.labels, as_detections(data, Predictor(model).each_image(data)))
    write_audit(args.out, data, audit, args.top)
    say(f'Ranked {len(audit.pairs)} labels. Wrote audit.html and audit.csv to {args.out}.')
