"""Every family of heads, swapped from a config file with `_base_`."""

import copy
import pickle

import pytest
import torch
from detectors import (
    FAMILIES,
    batch,
    build,
    config,
    losses,
    predict,
    total_loss,
    variance_parameters,
)
from mmengine.model import revert_sync_batchnorm

from mmdet_uncertainty.engine.bfloat16 import bfloat16_layers
from mmdet_uncertainty.models.box_stage import box_stage, switch_voting_on, variance_head
from mmdet_uncertainty.models.pipeline import Pipeline


@pytest.fixture(scope='module', params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope='module')
def swapped(family):
    from mmengine.registry import init_default_scope

    init_default_scope('mmdet')
    model = build(config(family))
    for parameter in variance_parameters(model).values():
        torch.nn.init.normal_(parameter, std=0.1)
    return model


@pytest.mark.parametrize('empty', [False, True])
def test_every_parameter_takes_part(family, swapped, empty):
    """DDP hangs otherwise."""
    if empty and family == 'point_rend':
        pytest.skip('stock PointRend cannot train on a batch with no objects')
    swapped.train().zero_grad()
    logged = losses(swapped, *batch(empty))
    swapped.parse_losses(logged)[0].backward()
    gradients = [parameter.grad for parameter in variance_parameters(swapped).values()]
    assert gradients and all(grad is not None and grad.isfinite().all() for grad in gradients)
    assert empty or any(grad.any() for grad in gradients)
    assert ('loss_variance' in logged) == (not hasattr(swapped, 'roi_head'))


def test_beside_leaves_the_stock_detector_exactly_as_it_is(family):
    stock = build(config(family, swapped=False))
    ours = build(config(family, votes=False, objective='beside'))
    for model in (stock, ours):
        torch.manual_seed(3)
        total_loss(model, *batch()).backward()
    theirs = dict(stock.named_parameters())
    for name, parameter in ours.named_parameters():
        if '.variance.' not in name and parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, theirs[name].grad, msg=name)
    for expected, found in zip(predict(stock), predict(ours)):
        assert len(found) and found.bbox_stds.shape == (len(found), 4)
        assert all(torch.equal(value, found.get(name)) for name, value in expected.items())


@pytest.mark.parametrize('where', [0, 0.5])
def test_hard_suppression_without_the_vote_returns_stocks_detections(family, where):
    """Also at a threshold among the scores, below which centerness takes some that passed it."""
    stock = build(config(family, swapped=False))
    ours = build(config(family, votes=False, objective='beside'))
    stages = box_stage(stock), box_stage(ours)
    if not variance_head(ours).has_nms:
        pytest.skip('it has no NMS')
    switch_voting_on(ours, vote=False)
    scores = predict(stock)[0].scores
    for stage in stages if where else ():
        stage.test_cfg.score_thr = 1.01 * scores.quantile(where).item()
    for expected, detections in zip(predict(stock), predict(ours)):
        assert torch.equal(detections.scores, expected.scores)
        if len(expected.scores.unique()) == len(expected):  # mmcv orders equal scores its own way
            assert torch.equal(detections.bboxes, expected.bboxes)


def test_stds_are_in_the_pixels_of_their_boxes(swapped):
    for plain, rescaled in zip(predict(swapped, rescale=False), predict(swapped)):
        scale = torch.tensor([2.0, 1.25, 2.0, 1.25])
        sized = (plain.bboxes[:, 2:] - plain.bboxes[:, :2]).amin(1) > 0.1
        assert sized.any()
        for field in ('bboxes', 'bbox_stds'):
            expected = plain.get(field)[sized]
            torch.testing.assert_close(
                rescaled.get(field)[sized] * scale, expected, rtol=1e-3, atol=1e-3
            )


def test_each_std_comes_from_the_same_place_as_its_box(swapped, monkeypatch):
    """Autograd shows which features σ reads. Changing just those must move that very box."""
    head, seen = variance_head(swapped), []
    take_features = head.take_features

    def as_leaves():
        seen[:] = [(layer, x.detach().requires_grad_()) for layer, x in take_features()]
        return seen

    with monkeypatch.context() as patch:
        patch.setattr(head, 'take_features', as_leaves)
        patch.setattr(
            torch.Tensor, 'detach', lambda x: x if any(x is y for _, y in seen) else x.data
        )
        found = swapped.eval().predict(*batch(), False, Pipeline())[1].pred_instances
    sides = found.bboxes[:, 2:] - found.bboxes[:, :2]
    free_to_move = ((sides > 1) & (sides < 100)).any(dim=1).nonzero()[:, 0]
    index = free_to_move[sides[free_to_move].amin(1).argsort()[len(free_to_move) * 4 // 5]]
    grads = torch.autograd.grad(
        found.bbox_stds[index].sum(), [x for _, x in seen], allow_unused=True
    )
    ((level, grad),) = [(n, g) for n, g in enumerate(grads) if g is not None and g.any()]
    read = (grad != 0).any(dim=1 if grad.dim() == 4 else -1, keepdim=True)
    assert 1 <= read.sum() <= 9

    def box_survives(changed):
        """With noise added to those inputs of the box layer."""
        calls = iter(range(99))

        def disturb(_, inputs):
            noise = changed * torch.randn_like(grad)
            return (inputs[0] + noise, *inputs[1:]) if next(calls) == level else None

        layers = {layer for layer, _ in seen}
        if layers == {head}:  # DETR: the class comes from the same query, and must stay
            layers = {
                getattr(head, 'reg_ffn', None) or head.reg_branches[len(swapped.decoder.layers) - 1]
            }
            calls = iter(lambda: 0, None)
        hooks = [layer.register_forward_pre_hook(disturb) for layer in layers]
        boxes = predict(swapped, rescale=False, pipeline=Pipeline())[1].bboxes
        for hook in hooks:
            hook.remove()
        return torch.isclose(boxes, found.bboxes[index], rtol=1e-6, atol=0).all(dim=1).any()

    assert box_survives(~read)
    assert not box_survives(read)


def test_survives_pickle_deepcopy_and_batch_norm_conversion(swapped):
    total_loss(swapped.train(), *batch())
    swapped.zero_grad()
    for module in swapped.modules():  # MMDetection's own note of the last batch
        getattr(module, '_raw_positive_infos', {}).clear()
    expected = predict(swapped)[0]
    converted = revert_sync_batchnorm(copy.deepcopy(swapped))
    for clone in (converted, pickle.loads(pickle.dumps(swapped))):
        assert torch.equal(predict(clone)[0].bbox_stds, expected.bbox_stds)


def test_trains_in_bfloat16(swapped):
    with bfloat16_layers(swapped):
        assert total_loss(swapped.train(), *batch()).isfinite()
