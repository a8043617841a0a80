import numpy as np
from mmdet.structures.bbox import HorizontalBoxes

from mmdet_uncertainty import CappedZoom, CropAroundObject


def crop(image, box, **options):
    labels = dict(gt_bboxes_labels=np.array([0]), gt_ignore_flags=np.array([False]))
    results = dict(img=image, gt_bboxes=HorizontalBoxes([box]), **labels)
    return CropAroundObject(background=0, **options)(results)


def drawn_box(image):
    y, x = np.nonzero(image[..., 0] > 127)
    return [x.min(), y.min(), x.max() + 1, y.max() + 1]


def test_the_crop_keeps_pixels_and_boxes_together():
    np.random.seed(0)
    image = np.zeros((300, 400, 3), np.uint8)
    image[100:140, 200:230] = 255
    for _ in range(20):
        results = crop(image, [200.0, 100, 230, 140], size=96)
        box = results['gt_bboxes'].numpy()[0]
        np.testing.assert_allclose(box, drawn_box(results['img']), atol=0.6)


def test_a_turned_box_holds_the_turned_ellipse():
    np.random.seed(0)
    y, x = np.mgrid[:300, :400] + 0.5
    image = np.zeros((300, 400, 3), np.uint8)
    image[np.hypot((x - 215) / 10, (y - 120) / 25) < 1] = 255
    widths = []
    for _ in range(20):
        results = crop(image, [205.0, 95, 225, 145], size=200, zoom=(1, 1), turn=60)
        box = results['gt_bboxes'].numpy()
        if len(box) and box.min() > 0 and box.max() < 200:
            np.testing.assert_allclose(box[0], drawn_box(results['img']), atol=1)
            widths.append(box[0, 2] - box[0, 0])
    assert len(widths) > 10 and max(widths) > 28


def test_an_object_larger_than_the_crop_keeps_its_whole_box():
    np.random.seed(0)
    image = np.zeros((300, 400, 3), np.uint8)
    image[50:250, 100:260] = 255
    for _ in range(10):
        results = crop(image, [100.0, 50, 260, 250], size=64, zoom=(1, 1), max_size=300)
        assert results['img'].min() == 255 and not results['gt_ignore_flags'][0]
        assert (results['gt_bboxes'].widths, results['gt_bboxes'].heights) == (160, 200)


def test_the_zoom_stops_at_its_cap():
    zoom = CappedZoom(1.5, max_side=120)
    shapes = [zoom(dict(img=np.zeros((side, 20, 3), np.uint8)))['img_shape'] for side in (40, 240)]
    assert shapes == [(60, 30), (120, 10)]
