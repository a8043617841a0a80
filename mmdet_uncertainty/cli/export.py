"""Write a dense detector as ONNX: any image size in; boxes, scores and σ before the vote out."""

import argparse
from pathlib import Path

from .common import add_model_arguments, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument('--out', type=Path, required=True, metavar='ONNX')


def run(args: argparse.Namespace) -> None:
    from ..engine.export import export_onnx
    from ..engine.loading import load_detector, model_files

    export_onnx(load_detector(*model_files(args.model), 'cpu'), args.out)
    say(f'Wrote {args.out}.')
