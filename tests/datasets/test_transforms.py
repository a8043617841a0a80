import numpy as np
from mmdet.structures.bbox import HorizontalBoxes

from mmdet_uncertainty import CappedZoom, CropAroundObject


def test_the_crop_keeps_pixels_and_boxes_together():
    np.random.seed(0)
    image = np.zeros((300, 400, 3), np.uint8)
    image[100:140, 200:230] = 255
    for _ in range(20):
        labels = dict(gt_bboxes_labels=np.array([0]), gt_ignore_flags=np.array([False]))
        results = dict(img=image, gt_bboxes=HorizontalBoxes([[200.0, 100, 230, 140]]), **labels)
        results = CropAroundObject(size=96, background=0)(results)
        y, x = np.nonzero(results['img'][..., 0] > 127)
        drawn = [x.min(), y.min(), x.max() + 1, y.max() + 1]
        np.testing.assert_allclose(results['gt_bboxes'].numpy()[0], drawn, atol=0.6)


def test_the_zoom_stops_at_its_cap():
    zoom = CappedZoom(1.5, max_side=120)
    shapes = [zoom(dict(img=np.zeros((side, 20, 3), np.uint8)))['img_shape'] for side in (40, 240)]
    assert shapes == [(60, 30), (120, 10)]
