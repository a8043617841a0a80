"""The folder of a run. A new model grows in a subfolder, and takes the old one's place when whole.

``unfinished/`` becomes ``finished/`` in one rename, and its files then move up one by one. Readers
look in ``finished/`` first, so a kill at any moment leaves the old model or the new one.
"""

import contextlib
import dataclasses
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import InputError
from ..files import PathLike

CONFIG, MODEL, METRICS = 'config.py', 'model.pth', 'metrics.json'
RESULTS, REPORT, LABELS = 'val_results.json', 'report.html', 'labels'
_UNFINISHED, _FINISHED, _LOCK = 'unfinished', 'finished', '.lock'


@dataclasses.dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def unfinished(self) -> Path:
        return self.path / _UNFINISHED

    def file(self, name: str) -> Path:
        """Where to read one of the run's files."""
        newer = self.path / _FINISHED / name
        return newer if newer.exists() else self.path / name

    def refuse_if_used(self) -> None:
        """``fit`` writes these names, so they must not be someone's finished work."""
        for name in (METRICS, MODEL, CONFIG, RESULTS, REPORT, LABELS, 'generated'):
            if self.file(name).exists():
                raise InputError(
                    f'{self.path} already holds {name}. Choose another --work-dir, or add '
                    '--overwrite.'
                )

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other writers out. The lock goes with its process, so a kill leaves none behind."""
        is_new, lock = not self.path.exists(), filelock.FileLock(self.path / _LOCK, timeout=0)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(
                f'Another command is writing to {self.path}. Wait for it, or use another folder.'
            ) from None
        try:
            self._move_up()
            yield
        finally:
            if is_new and os.listdir(self.path) == [_LOCK]:
                shutil.rmtree(self.path, ignore_errors=True)
            lock.release()

    def commit(self, folder: Path) -> None:
        """Put the files of ``folder``, which lies in the run's, in the place of the run's own."""
        folder.rename(self.path / _FINISHED)
        self._move_up()

    def _move_up(self) -> None:
        finished = self.path / _FINISHED
        # The metrics go last: their presence says that the run is whole.
        for file in sorted(finished.rglob('*'), key=lambda path: path.name == METRICS):
            if file.is_file():
                target = self.path / file.relative_to(finished)
                target.parent.mkdir(parents=True, exist_ok=True)
                file.replace(target)
        shutil.rmtree(finished, ignore_errors=True)


def model_files(run: PathLike, checkpoint: PathLike | None = None) -> tuple[Path, PathLike]:
    """The config and the checkpoint of a run, or else the two as they are given."""
    if checkpoint is not None:
        return Path(run), checkpoint
    folder = RunFolder(Path(run))
    if folder.file(CONFIG).is_file() and folder.file(MODEL).is_file():
        return folder.file(CONFIG), folder.file(MODEL)
    if folder.unfinished.is_dir():
        raise InputError(f'{run} is unfinished. Run the same `fit` again; it resumes.')
    raise InputError(
        f'{run} is not a run. Give the --work-dir of `fit`, or a config and a checkpoint.'
    )
