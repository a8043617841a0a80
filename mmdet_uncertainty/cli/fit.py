"""Train a detector with error bars, tune its vote, calibrate it and evaluate it."""

import argparse
from pathlib import Path

from ..errors import InputError
from .common import LEVEL, bounded, print_table, say

_DEFAULT_PASSES = 12


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(builds_model=True)
    add = parser.add_argument
    add(
        'data',
        nargs='?',
        type=Path,
        metavar='DATA',
        help='a COCO-format folder (default: generated)',
    )
    add('--work-dir', type=Path, required=True, metavar='RUN', help='gets the model and the report')
    add('--config', help="a config file, or a shipped one's name (default: quickstart/gfl)")
    add('--retrofit', type=Path, metavar='CHECKPOINT', help='freeze this detector; learn only σ')
    add('--holdout', type=Path, metavar='LABELS', help='unseen images to tune and calibrate on')
    add('--iterations', type=bounded(int, 1, 10**9), help="training steps (default: the config's)")
    add('--level', type=LEVEL, default=0.9, help='coverage to calibrate for (default: 0.9)')
    add('--no-calibrate', action='store_true', help='leave σ raw')
    add('--seed', type=bounded(int, 0, 2**32 - 1), default=0, help='(default: 0)')
    add('--overwrite', action='store_true', help='replace the run that is in RUN')
    add('--cfg-options', nargs='+', default=(), metavar='KEY=VALUE', help='as in MMDetection')


def run(args: argparse.Namespace) -> None:
    from ..datasets.generated import generate_folder
    from ..engine import fitting, run_config
    from ..engine.loading import class_names, read_checkpoint, read_config
    from ..engine.run_data import prepare_data
    from ..evaluation.summary import describe_matches

    folder = args.work_dir.resolve()
    if not args.overwrite:
        fitting.refuse_used_folder(folder)
    if args.retrofit and not (args.config and args.data):
        raise InputError("--retrofit needs DATA, and the checkpoint's own --config.")
    if args.retrofit and args.retrofit.resolve().parent == folder:
        raise InputError(
            f'{args.retrofit} is in --work-dir, and could be overwritten. Use another.'
        )
    cfg = read_config(
        args.config or ('quickstart/gfl' if args.data else 'quickstart/demo'), args.cfg_options
    )
    classes = class_names(cfg, read_checkpoint(args.retrofit)) if args.retrofit else None
    if not args.data:
        say('Generating images whose true uncertainty is known.')
        generate_folder(folder / 'generated')
    data = prepare_data(args.data or folder / 'generated', args.holdout, classes, say)
    sizes = ', '.join(f'{name} {len(part.labels.images)}' for name, part in vars(data).items())
    say(f'Classes: {len(data.train.labels.categories)}. Images: {sizes}.')

    run_config.swap_in_kl_loss(cfg.model, retrofit=bool(args.retrofit))
    run_config.use_data(cfg, data.train, data.val, folder / 'labels')
    if args.retrofit:
        run_config.use_retrofit_schedule(cfg, args.retrofit)
    if args.iterations:
        run_config.set_iterations(cfg, args.iterations)
    elif args.data and not args.config:  # the quick start's schedule is for a few hundred images
        passes = _DEFAULT_PASSES * len(data.train.labels.images) // cfg.train_dataloader.batch_size
        run_config.set_iterations(cfg, max(passes, cfg.train_cfg.max_iters))
    cfg.randomness = dict(cfg.get('randomness') or {}, seed=args.seed)

    level = None if args.no_calibrate else args.level
    metrics = fitting.fit(cfg, data, folder, say, args.retrofit, level, args.overwrite)
    if 'uncertainty' in metrics:
        say(describe_matches(metrics['uncertainty']))
    say(f'Wrote config.py, model.pth, metrics.json and report.html to {args.work_dir}.')
    columns = ('AP', 'AP50', 'AP75')
    rows = metrics.get('comparison', {'no NMS': metrics}).items()
    print_table(('', *columns), [(name, *(row[c] for c in columns)) for name, row in rows])
