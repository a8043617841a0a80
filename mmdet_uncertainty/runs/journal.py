"""What a ``predict`` has done so far, on disk, so that it needs little memory and can resume.

Each process appends lines of a checksum, a key and some text. A key is a digest of all that the
text depends on, so an entry that is out of date is simply never asked for.
"""

import contextlib
import hashlib
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import filelock

from ..errors import InputError

FOLDER = '.predicting'
_KEY = 24  # hexadecimal digits, after 8 of the checksum


def key_of(*parts: object) -> bytes:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:_KEY].encode()


class Journal:
    def __init__(self, files: list[BinaryIO]) -> None:
        """It reads all ``files``, and writes to the first."""
        self._files, self._places = files, dict[bytes, int]()
        for number, file in enumerate(files):
            file.seek(start := 0)
            for line in file:
                if line[:8] == b'%08x' % zlib.crc32(line[8:]):  # a kill can leave half a line
                    self._places[line[8 : 8 + _KEY]] = start * len(files) + number
                start += len(line)
        files[0].write(b'\n')

    def __contains__(self, key: bytes) -> bool:
        return key in self._places

    def get(self, key: bytes) -> str:
        if key not in self._places:
            return ''
        start, number = divmod(self._places[key], len(self._files))
        self._files[number].seek(start + 8 + _KEY)
        return self._files[number].readline()[:-1].decode()

    def __setitem__(self, key: bytes, text: str) -> None:
        own, line = self._files[0], key + text.encode() + b'\n'
        self._places[key] = own.seek(0, 2) * len(self._files)
        own.write(b'%08x' % zlib.crc32(line) + line)
        own.flush()


@contextlib.contextmanager
def open_journal(out: Path, identity: str, rank: int) -> Iterator[Journal]:
    """One of another ``identity`` is dropped, since its pictures are about to be drawn over."""
    own = out / FOLDER / f'{identity}-{rank}.log'
    own.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(own.with_name(f'{rank}.lock'), timeout=0))
        except filelock.Timeout:
            raise InputError(
                f'Another `predict` is writing to {out}. Wait for it, or use another --out.'
            ) from None
        files = [stack.enter_context(own.open('a+b'))]
        for other in set(own.parent.glob('*.log')) - {own}:
            if other.name.startswith(identity):
                files.append(stack.enter_context(other.open('rb')))  # type: ignore[arg-type]
            else:
                other.unlink(missing_ok=True)
        yield Journal(files)  # type: ignore[arg-type]
