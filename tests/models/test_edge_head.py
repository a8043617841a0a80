import copy
import dataclasses
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from detectors import FAMILIES, batch, build, config, predict, sample, total_loss, with_edge_head
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.runner import load_state_dict
from mmengine.structures import InstanceData

from mmdet_uncertainty import VGG16, InputError, WithEdgeHead
from mmdet_uncertainty.engine import edge_training
from mmdet_uncertainty.engine.edge_training import Example, Schedule
from mmdet_uncertainty.models.edges import EdgeHead, MapSource, View, find_sources
from mmdet_uncertainty.ops import offsets
from mmdet_uncertainty.ops.maps import CellTable

STOCK = dict(
    yolov3='yolo/yolov3_mobilenetv2_8xb24-320-300e_coco.py',
    tood='tood/tood_r50_fpn_1x_coco.py',
    paa='paa/paa_r50_fpn_1x_coco.py',
    sparse='sparse_rcnn/sparse-rcnn_r50_fpn_1x_coco.py',
    rtmdet_ins='rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py',
    centernet='centernet/centernet-update_r50_fpn_8xb8-amp-lsj-200e_coco.py',
    reppoints='reppoints/reppoints-moment_r50_fpn_1x_coco.py',
    sabl='sabl/sabl-retinanet_r50_fpn_1x_coco.py',
    mask=FAMILIES['mask'][0],
    detr=FAMILIES['detr'][0],
)


def test_worked_offsets():
    """Half of the mass on each of the bins at 0 and at 0.01875, which are 0.009375 wide."""
    log_odds = torch.full((65,), -99.0).index_fill(0, torch.tensor([32, 34]), 0)
    lopsided = log_odds.clone().index_fill(0, torch.tensor([34]), torch.tensor(3.0).log())
    assert offsets.median(lopsided).item() == pytest.approx((1.5 + 1 / 3) * 0.009375, abs=1e-6)
    assert offsets.mean_deviation(log_odds, torch.tensor(-0.1)).item() == pytest.approx(0.109375)
    between = offsets.log_likelihood(lopsided.clamp(min=-9), torch.tensor(0.25 * 0.009375))
    assert between.item() == pytest.approx(-0.25 * 9 - 1.38824, abs=1e-4)  # ln(4 + 63 / e⁹)
    box, label = torch.tensor([[10.0, 10, 110, 60]]), torch.tensor([[5.0, 15, 130, 60]])
    assert offsets.offsets_to(label, box)[0].tolist() == pytest.approx([0.05, -0.1, 0.2, 0])
    torch.testing.assert_close(offsets.moved(box, offsets.offsets_to(label, box)), label)


def test_the_table_reads_as_grid_sample_does():
    maps, xs, ys = (
        [torch.randn(*size, 3, requires_grad=True) for size in ((8, 12), (4, 6))],
        60 * torch.rand(2, 5) - 6,
        44 * torch.rand(2, 7) - 6,
    )
    grid = torch.stack(torch.broadcast_tensors(xs[:, None] / 24 - 1, ys[..., None] / 16 - 1), -1)
    levels = (level.permute(2, 0, 1).expand(2, -1, -1, -1) for level in maps)
    expected = sum(F.grid_sample(level, grid, align_corners=False) for level in levels)
    outcomes = CellTable(maps, [4, 8]).read((ys, xs), (xs, ys))[1], expected.permute(0, 2, 3, 1)
    torch.testing.assert_close(*outcomes)
    gradients = (torch.autograd.grad(x.square().sum(), maps) for x in outcomes)
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_stride_that_is_not_returned_comes_from_its_stage():
    resnet = MODELS.build(dict(type='ResNet', depth=18, out_indices=(2, 3)))
    assert find_sources(resnet) == [
        MapSource('layer1', 0, 4, 64),
        MapSource('layer2', 0, 8, 128),
        MapSource('', 0, 16, 256),
    ]
    assert resnet.training and [source.stride for source in find_sources(VGG16())] == [8, 16]


@pytest.mark.parametrize('name', STOCK)
def test_any_detector_gets_an_edge_head(name):
    cfg = with_edge_head(STOCK[name])
    if name == 'sparse':
        cfg.rpn_head.num_proposals, cfg.roi_head.num_stages = 10, 1
        del cfg.roi_head.bbox_head[1:], cfg.roi_head.stage_loss_weights[1:], cfg.train_cfg.rcnn[1:]
    stock_cfg = copy.deepcopy(cfg)
    stock_cfg.type = stock_cfg.pop('detector')
    stock, model = build(stock_cfg).requires_grad_(False), build(cfg)  # or products round apart
    try:
        before = predict(stock)[0]
    except Exception as error:
        assert 'mmcv' in str(error)
        pytest.skip('the stock detector needs a compiled mmcv')
    assert isinstance(model, WithEdgeHead) and isinstance(model, type(stock))
    assert all('edge' in key for key in model.state_dict().keys() - stock.state_dict().keys())
    with pytest.raises(InputError, match='load_from'):
        total_loss(model.train(), *batch())
    load_state_dict(model, stock.state_dict())
    assert 'bbox_stds' not in predict(model)[0]

    optimizer = torch.optim.AdamW(model.train().parameters(), 0.01)
    for empty in (True, False):
        optimizer.zero_grad()
        total_loss(model, *batch(empty)).backward()
        assert all((p.grad is not None) == ('edge' in key) for key, p in model.named_parameters())
        optimizer.step()
    assert all(
        torch.equal(value, model.state_dict()[key]) for key, value in stock.state_dict().items()
    )
    after = predict(pickle.loads(pickle.dumps(model)))[0]
    assert len(after) and torch.equal(after.scores, before.scores) and (after.bbox_stds > 0).all()


