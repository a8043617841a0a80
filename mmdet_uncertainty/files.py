"""Reading and writing files, with errors that name them."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from .errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]
Record: TypeAlias = dict[str, Any]
"""An object in a JSON file."""
MAX_FILE_BYTES = 4 * 2**30


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f'There is no file {path}. Check the path.')
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f'{path} is past the limit of 4 GiB. Split it.')
    return path.read_bytes()


def read_json(path: Path) -> object:
    content = read_bytes(path)
    try:
        return json.loads(content.rstrip(b'\x1a'))  # Windows' `copy` ends a file with Ctrl-Z
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path} is not valid JSON: {error}. Export it again, as UTF-8.') from None


def read_text(path: Path) -> str:
    try:
        text = read_bytes(path).decode('utf-8-sig')
    except UnicodeDecodeError:
        text = '\0'
    if '\0' in text:  # as in UTF-16 with no byte order mark
        raise InputError(f'{path} is not UTF-8 text. Save it as UTF-8.')
    return text.rstrip('\x1a')


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    # Joining files on Windows leaves their Ctrl-Z and byte order marks between the lines.
    lines = (line.strip(' \t\x1a\ufeff\xa0') for line in read_text(path).splitlines())
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def list_files(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Those anywhere under a folder, through links too. Hidden ones are passed over."""
    paths, visited = [], set()
    for root, folders, names in os.walk(folder, followlinks=True):
        visited.add(os.path.realpath(root))
        inside = (name for name in folders if not name.startswith(('.', '__MACOSX')))
        folders[:] = sorted(n for n in inside if os.path.realpath(f'{root}/{n}') not in visited)
        paths += [Path(root, n) for n in names if n[0] != '.' and n.lower().endswith(suffixes)]
    return sorted(paths)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write to. Only a whole file ever gets the name ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f'.partial-{path.name}')
    try:
        yield partial
        with partial.open('rb+') as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding='utf-8', newline='')


def write_json(path: Path, content: object, indent: int | None = None) -> None:
    write_text(path, json.dumps(content, indent=indent) + '\n')
