"""`predict` beside MMDetection's DetInferencer, each from a new process's start to its exit.

Both have the same run, images and cores, and neither draws unless it says so. A folder repeats the
run's val images. "Stock" is the same weights with no σ, no vote and no edge head.
"""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import common
import torch

from mmdet_uncertainty.config_tree import final_head_cfg, final_test_cfg
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.runs import plan
from mmdet_uncertainty.runs.config import read_config

THEIRS = """
import sys, torch
from mmdet.apis import DetInferencer
device = 'cuda' if torch.cuda.is_available() else 'cpu'
DetInferencer(*sys.argv[1:3], device=device, show_progress=False)(sys.argv[3])
"""
OURS = Path(sys.executable).with_name('mmdet-uncertainty')
PEERS, WAYS = ('inferencer', 'stock'), ('predict', 'fast', 'pictures')
DEVICE = 'cuda' if torch.cuda.is_available() else 'cpu'


def peak_megabytes(*command: object) -> float:
    """Runs it to its end."""
    child = subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(child.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss / 1024


def folder_of(run: Path, count: int, work: Path) -> Path:
    val, folder = open_labelled_images(run / 'labels/val.json'), work / f'images_{count}'
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for n in range(count):
        (folder / f'{n:06}.jpg').symlink_to(val.path(n % len(val.images)))
    return folder


def stock_config(run: Path, path: Path) -> Path:
    cfg = read_config(run / 'config.py')
    plan.take_off_edge_head(cfg.model)
    del final_head_cfg(cfg.model)['loss_bbox']
    final_test_cfg(cfg.model).nms = dict(type='nms', iou_threshold=0.5)
    cfg.dump(path)
    weights = torch.load(run / 'model.pth')
    del weights['state_dict']['calibration']
    torch.save(weights, path.with_suffix('.pth'))
    return path


def side_by_side(
    run: Path, count: int, work: Path, only: list[str] | None, rounds: int
) -> dict[str, float]:
    images, stock = folder_of(run, count, work), stock_config(run, work / 'stock.py')
    ours, theirs = (
        (OURS, 'predict', run, images, '--out', work / 'out'),
        (sys.executable, '-c', THEIRS),
    )
    commands = dict(
        inferencer=(*theirs, run / 'config.py', run / 'model.pth', images),
        predict=(*ours, '--no-pictures'),
        fast=(*ours, '--no-pictures', '--fast'),
        pictures=ours,
        stock=(*theirs, stock, stock.with_suffix('.pth'), images),
    )
    calls = {name: functools.partial(peak_megabytes, *commands[name]) for name in only or commands}
    return common.interleaved(calls, rounds)


def main() -> None:
    parser = common.parser(__doc__, data=False)
    parser.add_argument('run', type=Path, help='of `fit`')
    parser.add_argument('title', help='of its rows; other rows stay')
    parser.add_argument('counts', type=int, nargs='*', help='of images')
    parser.add_argument('--only', nargs='+', help='these commands')
    parser.add_argument('--rounds', type=int, default=1, help='report the median of so many')
    parser.add_argument('--memory', action='store_true', help='measure just that')
    args, name = parser.parse_args(), f'predict-speed-{DEVICE}'
    work, ours = args.work_dir / 'timed', (OURS, 'predict', args.run)
    out = '--out', work / 'out'
    peak_megabytes(*ours, folder_of(args.run, 2, work), *out)  # numba compiles on first use
    if args.memory:
        peaks = {n: peak_megabytes(*ours, folder_of(args.run, n, work), *out) for n in args.counts}
        header = [args.title, *(f'{count:,} images' for count in peaks)]
        return common.publish(
            'predict-memory', peaks, header, [['peak, MB', *map(round, peaks.values())]]
        )

    new = {
        f'{args.title}, {n:,}': side_by_side(args.run, n, work, args.only, args.rounds)
        for n in args.counts
    }
    figures = common.stored(name) | new
    figures = dict(sorted(figures.items(), key=lambda row: (row[0].split(',')[0], len(row[0]))))

    def seconds_of(row: dict[str, float], key: str) -> str:
        return f'{row[key]:.1f}' if key in row else ''

    def with_gains(row: dict[str, float], key: str) -> str:
        if key not in row:
            return ''
        gains = (f'{row[peer] / row[key]:.2f}×' if peer in row else '–' for peer in PEERS)
        return f'{row[key]:.1f} ({", ".join(gains)})'

    rows = [
        (title, *(seconds_of(row, key) for key in PEERS), *(with_gains(row, key) for key in WAYS))
        for title, row in figures.items()
    ]
    header = '`DetInferencer`, s', 'stock, s', '`predict`', '`--fast`', '`predict`, drawing too'
    common.publish(name, figures, ('run, images', *header), rows)


if __name__ == '__main__':
    main()
