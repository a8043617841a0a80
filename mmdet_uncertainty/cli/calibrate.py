"""Turn a model's raw σ into error bars, from labelled images that it has never seen."""

import argparse
from pathlib import Path

from ..errors import InputError
from .common import LEVEL, SCORE, add_model_arguments, say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    # One list: argparse cannot tell where RUN's one or two paths end and an optional LABELS starts.
    parser.usage = '%(prog)s (RUN | CONFIG CHECKPOINT) (LABELS | --remove) [options]'
    add('--images', type=Path, help="the labels' image folder, if it is not beside them")
    add('--level', type=LEVEL, default=0.9, help='share of boxes to cover (default: 0.9)')
    add('--min-score', type=SCORE, default=0.3, help='of the detections to cover (default: 0.3)')
    add('--out', type=Path, metavar='CHECKPOINT', help="(default: RUN's own model.pth)")
    add('--remove', action='store_true', help='go back to raw σ')


def run(args: argparse.Namespace) -> None:
    from ..engine.calibrating import calibrate
    from ..engine.loading import load_detector, model_files, read_checkpoint, write_checkpoint
    from ..engine.run_data import open_with_categories
    from ..models.variance import CALIBRATION_KEY

    paths = args.model if args.remove else args.model[:-1]
    if not paths:
        raise InputError('calibrate needs a run and a COCO label file.')
    config, source = model_files(paths)
    if len(paths) == 2 and (args.out is None or args.out.resolve() == source.resolve()):
        raise InputError(f'Give --out, a new file for the result. {source} stays as it is.')
    checkpoint = read_checkpoint(source)
    checkpoint['state_dict'].pop(CALIBRATION_KEY, None)
    if not args.remove:
        model = load_detector(config, source, args.device, calibrated=False)
        data = open_with_categories(args.model[-1], model.categories, say, args.images)
        fitted = calibrate(model, checkpoint['state_dict'], data, args.level, args.min_score)
        say(f'Calibrated for {fitted.level:.4g} coverage on {fitted.matches} matched detections.')
    write_checkpoint(args.out or source, checkpoint)
    say(f'Wrote {args.out or source}.')
