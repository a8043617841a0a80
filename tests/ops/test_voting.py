import math

import mmcv._ext
import pytest
import torch
import torchvision
from mmcv.ops import batched_nms
from oracles import candidates, slow_spreads, slow_vote

from mmdet_uncertainty import InputError
from mmdet_uncertainty.ops import var_voting_nms, var_voting_nms_batch

METHODS = ['hard', 'linear', 'gaussian']
PAIR = torch.tensor([[0.0, 0, 100, 100], [10, 0, 110, 100]]), torch.tensor([0.9, 0.8])
ONE_CLASS = torch.zeros(2, dtype=torch.long)


@pytest.mark.parametrize('dtype, tolerance', [(torch.float64, 1e-7), (torch.float32, 1e-5)])
@pytest.mark.parametrize('sigma_t, x1', [(0.02, 4.3374242), (0.01, 1.2791836)])
def test_worked_vote(sigma_t, x1, dtype, tolerance):
    stds = torch.tensor([[2.0] * 4, [1.0] * 4])
    picks = var_voting_nms(PAIR[0].to(dtype), PAIR[1], stds, ONE_CLASS, sigma_t=sigma_t)
    assert picks.boxes[0].tolist() == pytest.approx([x1, 0, 100 + x1, 100], abs=tolerance)
    assert picks.scores.tolist() == pytest.approx([0.9, 0.2097190], abs=1e-6)


@pytest.mark.parametrize(
    'method, keep, scores',
    [
        ('gaussian', [1, 0, 2, 3], [0.9, 0.59630775, 0.35275510, 0.18650459]),
        ('linear', [1, 0, 2, 3], [0.9, 0.6, 0.29024392, 0.2]),
        ('hard', [1, 0, 3], [0.9, 0.6, 0.2]),
    ],
)
def test_worked_suppression(method, keep, scores):
    boxes = torch.tensor([[6.0, 3, 8, 7], [3, 6, 9, 11], [3, 7, 10, 12], [1, 4, 13, 7]])
    inputs = boxes, torch.tensor([0.6, 0.9, 0.7, 0.2]), torch.ones(4, 4), torch.zeros(4).long()
    picks = var_voting_nms(*inputs, method=method, iou_threshold=0.3, min_score=0.01)
    assert picks.keep.tolist() == keep
    assert picks.scores.tolist() == pytest.approx(scores, abs=1e-6)


@pytest.mark.parametrize('method', METHODS)
@pytest.mark.parametrize('count, classes', [(1, 1), (33, 1), (400, 1), (300, 3), (60, 1203)])
@pytest.mark.parametrize(
    'options', [{}, dict(max_num=7, min_score=0.3, weight_by_score=True, sigma_t=0.2)]
)
def test_agrees_with_the_oracle(method, count, classes, options):
    inputs = candidates(count, classes, seed=count)
    picks = var_voting_nms(*inputs, method=method, **options)
    expected = slow_vote(*inputs, method=method, **options)
    assert picks.keep.tolist() == [index for _, _, index in expected]
    assert picks.scores.tolist() == pytest.approx([score for _, score, _ in expected], abs=1e-5)
    torch.testing.assert_close(
        picks.boxes, torch.tensor([box for box, _, _ in expected]).view(-1, 4)
    )


def test_spreads():
    images = [candidates(count, 2, seed=count) for count in (150, 0, 7)]
    for (boxes, scores, _, labels), picks in zip(
        images, var_voting_nms_batch(images, min_score=0.2)
    ):
        expected = slow_spreads(boxes, scores, labels, picks.keep, min_score=0.2)
        torch.testing.assert_close(picks.spreads, expected, atol=1e-4, rtol=1e-4)


def test_without_a_vote_it_is_hard_nms():
    boxes, scores, stds, labels = candidates(3000, 5)
    picks = var_voting_nms(
        boxes, scores, 0 * stds + 1, labels, method='hard', sigma_t=1e-9, min_score=0
    )
    assert torch.equal(picks.keep, torchvision.ops.batched_nms(boxes, scores, labels, 0.5))
    assert torch.equal(picks.boxes, boxes[picks.keep])


