import math

import pytest
import torch
from detectors import batch, build, config, predict, sample, shrunk, total_loss, variance_parameters
from mmdet.models import RetinaHead
from mmdet.registry import MODELS, TASK_UTILS
from mmengine.config import Config
from mmengine.runner import load_state_dict
from mmengine.structures import InstanceData

from mmdet_uncertainty import InputError, KLLoss, VarVotingNMS, register_head
from mmdet_uncertainty.models.suppression import VoteSettings, vote_settings
from mmdet_uncertainty.shipped import find_config, shipped_configs


def roi_head(coder='DeltaXYWHBBoxCoder', agnostic=False, **loss):
    return MODELS.build(
        dict(
            type='Shared2FCBBoxHead',
            in_channels=2,
            roi_feat_size=1,
            fc_out_channels=8,
            num_classes=3,
            reg_class_agnostic=agnostic,
            bbox_coder=dict(type=coder),
            loss_bbox=dict(type='KLLoss', **loss),
        )
    )


@pytest.mark.parametrize('coder', ['DeltaXYWHBBoxCoder', 'CornerBBoxCoder'])
@pytest.mark.parametrize('agnostic', [False, True])
@pytest.mark.parametrize(
    'objective, key, expected',
    [
        # Errors of 0.5, 0, 2 and 0 tenths at σ² = 4: (0.125 + 1.5) / 4 + 4 · ln(4) / 2 = 3.178839.
        ('paper', 'loss_bbox', 3.178839 / 2),
        ('tempered', 'loss_bbox', 2 * 3.178839 / 2),
        ('beside', 'loss_variance', 3.178839 / 4),
    ],
)
def test_roi_loss_is_the_papers_under_any_coder(coder, agnostic, objective, key, expected):
    head = roi_head(coder, agnostic, objective=objective, kl_weight=1.0, hidden_channels=0)
    assert head.variance.weight.shape == head.fc_reg.weight.shape
    for parameter in (*head.fc_reg.parameters(), *head.variance.parameters()):
        parameter.data.zero_()
    head.variance.bias.data[-4:] = 6 * math.atanh(
        math.log(4) / 6
    )  # the last class's, through the bound
    rois = torch.tensor([[0.0, 0, 0, 100, 50]] * 2)
    targets = head.bbox_coder.encode(rois[:, 1:], torch.tensor([[5.0, 0, 120, 50]] * 2))
    losses = head.loss(
        *head(torch.randn(2, 2, 1, 1)),
        rois,
        torch.tensor([2, 3]),
        torch.ones(2),
        targets,
        torch.ones(2, 4),
    )
    assert losses[key].item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize('family', ['retinanet', 'fcos_normed', 'atss', 'gfl', 'rtmdet'])
@pytest.mark.parametrize('empty', [False, True])
def test_dense_boxes_can_learn_from_the_kl_loss(family, empty):
    model = build(config(family, objective='paper'))
    loss = model(*batch(empty), mode='loss')['loss_bbox']
    loss.backward()
    box_layer = model.bbox_head._box_layers()[0]
    assert box_layer.weight.grad is not None and (loss == 0) == empty
    assert any(p.grad.any() for p in variance_parameters(model).values()) != empty


def test_corner_coder():
    coder = TASK_UTILS.build(dict(type='CornerBBoxCoder'))
    anchors, labels = torch.tensor([[10.0, 10, 110, 60]]), torch.tensor([[15.0, 5, 130, 60]])
    offsets = coder.encode(anchors, labels)
    assert offsets[0].tolist() == pytest.approx([0.5, -1, 2, 0])
    assert coder.decode(anchors, offsets.repeat(1, 2), (55, 120)).tolist() == [[15, 5, 120, 55] * 2]


@pytest.mark.parametrize(
    'stored, wanted',
    [('DeltaXYWHBBoxCoder', 'CornerBBoxCoder'), ('CornerBBoxCoder', 'DeltaXYWHBBoxCoder')],
)
def test_the_other_coders_checkpoint_is_refused(stored, wanted):
    load_state_dict(roi_head(stored), roi_head(stored).state_dict())
    with pytest.raises(InputError, match=stored):
        load_state_dict(roi_head(wanted), roi_head(stored).state_dict())


@pytest.mark.parametrize('family', ['faster', 'retinanet'])
def test_a_stock_checkpoint_loads_but_gives_no_error_bars_until_trained(family):
    stock = build(config(family, swapped=False))
    plain, voting = build(config(family, votes=False)), build(config(family))
    for model in (plain, voting):
        load_state_dict(model, stock.state_dict())
    found = predict(plain)[0]
    assert torch.equal(found.bboxes, predict(stock)[0].bboxes) and 'bbox_stds' not in found
    with pytest.raises(InputError, match='no trained variance'):
        predict(voting)
    total_loss(voting.train(), *batch())
    assert 'bbox_stds' in predict(voting)[0]


