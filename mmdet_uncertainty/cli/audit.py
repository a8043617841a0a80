"""Find misplaced, missing, spurious and misnamed labels. Changes no label."""

import argparse

from .common import add_device, add_images, add_model_argument, exactly, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, 'LABELS', '; then the COCO, YOLO or Pascal VOC labels to check')
    parser.add_argument('--out', required=True, metavar='DIR', help='gets audit.html and four CSVs')
    parser.add_argument('--top', type=int, help='of each kind on the page (default: 60)')
    text = "train K models with RUN's config, so that none judges an image that it has seen"
    parser.add_argument('--folds', type=int, metavar='K', help=text)
    parser.add_argument('--iterations', type=int, help="--folds: steps (default: the config's)")
    parser.add_argument('--init', metavar='CHECKPOINT', help='--folds: the weights to start from')
    add_images(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.auditing import audit
    from ..progress import say
    from ..visualization.audit_page import TABLES, worth_a_look

    options, rest = model_options(args, at_least=1)
    result = audit(labels=exactly(1, rest, 'labels')[0], **options)
    for kind, rows in result.tables.items():
        count = worth_a_look(kind, rows)
        say(f'{kind.replace("_", " ").capitalize()}: {count} worth a look, in {TABLES[kind]}.')
    say(f'Wrote these and audit.html to {result.out}.')
