"""Error bars for every box edge of an MMDetection detector. Importing it registers everything."""

import sys
from pathlib import Path

from .errors import InputError as InputError

__version__ = '0.1.0'

# Importing MMDetection takes seconds, and `--help`, `config` and `evaluate` do without it. The
# subcommands that build a model import `public` themselves.
if Path(sys.argv[0] if sys.argv else '').stem != 'mmdet-uncertainty':
    from .public import *  # noqa: F403


def __getattr__(name: str) -> object:
    if name == 'UncertaintyInferencer':  # on first use: `mmdet.apis` is slow to import
        from .engine.inferencer import UncertaintyInferencer

        return UncertaintyInferencer
    raise AttributeError(f'module {__name__!r} has no attribute {name!r}')
