import json
from pathlib import Path

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy import stats

from mmdet_uncertainty.datasets.labels import Labels
from mmdet_uncertainty.datasets.results import from_records
from mmdet_uncertainty.evaluation.audit import audit_labels
from mmdet_uncertainty.evaluation.average_precision import AveragePrecision
from mmdet_uncertainty.evaluation.controls import size_only_stds
from mmdet_uncertainty.evaluation.matching import pair_up
from mmdet_uncertainty.evaluation.shapes import Gaussian, StudentT
from mmdet_uncertainty.evaluation.summary import summarise
from mmdet_uncertainty.evaluation.verdict import judge


def scene(seed, images=30, copies=2, noise=0.05, crowds=0.1):
    """Labels, and results whose errors really have the stated σ."""
    rng, annotations, results = np.random.default_rng(seed), [], []
    for image in range(images):
        for _ in range(rng.integers(8)):
            start, size = rng.uniform(0, 600, 2), rng.uniform(15, 150) * rng.uniform(0.8, 1.2, 2)
            ids = dict(image_id=image, category_id=int(rng.choice([0, 5])))
            crowd = int(rng.random() < crowds)
            annotations.append(dict(ids, bbox=[*start, *size], area=size.prod(), iscrowd=crowd))
            for _ in range(copies):
                stds = noise * np.tile(size, 2) * rng.uniform(0.2, 2, 4)
                box = np.concatenate([start, start + size]) + rng.normal(0, stds)
                box = [*box[:2], *(box[2:] - box[:2])]
                results.append(
                    dict(ids, bbox=box, bbox_std=list(stds), score=round(rng.uniform(0.3, 1), 2))
                )
    categories = [dict(id=number, name=str(number)) for number in (0, 5, 9)]
    return Labels([dict(id=n) for n in range(images)], categories, annotations), results


def detections(labels, results):
    return from_records(results, labels, Path('results'))


@pytest.mark.parametrize('seed, images, copies', [(0, 30, 2), (1, 30, 3), (2, 4, 60)])
def test_precision_and_matches_are_pycocotools(seed, images, copies):
    labels, results = scene(seed, images, copies, noise=0.08)
    truth = COCO()
    truth.dataset = json.loads(labels.as_json())
    truth.createIndex()
    peer = COCOeval(truth, truth.loadRes([dict(record) for record in results]), 'bbox')
    peer.evaluate(), peer.accumulate(), peer.summarize()
    summary = summarise(labels, detections(labels, results))
    ours = [summary[name] for name in ('AP', 'AP50', 'AP75', 'AP_small', 'AP_medium', 'AP_large')]
    assert [-100 if value is None else value for value in ours] == pytest.approx(
        100 * peer.stats[:6]
    )

    expected = {
        (int(label) - 1, results[found - 1]['bbox'][0])
        for e in peer.evalImgs
        if e and e['aRng'] == peer.params.areaRng[0]
        for found, label, ignored in zip(e['dtIds'], e['dtMatches'][0], e['dtIgnore'][0])
        if label and not ignored
    }
    pairs = pair_up(labels, detections(labels, results))
    assert set(zip(pairs.annotation_of, pairs.results.boxes[:, 0])) == expected


def test_an_image_weight_of_zero_removes_the_image():
    labels, results = scene(0)
    half = labels.subset(range(15))
    weighted = AveragePrecision(labels, detections(labels, results)).by_threshold(
        np.arange(30) < 15
    )
    np.testing.assert_allclose(
        weighted, AveragePrecision(half, detections(half, results)).by_threshold()
    )


def test_worked_scores():
    errors, stds = np.array([0.5, 1, -1]), np.array([0.1, 0.5, 1])
    assert Gaussian().nll(errors, stds).mean() == pytest.approx(4.9203611)
    assert Gaussian().crps(errors, stds).mean() == pytest.approx(0.5908061)