@pytest.mark.skipif(mmcv._ext.__file__.endswith('.py'), reason='needs a compiled mmcv')
@pytest.mark.parametrize('method', METHODS)
def test_without_a_vote_it_is_compiled_mmcv(method):
    boxes, scores, stds, labels = candidates(600, 3)
    scores, options = 0.1 + 0.9 * scores, dict(method=method, iou_threshold=0.4, min_score=0.05)
    cfg = (
        dict(type='nms', iou_threshold=0.4) if method == 'hard' else dict(options, type='soft_nms')
    )
    kept, keep = batched_nms(boxes, scores, labels, cfg)
    picks = var_voting_nms(boxes, scores, 0 * stds + 1, labels, sigma_t=1e-9, **options)
    assert torch.equal(picks.keep, keep)
    torch.testing.assert_close(
        torch.column_stack([picks.boxes, picks.scores]), kept, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize('seed', range(3))
@pytest.mark.parametrize('method', METHODS)
def test_symmetries(method, seed):
    inputs = boxes, scores, stds, labels = candidates(500, 2, seed, dtype=torch.float64)
    copies = [tensor.clone() for tensor in inputs]
    picks = var_voting_nms(*inputs, method=method)
    assert all(map(torch.equal, inputs, copies))

    order = torch.randperm(500)
    shuffled = var_voting_nms(*(tensor[order] for tensor in inputs), method=method)
    assert torch.equal(order[shuffled.keep], picks.keep)
    torch.testing.assert_close(shuffled.boxes, picks.boxes)
    mirror, sign = [2, 1, 0, 3], boxes.new_tensor([-1, 1, -1, 1])
    for move, moved_stds in (
        (lambda b: b + 1e6, stds),
        (lambda b: b * b.new_tensor([7, 0.01, 7, 0.01]), stds * 3),
        (lambda b: b[:, mirror] * sign, stds[:, mirror]),
    ):
        moved = var_voting_nms(move(boxes), scores, moved_stds, labels, method=method)
        assert torch.equal(moved.keep, picks.keep)
        torch.testing.assert_close(moved.boxes, move(picks.boxes))

    own = labels == 0
    alone = var_voting_nms(*(tensor[own] for tensor in inputs), method=method)
    torch.testing.assert_close(alone.boxes, picks.boxes[own[picks.keep]])
    voters = (torchvision.ops.box_iou(boxes[picks.keep], boxes) > 0) & (
        labels[picks.keep, None] == labels
    )
    for box, mask in zip(picks.boxes, voters):
        assert (boxes[mask].amin(0) <= box).all() and (box <= boxes[mask].amax(0)).all()


def test_ties_go_in_input_order():
    boxes, scores, stds, labels = candidates(300, 4)
    picks = var_voting_nms(boxes, 0 * scores + 0.5, stds, labels, method='hard', iou_threshold=1)
    assert picks.keep.tolist() == list(range(300))


@pytest.mark.parametrize(
    'first, second, x1',
    [(0, 1, 0), (1, 0, 10), (math.inf, 1, 10), (0, 0, 1.607), (math.inf, math.inf, 1.607)],
)
def test_extreme_stds(first, second, x1):
    stds = torch.tensor([[first] * 4, [second] * 4], dtype=torch.float32)
    assert var_voting_nms(*PAIR, stds, ONE_CLASS).boxes[0, 0] == pytest.approx(x1, abs=1e-3)


def test_empty_and_inverted_boxes_stay_as_they_are():
    boxes = torch.tensor([[5.0, 5, 5, 5], [9, 9, 1, 1], [0, 0, 10, 10]])
    picks = var_voting_nms(
        boxes, torch.tensor([0.9, 0.8, 0.7]), torch.ones(3, 4), torch.zeros(3).long()
    )
    assert torch.equal(picks.boxes, boxes)
    assert var_voting_nms(*candidates(0, 1)).boxes.shape == (0, 4)
    assert len(var_voting_nms(*candidates(9, 1), min_score=2).keep) == 0


@pytest.mark.parametrize('dtype', [torch.float16, torch.bfloat16, torch.float32])
def test_any_layout_and_precision(dtype):
    *reals, labels = candidates(200, 80)
    reals = [tensor.to(dtype) for tensor in reals]
    strided = [tensor.repeat_interleave(2, 0)[::2].requires_grad_() for tensor in reals]
    expected = var_voting_nms(*(tensor.float() for tensor in reals), labels)
    assert all(map(torch.equal, var_voting_nms(*strided, labels.int()), expected))


def test_far_from_the_origin_in_float32():
    picks = var_voting_nms(PAIR[0] + 1e6, PAIR[1], torch.tensor([[2.0] * 4, [1.0] * 4]), ONE_CLASS)
    assert picks.boxes[0, 0].item() == pytest.approx(1e6 + 4.337, abs=0.07)


@pytest.mark.parametrize(
    'position, value, message',
    [
        (0, math.nan, 'boxes'),
        (0, math.inf, 'boxes'),
        (1, math.nan, 'scores'),
        (2, math.nan, 'stds'),
        (2, -1, 'stds'),
        (3, -1, 'labels'),
        (3, 2**40, 'labels'),
    ],
)
def test_bad_values_are_named(position, value, message):
    inputs = candidates(50, 2)
    inputs[position][17] = value
    with pytest.raises(InputError, match=message):
        var_voting_nms(*inputs)


def test_bad_shapes_and_settings_are_named():
    boxes, scores, stds, labels = inputs = candidates(5, 1)
    with pytest.raises(InputError, match=r'\(4, 4\)'):
        var_voting_nms(boxes, scores, stds[:4], labels)
    with pytest.raises(InputError, match='limit'):
        var_voting_nms(*(tensor[:1].expand(10**7 + 1, *tensor.shape[1:]) for tensor in inputs))
    for name, value in dict(method='soft', sigma_t=0, iou_threshold=50, min_score=-1).items():
        with pytest.raises(InputError, match=name):
            var_voting_nms(*inputs, **{name: value})
