"""Finds configs: the user's own, ours, and MMDetection's."""

import importlib.util
from pathlib import Path

from .errors import InputError
from .files import PathLike

CONFIG_DIR = Path(__file__).parent / 'configs'


def shipped_configs() -> dict[str, Path]:
    """By name, such as ``quickstart/unitbox``."""
    paths = sorted(CONFIG_DIR.glob('[!_]*/*.py'))
    return {f'{path.parent.name}/{path.stem}': path.resolve() for path in paths}


def find_config(name: PathLike) -> Path:
    """A file, a shipped config's name with or without its folder, or ``mmdet::...``."""
    if Path(name).is_file():
        return Path(name)
    if str(name).startswith('mmdet::') and (mmdet := importlib.util.find_spec('mmdet')):
        path = Path(str(mmdet.origin)).parent / '.mim/configs' / str(name).removeprefix('mmdet::')
        if path.is_file():
            return path
    wanted = str(name).removeprefix('configs/').removesuffix('.py')
    for shipped, path in shipped_configs().items():
        if wanted in (shipped, path.stem):
            return path
    raise InputError(
        f'There is no config {name}. `mmdet-uncertainty config` lists the shipped ones.'
    )