def test_scores_agree_with_independent_libraries():
    scoringrules = pytest.importorskip('scoringrules')
    labels, results = scene(0, images=300, copies=1, noise=0.02)
    found = detections(labels, results)
    pairs, scores = pair_up(labels, found), summarise(labels, found)['uncertainty']
    model = {name: score['value'] for name, score in scores['model'].items()}
    normal = pairs.truths, pairs.results.boxes, pairs.stds
    assert model['crps'] == pytest.approx(scoringrules.crps_normal(*normal).mean())
    assert model['nll'] == pytest.approx(scoringrules.logs_normal(*normal).mean())
    errors, stds = np.abs(pairs.errors).ravel(), pairs.stds.ravel()
    assert model['rank_correlation'] == pytest.approx(stats.spearmanr(stds, errors)[0])

    def remaining(order):
        return np.array([errors[order[: len(order) * k // 20]].mean() for k in range(1, 21)])

    ause = (remaining(stds.argsort()) - remaining(errors.argsort())).mean() / errors.mean()
    assert model['ause'] == pytest.approx(ause, abs=2e-3)
    coverage = scores['model']['edge_coverage_90']
    assert coverage['low'] < 0.9 < coverage['high'] < coverage['low'] + 0.03
    assert model['calibration_error'] < 0.01
    assert model['nll'] < scores['size_only']['nll']['low']
    assert sum(group['matches'] for group in scores['by_size'].values()) == scores['matches']


def test_the_baseline_finds_a_law_of_size():
    rng = np.random.default_rng(0)
    sides = rng.uniform(10, 300, (5000, 4))
    stds = 0.3 * sides**0.6
    np.testing.assert_allclose(size_only_stds(rng.normal(0, stds), sides), stds, rtol=0.05)


def test_the_second_control_learns_from_score_and_border_and_nothing_else():
    labels, results = scene(0, images=400, copies=1, noise=1e-9, crowds=0)
    rng = np.random.default_rng(0)
    for image in labels.images:
        image.update(width=800, height=800)
    for record in results:
        x, y, width, height = record['bbox']
        stds = 0.05 * np.array([width, height] * 2) * np.exp(-3 * (record['score'] - 0.3))
        stds[:2] *= 1 - 3 * (0.3 - np.clip([x / width, y / height], 0, 0.3))
        x1, y1, x2, y2 = rng.normal([x, y, x + width, y + height], stds)
        record.update(bbox=[x1, y1, x2 - x1, y2 - y1], bbox_std=list(stds))
    scores = summarise(labels, detections(labels, results))['uncertainty']
    true, size, control = (
        scores[n]['nll']['value'] for n in ('model', 'size_only', 'score_size_border')
    )
    assert control == pytest.approx(true, abs=0.03) and size > true + 0.2


def test_no_results_and_no_labels():
    labels, results = scene(0)
    assert summarise(labels, detections(labels, []))['AP'] == 0
    unlabelled = Labels(labels.images, labels.categories, [])
    assert summarise(unlabelled, detections(unlabelled, results))['AP'] is None


def test_heavy_tailed_scores_agree_with_scoringrules():
    scoringrules = pytest.importorskip('scoringrules')
    errors, stds = np.array([0.5, -7, 0]), np.array([0.1, 0.5, 2])
    peer, shape = (errors, 2.5, 0, 0.6 * stds), StudentT(2.5, 0.6)
    np.testing.assert_allclose(shape.crps(errors, stds), scoringrules.crps_t(*peer))
    np.testing.assert_allclose(shape.nll(errors, stds), scoringrules.logs_t(*peer))
    assert shape.half_width(0.9) == pytest.approx(stats.t.interval(0.9, 2.5, scale=0.6)[1])


def test_the_verdict_names_the_class_whose_bars_fall_short():
    labels, results = scene(0, images=200, copies=1, noise=0.02, crowds=0)

    def verdict(narrow):
        for record in results:
            margin = np.array(record['bbox_std']) * (
                1.2 if record['category_id'] in narrow else 2.3
            )
            x, y, width, height = record['bbox']
            for key, m in (('bbox_outer', margin), ('bbox_inner', -margin)):
                record[key] = [x - m[0], y - m[1], width + m[0] + m[2], height + m[1] + m[3]]
            record['coverage_level'] = 0.9
        return judge(summarise(labels, detections(labels, results)))

    good, bad = verdict(()), verdict((5,))
    assert good.findings[1].good and 'No class or size fell short' in good.findings[1].text
    assert bad.findings[1].good is False and 'fell short for 5 (' in bad.findings[1].text
    assert ', 0 (' not in bad.findings[1].text and 'calibrate' in bad.advice[0]


def test_audit_puts_each_fault_first_in_its_own_list():
    labels, results = scene(0, copies=1, noise=0.01, crowds=0)
    boxes = labels.annotations
    boxes[7]['bbox'][2] *= 1.3
    boxes[8]['bbox'][2] *= 2.4  # past an IoU of 0.5
    boxes[12]['category_id'] = 5 - boxes[12]['category_id']
    boxes[20]['iscrowd'] = 1
    boxes.append(boxes[9] | dict(bbox=[2000, 0, 50, 50]))
    del boxes[30]
    found = detections(labels, results)
    audit = audit_labels(labels, found)
    moved, missing, spurious, wrong = audit.findings.values()
    assert set(moved.annotation_of[:2]) == {7, 8} and moved.doubts[2] < 0.2
    assert audit.distances(labels, 7, 7).argmax() == 2 and len(moved.doubts) == len(boxes) - 1
    assert missing.detection_of[0] == 30 and 20 not in missing.detection_of
    assert spurious.annotation_of[0] == len(boxes) - 1
    assert (wrong.annotation_of[0], wrong.detection_of[0]) == (12, 12) and wrong.doubts[0] > 0.9
    nothing = audit_labels(labels, detections(labels, [])).findings
    assert (nothing['moved'].detection_of == -1).all() and not len(nothing['missing'].doubts)
