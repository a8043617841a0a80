"""Notes and progress. They go to stderr, so that stdout holds only results."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar('Item')
_LINE_EVERY = 15  # seconds


def say(message: str) -> None:
    """Under ``torchrun``, only the first process speaks."""
    if os.environ.get('RANK', '0') == '0':
        print(message, file=sys.stderr, flush=True)


def percent(share: float) -> str:
    """
    >>> percent(0.9), percent(0.996), percent(0.9999)
    ('90%', '99.6%', '99.99%')
    """
    return f'{100 * share:.10g}%'


@contextmanager
def progress_of(title: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
    """Yields a function to call after each step, with a remark. A log gets lines, not a bar."""
    console = Console(stderr=True)
    live = console.is_terminal and os.environ.get('RANK', '0') == '0'
    columns = *progress.Progress.get_default_columns(), progress.TextColumn('{task.fields[remark]}')
    with progress.Progress(*columns, console=console, transient=True, disable=not live) as bar:
        task = bar.add_task(title, total=total, completed=done, remark='')
        state, told = bar.tasks[0], time.monotonic()

        def advance(remark: str) -> None:
            nonlocal told
            bar.update(task, advance=1, remark=remark)
            if not live and time.monotonic() - told >= _LINE_EVERY:
                told, (minutes, seconds) = time.monotonic(), divmod(state.time_remaining or 0, 60)
                left = f'{minutes:.0f}:{seconds:02.0f} left'
                say(f'{title}: {state.completed:.0f}/{total}, {left}  {remark}'.strip())

        yield advance


def track(items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    with progress_of(title, total) as advance:
        for item in items:
            yield item
            advance('')
