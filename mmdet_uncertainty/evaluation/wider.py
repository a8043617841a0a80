"""WIDER FACE's protocol: AP on the easy, medium and hard faces."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import numpy as np

from ..datasets.face_lists import write_face_list
from ..datasets.records import corners
from ..errors import InputError

SETTINGS = ('easy', 'medium', 'hard')
_STEPS = 1000


def image_key(name: str) -> str:
    """Submissions name an image with or without its event and its suffix."""
    return PurePosixPath(name).name.removesuffix('.jpg')


def read_ground_truth(folder: Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """``<event>/<image>`` to its ``(G, 4)`` xywh faces, and ``(3, G)`` which count, by setting."""
    from scipy.io import loadmat

    root = folder.parent if folder.is_file() else folder
    truth: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for row, setting in enumerate(SETTINGS):
        path = next(root.rglob(f'wider_{setting}_val.mat'), None)
        if path is None:
            raise InputError(
                f'There is no wider_{setting}_val.mat under {root}. Give the ground_truth folder '
                "of WIDER FACE's eval_tools."
            )
        columns = ['event_list', 'file_list', 'face_bbx_list', 'gt_list']
        try:
            content = loadmat(str(path), variable_names=columns)
            events = list(zip(*(content[column][:, 0] for column in columns)))
        except Exception as error:  # scipy has a different one for each kind of damage
            raise InputError(f'{path} is not readable ({error!r}). Download it again.') from None
        for event_name, *event in events:
            for name, faces, counted in zip(*(column[:, 0] for column in event)):
                entry = faces.astype(float), np.zeros((len(SETTINGS), len(faces)), bool)
                truth.setdefault(f'{event_name[0]}/{name[0]}', entry)[1][
                    row, counted.ravel().astype(int) - 1
                ] = True
    return truth


def _nearest_face(rows: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """For each xywh detection the face that it overlaps most, or -1 under an IoU of 0.5."""
    a, b = corners(rows[:, :4])[:, None], corners(faces)[None]
    # The protocol counts pixels, both ends included.
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0]) + 1
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1]) + 1
    shared = width.clip(0) * height.clip(0)
    areas = (rows[:, 2:4] + 1).prod(axis=1)[:, None] + (faces[:, 2:] + 1).prod(axis=1)
    iou = shared / np.maximum(areas - shared, 1e-12)
    return np.where(iou.max(axis=1) >= 0.5, iou.argmax(axis=1), -1)


def for_each_image(
    truth: Mapping[str, object], results: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """``results`` under the ground truth's names, with no rows for the images that it lacks."""
    results = {image_key(name): rows for name, rows in results.items()}
    if results.keys().isdisjoint(map(image_key, truth)):
        raise InputError("None of the results' images is in WIDER FACE's validation set.")
    return {name: results.get(image_key(name), np.zeros((0, 5))) for name in truth}


def evaluate_wider(
    truth: Mapping[str, tuple[np.ndarray, np.ndarray]], results: Mapping[str, np.ndarray]
) -> dict[str, float]:
    """AP from 0 to 100 per setting. ``results`` maps image names to ``(N, 5)`` xywh and score."""
    results = for_each_image(truth, results)
    all_scores = np.concatenate([rows[:, 4] for rows in results.values()])
    lowest, span = (all_scores.min(), np.ptp(all_scores)) if len(all_scores) else (0, 0)

    # Per setting and score threshold: the detections that count, and the faces newly found.
    proposed, recalled = np.zeros((2, len(SETTINGS), _STEPS))
    thresholds = 1 - np.arange(1, _STEPS + 1) / _STEPS
    for name, (faces, counted) in truth.items():
        rows = results[name]
        if len(faces) == 0 or len(rows) == 0:
            continue
        rows = rows[np.argsort(-rows[:, 4], kind='stable')]
        steps = np.searchsorted(-thresholds, -(rows[:, 4] - lowest) / (span or 1))
        nearest = _nearest_face(rows, faces)
        first = np.zeros(len(rows), bool)
        first[np.unique(nearest, return_index=True)[1]] = True
        for row, counts in enumerate(counted):
            np.add.at(proposed[row], steps[(nearest < 0) | counts[nearest]], 1)
            np.add.at(recalled[row], steps[first & (nearest >= 0) & counts[nearest]], 1)

    precision = recalled.cumsum(axis=1) / np.maximum(proposed.cumsum(axis=1), 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    totals = sum(counted.sum(axis=1) for _, counted in truth.values())
    return dict(zip(SETTINGS, (100 * (recalled * envelope).sum(axis=1) / totals).tolist()))


def write_wider_submission(folder: Path, results: Mapping[str, np.ndarray]) -> None:
    """``<event>/<image>.txt`` for each of ``results``, which are named ``<event>/<image>.jpg``."""
    for name, rows in results.items():
        event = PurePosixPath(name).parent.name
        write_face_list(folder / event / f'{image_key(name)}.txt', {image_key(name): rows})
