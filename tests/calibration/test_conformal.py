import numpy as np
import pytest
import torch

from mmdet_uncertainty import InputError
from mmdet_uncertainty.calibration import at_level, fit_calibration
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
        (FORMAT_1.replace(b': 1,', b': 4,'), 'format 4'),
        (FORMAT_1[:-9], 'damaged'),
    ):
        with pytest.raises(InputError, match=message):
            Calibration.from_tensor(torch.tensor(list(content), dtype=torch.uint8))


def coverage_of(calibration, errors, stds, sides, labels):
    boxes, _, inner, outer = applied(calibration, stds, sides, labels)
    return ((boxes + errors - inner) * (boxes + errors - outer) <= 0).all(axis=1)


def test_heavy_tails_are_fitted_and_every_level_holds():
    rng = np.random.default_rng(0)
    _, stds, sides, labels, true = edges(12_000, rng)
    sample = 0.3 * true * rng.standard_t(2.5, true.shape), stds, sides, labels
    fitted = fit_calibration(*(part[:6000] for part in sample), 3)
    assert fitted.error_shape[0] == pytest.approx(2.5, abs=0.4)
    stored = Calibration.from_tensor(fitted.to_tensor())
    for level, slack in ((0.5, 0.025), (0.99, 0.005)):
        other = at_level(stored, level)
        assert other == fit_calibration(*(part[:6000] for part in sample), 3, level)
        assert coverage_of(other, *sample)[6000:].mean() == pytest.approx(level, abs=slack)
    with pytest.raises(InputError, match='at least 9999'):
        at_level(stored, 0.9999)


@pytest.mark.parametrize('group', ['medium boxes', 'a rare class'])
def test_a_group_that_falls_short_is_widened(group):
    rng = np.random.default_rng(0)
    sides = rng.choice([20.0, 60, 200], (6000, 1), p=(0.45, 0.1, 0.45)).repeat(4, axis=1)
    labels = (rng.random(6000) < 0.025).astype(int)
    worse = sides[:, 0] == 60 if group == 'medium boxes' else labels == 1
    sample = rng.normal(0, 0.02 * sides * (1 + worse[:, None])), 0.02 * sides, sides, labels
    covered = coverage_of(fit_calibration(*(part[:3000] for part in sample), 2), *sample)[3000:]
    assert covered[worse[3000:]].mean() > 0.84  # with one multiple for all, it is near 0.5


def test_an_older_format_has_only_its_own_level():
    old = Calibration.from_tensor(torch.tensor(list(FORMAT_1), dtype=torch.uint8))
    assert at_level(old, 0.9) == old and not (old.promise or old.chance_weights)
    with pytest.raises(InputError, match='only the level 0.9'):
        at_level(old, 0.99)
