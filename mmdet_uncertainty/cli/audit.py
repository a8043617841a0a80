"""Rank a data set's labels by how far they lie from the model's boxes. Changes no label."""

import argparse

from .common import add_device, add_images, add_model_argument, exactly, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, 'LABELS', '; then the COCO, YOLO or Pascal VOC labels to check')
    parser.add_argument('--out', required=True, metavar='DIR', help='gets audit.html and audit.csv')
    parser.add_argument('--top', type=int, help='labels on the page (default: 60)')
    add_images(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.auditing import audit
    from ..progress import say

    options, rest = model_options(args, at_least=1)
    result = audit(labels=exactly(1, rest, 'labels')[0], **options)
    say(f'Ranked {len(result.ranked)} labels. Wrote audit.html and audit.csv to {result.out}.')
