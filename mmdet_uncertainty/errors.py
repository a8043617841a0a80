"""The error for anything that the user can put right."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Bad data, config or checkpoint. The message names the file or key, and the cure."""


def check_range(name: str, value: float | None, low: float, high: float) -> None:
    """Raise unless an option is left out, or lies from ``low`` to ``high``."""
    if value is not None and not low <= value <= high:
        raise InputError(f'{name} is {value}; it must be from {low} to {high}.')


def reject_unknown(owner: str, given: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first of ``given`` that is not ``known``, with the nearest spelling."""
    known = sorted(known)
    for name in given:
        if name not in known:
            near = difflib.get_close_matches(str(name), known, n=1)
            cure = f'Did you mean {near[0]!r}?' if near else f'Choose from {", ".join(known)}.'
            raise InputError(f'{owner} has no option {name!r}. {cure}')
