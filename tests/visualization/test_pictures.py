import numpy as np
import torch

from mmdet_uncertainty.visualization.bands import class_colour, draw_detections
from mmdet_uncertainty.visualization.tags import Tagger

GREY = np.full((480, 640, 3), 128, np.uint8)


def detections(boxes, stds):
    boxes, count = torch.tensor(boxes).float(), len(boxes)
    return dict(
        bboxes=boxes, bbox_stds=torch.tensor(stds).float().expand(count, 4),
        scores=torch.full((count,), 0.9), labels=torch.arange(count) % 3,
    )  # fmt: skip


def test_bands_and_whiskers_are_to_scale():
    picture = draw_detections(GREY, detections([[100, 100, 300, 300]], [5, 2, 10, 2]), ['a'])
    drawn, solid = (picture != GREY).any(axis=2), (picture == class_colour(0)).all(axis=2)
    spans = [*range(90, 111), *range(279, 320)]  # ±2σ, with both ends' own pixels
    assert np.flatnonzero(drawn[150]).tolist() == spans == np.flatnonzero(solid[200]).tolist()
    assert np.flatnonzero(solid[150]).tolist() == [100, 299]


def test_a_hundred_overlapping_boxes_leave_the_picture_visible():
    corners = np.random.default_rng(0).uniform(0, (540, 380), (100, 2))
    pred = detections(np.hstack([corners, corners + 100]), [3] * 4)
    assert (draw_detections(GREY, pred, list('abc')) == GREY).all(axis=2).mean() > 0.7


def test_tags_do_not_collide():
    picture = GREY.copy()
    tagger, areas = Tagger(picture), []
    for label in range(30):
        tagger.name([200 + label, 200, 330 + label, 300], [('name',)], (label, 255, 0))
        areas.append((picture == (label, 255, 0)).all(axis=2).sum())
    assert sum(map(bool, areas)) >= 8
    assert areas == [(picture == (label, 255, 0)).all(axis=2).sum() for label in range(30)]
