"""Lets mmengine run on a current Python and torch. Running this module applies the mends.

``mmcv_ext`` runs it by path, so that they also hold for a config that never imports us.
"""

import importlib.util
import pickle
import pkgutil
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer

_STATISTICS = ('min', 'max', 'current', 'mean')


def _history_statistic(owner: object, name: str) -> object:
    """Stands in for ``getattr``, which a pickled log history uses to find its own methods."""
    if owner is HistoryBuffer and name in _STATISTICS:
        return getattr(owner, name)
    raise pickle.UnpicklingError(f'The checkpoint looks up {name!r} on an object: it carries code.')


def _allow_checkpoints() -> None:
    """Allow-list the inert types in a checkpoint's log history, so ``weights_only`` can stay on."""
    if torch.__version__ < '2.6':
        return
    allowed: list[Any] = [HistoryBuffer, np.ndarray, np.dtype, type(torch.__version__)]
    allowed += [type(np.dtype(code)) for code in '?bBhiqlefd']
    # Protocol 2 spells builtins the Python 2 way, and numpy 2 renamed its core module.
    allowed += [(_history_statistic, f'{module}.getattr') for module in ('builtins', '__builtin__')]
    for sample in (np.zeros(1), np.float64(0)):
        rebuild: Any = sample.__reduce__()[0]
        for core in ('core', '_core'):
            allowed.append((rebuild, f'numpy.{core}.multiarray.{rebuild.__name__}'))
    torch.serialization.add_safe_globals(allowed)


# Gone in Python 3.14. mmengine and mmcv only ask whether it gives None.
vars(pkgutil).setdefault('find_loader', importlib.util.find_spec)
_allow_checkpoints()
