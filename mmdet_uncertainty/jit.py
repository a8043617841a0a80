"""How our numba kernels are compiled. Import it only from modules that load on first use."""

from collections.abc import Callable
from typing import Any

import numba


def kernel(
    fastmath: bool | set[str] = False, inline: bool = False
) -> Callable[[Callable[..., Any]], Any]:
    """``numba.njit``, cached between runs wherever a cache can be written."""

    def compile_lazily(function: Callable[..., Any]) -> Any:
        options: dict[str, Any] = dict(
            fastmath=fastmath, error_model='numpy', nogil=True, forceinline=inline
        )
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # a read-only install with a read-only home
            return numba.njit(**options)(function)

    return compile_lazily
