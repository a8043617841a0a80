"""Arguments and output that several subcommands share.

An option that is left out is not passed on, so each default stands once, in ``api``.
"""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..files import Record


def options_of(args: argparse.Namespace) -> Record:
    return {name: value for name, value in vars(args).items() if name not in ('command', 'json')}


def add_model_argument(parser: argparse.ArgumentParser, then: str = '', text: str = '') -> None:
    """One list: argparse cannot tell where RUN's one or two paths end and the next ones start."""
    parser.usage = f'%(prog)s (RUN | CONFIG CHECKPOINT) {then} [options]'
    about = f'the --work-dir of `fit`, or a config and a checkpoint (a file or a URL){text}'
    parser.add_argument('paths', nargs='+', metavar='RUN', help=about)


def model_options(args: argparse.Namespace, at_least: int = 0) -> tuple[Record, list[str]]:
    """The options, with ``run`` and ``checkpoint``, and the paths that follow those."""
    options = options_of(args)
    run, *rest = options.pop('paths')
    if not Path(run).is_dir() and len(rest) > at_least:
        options['checkpoint'] = rest.pop(0)
    return options | dict(run=run), rest


def exactly(count: int, paths: list[str], wanted: str) -> list[str]:
    if len(paths) != count:
        raise InputError(f'Give a run, or a config and a checkpoint, and then {wanted}.')
    return paths


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('--device', help='cpu, cuda, cuda:1, ... (default: a GPU if there is one)')


def add_images(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        '--images', metavar='DIR', help='where the images are, if labels do not say'
    )


def add_promise(parser: argparse.ArgumentParser) -> None:
    text = "promise that this share of an image's objects lie inside a cover, on average"
    parser.add_argument('--recall', type=float, help=text)
    parser.add_argument('--min-size', type=float, help='of the objects that --recall counts, in px')


def say_promise(promise: Mapping[str, Any] | None) -> None:
    from ..progress import percent, say

    if promise:
        say(
            f"On average, {percent(promise['recall'])} of an image's objects lie inside a cover: a "
            f'detection that scores {promise["score_thr"]} or more, grown by '
            f'{promise["margin"]:.2f} σ. On the {promise["images"]} images that showed it, that '
            f'made {promise["covers_per_object"]:.2f} covers for each object, and the median cover '
            f"had {promise['median_growth']:.2f} times its box's area."
        )


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box, console, table

    def text(cell: object) -> str:
        return '-' if cell is None else f'{cell:.1f}' if isinstance(cell, float) else str(cell)

    columns = (
        table.Column(name, justify='right' if n else 'left') for n, name in enumerate(header)
    )
    content = table.Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        content.add_row(*map(text, row))
    screen = console.Console(markup=False, highlight=False)
    screen.width = screen.width if screen.is_terminal else 200
    screen.print(content)
