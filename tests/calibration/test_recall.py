"""The promise about every object, and the chance that a detection is one."""

import dataclasses
import re

import numpy as np
import pytest
import torch

from mmdet_uncertainty import InputError
from mmdet_uncertainty.calibration import Targets, calibrate_results, recall
from mmdet_uncertainty.calibration.stages import rescaled
from mmdet_uncertainty.datasets.labels import Labels, annotation
from mmdet_uncertainty.datasets.records import xywh
from mmdet_uncertainty.datasets.results import Results
from mmdet_uncertainty.evaluation.chances import score_chances
from mmdet_uncertainty.evaluation.covers import score_covers

CLASSES = [dict(id=0, name='a'), dict(id=1, name='b')]


def scenes(seed, images, missed=0.03):
    """An image's boxes share most of their error. A detection is real with the chance score²."""
    rng, boxes, rows = np.random.default_rng(seed), [], []
    for image in range(images):
        shared = rng.normal(0, 1, 4)
        for place in range(rng.integers(1, 12)):
            truth, kind = np.array([0, 0, 60, 60]) + 200.0 * place, int(rng.integers(2))
            score, stds = rng.uniform(0.05, 1), rng.uniform(0.3, 2, 4)
            if rng.random() < score**2:
                boxes.append(annotation(len(boxes), image, kind, xywh(*truth), False))
            if rng.random() > missed:
                rows.append(
                    (image, kind, score, truth + stds * (shared + rng.normal(0, 0.5, 4)), stds)
                )
    labels = Labels([dict(id=n) for n in range(images)], CLASSES, boxes)
    return labels, Results(*map(np.array, zip(*rows)))


def finished(calibration, raw):
    found = rescaled(calibration, raw)
    known = [torch.from_numpy(part) for part in (found.boxes, found.scores, found.stds)]
    fields = dict(
        probabilities=calibration.probabilities(*known, torch.from_numpy(raw.category_of)).numpy()
    )
    if calibration.promise:
        fields |= dict(
            cover=calibration.covers(*known).numpy(), recall_level=calibration.promise['recall']
        )
    return dataclasses.replace(found, **fields)


def slow_recall(labels, found):
    shares = []
    for image in np.unique(labels.image_of):
        own = labels.image_of == image
        inside = [
            any(
                (cover[:2] <= box[:2]).all() and (cover[2:] >= box[2:]).all()
                for cover in found.cover[(found.image_of == image) & (found.category_of == kind)]
            )
            for box, kind in zip(labels.boxes[own], labels.category_of[own])
        ]
        shares.append(np.mean(inside))
    return np.mean(shares)


def test_the_worked_bound():
    assert recall.images_needed(0.9) == 9
    assert recall._allowed_loss(0.9, 49) == pytest.approx(0.0816, abs=1e-4)
    with pytest.raises(InputError, match='at least 9 unseen images'):
        recall.fit_promise([scenes(0, 50)], scenes(1, 8), 0.9)


def test_the_margin_is_the_smallest_that_meets_the_bound():
    own = scenes(1, 80)
    fitted = calibrate_results(own, Targets(recall=0.8), False, [scenes(0, 150)])
    n, found = fitted.promise['images'], finished(fitted, own[1])
    tighter = dataclasses.replace(
        fitted, promise=fitted.promise | dict(margin=fitted.promise['margin'] - 1e-3)
    )
    risks = [
        (n * (1 - slow_recall(own[0], f)) + 1) / (n + 1) for f in (found, finished(tighter, own[1]))
    ]
    assert risks[0] <= 0.2 < risks[1] and fitted.promise['median_growth'] < 2
    assert np.array_equal(np.isnan(found.cover[:, 0]), found.scores < fitted.promise['score_thr'])
    scored = score_covers(own[0], found)
    assert scored['recall']['value'] == pytest.approx(slow_recall(own[0], found))
    assert scored['covers_per_object'] == pytest.approx(fitted.promise['covers_per_object'])


def test_mean_recall_on_new_images():
    held_out, new = recall.Sample.of(scenes(0, 200)), recall.Sample.of(scenes(1, 3000))
    reached = []
    for seed in range(2, 122):
        promise = recall.attempt(held_out, recall.Sample.of(scenes(seed, 45)), 0.75)
        column = promise and recall.THRESHOLDS.tolist().index(promise['score_thr'])
        reached += [1 - new.losses(column, promise['margin']).mean()] if promise else []
    assert len(reached) > 110 and 0.745 < np.mean(reached) < 0.75 + 0.02 + 1 / 40


def test_a_refusal_names_a_recall_that_is_accepted():
    parts = [scenes(0, 100, missed=0.3)], scenes(1, 100, missed=0.3)
    with pytest.raises(InputError, match='90% is out of reach') as refusal:
        recall.fit_promise(*parts, 0.9)
    named = float(re.search(r'--recall (0\.\d+)', str(refusal.value))[1])
    assert 0.5 < named < 0.7 and recall.fit_promise(*parts, named)['recall'] == named


def test_the_probability_is_the_true_chance():
    fitted, (labels, raw) = calibrate_results(scenes(0, 800), Targets(), False), scenes(1, 800)
    found = finished(fitted, raw)
    assert np.abs(found.probabilities - found.scores**2).mean() < 0.02
    scores = score_chances(labels, found, 0.3)
    assert scores['probability']['ece'] < 0.025 and scores['score']['ece'] == pytest.approx(
        0.175, abs=0.02
    )


def test_a_class_that_the_labels_lack_is_not_counted_as_false():
    labels, raw = scenes(0, 400)
    only_a = labels.with_categories(CLASSES[:1]).with_categories(CLASSES)
    found = finished(calibrate_results((only_a, raw), Targets(), False), raw)
    assert np.abs(found.probabilities - found.scores**2).mean() < 0.04


def test_worked_laece():
    boxes = [annotation(n, 0, n, [0, 0, 10, 10], False) for n in (0, 1)]
    found = np.array([[0, 0, 10, 8], [50, 50, 60, 60], [0, 0, 10, 10.0]])
    results = Results(np.zeros(3, int), np.array([0, 0, 1]), np.array([0.9, 0.9, 0.7]), found)
    scores = score_chances(Labels([dict(id=0)], CLASSES, boxes), results, 0.3)['score']
    assert scores['laece'] == pytest.approx((abs(0.9 - 0.5 * 0.8) + abs(0.7 - 1)) / 2)
    assert scores['ece'] == pytest.approx((2 * 0.4 + 0.3) / 3)
