"""Detect in images, folders or videos; write results.json and pictures with error bars."""

import argparse

from .common import add_device, add_images, add_model_argument, model_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(
        parser, 'IMAGES...', '; then images, videos, folders, or labels that list images'
    )
    add = parser.add_argument
    add('--out', required=True, metavar='DIR')
    add('--level', type=float, help="of the error bars (default: the calibration's own)")
    add('--score-thr', type=float, help='for the pictures only (default: 0.3, or having a cover)')
    add('--no-pictures', action='store_true', help='write results.json alone')
    add('--confidence', action='store_true', help="also draw UnitBox's confidence map and ellipses")
    add('--fast', action='store_true', help='use bfloat16 where the hardware has it')
    add_images(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.predicting import predict
    from ..progress import say

    options, inputs = model_options(args, at_least=1)
    result = predict(inputs=inputs, **options)
    say(f'Wrote {result.detections} detections in {result.images} images to {args.out}.')
