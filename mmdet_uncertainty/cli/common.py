"""Arguments and output that several subcommands share."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any


def say(message: str) -> None:
    """Progress and notes go to stderr, so that stdout holds only results."""
    print(message, file=sys.stderr, flush=True)


def quiet_mmdet() -> None:
    """Load MMDetection and our additions to it, with only its errors on the screen."""
    from mmengine.logging import MMLogger

    from .. import public  # noqa: F401

    MMLogger.get_current_instance().setLevel('ERROR')


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(builds_model=True)
    text = 'the --work-dir of `fit`, or a config and a checkpoint'
    parser.add_argument('model', nargs='+', type=Path, metavar='RUN', help=text)
    parser.add_argument('--device', help='cpu, cuda, cuda:1, ... (default: a GPU if there is one)')


def add_labels_arguments(parser: argparse.ArgumentParser, text: str) -> None:
    parser.add_argument('labels', type=Path, metavar='LABELS', help=text)
    parser.add_argument(
        '--images', type=Path, help="their images' folder, if it is not beside them"
    )


def bounded(kind: Callable[[str], Any], low: float, high: float) -> Callable[[str], Any]:
    """An argument type: a number from ``low`` to ``high``."""

    def number(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f'{text} is not from {low} to {high}')
        return kind(text)

    return number


LEVEL, SCORE = bounded(float, 0.01, 0.9999), bounded(float, 0, 1)


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    def text(cell: Any) -> str:
        return '-' if cell is None else f'{cell:.1f}' if isinstance(cell, float) else str(cell)

    lines = [[text(cell) for cell in line] for line in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for first, *rest in lines:
        print(first.ljust(widths[0]), *map(str.rjust, rest, widths[1:]), sep='   ')
