"""Score a results file against labels. Needs no model."""

import argparse
import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from .common import LEVEL, SCORE, add_labels_arguments, print_table, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_labels_arguments(parser, "COCO JSON, WIDER's ground_truth folder, or FDDB's folds' folder")
    add = parser.add_argument
    add(
        'results', type=Path, metavar='RESULTS', help='results JSON, or a text submission or folder'
    )
    add('--protocol', choices=('coco', 'wider', 'fddb'), default='coco')
    add('--json', action='store_true', help='print every figure as JSON')
    add('--report', type=Path, metavar='PAGE', help='coco: write a self-contained HTML report')
    add('--min-score', type=SCORE, default=0.3, help='coco: judge σ from this score (default: 0.3)')
    add('--levels', type=LEVEL, nargs='+', default=(0.5, 0.9, 0.95), help='coco: of edge coverage')
    add('--min-size', type=float, default=0, help='coco: score smaller labels as crowds, in px')
    add('--plot', type=Path, metavar='PNG', help='fddb: draw the two ROC curves')
    add('--submission', type=Path, metavar='DIR', help="wider, fddb: write the benchmark's format")


def _coco(args: argparse.Namespace) -> dict[str, Any]:
    from ..datasets.folder import find_image_dir
    from ..datasets.labels import read_labels
    from ..datasets.results import read_results
    from ..evaluation.summary import describe_matches, score_rows, summarise
    from ..visualization.report import write_report

    labels = read_labels(args.labels).ignoring_smaller_than(args.min_size)
    found = read_results(args.results, labels)
    if labels.dropped:
        say(f'Dropped boxes in {args.labels}: {labels.describe_dropped()}.')
    if strays := (found.image_of < 0).sum():
        say(f'Dropped {strays} detections on images that {args.labels} does not list.')
    summary = summarise(labels, found, args.min_score, args.levels)
    if args.report:
        image_dir = args.images or find_image_dir(args.labels, labels)
        if image_dir is None:
            say('The images are not beside the labels, so there are no galleries; give --images.')
        write_report(args.report, labels, found, summary, image_dir)
    if not args.json:
        columns = [name for name in summary if name.startswith('AP') and name != 'AP_by_iou']
        print_table(('', *columns), [('', *(summary[name] for name in columns))])
        if scores := summary.get('uncertainty'):
            print('\n' + describe_matches(scores))
            print_table(('', 'model (95% interval)', 'size only'), score_rows(scores))
    return summary


def _faces(args: argparse.Namespace) -> dict[str, Any]:
    from ..datasets.face_lists import read_face_results, read_fddb_folds
    from ..datasets.images import image_size
    from ..evaluation import fddb, wider
    from ..visualization.plots import save_roc

    if args.protocol == 'wider':
        truth, results = wider.read_ground_truth(args.labels), read_face_results(args.results, (5,))
        summary = wider.evaluate_wider(truth, results)
        if args.submission:
            wider.write_wider_submission(args.submission, wider.for_each_image(truth, results))
    else:
        folds, results = read_fddb_folds(args.labels), read_face_results(args.results, (5, 6))
        results = {name.removesuffix('.jpg'): rows for name, rows in results.items()}
        sizes = {n: image_size(args.images / f'{n}.jpg') for n in results} if args.images else None
        roc = fddb.evaluate_fddb(folds, results, sizes)
        summary = roc.summary()
        if args.plot:
            save_roc(args.plot, roc.false_positives, roc.curves())
        if args.submission:
            fddb.write_fddb_submission(args.submission, folds, results)
    if not args.json:
        print(*(f'{name}: {value:.5g}' for name, value in summary.items()), sep='\n')
    return summary


def run(args: argparse.Namespace) -> None:
    for option, protocols in dict(report='coco', plot='fddb', submission='wider or fddb').items():
        output = getattr(args, option)
        if output and args.protocol not in protocols:
            raise InputError(f'--{option} needs --protocol {protocols}.')
        if output and output.resolve() in (args.labels.resolve(), args.results.resolve()):
            raise InputError(f'--{option} would overwrite {output}. Choose another path.')
    summary = _coco(args) if args.protocol == 'coco' else _faces(args)
    if args.json:
        print(json.dumps(summary, indent=1))
