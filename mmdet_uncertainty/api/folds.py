"""Detections on each image by a model that never trained on it."""

import dataclasses
import hashlib
from pathlib import Path

from ..datasets.identity import split, without
from ..datasets.labels import Labels
from ..datasets.results import Results, from_records
from ..engine.inference import Inference, as_records, boxes_only
from ..errors import InputError
from ..files import PathLike, Record, write_text
from ..ops.calibration import fingerprint
from ..progress import say
from ..runs.checkpoints import read_checkpoint
from ..runs.config import read_config
from ..runs.detector import load_detector
from ..runs.folder import METRICS, model_files
from .fitting import fit


@dataclasses.dataclass(frozen=True)
class Recipe:
    """What ``fit`` gets for each fold."""

    config: Path
    iterations: int | None
    init: PathLike | None
    device: str | None

    def identity(self, data: Labels) -> str:
        """All that decides the models. Raises if they could not be fair judges of ``data``."""
        cfg, weights = read_config(self.config), None
        if self.init:
            start = read_checkpoint(
                model_files(self.init)[1] if Path(self.init).is_dir() else self.init
            )
            if len(without(data, start.marks('trained_on') or ()).images) < len(data.images):
                raise InputError(f'--init: {self.init} trained on these images. Give another.')
            weights = fingerprint(start.weights)
        elif not cfg.model.get('backbone', {}).get('init_cfg'):
            say(
                'The config names no pretrained weights, so each fold starts from none. See --init.'
            )
        return f'{cfg.pretty_text} {self.iterations} {weights}'


def _fold(part: Labels, rest: Labels, recipe: Recipe, identity: str, folder: Path) -> list[Record]:
    """A finished fold is kept, under a name that changes with its labels, images and recipe."""
    splits = {'train.json': rest, 'val.json': part}
    files = {name: own.as_json(image_dir=str(own.image_dir)) for name, own in splits.items()}
    folder = folder / hashlib.sha256(f'{identity} {files}'.encode()).hexdigest()[:12]
    if not (folder / 'run' / METRICS).exists():
        for name, text in files.items():
            write_text(folder / 'data' / name, text)
        fitted = fit(folder / 'data', work_dir=folder / 'run', **vars(recipe))
        say(f'Its model has an AP of {fitted.ap or 0:.1f} on the images that it judges.')
    model = load_detector(folder / 'run', device=recipe.device)
    judged = part.with_categories(model.categories)
    return as_records(judged, map(boxes_only, Inference(model).each_image(judged)))


def out_of_fold_results(data: Labels, folds: int, recipe: Recipe, folder: Path) -> Results:
    """``data`` has marks, so that copies of an image share a fold."""
    parts, identity = split(data, *[len(data.images) // folds] * (folds - 1)), recipe.identity(data)
    if not all(part.images for part in parts):
        raise InputError(f'{data.source} has too few different images for {folds} folds.')
    records = []
    for number, part in enumerate(parts, 1):
        say(f'Fold {number} of {folds}.')
        own = {image['id'] for image in part.images}
        rest = data.subset(n for n, image in enumerate(data.images) if image['id'] not in own)
        records += _fold(part, rest, recipe, identity, folder)
    shared = set.intersection(*map(set, records or [{}]))  # a fold may be too small to calibrate
    return from_records([{key: record[key] for key in shared} for record in records], data)
