"""One process's share of a ``predict``: from files to lines in the journal, and pictures."""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..datasets.images import viewable
from ..datasets.results import to_arrays, to_records
from ..datasets.video import frame_count, is_video, read_frames, video_writer
from ..engine.inference import Frame, Inference
from ..errors import InputError
from ..evaluation.matching import MIN_SCORE
from ..files import Record
from ..overlap import overlapped
from ..progress import progress_of, say
from ..runs import journal
from ..visualization.bands import draw_confidence, draw_detections
from ..visualization.pictures import COMMENT, FOLDERS, save_picture
from .inputs import Inputs


class _Entry(NamedTuple):
    """What belongs to a frame besides its pixels."""

    file: int
    key: bytes
    when: Record
    """``frame`` and ``time``, in a video."""
    text: str | None = None
    """Its line in the journal, if it has one already."""
    pixels: np.ndarray | None = None


@dataclasses.dataclass
class Job:
    """An image's line in the journal is its records, with tabs between them.

    They lack the image's id and name, so that they still serve when other files come and go. A
    video has a line for each frame, and once it is whole, one with their number.
    """

    inputs: Inputs
    inference: Inference
    categories: Sequence[Record]
    folders: list[Path]
    score_thr: float | None
    done: journal.Journal
    faults: dict[int, str] = dataclasses.field(default_factory=dict)

    def path(self, index: int) -> Path:
        return self.inputs.root / self.inputs.names[index]

    def key(self, index: int) -> bytes:
        """It changes with the file, even if that is replaced by an older one of the same size."""
        stamp = None
        with contextlib.suppress(OSError):
            state = self.path(index).stat()
            stamp = state.st_size, state.st_mtime_ns, state.st_ctime_ns
        return journal.key_of(str(self.path(index)), stamp, str(self.inputs.picture(index)))

    def is_done(self, index: int) -> bool:
        pictures = self.inputs.pictures(index, self.folders)
        return self.key(index) in self.done and all(map(Path.exists, pictures))

    def _finish(self, frame: Frame) -> tuple[Frame, str, list[np.ndarray]]:
        """Its line, and for a video its pictures. An image's pictures are saved."""
        entry, classes = frame.about, self.inference.model.dataset_meta['classes']
        if frame.fault:
            return frame, '', []
        if frame.sample is None:
            records = [json.loads(record) for record in entry.text.split('\t') if record]
            text, pred = entry.text, to_arrays(records, classes)
        else:
            pred = frame.sample.pred_instances.cpu().to_dict()
            records = to_records(pred, self.categories, **entry.when)
            text = '\t'.join(map(json.dumps, records))
        pictures = []
        for folder in self.folders:
            pixels = entry.pixels if frame.pixels is None else frame.pixels
            rgb = cv2.cvtColor(viewable(pixels), cv2.COLOR_BGR2RGB)
            if folder.name == FOLDERS[0]:
                pictures.append(draw_detections(rgb, pred, classes, self.score_thr))
            else:
                least = MIN_SCORE if self.score_thr is None else self.score_thr
                pictures.append(draw_confidence(rgb, frame.sample, least))
            if not entry.when:
                save_picture(pictures.pop(), folder / self.inputs.picture(entry.file))
        return frame, text, pictures

    def _run(
        self, frames: Iterator[Frame], advance: Callable[[str], None]
    ) -> Iterator[tuple[_Entry, list[np.ndarray]]]:
        for frame, text, pictures in overlapped(self._finish, self.inference.stream(frames), 2):
            if frame.fault:
                self.faults[frame.about.file] = str(frame.fault)
            elif frame.sample is not None:
                self.done[frame.about.key] = text
            advance('')
            yield frame.about, pictures

    def _images(self, indices: Sequence[int], advance: Callable[[str], None]) -> None:
        frames = (Frame(self.path(n), _Entry(n, self.key(n), {})) for n in indices)
        for _ in self._run(frames, advance):
            pass

    def _frames_of(self, index: int, video_key: bytes) -> Iterator[Frame]:
        """Those that are done are only drawn again, but for a confidence map, which is not kept."""
        redrawable = all(folder.name == FOLDERS[0] for folder in self.folders)
        try:
            for frame in read_frames(self.path(index)):
                key = journal.key_of(video_key, frame.number)
                entry = _Entry(index, key, dict(frame=frame.number, time=frame.time))
                if redrawable and key in self.done:
                    yield Frame(None, entry._replace(text=self.done.get(key), pixels=frame.pixels))
                else:
                    yield Frame(frame.pixels, entry)
        except InputError as error:
            self.faults[index] = str(error)

    def _video(self, index: int, advance: Callable[[str], None]) -> None:
        key, writers = self.key(index), list[Callable[[np.ndarray, float], None]]()
        with contextlib.ExitStack() as stack:
            for entry, pictures in self._run(self._frames_of(index, key), advance):
                paths = () if writers else self.inputs.pictures(index, self.folders)
                writers += [stack.enter_context(video_writer(path, COMMENT)) for path in paths]
                for write, picture in zip(writers, pictures):
                    write(picture, entry.when['time'])
        if index not in self.faults:
            self.done[key] = ''

    def run(self, own: range) -> None:
        """Do those of these files that are not done yet."""
        todo = [index for index in own if not self.is_done(index)]
        if len(todo) < len(own):
            say(f'Going on: {len(own) - len(todo)} of {len(own)} files are done.')
        videos = {n: frame_count(self.path(n)) for n in todo if is_video(self.path(n))}
        with progress_of('Predicting', len(todo) - len(videos) + sum(videos.values())) as advance:
            self._images([index for index in todo if index not in videos], advance)
            for index in videos:
                self._video(index, advance)

    def lines(self, index: int) -> Iterator[str]:
        """One for an image, also a broken one, and one for each frame of a video."""
        if (key := self.key(index)) not in self.done:
            changed = f'{self.path(index)} changed while `predict` ran. Repeat the command.'
            self.faults.setdefault(index, changed)
        if not is_video(self.path(index)):
            return iter([self.done.get(key)])
        keys = (journal.key_of(key, number) for number in itertools.count())
        return map(self.done.get, itertools.takewhile(self.done.__contains__, keys))
