"""Adds a mixin to one object, in a way that survives pickling and deep copies."""

import functools
from collections.abc import Callable


def _combine(mixin: type, stock: type) -> type:
    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        return _blank, (mixin, stock), self.__dict__

    # The stock name, because logs and some of MMDetection's own checks go by it.
    return type(stock.__name__, (mixin, stock), dict(__reduce_ex__=reduce, __module__=__name__))


combined: Callable[[type, type], type] = functools.cache(_combine)


def _blank(mixin: type, stock: type) -> object:
    return object.__new__(combined(mixin, stock))


def mix_in(instance: object, mixin: type) -> None:
    """Put ``mixin``'s methods in front of ``instance``'s own."""
    if not isinstance(instance, mixin):
        instance.__class__ = combined(mixin, instance.__class__)