def test_wrong_number_of_classes():
    model, other = build(config('faster')), config('faster')
    with pytest.raises(InputError, match='num_classes=3'):
        total_loss(model, batch()[0][:1], [sample([[1, 1, 50, 50]], labels=[3])])
    other.roi_head.bbox_head.num_classes = 5
    load_state_dict(model, build(other).state_dict())
    with pytest.raises(InputError, match='Set num_classes'):
        predict(model)


def test_a_nan_in_any_loss_stops_training():
    model = build(config('faster'))
    model.rpn_head.loss_cls.loss_weight = math.nan
    with pytest.raises(InputError, match='loss_rpn_cls turned NaN'):
        total_loss(model, *batch())


@pytest.mark.parametrize('family', ['mask', 'retinanet'])
@pytest.mark.parametrize('starved', ['score_thr', 'min_bbox_size'])
def test_no_detections(family, starved):
    cfg = config(family)
    cfg.test_cfg.get('rcnn' if starved == 'score_thr' else 'rpn', cfg.test_cfg)[starved] = 1e4
    assert [found.bbox_stds.shape for found in predict(build(cfg))] == [(0, 4)] * 2


def test_options():
    assert KLLoss(beta=0.11, reduction='mean', loss_weight=2).box_loss.beta == 0.11
    assert type(KLLoss(box_loss=dict(type='CIoULoss')).box_loss).__name__ == 'CIoULoss'
    with pytest.raises(InputError, match="Did you mean 'objective'"):
        KLLoss(objectve='paper')
    with pytest.raises(InputError, match="Did you mean 'sigma_t'"):
        VarVotingNMS(sigmat=0.1)
    nms = dict(type='VarVotingNMS', iou_threshold=0.6, split_thr=10)
    settings = vote_settings(dict(nms=nms, score_thr=0.07, max_per_img=9))
    assert settings == VoteSettings('gaussian', 0.6, max_num=9, score_thr=0.07, voter_thr=0.07)


def test_the_vote_weighs_sigma_relative_to_size():
    """In pixels, the smaller box's smaller σ would pull the vote its way."""
    boxes = torch.tensor([[0.0, 0, 100, 100], [0, 0, 80, 100]])
    stds = 0.1 * boxes[:, [2, 3, 2, 3]]
    found = InstanceData(
        bboxes=boxes, bbox_stds=stds, scores=torch.tensor([0.9, 0.8]), labels=torch.zeros(2).long()
    )
    voted = VoteSettings(sigma_t=1e9, spread_weight=2)([found])[0]
    assert voted.bboxes[0, 2].item() == pytest.approx(90)
    # The other box, at an IoU of 0.8, disagrees by 20 px on x2 alone.
    spread_squared = 0.8**8 * 20**2 / (1 + 0.8**8)
    assert voted.bbox_stds[0].tolist() == pytest.approx(
        [10, 10, (100 + 2 * spread_squared) ** 0.5, 10]
    )


@pytest.mark.parametrize('family', ['faster', 'atss'])
def test_the_hook_is_the_same_vote_and_keeps_the_configs_suppression(family):
    class Runner:
        model = build(config(family, votes=False))

    unvoted = predict(Runner.model)[0]
    VarVotingNMS(sigma_t=1).before_run(Runner)
    hooked = predict(Runner.model)[0]
    assert torch.equal(hooked.scores, unvoted.scores) and not torch.equal(
        hooked.bboxes, unvoted.bboxes
    )
    cfg = config(family)
    cfg.test_cfg.get('rcnn', cfg.test_cfg).nms.update(method='hard', sigma_t=1, min_score=0)
    assert torch.equal(predict(build(cfg))[0].bboxes, hooked.bboxes)


def test_voting_without_a_variance_is_refused():
    cfg = config('faster', swapped=False)

    class Runner:
        model = build(cfg)

    with pytest.raises(InputError, match='Shared2FCBBoxHead has none'):
        VarVotingNMS().before_run(Runner)
    cfg.test_cfg.rcnn.nms.type = 'VarVotingNMS'
    with pytest.raises(InputError, match='Shared2FCBBoxHead has none'):
        build(cfg)


def test_a_head_that_cannot_be_served_is_refused_by_name():
    with pytest.raises(InputError, match='RPNHead'):
        MODELS.build(dict(type='RPNHead', in_channels=4, loss_bbox=dict(type='KLLoss')))


def test_an_roi_head_that_reaches_into_its_loss_is_refused():
    cfg = config('faster')
    cfg.roi_head.type = 'DynamicRoIHead'
    with pytest.raises(InputError, match='cannot serve DynamicRoIHead'):
        build(cfg)


