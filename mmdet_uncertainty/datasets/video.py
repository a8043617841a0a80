"""Reads a video as a player shows it, and writes one that any player shows."""

import contextlib
import dataclasses
import struct
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..errors import InputError
from ..files import replacing
from .images import MAX_PIXELS

SUFFIXES = (
    '.3gp', '.avi', '.flv', '.m4v', '.mkv', '.mov', '.mp4', '.mpeg', '.mpg', '.mts', '.ts', '.webm',
    '.wmv',
)  # fmt: skip
# A playlist under a video's name would make FFmpeg open other files, or the network.
_OPTIONS = dict(format_whitelist='asf,avi,flv,matroska,mov,mpeg,mpegts', protocol_whitelist='file')
_TICK = Fraction(1, 90_000)


@dataclasses.dataclass(frozen=True)
class VideoFrame:
    number: int
    """From 0."""
    time: float
    """Seconds since the first frame."""
    pixels: np.ndarray
    """``(H, W, 3)`` BGR."""


def is_video(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not path.is_dir()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The container, which has a video stream."""
    import av

    if not path.is_file():
        raise InputError(f'There is no video {path}. Check the path.')
    try:
        with av.open(str(path.absolute()), options=_OPTIONS) as container:
            if not container.streams.video:
                raise InputError(f'{path} holds no video. Replace or remove it.')
            yield container
    except av.FFmpegError as error:
        raise InputError(
            f'{path} is damaged, or of a kind that FFmpeg cannot read ({error.strerror}). Replace '
            'it, or convert it to MP4.'
        ) from None


def frame_count(path: Path) -> int:
    """As the header says, for a progress bar. 1 for a file that cannot be read."""
    with contextlib.suppress(InputError), _opened(path) as container:
        stream = container.streams.video[0]
        by_length = (container.duration or 0) / 1e6 * (stream.average_rate or 0)
        return stream.frames or max(round(by_length), 1)
    return 1


def comment_of(path: Path) -> str | None:
    with contextlib.suppress(InputError), _opened(path) as container:
        return container.metadata.get('comment')
    return None


def _as_displayed(frame: Any, aspect: Fraction | int) -> np.ndarray:
    """With square pixels, and turned or mirrored as its display matrix says."""
    pixels = frame.to_ndarray(format='bgr24', width=round(frame.width * aspect))
    if (matrix := frame.side_data.get('DISPLAYMATRIX')) is not None:
        a, b, _, c, d = struct.unpack_from('=5i', bytes(matrix))
        if abs(b) > abs(a):
            pixels, a, d = pixels.transpose(1, 0, 2), c, b
        pixels = pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(pixels)


def read_frames(path: Path) -> Iterator[VideoFrame]:
    """Raises ``InputError`` where the file is damaged, after the frames before that place."""
    with _opened(path) as container:
        stream, start, number, packets = container.streams.video[0], None, 0, 0
        if not (codec := stream.codec_context):
            raise InputError(f'FFmpeg has no decoder for {path}. Convert it to H.264.')
        if codec.width * codec.height > MAX_PIXELS:
            raise InputError(f'{path} is past the limit of {MAX_PIXELS:,} pixels. Scale it.')
        for packet in container.demux(stream):
            packets += packet.size > 0
            for frame in packet.decode():
                time = number / (stream.average_rate or 25) if frame.time is None else frame.time
                start = time if start is None else start
                pixels = _as_displayed(frame, stream.sample_aspect_ratio or 1)
                yield VideoFrame(number, round(float(time - start), 6), pixels)
                number += 1
        # Only MP4's index is whole from the start.
        if not number or 'mov' in container.format.name and packets < len(stream.index_entries):
            raise InputError(f'{path} is cut short, after {number} frames. Replace it.')


@contextlib.contextmanager
def video_writer(path: Path, comment: str) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yields a function that takes an RGB frame and its time. The file is H.264 in MP4."""
    import av

    with (
        replacing(path) as partial,
        av.open(str(partial.absolute()), 'w', format='mp4') as container,
    ):
        container.metadata['comment'] = comment
        stream: Any = container.add_stream('libx264', options=dict(preset='superfast', crf='20'))
        codec, last = stream.codec_context, -1
        stream.time_base = codec.time_base = _TICK

        def write(picture: np.ndarray, time: float) -> None:
            nonlocal last
            odd = len(picture) % 2, picture.shape[1] % 2  # which this encoding cannot hold
            picture = cv2.copyMakeBorder(picture, 0, odd[0], 0, odd[1], cv2.BORDER_REPLICATE)
            if last < 0:
                codec.height, codec.width = picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(picture, format='rgb24')  # type: ignore[arg-type]
            frame.pts = last = max(round(time / _TICK), last + 1)
            frame.time_base = _TICK
            container.mux(stream.encode(frame))

        yield write
        container.mux(stream.encode())
