"""Train a detector with error bars and an edge head, calibrate it and evaluate it."""

import argparse

from .common import add_device, add_images, add_promise, options_of, print_table, say_promise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, start = parser.add_argument, 'RUN_OR_CHECKPOINT'
    text = 'a COCO, YOLO or Pascal VOC data set (default: generated images)'
    add('data', nargs='?', default=None, metavar='DATA', help=text)
    add('--work-dir', required=True, metavar='RUN', help='gets the model and the report')
    add('--config', help="a config file, or a shipped one's name (default: quickstart/gfl)")
    add('--retrofit', metavar=start, help='freeze this detector, and train only the edge head')
    add('--init', metavar=start, help='fine-tune these weights, also on other classes')
    add('--holdout', metavar='LABELS', help='unseen images to tune and calibrate on')
    add_images(parser)
    add('--iterations', type=int, help="training steps (default: the config's)")
    add('--batch-size', type=int, help="images in a step, for each process (default: the config's)")
    add(
        '--image-size',
        type=int,
        help="the longer side that the network sees (default: the config's)",
    )
    add('--lr', type=float, help="the peak learning rate (default: the config's)")
    add('--level', type=float, help='coverage to calibrate for (default: 0.9)')
    add_promise(parser)
    add('--no-calibrate', action='store_true', help='leave σ raw')
    add('--no-edge-head', action='store_true', help='take σ from KLLoss, and move no edge again')
    add('--soft-nms', action='store_true', help="in place of the config's suppression")
    add('--seed', type=int, help='(default: 0)')
    add_device(parser)
    add(
        '--overwrite', action='store_true', help='replace the run in RUN, once the new one is whole'
    )
    add('--cfg-options', nargs='+', metavar='KEY=VALUE', help='as in MMDetection')


def run(args: argparse.Namespace) -> None:
    from ..api.fitting import fit
    from ..evaluation.summary import describe_matches
    from ..progress import say

    result = fit(**options_of(args))
    if not (rows := result.comparison):
        return
    if result.edge_head:
        say(str(result.edge_head))
    if 'uncertainty' in result.metrics:
        say(describe_matches(result.metrics['uncertainty']))
    say_promise(result.calibration.promise if result.calibration else None)
    soft, plain = (rows.get(name, {}).get('AP') for name in ('soft-NMS', 'NMS'))
    if soft and plain and not list(rows)[-1].startswith('soft'):
        say(f'The detector keeps its own NMS. --soft-nms would change AP by {soft - plain:+.1f}.')
    say(f'Wrote config.py, model.pth, metrics.json and report.html to {args.work_dir}.')
    columns = ('AP', 'AP50', 'AP75')
    header = (f'on {result.metrics["images"]["val"]} val images', *columns)
    print_table(header, [(name, *(row[c] for c in columns)) for name, row in rows.items()])
