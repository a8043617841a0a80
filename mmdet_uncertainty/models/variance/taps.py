"""Lets an adapter see what a stock method does, so that it need not copy the method."""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _PerThread(threading.local):
    """Kept off the modules, so that threads can share a model and copies of it hold no graph."""

    def __init__(self) -> None:
        self.calls: list[tuple[nn.Module, tuple[Tensor, ...]]] | None = None
        self.notes: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]]
        self.notes = weakref.WeakKeyDictionary()


_thread = _PerThread()


def notes(head: nn.Module) -> dict[str, Any]:
    """Where one of ``head``'s methods leaves something for a later one in the same thread."""
    return _thread.notes.setdefault(head, {})


def _record_call(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    if _thread.calls is not None:
        _thread.calls.append((layer, inputs))


def tap(layer: nn.Module) -> None:
    """Make calls to ``layer`` show up under ``recorded_calls``."""
    if _record_call not in layer._forward_pre_hooks.values():
        layer.register_forward_pre_hook(_record_call)


@contextlib.contextmanager
def recorded_calls() -> Iterator[list[tuple[nn.Module, tuple[Tensor, ...]]]]:
    """Yields a list that fills with ``(layer, positional inputs)`` of each tapped layer's call."""
    outer, _thread.calls = _thread.calls, []
    try:
        yield _thread.calls
    finally:
        _thread.calls = outer


class RowWatcher:
    """Learns which locations a stock head keeps as candidates.

    Every head flattens its box predictions to one row per location and indexes them with a tensor,
    level by level or all at once. Watched tensors note that index and otherwise behave as usual.
    """

    def __init__(self) -> None:
        self._picks: list[tuple[int, Tensor]] = []
        picks = self._picks

        class Watched(Tensor):
            def __getitem__(self, index: Any) -> Tensor:
                if not isinstance(index, Tensor):
                    return super().__getitem__(index)
                is_mask = index.dtype == torch.bool
                picks.append((self.shape[0], index.nonzero()[:, 0] if is_mask else index))
                return self.as_subclass(Tensor)[index]

        self._watched = Watched

    def watch(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.as_subclass(self._watched) for tensor in tensors]

    def take(self) -> tuple[Tensor, int]:
        """The ``(K,)`` rows picked since the last call, and how many they were picked from."""
        rows, total = [], 0
        for count, index in self._picks:
            rows.append(index + total)
            total = total + count
        self._picks.clear()
        return (torch.cat(rows) if rows else torch.zeros(0, dtype=torch.long)), total