def test_users_can_add_a_head():
    class MyHead(RetinaHead):
        def _init_layers(self):
            super()._init_layers()
            self.boxes = self._modules.pop('retina_reg')

        def forward_single(self, x):
            return self.retina_cls(x), self.boxes(x)

    cfg = config('retinanet')
    cfg.bbox_head.type = MyHead
    with pytest.raises(InputError, match='register_head'):
        build(cfg)
    register_head(MyHead, box_layer='boxes', box_loss='L1Loss')
    assert len(predict(build(cfg))[0].bbox_stds)


def test_gfl_can_read_sigma_from_its_own_distributions():
    stock, model = (
        build(config('gfl', swapped=False)),
        build(config('gfl', votes=False, objective='distribution')),
    )
    stock.bbox_head.gfl_reg.weight.data.zero_()
    stock.bbox_head.gfl_reg.bias.data.fill_(-30).view(4, -1)[:, [1, 3]] = (
        0  # 2 ± 1 strides each way
    )
    model.load_state_dict(stock.state_dict())
    found = predict(model, rescale=False)[0]
    picked_sides = 4 * found.bbox_stds
    unclipped = picked_sides.isclose(torch.tensor(32.0)).all(dim=1)
    assert unclipped.any()
    torch.testing.assert_close(
        found.bboxes[:, 2:] - found.bboxes[:, :2], picked_sides[:, :2], rtol=0.3, atol=0
    )


@pytest.mark.parametrize('family', ['mask', 'cascade', 'yolox', 'dino'])
def test_a_retrofit_changes_only_the_variance(family):
    stock, model = (
        build(config(family, swapped=False)),
        build(config(family, votes=False, retrofit=True)),
    )
    images, samples = batch()
    for labelled, found in zip(samples, predict(stock, rescale=False)):
        labelled.gt_instances = InstanceData(bboxes=found.bboxes * 1.02, labels=found.labels)
    with pytest.raises(InputError, match='load_from'):
        total_loss(model, images, samples)
    load_state_dict(model, stock.state_dict())
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=0.005)
    first_loss = total_loss(model, images, samples).item()
    for _ in range(3):
        optimizer.zero_grad()
        total_loss(model, images, samples).backward()
        optimizer.step()
    assert all(
        torch.equal(value, model.state_dict()[name]) for name, value in stock.state_dict().items()
    )
    after = predict(model)[0]
    assert torch.equal(after.bboxes, predict(stock)[0].bboxes)
    assert total_loss(model, images, samples) < first_loss - 0.01


def test_tta_swaps_left_and_right_and_votes():
    tta_cfg = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=5)
    model = MODELS.build(Config(dict(type='DetTTAModel', tta_cfg=tta_cfg, module=config('atss'))))
    views = [sample([]), sample([])]
    width = views[0].ori_shape[1]
    # The flipped view is sure of its right edge, which is the object's left.
    for view, flip, box, stds, score in (
        (views[0], False, [10, 0, 50, 40], [9, 1, 1, 1], 0.8),
        (views[1], True, [width - 50, 0, width - 12, 40], [1, 1, 0.01, 1], 0.9),
    ):
        view.set_metainfo(dict(flip=flip, flip_direction='horizontal'))
        view.pred_instances = InstanceData(
            bboxes=torch.tensor([box]).float(),
            bbox_stds=torch.tensor([stds]).float(),
            scores=torch.tensor([score]),
            labels=torch.tensor([0]),
        )
    merged = model.merge_preds([views])[0].pred_instances
    assert merged.bboxes[0].tolist() == pytest.approx([12, 0, 50, 40], abs=1e-3)
    # The views disagree on x1 by 2 px at an IoU of 0.95, which widens its σ of 0.01.
    assert (
        merged.bbox_stds[0].tolist() == pytest.approx([1.2633, 1, 1, 1], abs=1e-3)
        and len(merged) == 1
    )


@pytest.mark.parametrize('family', ['faster', 'retinanet', 'fcos'])
def test_our_iou_loss_drops_in_and_gets_boxes(family):
    cfg = config(family, swapped=False, type='mmdet_uncertainty.IoULoss')
    model, seen = build(cfg), []
    head = getattr(model, 'roi_head', model).bbox_head
    head.loss_bbox.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1]))
    total_loss(model, *batch())
    assert torch.cat(seen).isclose(torch.tensor([30.0, 20, 100, 90])).all(dim=1).any()
    assert MODELS.get('IoULoss').__module__.startswith('mmdet.')


@pytest.mark.parametrize('name', shipped_configs())
def test_shipped_configs_train_and_predict(name):
    cfg = Config.fromfile(find_config(name)).model
    cfg = shrunk(cfg) if name.startswith('kl_loss') else cfg
    for part in ('backbone', 'box_backbone'):
        cfg.get(part, {})['init_cfg'] = None
    model = build(cfg)
    model.load_state_dict(model.state_dict())  # a retrofit starts from a checkpoint
    images, _ = batch()
    assert total_loss(model.train(), images[:1], [sample([[30, 20, 100, 90]], [0])]).isfinite()
    assert predict(model)[0].bboxes.isfinite().all()
