"""Score a results file against labels. Needs no model."""

import argparse
import json

from .common import add_images, options_of, print_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "COCO, YOLO or Pascal VOC labels, WIDER's ground_truth folder, or FDDB's folds' folder"
    add('labels', metavar='LABELS', help=text)
    add('results', metavar='RESULTS', help='results JSON, or a text submission or folder')
    add('--protocol', choices=('coco', 'wider', 'fddb'), help='(default: coco)')
    add('--json', action='store_true', help='print every figure as JSON')
    add_images(parser)
    add('--report', metavar='PAGE', help='coco: write a self-contained HTML report')
    add('--min-score', type=float, help='coco: judge σ from this score (default: 0.3)')
    add('--levels', type=float, nargs='+', help='coco: of edge coverage (default: 0.5 0.9 0.95)')
    add('--min-size', type=float, help='coco: score smaller labels as crowds, in px')
    add('--plot', metavar='PNG', help='fddb: draw the two ROC curves')
    add('--submission', metavar='DIR', help="wider, fddb: write the benchmark's format")


def run(args: argparse.Namespace) -> None:
    from ..api.evaluating import evaluate
    from ..evaluation.controls import CONTROLS
    from ..evaluation.summary import chance_rows, describe_matches, score_rows
    from ..evaluation.verdict import judge

    result = evaluate(**options_of(args))
    figures = result.figures
    if 'json' in args:
        print(json.dumps(figures, indent=1))
    elif result.protocol != 'coco':
        print(*(f'{name}: {value:.5g}' for name, value in figures.items()), sep='\n')
    else:
        columns = [name for name in figures if name.startswith('AP') and name != 'AP_by_iou']
        rows = dict(boxes=figures) | ({'masks': figures['masks']} if 'masks' in figures else {})
        print_table(('', *columns), [(name, *map(row.get, columns)) for name, row in rows.items()])
        if scores := result.uncertainty:
            print('\n' + describe_matches(scores))
            header = '', 'model (95% interval)', *CONTROLS.values()
            print_table(header, [(title, *cells) for title, _, *cells in score_rows(scores)])
        if chances := chance_rows(figures['chances']):
            print()
            print_table(('', 'probability', 'score'), [(row[0], *row[2:]) for row in chances])
        print('', *(f'{each.topic}. {each.text}' for each in judge(figures).findings), sep='\n')
