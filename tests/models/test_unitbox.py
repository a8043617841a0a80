import math

import cv2
import numpy as np
import pytest
import torch
from detectors import build, sample, total_loss
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torchvision.models import vgg16

from mmdet_uncertainty import VGG16, InputError, UnitBoxHead
from mmdet_uncertainty.models.unitbox.targets import IGNORED, NEGATIVE, paint_owners
from mmdet_uncertainty.ops.ellipses import fit_ellipses
from mmdet_uncertainty.ops.maps import read_at, upsample_and_crop
from mmdet_uncertainty.visualization.bands import draw_confidence

NO_BOXES = np.zeros((0, 4))


def test_vgg16_is_torchvisions():
    with torch.device('meta'):
        reference = vgg16().features[:30]
    ours, image = VGG16(), torch.randn(1, 3, 32, 48)
    ours.init_weights()
    reference.load_state_dict(ours.features.state_dict(), assign=True)
    torch.testing.assert_close(ours(image)[1], reference(image), atol=1e-4, rtol=1e-4)


def test_tiles_give_the_whole_images_maps():
    model, image = VGG16().eval(), torch.randn(1, 3, 37, 421)
    model.init_weights()
    with torch.no_grad():
        whole = model(image)
        model.tile = 112
        torch.testing.assert_close(model(image), whole, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize('size', [(203, 237), (217, 209)])
def test_an_impulse_comes_out_where_it_went_in(size):
    """With symmetric weights and mean pooling, the response's centroid is the impulse's place."""
    backbone = VGG16().eval()
    for index, layer in enumerate(backbone.features):
        if isinstance(layer, torch.nn.Conv2d):
            backbone.features[index] = torch.nn.AvgPool2d(3, 1, layer.padding)
        elif isinstance(layer, torch.nn.MaxPool2d):
            backbone.features[index] = torch.nn.AvgPool2d(2, ceil_mode=layer.ceil_mode)
    image = torch.zeros(1, 1, *size)
    image[..., 96:112, 112:128] = 1  # a cell of the coarser map, which can say no more than that
    for features, stride in zip(backbone(image), (8, 16)):
        response = upsample_and_crop(features, stride, size)[0, 0]
        assert response.shape == size
        for axis, centre in ((1, 104), (0, 120)):
            profile = response.sum(axis)
            assert (
                profile * (torch.arange(len(profile)) + 0.5)
            ).sum() / profile.sum() == pytest.approx(centre, abs=0.1)


def test_reading_a_few_points_equals_upsampling_all():
    maps = torch.randn(4, 3, 5)
    points = torch.cartesian_prod(torch.arange(41), torch.arange(75)).flip(1) + 0.5
    expected = upsample_and_crop(maps[None], 16, (41, 75))[0].flatten(1).T
    torch.testing.assert_close(read_at(maps, 16, points), expected, atol=1e-5, rtol=0)


def test_ellipse_fit():
    canvas = cv2.ellipse(np.zeros((120, 160), np.float32), (80, 50), (40, 15), 30, 0, 360, 0.8, -1)
    blobs = fit_ellipses(torch.from_numpy(canvas), 0.5)
    assert blobs.ellipses[0, :4].tolist() == pytest.approx([80.5, 50.5, 40.3, 15.3], abs=0.5)
    assert blobs.ellipses[0, 4] == pytest.approx(math.radians(30), abs=0.01)
    assert blobs.peaks.tolist() == pytest.approx([0.8])


def test_several_thresholds_part_neighbours_and_keep_the_faint():
    confidence = torch.tensor([[0.95, 0.6, 0.92, 0, 0.2, 0.3, 0, 0.4, 0.7]])
    blobs = fit_ellipses(confidence, 0.9, 0.1, 0.5)
    found = sorted(zip(blobs.points[:, 0].tolist(), blobs.peaks.tolist()))
    np.testing.assert_allclose(found, [(0.5, 0.95), (2.5, 0.92), (5, 0.3), (8.5, 0.7)], 1e-6)


def test_the_picture_has_only_the_ellipses_that_reach_the_threshold():
    ellipses = torch.tensor([[10.5, 10.5, 6, 3, 0], [30.5, 10.5, 6, 3, 0]])
    found = sample([], size=(20, 40))
    found.set_metainfo(dict(scale_factor=(1, 1)))
    found.confidence = torch.zeros(20, 40)
    found.pred_instances = InstanceData(ellipses=ellipses, scores=torch.tensor([0.9, 0.1]))
    picture = np.array(draw_confidence(np.zeros((20, 40, 3), np.uint8), found, 0.3))
    y, x = np.nonzero(picture[..., 1] == 255)
    assert (x.min(), y.min(), x.max(), y.max()) == (4, 7, 16, 13)


def test_targets():
    boxes = np.array([[14.0, 14, 26, 26], [0, 0, 40, 40]])
    owners = paint_owners(boxes, np.array([[30.0, 0, 50, 30]]), (45, 55), (64, 64), 1, 0.6)
    assert owners[20, 20] == 0 and owners[10, 20] == 1  # the smaller wins
    assert owners[20, 14] == NEGATIVE  # its rim keeps the two blobs apart
    assert owners[5, 45] == IGNORED and owners[20, 30] == 1 and owners[42, 45] == NEGATIVE
    assert (owners[45:] == IGNORED).all() and (owners[:, 55:] == IGNORED).all()
    tiny = paint_owners(np.array([[9.0, 9, 11, 11]]), NO_BOXES, (32, 32), (4, 4), 8, 0.6)
    assert np.argwhere(tiny == 0).tolist() == [[1, 1]]


@pytest.mark.parametrize('decoding', ['ellipse', 'dense'])
@pytest.mark.parametrize(
    'boxes, strides',
    [
        ([[8, 8, 72, 88], [72, 8, 140, 88], [8, 88, 72, 170]], (8, 16)),  # touching
        ([[3, 5, 14, 19], [14, 5, 30.5, 19], [40, 40, 140, 160], [80, 90, 100, 110]], (1, 1)),
    ],
)
def test_perfect_maps_decode_to_the_labels(boxes, strides, decoding):
    boxes, size = np.array(boxes, np.float32), (173, 149)
    test_cfg = dict(decoding=decoding, nms_pre=10**5)
    head = UnitBoxHead(strides=strides, positive_radius=0.4, test_cfg=test_cfg)
    fine, coarse = ([-(-side // stride) for side in size] for stride in strides)
    owners = paint_owners(boxes, NO_BOXES, size, fine, strides[0], 0.4)
    logits = torch.from_numpy(np.where(owners >= 0, 9.0, -9.0)).float()
    points = (torch.cartesian_prod(*map(torch.arange, coarse)).flip(1) + 0.5) * strides[1]
    distances = torch.zeros(len(points), 4)
    for box in sorted(torch.from_numpy(boxes), key=lambda b: -(b[2:] - b[:2]).prod()):
        to_sides = torch.cat([points - box[:2], box[2:] - points], dim=1)
        distances = torch.where((to_sides >= 0).all(dim=1, keepdim=True), to_sides, distances)
    maps = [logits[None, None]], [distances.T.reshape(1, 4, *coarse)]
    found = head.predict_by_feat(*maps, [dict(img_shape=size)])[0].bboxes
    assert sorted(found.numpy().round(3).tolist()) == sorted(boxes.tolist())


def test_loss_by_hand_and_ignored_regions():
    head = UnitBoxHead(strides=(1, 1), positive_radius=0.5, confidence_weight=3)
    truth = InstanceData(bboxes=torch.tensor([[0.5, 0.5, 4.5, 4.5]]), labels=torch.tensor([0]))
    crowd = InstanceData(bboxes=torch.tensor([[6.0, 0, 8, 8]]))
    logits = torch.zeros(1, 1, 9, 8, requires_grad=True)
    maps = [logits], [torch.ones(1, 4, 9, 8)]
    losses = head.loss_by_feat(*maps, [truth], [dict(img_shape=(8, 8))], [crowd])
    # Five positive pixels, each with a 2×2 box inside the 4×4 label; 48 pixels count.
    assert losses['loss_bbox'].item() == pytest.approx(math.log(4))
    assert losses['loss_confidence'].item() == pytest.approx(3 * 48 * math.log(2) / 5)
    losses['loss_confidence'].backward()
    assert not logits.grad[..., 6:].any() and not logits.grad[..., 8, :].any()


def test_size_balance_and_background_size_by_hand():
    head = UnitBoxHead(
        strides=(1, 1), positive_radius=0.01, size_balance=0.5, min_size=3, background_size=2
    )
    # Each has one positive pixel, but for an ignored box of 4 pixels and one that is background.
    boxes = torch.tensor([[0.0, 0, 5, 5], [0, 6, 3, 9], [6, 0, 8, 2], [6, 6, 7, 7]])
    truth = InstanceData(bboxes=boxes, labels=torch.zeros(4, dtype=torch.long))
    maps = [torch.zeros(1, 1, 10, 10)], [torch.full((1, 4, 10, 10), 0.5)]
    losses = head.loss_by_feat(*maps, [truth], [dict(img_shape=(10, 10))])
    large, small = 40 / 5, 40 / 3
    expected = (large * math.log(25) + small * math.log(9)) / (large + small)
    assert losses['loss_bbox'].item() == pytest.approx(expected)
    expected = (94 + large + small) * math.log(2) / (large + small)
    assert losses['loss_confidence'].item() == pytest.approx(expected)


def detector(**head):
    backbone = dict(type='VGG16')
    return build(
        ConfigDict(type='UnitBox', backbone=backbone, bbox_head=dict(type='UnitBoxHead', **head))
    )


@pytest.mark.parametrize('size', [(9, 5), (17, 61)])
def test_tiny_and_odd_images_with_and_without_objects(size):
    model, image = detector(num_classes=2, loss_bbox=dict(type='KLLoss')), torch.randn(1, 3, *size)
    model.bbox_head.confidence_conv.bias.data.fill_(1)
    for boxes in ([], [[0, 0, 1, 1]]):
        model.zero_grad()
        total_loss(model, image, [sample(boxes, size=size)]).backward()
        assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    found = model.eval().predict(image, [sample([], size=size)])[0].pred_instances
    assert set(found.labels.tolist()) == {0, 1} and found.bbox_stds.shape == (2, 4)


def test_a_shrunk_view_finds_what_is_beyond_the_full_views_reach():
    test_cfg = dict(decoding='dense', score_thr=0.5)
    model = detector(pyramid=(4,), reach=40, test_cfg=test_cfg, loss_bbox=dict(type='KLLoss'))
    model.bbox_head.confidence_conv.bias.data.fill_(9)
    model.bbox_head.box_conv.weight.data.zero_()  # every box is 48 px in its own view
    image, size = torch.randn(1, 3, 264, 260), (264, 260)
    assert len(model(image)[0]) == 1  # in training
    boxes = model.eval().predict(image, [sample([], size=size)], False)[0].pred_instances.bboxes
    sides = boxes[:, 2:] - boxes[:, :2]
    assert sides.max() == pytest.approx(4 * 48) and sides.min() > 48


def test_mmdetections_iou_loss_is_caught():
    with pytest.raises(InputError, match='mmdet_uncertainty.IoULoss'):
        MODELS.build(dict(type='UnitBoxHead', loss_bbox=dict(type='IoULoss')))
