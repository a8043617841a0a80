import numpy as np
import pytest
import torch

from mmdet_uncertainty import InputError
from mmdet_uncertainty.calibration import fit_calibration
from mmdet_uncertainty.ops.calibration import Calibration

# Format 1, as released. It must open in every later release.
FORMAT_1 = b"""{"format_version": 1, "level": 0.9, "min_score": 0.3, "matches": 50,
"knots": [0], "powers": [2, 7],
"size_power": 0.5, "edge_scales": [100, 200, 300, 400], "class_scales": [1, 0.5],
"class_multiples": [2, 3], "vote": {}, "weights": ""}"""


def edges(count, rng):
    """Raw σ that is wrong by a power, by size, by edge and by class. Class 2 is rare."""
    sides, labels = (
        rng.uniform(20, 200, (count, 1)).repeat(4, 1),
        rng.choice(3, count, p=(0.6, 0.395, 0.005)),
    )
    raw = rng.uniform(0.01, 0.06, (count, 4))
    true = sides**0.8 * raw**1.4 * (3, 4, 5, 6) * np.array([1, 1.5, 1])[labels, None]
    return rng.normal(0, true), raw * sides, sides, labels, true


def applied(calibration, stds, sides, labels):
    boxes = np.hstack([0 * sides[:, :2], sides[:, :2]])
    return boxes, *(
        t.numpy() for t in calibration.apply(*map(torch.from_numpy, (boxes, stds, labels)))
    )


def test_calibrated_sigma_is_the_true_spread():
    errors, stds, sides, labels, true = edges(4000, np.random.default_rng(0))
    fitted = fit_calibration(errors, stds, sides, labels, 3)
    common = labels < 2
    np.testing.assert_allclose(
        applied(fitted, stds, sides, labels)[1][common], true[common], rtol=0.08
    )
    assert fitted.class_scales[2] == 1


@pytest.mark.parametrize('level', [0.8, 0.9])
def test_mean_coverage_over_random_splits(level):
    rng = np.random.default_rng(1)
    errors, stds, sides, labels, _ = edges(1200, rng)
    coverage = []
    for _ in range(200):
        seen = rng.permutation(300).repeat(4) < 150  # by image, with four boxes in each
        fitted = fit_calibration(errors[seen], stds[seen], sides[seen], labels[seen], 3, level)
        boxes, _, inner, outer = applied(fitted, stds, sides, labels)
        coverage.append(
            ((boxes + errors - inner) * (boxes + errors - outer) <= 0).all(axis=1)[~seen].mean()
        )
    assert np.mean(coverage) == pytest.approx(level, abs=0.005)


def test_a_floor_in_raw_sigma_does_not_inflate_the_large_ones():
    rng, sides, labels = np.random.default_rng(0), np.full((2000, 4), 100.0), np.zeros(2000, int)
    true = rng.choice([0.2, 4.0, 6.0], sides.shape, p=(0.6, 0.2, 0.2))
    raw = true.clip(0.6) * rng.lognormal(0, 0.2, sides.shape)
    fitted = fit_calibration(rng.normal(0, true), raw, sides, labels, 1)
    stds = applied(fitted, raw, sides, labels)[1]
    assert [stds[true == t].mean() for t in (0.2, 4, 6)] == pytest.approx([0.2, 4, 6], rel=0.15)


def test_too_few_matches():
    sample = edges(19, np.random.default_rng(0))[:4]
    assert fit_calibration(*sample, 3, level=0.95).matches == 19
    with pytest.raises(InputError, match='at least 99 detections.*there are 19'):
        fit_calibration(*sample, 3, level=0.99)


def test_stored_format():
    calibration = Calibration.from_tensor(torch.tensor(list(FORMAT_1), dtype=torch.uint8))
    stds, inner, outer = calibration.apply(
        torch.tensor([[0.0, 0, 100, 100]]), torch.full((1, 4), 10.0), torch.tensor([1])
    )
    expected = [5, 10, 15, 20], [15, 30, 55, 50], [-15, -30, 145, 160]
    assert torch.cat([stds, inner, outer]).round().tolist() == list(expected)
    assert Calibration.from_tensor(calibration.to_tensor()) == calibration
    for content, message in (
        (FORMAT_1.replace(b': 1,', b': 3,'), 'format 3'),
        (FORMAT_1[:-9], 'damaged'),
    ):
        with pytest.raises(InputError, match=message):
            Calibration.from_tensor(torch.tensor(list(content), dtype=torch.uint8))
