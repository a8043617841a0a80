"""Write one ONNX file: an image of any size in, and final boxes with error bars out."""

import argparse

from .common import add_device, add_model_argument, exactly, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument('--out', required=True, metavar='ONNX')
    text = "of the error bars (default: the calibration's own)"
    parser.add_argument('--level', type=float, help=text)
    text = 'stop before the vote, for a runtime that cannot run a loop'
    parser.add_argument('--candidates', action='store_true', help=text)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.exporting import export
    from ..progress import say

    options, rest = model_options(args)
    exactly(0, rest, 'only options')
    say(f'Wrote {export(**options).path}.')
