"""Write a dense detector as ONNX: any image size in; boxes, scores and σ before the vote out."""

import argparse
from pathlib import Path

from ..errors import InputError
from .common import add_model_arguments, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument('--out', type=Path, required=True, metavar='ONNX')


def run(args: argparse.Namespace) -> None:
    from ..engine.export import export_onnx
    from ..engine.loading import load_detector, model_files

    if args.out.suffix != '.onnx':
        raise InputError(f'--out is {args.out}; give a name that ends in .onnx.')
    export_onnx(load_detector(*model_files(args.model), 'cpu'), args.out, say)
    say(f'Wrote {args.out}.')
