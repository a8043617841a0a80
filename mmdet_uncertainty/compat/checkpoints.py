"""Lets torch 2.6 and later open mmengine's checkpoints, with ``weights_only`` left on."""

import pickle
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

_STATISTICS = ('min', 'max', 'current', 'mean')


def _history_statistic(owner: object, name: str) -> Any:
    """Stands in for ``getattr``, which a pickled log history uses to find its own methods."""
    if owner is HistoryBuffer and name in _STATISTICS:
        return getattr(owner, name)
    raise pickle.UnpicklingError(f'The checkpoint looks up {name!r} on an object: it carries code.')


def allow_mmengine_checkpoints() -> None:
    """Allow-list the inert types in a checkpoint's log history: numbers and arrays of them."""
    if torch.__version__ < '2.6':
        return
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype]
    allowed += [type(np.dtype(code)) for code in '?bBhiqlefd']
    # Protocol 2 spells builtins the Python 2 way, and numpy 2 renamed its core module.
    allowed += [(_history_statistic, f'{module}.getattr') for module in ('builtins', '__builtin__')]
    for sample in (np.zeros(1), np.float64(0)):
        rebuild: Any = sample.__reduce__()[0]
        for core in ('core', '_core'):
            allowed.append((rebuild, f'numpy.{core}.multiarray.{rebuild.__name__}'))
    torch.serialization.add_safe_globals(allowed)
