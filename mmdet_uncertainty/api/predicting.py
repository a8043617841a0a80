"""``predict``: detections in many images, as a results file and as pictures."""

import dataclasses
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from mmengine.dist import all_gather_object, get_dist_info

from ..compat.distributed import process_group
from ..datasets.folder import open_labelled_images
from ..datasets.images import list_images, read_image
from ..datasets.labels import Labels, own_id
from ..datasets.results import to_records
from ..engine.inference import Inference
from ..errors import InputError, check_range
from ..files import PathLike, Record, write_json
from ..progress import say, track
from ..runs.detector import choose_device, load_detector
from ..visualization.bands import draw_confidence, draw_detections
from ..visualization.pictures import (
    FOLDERS,
    is_drawn_by_us,
    list_photos,
    picture_name,
    save_picture,
)


@dataclasses.dataclass(frozen=True)
class PredictionResult:
    results: Path
    """The results JSON."""
    images: int
    detections: int


def _listed(sources: list[Path], images: Path | None) -> Labels:
    """The images that labels list, or those in files and folders under their common one."""
    first = sources[0]
    has_labels = first.suffix.lower() in ('.json', '.txt', '.xml', '.yaml', '.yml')
    if first.is_dir():
        has_labels = not list_images(first) and any(first.rglob('*.[tx][xm][tl]'))
    if len(sources) == 1 and (has_labels or images):
        return open_labelled_images(first, images)
    sources = [Path(os.path.abspath(source)) for source in sources]
    paths = dict.fromkeys(path for source in sources for path in list_photos(source))
    root = Path(os.path.commonpath([s if s.is_dir() else s.parent for s in sources]))
    records = [dict(id=n, file_name=p.relative_to(root).as_posix()) for n, p in enumerate(paths, 1)]
    return Labels(records, [], [], image_dir=root)


def _refuse_to_overwrite(results: Path, pictures: Sequence[Path]) -> None:
    theirs = [path for path in pictures if path.exists() and not is_drawn_by_us(path)]
    if results.is_file():
        with results.open('rb') as file:
            theirs += [results] * (not file.read(12).startswith((b'[]', b'[{"image_id"')))
    if theirs:
        raise InputError(
            f'`predict` would overwrite {theirs[0]}. Move it, or choose another --out.'
        )


def predict(
    run: PathLike,
    inputs: PathLike | Sequence[PathLike],
    *,
    out: PathLike,
    checkpoint: PathLike | None = None,
    images: PathLike | None = None,
    score_thr: float = 0.3,
    no_pictures: bool = False,
    confidence: bool = False,
    fast: bool = False,
    device: str | None = None,
) -> PredictionResult:
    """Write ``out/results.json`` and ``out/pictures``. Under ``torchrun``, all processes share.

    Args:
        run: the ``work_dir`` of ``fit``, or with ``checkpoint`` a config.
        inputs: images and folders, or labels that list images.
        images: the labels' image folder, where they do not tell.
        score_thr: for the pictures only.
        confidence: also draw UnitBox's confidence map, into ``out/confidence``.
        fast: use bfloat16 where that is faster.

    Raises:
        InputError: for an image that cannot be read, once all the others are done.
    """
    check_range('--score-thr', score_thr, 0, 1)
    sources = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if not sources:
        raise InputError('predict needs a run and an image, a folder or labels.')
    model = load_detector(run, checkpoint, place := choose_device(device))
    inference, classes = Inference(model, fast, confidence), model.dataset_meta['classes']
    listed, out = _listed(list(map(Path, sources)), Path(images) if images else None), Path(out)
    categories = model.categories
    if listed.categories:  # a class is its name, and its id is that of the labels at hand
        ids = {category['name']: own_id(category) for category in listed.categories}
        categories = [dict(id=ids.get(name), name=name) for name in classes]
    names = [picture_name(image['file_name']) for image in listed.images]
    clashes = Counter(names)
    names = [p if clashes[p] == 1 else p.with_stem(f'{p.stem}-{n}') for n, p in enumerate(names, 1)]
    folders = [out / name for name, drawn in zip(FOLDERS, (not no_pictures, confidence)) if drawn]
    _refuse_to_overwrite(out / 'results.json', [f / name for f in folders for name in names])

    def detect(index: int) -> list[Record] | str:
        image, path = listed.images[index], listed.path(index)
        try:
            sample = inference.sample(path)
        except InputError as error:
            if str(path) not in str(error):
                raise
            return str(error)
        pred = sample.pred_instances.to_dict()
        if folders:
            rgb = read_image(path)[..., ::-1]
        for folder in folders:
            if folder.name == FOLDERS[0]:
                save_picture(draw_detections(rgb, pred, classes, score_thr), folder / names[index])
            else:
                save_picture(draw_confidence(rgb, sample, score_thr), folder / names[index])
        return to_records(pred, categories, image_id=image['id'], file_name=image['file_name'])

    with process_group(place):
        rank, processes = get_dist_info()
        own = range(rank, len(names), processes)
        shares = all_gather_object([detect(index) for index in track(own, 'Predicting', len(own))])
    outcomes = [shares[index % processes][index // processes] for index in range(len(names))]
    records = [record for each in outcomes if isinstance(each, list) for record in each]
    if listed.categories and any(category['id'] is not None for category in categories):
        count, records = len(records), [r for r in records if r['category_id'] is not None]
        if count > len(records):
            say(f'Left out {count - len(records)} detections of classes that the labels lack.')
    if rank == 0:
        write_json(out / 'results.json', records)
    faults = [outcome for outcome in outcomes if isinstance(outcome, str)]
    for fault in faults:
        say(f'error: {fault}')
    if faults:
        raise InputError(
            f'{len(faults)} of {len(names)} images could not be read; the rest are done.'
        )
    return PredictionResult(out / 'results.json', len(names), len(records))
