"""Write a dense detector as ONNX: any image size in; boxes, scores and σ before the vote out."""

import argparse

from .common import add_device, add_model_argument, exactly, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument('--out', required=True, metavar='ONNX')
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.exporting import export
    from ..progress import say

    options, rest = model_options(args)
    exactly(0, rest, 'only options')
    say(f'Wrote {export(**options).path}.')
