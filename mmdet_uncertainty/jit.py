"""How our numba kernels are compiled. Import it only from modules that load on first use."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numba
import numpy as np

Array: TypeAlias = np.ndarray
Real: TypeAlias = Any
"""float32 or float64: numba compiles a kernel for each."""
Kernel: TypeAlias = Callable[..., Any]


def kernel(fastmath: bool | set[str] = False, inline: bool = False) -> Callable[[Kernel], Kernel]:
    """``numba.njit``, cached between runs wherever a cache can be written."""
    njit = functools.partial(
        numba.njit, fastmath=fastmath, error_model='numpy', nogil=True, forceinline=inline
    )

    def compile_lazily(function: Kernel) -> Kernel:
        try:
            return njit(cache=True)(function)
        except RuntimeError:  # a read-only install with a read-only home
            return njit()(function)

    return compile_lazily