def test_unfrozen_it_leaves_the_detectors_gradients_as_they_are():
    cfg = config('atss')
    plain, both = (
        build(cfg),
        build(
            Config(
                dict(cfg, type='WithEdgeHead', detector=cfg.type, freeze_detector=False)
            )._cfg_dict
        ),
    )
    for model in (plain, both):
        total_loss(model.train(), *batch()).backward()
    assert both.training and both.edge_head.whose.weight.grad is not None
    for ours, theirs in zip(both.parameters(), plain.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.skipif(torch.__version__ < '2.4', reason='its CPU autocast lacks ops')
def test_it_trains_and_predicts_under_autocast():
    model = build(with_edge_head(FAMILIES['gfl'][0]))
    load_state_dict(model, model.state_dict())
    with torch.autocast('cpu', torch.bfloat16):
        loss = total_loss(model.train(), *batch())
        detections = predict(model)[0]
    loss.backward()
    assert model.edge_head.likelihood[-1].weight.grad.abs().sum() > 0
    assert detections.bboxes.dtype is torch.float32 and (detections.bbox_stds > 0).all()


def scene(informative=True):
    """A bright box on a map of stride 4, and a detection whose edges are each a few pixels off."""
    start = 20 + 15 * torch.rand(2)
    box = torch.cat([start, start + 30 + 55 * torch.rand(2)])
    places = (torch.arange(32) + 0.5) * 4
    inside = [
        ((places - box[n]) / 4 + 0.5).clamp(0, 1) * ((box[n + 2] - places) / 4 + 0.5).clamp(0, 1)
        for n in (0, 1)
    ]
    level = informative * inside[1][:, None] * inside[0] + 0.05 * torch.randn(8, 32, 32)
    view = View([level], torch.ones(4), torch.full((4,), 128.0), torch.zeros(4))
    labels, guess = torch.zeros(1).long(), box + 3 * torch.randn(4)
    detections = InstanceData(bboxes=guess[None], scores=torch.tensor([0.9]), labels=labels)
    return Example(detections, InstanceData(bboxes=box[None], labels=labels), view)


def trained(informative):
    head = EdgeHead([MapSource('', 0, 4, 8)], channels=16)
    sources = [lambda: scene(informative=informative)] * 150
    snapshots = edge_training.train_edge_head(head, sources, Schedule(150, 2, 5e-3))
    return head, edge_training.choose_weights(head, snapshots, (s() for s in sources[:60]))


@torch.no_grad()
def errors(head, examples):
    refined = [head(e.detections, e.view).bboxes - e.truth.bboxes for e in examples]
    return torch.cat(refined).abs().mean(dim=0)


def test_it_finds_each_edge_in_any_frame():
    head, report = trained(informative=True)
    assert report.moves and (errors(head, [scene() for _ in range(40)]) < 1.2).all()  # from 2.4

    # The same image, half as wide before its resize, and padded by 8 px on the left.
    example, scale = scene(), torch.tensor([2.0, 1, 2, 1])
    meta = sample([])
    meta.set_metainfo(dict(ori_shape=(128, 64), scale_factor=(2.0, 1.0), border=(0, 128, 8, 136)))
    view = View.of([F.pad(example.view.maps[0], (2, 0))], meta, rescale=True)
    original = example.detections.clone()
    original.bboxes = original.bboxes / scale
    expected, refined = head(example.detections, example.view), head(original, view)
    for field in ('bboxes', 'bbox_stds'):
        torch.testing.assert_close(
            refined.get(field) * scale, expected.get(field), atol=0.02, rtol=0
        )
    original.scores = torch.tensor([0.05])
    assert torch.equal(head(original, view).bboxes, original.bboxes)


def test_where_the_images_tell_nothing_boxes_stay():
    head, report = trained(informative=False)
    assert not report.moves and 'no gain' in str(report)
    examples = [scene(informative=False) for _ in range(30)]
    refined = InstanceData.cat([head(e.detections, e.view) for e in examples])
    assert torch.equal(refined.bboxes, torch.cat([e.detections.bboxes for e in examples]))
    assert refined.bbox_stds.mean().item() == pytest.approx(2.4, rel=0.35)


def test_the_cache_keeps_its_size_and_the_detector_runs_once_an_image(monkeypatch):
    monkeypatch.setattr(edge_training, 'CACHE_BYTES', 10 * 2 * 8 * 32 * 32)
    made, alive, drawn = [], weakref.WeakValueDictionary(), set()

    def source(number):
        made.append(number)
        alive[number] = example = dataclasses.replace(scene(), truth=number)
        return example

    sources = [lambda number=number: source(number) for number in range(100_000)]
    for examples in edge_training._batches(sources, Schedule(steps=200)):
        drawn.update(example.truth for example in examples)
        assert len(alive) <= 12
    assert len(made) == len(set(made)) == 200 and len(drawn) > 150
