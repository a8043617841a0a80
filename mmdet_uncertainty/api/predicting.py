"""``predict``: detections in many images and videos, as a results file and as pictures."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from mmengine.dist import all_gather_object, barrier, get_dist_info

from ..compat.distributed import process_group
from ..engine.inference import Inference
from ..errors import InputError, check_range
from ..files import PathLike, replacing
from ..progress import say
from ..runs import journal
from ..runs.detector import choose_device, identity_of, load_detector
from ..visualization.pictures import FOLDERS
from .inputs import Inputs
from .predict_job import Job

_GATHERED = 64  # files at a time, from all processes


@dataclasses.dataclass(frozen=True)
class PredictionResult:
    results: Path
    """The results JSON."""
    images: int
    """Each frame of a video counts as one."""
    detections: int


def _all_lines(job: Job) -> Iterator[Iterable[str]]:
    """Each file's, in order, whichever process did it."""
    (rank, processes), count = get_dist_info(), len(job.inputs.names)
    if processes == 1:
        yield from map(job.lines, range(count))
        return
    for start in range(0, count, _GATHERED * processes):
        chunk = range(start, min(start + _GATHERED * processes, count))
        shares = all_gather_object([list(job.lines(index)) for index in chunk[rank::processes]])
        yield from (shares[n % processes][n // processes] for n in range(len(chunk)))


def _write_results(job: Job, file: TextIO) -> tuple[int, int]:
    """Returns the numbers of images and of detections."""
    inputs, images, written, left_out = job.inputs, 0, 0, 0
    known = inputs.class_ids and any(category['id'] is not None for category in job.categories)
    file.write('[')
    for index, lines in enumerate(_all_lines(job)):
        for line in lines:
            images += 1
            image_id = inputs.ids[index] if inputs.ids else images
            start = json.dumps(dict(image_id=image_id, file_name=inputs.names[index]))[:-1]
            records = line.split('\t') if line else []
            kept = [r for r in records if not (known and r.startswith('{"category_id": null'))]
            file.write(', ' * bool(written and kept) + ', '.join(f'{start}, {r[1:]}' for r in kept))
            written, left_out = written + len(kept), left_out + len(records) - len(kept)
    file.write(']\n')
    if left_out:
        say(f'Left out {left_out} detections of classes that the labels lack.')
    return images, written


def _complete(job: Job, results: Path) -> tuple[int, int]:
    rank, processes = get_dist_info()
    try:
        job.run(range(rank, len(job.inputs.names), processes))
    except KeyboardInterrupt:
        say('Stopped. What is done is kept, and the same command goes on from there.')
        raise
    target = replacing(results) if rank == 0 else contextlib.nullcontext(Path(os.devnull))
    with target as path, path.open('w', encoding='utf-8') as file:
        counts = _write_results(job, file)
    faults = sorted(fault for own in all_gather_object(job.faults) for fault in own.items())
    for _, fault in faults:
        say(f'error: {fault}')
    if faults:
        raise InputError(
            f'{len(faults)} of {len(job.inputs.names)} files could not be read; the rest are done.'
        )
    return counts


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    checkpoint: PathLike | None = None,
    images: PathLike | None = None,
    level: float | None = None,
    score_thr: float | None = None,
    no_pictures: bool = False,
    confidence: bool = False,
    fast: bool = False,
    device: str | None = None,
) -> PredictionResult:
    """Write ``out/results.json`` and ``out/pictures``. Under ``torchrun``, all processes share.

    An interrupted call goes on where it stopped when it is repeated.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        inputs: images, videos and folders of images; or labels that list images.
        images: the labels' image folder, where they do not tell.
        level: of the inner and outer boxes, in place of the calibration's own.
        score_thr: for the pictures only. By default they show what scores 0.3 or has a cover.
        confidence: also draw UnitBox's confidence map, into ``out/confidence``.
        fast: use bfloat16 where that is faster.

    Raises:
        InputError: for a file that cannot be read, once all the others are done.
    """
    check_range('--score-thr', score_thr, 0, 1)
    sources = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not sources:
        raise InputError('predict needs a run and an image, a video, a folder or labels.')
    model = load_detector(run, checkpoint, place := choose_device(device), level=level)
    inference, categories = Inference(model, fast, confidence), model.categories
    listed, out = Inputs.of(list(map(Path, sources)), Path(images) if images else None), Path(out)
    if listed.class_ids:  # a class is its name, and its id is that of the labels at hand
        categories = [dict(id=listed.class_ids.get(c['name']), name=c['name']) for c in categories]
    folders = [out / name for name, drawn in zip(FOLDERS, (not no_pictures, confidence)) if drawn]
    listed.refuse_to_overwrite(results := out / 'results.json', folders)
    options = categories, fast, score_thr, no_pictures, confidence
    with process_group(place):
        identity = journal.key_of(identity_of(model), options).decode()
        with journal.open_journal(out, identity, get_dist_info()[0]) as done:
            counts = _complete(
                Job(listed, inference, categories, folders, score_thr, done), results
            )
        barrier()
        shutil.rmtree(out / journal.FOLDER, ignore_errors=True)
    return PredictionResult(results, *counts)
