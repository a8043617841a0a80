"""Turn a model's raw σ into error bars, from labelled images that it has never seen."""

import argparse

from .common import (
    add_device,
    add_images,
    add_model_argument,
    add_promise,
    exactly,
    model_options,
    say_promise,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser, '(LABELS | --remove)', '; then COCO, YOLO or Pascal VOC labels')
    add = parser.add_argument
    add('--level', type=float, help='share of boxes to cover (default: 0.9)')
    add('--min-score', type=float, help='of the detections to cover (default: 0.3)')
    add_promise(parser)
    add('--out', metavar='CHECKPOINT', help="(default: RUN's own model.pth)")
    add('--remove', action='store_true', help='go back to raw σ')
    add_images(parser)
    add_device(parser)


def run(args: argparse.Namespace) -> None:
    from ..api.calibrating import calibrate
    from ..progress import percent, say

    count = 'remove' not in args
    options, rest = model_options(args, at_least=count)
    result = calibrate(
        labels=next(iter(exactly(count, rest, 'labels or --remove')), None), **options
    )
    if fitted := result.calibration:
        say(f'Calibrated for {percent(fitted.level)} on {fitted.matches} matched detections.')
        say_promise(fitted.promise)
    say(f'Wrote {result.checkpoint}.')
