"""`predict` and `Predictor` on many images and on videos."""

import itertools
import json
import shutil
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
import torch

from mmdet_uncertainty import InputError, Predictor, predict
from mmdet_uncertainty.datasets.video import read_frames
from mmdet_uncertainty.engine.inference import Inference
from mmdet_uncertainty.runs import journal


@pytest.fixture
def passes(monkeypatch):
    """Counts the images that reach the network, and presses Ctrl-C at ``passes.limit``."""
    forward = Inference._forward

    def counted(self, network, packed, pipeline):
        if counted.count >= counted.limit:
            raise KeyboardInterrupt
        counted.count += len(packed)
        return forward(self, network, packed, pipeline)

    counted.count, counted.limit = 0, np.inf
    monkeypatch.setattr(Inference, '_forward', counted)
    return counted


def interrupt(passes, after, *arguments, **options):
    passes.count, passes.limit = 0, after
    with pytest.raises(KeyboardInterrupt):
        predict(*arguments, **options)
    passes.count, passes.limit = 0, np.inf


def test_an_interrupted_predict_goes_on_and_redoes_what_changed(run, generated, passes, tmp_path):
    photos, out = shutil.copytree(generated / 'images/val', tmp_path / 'in'), tmp_path / 'out'
    interrupt(passes, 11, run, photos, out=out)
    assert not (out / 'results.json').exists()
    with next(out.glob('.predicting/*.log')).open('ab') as log:
        log.write(b'0123456789abcdef half a line')
    shutil.copy2(photos / '0009.jpg', photos / '0002.jpg')
    shutil.copy(photos / '0003.jpg', photos / '0000.jpg')
    (out / 'pictures/0001.jpg').unlink()
    resumed = predict(run, photos, out=out)
    assert 3 + 2 <= passes.count < 14 and resumed.images == len(list(out.glob('pictures/*'))) == 14
    assert resumed.results.read_text() == predict(run, photos, out=tmp_path).results.read_text()
    assert not (out / journal.FOLDER).exists()

    interrupt(passes, 11, run, photos, out=out)
    assert (
        json.loads(predict(run, photos, out=out, level=0.5).results.read_text())[0][
            'coverage_level'
        ]
        == 0.5
    )
    assert passes.count == 14


def test_two_commands_cannot_share_an_out(run, image, tmp_path):
    with journal.open_journal(tmp_path, 'other', 0), pytest.raises(InputError, match='Another'):
        predict(run, image, out=tmp_path)


def test_threads_keep_order_and_results_and_work_only_a_little_ahead(run, generated, tmp_path):
    paths, pulled = sorted(generated.glob('images/val/*')), []
    expected, before = list(Predictor.from_run(run)(paths)), torch.get_num_threads()
    camera = cv2.imread(str(paths[0]))

    def frames():
        for path in itertools.cycle(paths):
            camera[:] = cv2.imread(str(path))
            yield pulled.append(path) or camera

    torch.set_num_threads(3)
    try:
        predictor = Predictor.from_run(run)
        for ours, theirs in zip(predictor(frames()), expected * 2):
            np.testing.assert_allclose(ours.outer, theirs.outer, atol=0.01)
        assert len(pulled) <= 27 + 8 and torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    stream = predictor([*paths[:5], tmp_path / 'gone.jpg'])
    assert len(list(itertools.islice(stream, 5))) == 5
    with pytest.raises(InputError, match='gone.jpg'):
        next(stream)


def write_clip(path, frames, times, turns=0):
    """Lossless. With ``turns``, stored sideways as a phone does, with a matrix that rights it."""
    with av.open(str(path), 'w', options=dict(movflags='faststart')) as container:
        stream = container.add_stream('libx264rgb', options=dict(crf='0'))
        codec = stream.codec_context
        codec.pix_fmt, (codec.height, codec.width) = 'rgb24', np.rot90(frames[0], turns).shape[:2]
        stream.time_base = codec.time_base = Fraction(1, 1000)
        for pixels, time in zip(frames, times):
            frame = av.VideoFrame.from_ndarray(np.rot90(pixels, turns).copy(), format='bgr24')
            frame.pts, frame.time_base = round(1000 * time), codec.time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    content, (cos, sin) = bytearray(path.read_bytes()), [(1, 0), (0, 1), (-1, 0), (0, -1)][turns]
    matrix = (65536 * value for value in (cos, sin, 0, -sin, cos))
    struct.pack_into('>5i', content, content.index(b'tkhd') + 44, *matrix)
    path.write_bytes(content)


@pytest.fixture
def frames(generated):
    return [cv2.imread(str(path))[:201] for path in sorted(generated.glob('images/val/*'))]


TIMES = [0.04 * n + 0.5 * (n > 5) for n in range(13)]  # a phone's frame rate varies


@pytest.mark.parametrize('turns', range(4))
def test_a_turned_video_is_read_as_displayed(frames, turns, tmp_path):
    write_clip(tmp_path / 'clip.mp4', frames, TIMES, turns)
    read = list(read_frames(tmp_path / 'clip.mp4'))
    assert [frame.time for frame in read] == pytest.approx(TIMES)
    assert np.array_equal([frame.pixels for frame in read], frames)
    shown, pixels = cv2.VideoCapture(str(tmp_path / 'clip.mp4')).read()
    assert not shown or np.array_equal(pixels, frames[0])  # OpenCV, where it has FFmpeg, agrees


def test_a_video_gives_its_frames_results_and_resumes(
    promising_run, frames, image, passes, tmp_path
):
    run, clip, out = promising_run, tmp_path / 'clip.mov', tmp_path / 'out'
    write_clip(clip, frames, TIMES, turns=1)
    whole = predict(run, [clip, image], out=tmp_path / 'whole')
    records, predictor = json.loads(whole.results.read_text()), Predictor.from_run(run)
    assert whole.images == 14 and 'frame' not in records[-1]
    for number, (found, seen) in enumerate(zip(predictor(frames), predictor(clip), strict=True)):
        own = [record for record in records if record.get('frame') == number]
        assert [record['score'] for record in own] == found.scores.tolist() == seen.scores.tolist()
        assert {(r['image_id'], r['time']) for r in own} == {(number + 1, seen.time)}

    interrupt(passes, 11, run, [clip, image], out=out)
    assert predict(run, [clip, image], out=out).results.read_text() == whole.results.read_text()
    assert passes.count < 10
    drawn = [list(read_frames(next(f.rglob('clip.mov.mp4')))) for f in (out, tmp_path / 'whole')]
    assert [frame.time for frame in drawn[0]] == pytest.approx(TIMES, abs=1e-4)
    assert np.abs(drawn[0][2].pixels.astype(int) - drawn[1][2].pixels).mean() < 0.1
    assert np.abs(drawn[0][2].pixels[:201].astype(int) - frames[2]).max() > 80


def test_a_bad_video_is_named_and_none_is_drawn_over(run, frames, cli, tmp_path):
    write_clip(clip := tmp_path / 'clip.mp4', frames, TIMES)
    (tmp_path / 'cut.mp4').write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    (tmp_path / 'text.mp4').write_text("ffconcat version 1.0\nfile 'clip.mp4'\n")
    files = sorted(tmp_path.glob('*.mp4'))
    message = cli('predict', run, *files, '--out', tmp_path / 'out', fails=True)
    assert 'cut.mp4 is' in message and 'text.mp4 is' in message and '2 of 3 files' in message
    (tmp_path / 'pictures').mkdir()
    shutil.copy(clip, tmp_path / 'pictures')
    assert 'would overwrite' in cli('predict', run, clip, '--out', tmp_path, fails=True)
