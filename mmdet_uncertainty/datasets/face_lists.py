"""The text format that WIDER FACE and FDDB share: a name, a count, then that many rows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..files import Record, read_json, read_lines, write_text
from .records import clean_records, four_numbers
from .results import finite_score


def _is_filler(line: str) -> bool:
    """WIDER FACE follows a count of 0 with one row of zeros."""
    fields = line.split()
    return len(fields) > 1 and set(fields) == {'0'}


def read_face_list(path: Path, widths: Sequence[int]) -> dict[str, np.ndarray]:
    """Image name to its ``(N, width)`` numbers. ``widths`` are the row lengths to accept."""
    lines = read_lines(path)
    if not lines:
        raise InputError(f'{path} is empty. Get a whole copy, or remove it.')
    entries: dict[str, np.ndarray] = {}
    at = 0

    def fault(index: int, expected: str) -> InputError:
        if index >= len(lines):
            return InputError(f'{path} ends where {expected} should follow. Get a whole copy.')
        number, line = lines[index]
        return InputError(f'{path}, line {number}: expected {expected}, not {line[:80]!r}.')

    while at < len(lines):
        name = lines[at][1].replace('\\', '/')
        if at + 1 >= len(lines) or not lines[at + 1][1].isdecimal():
            raise fault(at + 1, f'the number of faces in {name[:80]!r}')
        if name in entries:
            raise fault(at, 'an image that is not yet listed')
        count, at = int(lines[at + 1][1]), at + 2
        rows: list[list[float]] = []
        for index in range(at, at + count):
            try:
                row = [float(field) for field in lines[index][1].split()]
            except (IndexError, ValueError):
                row = []
            if len(row) not in ([len(rows[0])] if rows else widths) or not abs(sum(row)) < 1e12:
                raise fault(index, f'a face of {" or ".join(map(str, widths))} numbers')
            rows.append(row)
        entries[name] = np.array(rows).reshape(count, -1 if count else widths[0])
        at += count
        if count == 0 and at < len(lines) and _is_filler(lines[at][1]):
            at += 1
    return entries


def read_face_lists(paths: Iterable[Path], widths: Sequence[int]) -> dict[str, np.ndarray]:
    entries: dict[str, np.ndarray] = {}
    for path in paths:
        for name, rows in read_face_list(path, widths).items():
            if name in entries:
                raise InputError(f'{path} lists {name} a second time. Keep one of the files.')
            entries[name] = rows
    return entries


def read_face_results(source: Path, widths: Sequence[int]) -> dict[str, np.ndarray]:
    """Image name to rows that end in a score: a text file, a folder of them, or our JSON."""
    if source.suffix.lower() == '.json':
        by_image = defaultdict(list)
        for name, row in clean_records(source, 'results', read_json(source), _face_record):
            by_image[name].append(row)
        return {name: np.array(rows) for name, rows in by_image.items()}
    if not source.is_dir():
        return read_face_list(source, widths)
    # FDDB's own program leaves its curves beside the results.
    texts = (path for path in source.rglob('[!.]*.txt') if not path.name.endswith('ROC.txt'))
    return read_face_lists(sorted(texts), widths)


def _face_record(record: Record) -> tuple[str, list[float]]:
    name = str(record.get('file_name') or record['image_id']).replace('\\', '/')
    return name, four_numbers(record, 'bbox') + [finite_score(record)]


def write_face_list(path: Path, entries: Mapping[str, np.ndarray]) -> None:
    lines = []
    for name, rows in entries.items():
        lines += [name, str(len(rows)), *(' '.join(f'{v:.8g}' for v in row) for row in rows)]
    write_text(path, '\n'.join(lines) + '\n')


def read_fddb_folds(folder: Path) -> dict[str, dict[str, np.ndarray]]:
    """Fold name to image name to ``(N, 5)``: major and minor radius, angle, centre x and y."""
    paths = [folder] if folder.is_file() else sorted(folder.rglob('FDDB-fold-*-ellipseList.txt'))
    if not paths:
        raise InputError(f'{folder} has no FDDB-fold-NN-ellipseList.txt. Give the folds’ folder.')
    folds = {}
    for path in paths:
        name = path.stem.removeprefix('FDDB-').removesuffix('-ellipseList')
        folds[name] = {image: rows[:, :5] for image, rows in read_face_list(path, (6,)).items()}
    return folds


def ellipse_bounds(ellipses: np.ndarray) -> np.ndarray:
    """FDDB's ``(N, 5)`` ellipses to the xyxy boxes around them."""
    major, minor, angle = ellipses[:, :3].T
    cos, sin = np.cos(angle), np.sin(angle)
    half = np.stack([np.hypot(major * cos, minor * sin), np.hypot(major * sin, minor * cos)], 1)
    return np.concatenate([ellipses[:, 3:5] - half, ellipses[:, 3:5] + half], axis=1)
