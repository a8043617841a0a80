"""Reading the records of a JSON file, and naming the first bad one."""

import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from ..errors import InputError
from ..files import Record

Clean = TypeVar('Clean')


def id_key(value: object) -> str:
    """Ids compare as text, since tools disagree on ``7``, ``7.0`` and ``"7"``."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def class_name(value: object) -> str:
    """In one spelling: macOS writes ``é`` as two characters."""
    return unicodedata.normalize('NFC', str(value)).strip()


def four_numbers(record: Record, key: str) -> list[float]:
    values = record[key]
    try:
        numbers = [float(value) for value in values] if isinstance(values, list) else []
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) != 4 or not all(map(math.isfinite, numbers)):
        raise ValueError(f'{key} is {values!r}, which is not four finite numbers')
    return numbers


def corners(xywh: ArrayLike) -> np.ndarray:
    """``(N, 4)`` COCO boxes to xyxy."""
    boxes = np.array(xywh, dtype=float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def xywh(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    return [x1, y1, x2 - x1, y2 - y1]


def clean_records(
    path: Path, name: str, records: object, clean: Callable[[Record], Clean]
) -> list[Clean]:
    """Apply ``clean`` to each record of a JSON list, and name the first that it cannot read."""
    if not isinstance(records, list):
        raise InputError(f'{path} has no list of {name}. It must be in COCO format.')
    cleaned = []
    for index, record in enumerate(records):
        try:
            if not isinstance(record, dict):
                raise ValueError('it is not an object')
            cleaned.append(clean(record))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            fault = f'it has no {error}' if isinstance(error, KeyError) else error
            raise InputError(f'{path}, {name}[{index}]: {fault}. Correct or remove it.') from None
    return cleaned
