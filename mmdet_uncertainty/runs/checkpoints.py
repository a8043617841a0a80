"""Reads and writes checkpoints. Unlike a config, a checkpoint is never run."""

import dataclasses
import hashlib
import os
import pickle
import re
from collections import OrderedDict
from pathlib import Path

import torch
from torch import Tensor

from ..errors import InputError
from ..files import PathLike, Record, replacing


@dataclasses.dataclass
class Checkpoint:
    weights: dict[str, Tensor]
    meta: Record = dataclasses.field(default_factory=dict)
    source: PathLike = 'The checkpoint'

    def _about_data(self, key: str) -> list[str] | None:
        """MMDetection 2 has these at the top, and in capitals."""
        about = self.meta.get('dataset_meta') or self.meta
        value = next((value for name, value in about.items() if name.lower() == key), None)
        return [value] if isinstance(value, str) else value and list(value)

    @property
    def classes(self) -> list[str] | None:
        return self._about_data('classes')

    @property
    def category_ids(self) -> list[str] | None:
        return self._about_data('category_ids')

    def marks(self, key: str) -> set[str] | None:
        """Of the images that it was ``trained_on`` or ``tuned_on``, if ``fit`` made it."""
        return set(self.meta[key].split()) if key in self.meta else None

    def write(self, path: Path) -> None:
        # Through a Python file, so that a full disk is an OSError.
        with replacing(path) as partial, partial.open('wb') as file:
            try:
                torch.save(dict(state_dict=self.weights, meta=self.meta), file)
            except RuntimeError as error:
                raise error.__context__ or error from None


def _downloaded(url: str) -> Path:
    """Kept under a digest of the whole URL, since many are called ``best.pth``."""
    name = f'{hashlib.sha256(url.encode()).hexdigest()[:16]}.pth'
    path = Path(torch.hub.get_dir()) / 'checkpoints' / name
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(url, str(path))
    except OSError as error:
        raise InputError(f'Cannot download {url}: {error}. Check it, or give a file.') from None
    return path


def read_checkpoint(source: PathLike) -> Checkpoint:
    """A file or a URL. From torch 2.6 on, one that carries code is refused."""
    is_url = re.match('https?://', os.fspath(source))
    path = _downloaded(os.fspath(source)) if is_url else Path(source)
    if not path.is_file():
        raise InputError(f'There is no checkpoint {source}. Check the path.')
    try:
        # Older torch cannot be told which types are safe, and so could open no mmengine file.
        content = torch.load(path, map_location='cpu', weights_only=torch.__version__ >= '2.6')
    except pickle.UnpicklingError:
        raise InputError(
            f'{path} holds more than weights, or is no checkpoint, and was not run. If you trust '
            'it, save a copy with only its state_dict.'
        ) from None
    except Exception as error:  # torch has a different one for each kind of damage
        raise InputError(f'{path} is damaged ({type(error).__name__}). Get a whole copy.') from None
    stored = content.get('state_dict', content) if isinstance(content, dict) else None
    if not isinstance(stored, dict) or not all(map(torch.is_tensor, stored.values())):
        raise InputError(f'{source} has no state_dict. Give an MMDetection checkpoint.')
    weights = OrderedDict((name.removeprefix('module.'), value) for name, value in stored.items())
    vars(weights).update(getattr(stored, '__dict__', {}))  # heads rename old keys by its versions
    return Checkpoint(weights, content.get('meta') or {}, source)
