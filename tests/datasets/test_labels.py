import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from mmdet_uncertainty import InputError
from mmdet_uncertainty.datasets.folder import open_labelled_images
from mmdet_uncertainty.datasets.images import image_size, list_images, read_image
from mmdet_uncertainty.datasets.labels import read_labels
from mmdet_uncertainty.datasets.results import read_results
from mmdet_uncertainty.engine.run_data import prepare_data


def coco(**changes):
    return (
        dict(
            images=[
                dict(id='a', file_name='x\\é 1.JPG', width=40, height=30),
                dict(id=2, file_name='b.png'),
            ],
            categories=[dict(id=0, name='parent'), dict(id=7, name='cell')],
            annotations=[dict(image_id='a', category_id='7', bbox=[30, '5', 20, 10])],
        )
        | changes
    )


def write(path, content, encoding='utf-8', tail=''):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, ensure_ascii=False) + tail, encoding)
    return path


@pytest.mark.parametrize(
    'encoding, tail', [('utf-8', ''), ('utf-8-sig', '\r\n\x1a'), ('utf-16', '')]
)
def test_a_sparse_file_reads_as_a_full_one(tmp_path, encoding, tail):
    labels = read_labels(write(tmp_path / 'l.json', coco(), encoding, tail))
    assert labels.images[0]['file_name'] == 'x/é 1.JPG'
    assert labels.annotations == [
        dict(image_id='a', category_id=7, bbox=[30, 5, 20, 10], area=200, iscrowd=0)
    ]


def test_what_is_dropped_is_counted(tmp_path):
    boxes = [
        ('a', [1, 1, 0, 5]),
        ('a', [1, 1, 5, -1]),
        ('a', [40, 0, 5, 5]),
        ('gone', [1, 1, 5, 5]),
    ]
    annotations = [dict(image_id=image, category_id=7, bbox=box) for image, box in boxes]
    labels = read_labels(write(tmp_path / 'l.json', coco(annotations=annotations)))
    assert (
        labels.describe_dropped()
        == '2 with no area; 1 outside their image; 1 on an image that is not listed'
    )


@pytest.mark.parametrize(
    'changes, message',
    [
        (dict(images=None), 'no list of images'),
        (dict(images=[dict(id=1), dict(id='1')]), '2 images have the id 1'),
        (
            dict(annotations=[dict(image_id='a', category_id=7)]),
            r"annotations\[0\]: it has no 'bbox'",
        ),
        (
            dict(annotations=[dict(image_id='a', category_id=7, bbox=[1, 2, np.nan, 4])]),
            'four finite',
        ),
        (dict(annotations=[dict(image_id='a', category_id=8, bbox=[1, 2, 3, 4])]), 'category_id 8'),
    ],
)
def test_faults_are_named(tmp_path, changes, message):
    with pytest.raises(InputError, match=f'l.json.*{message}'):
        read_labels(write(tmp_path / 'l.json', coco(**changes)))


@pytest.mark.parametrize(
    'change, message',
    [
        (dict(bbox_std=[1, 1, 0, 1]), 'above 0'),
        (dict(score=None), ''),
        (dict(category_id=3), 'category_id 3'),
        (dict(bbox=[1]), 'bbox'),
    ],
)
def test_faults_in_results_are_named(tmp_path, change, message):
    good = dict(image_id='a', category_id=7, bbox=[1, 2, 3, 4], score=0.5, bbox_std=[1] * 4)
    labels = read_labels(write(tmp_path / 'l.json', coco()))
    with pytest.raises(InputError, match=rf'r.json, results\[1\].*{message}'):
        read_results(write(tmp_path / 'r.json', [good, good | change]), labels)


@pytest.mark.parametrize(
    'places',
    [
        dict(
            train=('annotations/instances_train2017.json', 'train2017'),
            val=('annotations/instances_val2017.json', 'val2017'),
        ),
        dict(
            train=('train/_annotations.coco.json', 'train'),
            val=('valid/_annotations.coco.json', 'valid'),
        ),
        dict(
            train=('annotations/instances_Train.json', 'images/Train'),
            val=('annotations/instances_Validation.json', 'images/Validation'),
        ),
        dict(train=('annotations/instances_default.json', 'images/default')),
        dict(train=('annotations/instances_default.json', 'images')),
    ],
)
def test_folder_layouts(tmp_path, generated, places):
    for split, (label_file, image_dir) in places.items():
        content = json.loads((generated / f'{split}.json').read_text())
        content['categories'].insert(0, dict(id=0, name='red'))  # Roboflow's unused parent
        if split == 'val':  # and val numbers its classes the other way round
            for record, key in [(c, 'id') for c in content['categories'][1:]] + [
                (a, 'category_id') for a in content['annotations']
            ]:
                record[key] = 3 - record[key]
        shutil.copytree(generated / 'images' / split, tmp_path / image_dir)
        write(tmp_path / label_file, content)
    data = prepare_data(tmp_path, None, None, print)
    assert data.val.labels.categories == [dict(id=1, name='red'), dict(id=2, name='blue')]
    paths = [part.path(n) for part in vars(data).values() for n in range(len(part.labels.images))]
    assert len(set(paths)) == len(paths) == 160 + 13 * ('val' in places)
    if 'val' in places:
        assert (
            data.val.labels.category_of == read_labels(generated / 'val.json').category_of
        ).all()


def test_exif_rotation(tmp_path):
    exif, stored = Image.Exif(), np.zeros((40, 30, 3), np.uint8)
    exif[0x0112], stored[:10] = 6, 255
    (tmp_path / 'x').mkdir()
    Image.fromarray(stored).save(tmp_path / 'x/é 1.JPG', exif=exif)
    shown = read_image(tmp_path / 'x/é 1.JPG')
    assert shown.shape == (30, 40, 3) and shown[:, 32:].min() > 240
    content = coco(images=coco()['images'][:1])
    assert open_labelled_images(write(tmp_path / 'l.json', content)).image_dir == tmp_path
    content['images'][0].update(width=30, height=40)
    with pytest.raises(InputError, match='EXIF'):
        open_labelled_images(write(tmp_path / 'l.json', content))


def test_every_kind_of_image_reads_as_8_bit_colour(tmp_path):
    grey = Image.new('L', (8, 8), 100)
    for mode, name in dict(
        L='grey.PNG', RGBA='alpha.png', CMYK='印刷.jpg', P='palette.bmp'
    ).items():
        grey.convert(mode).save(tmp_path / name)
    cv2.imwrite(str(tmp_path / 'deep.png'), np.full((8, 8), 100 * 257, np.uint16))
    for stray in ('notes.txt', '._grey.png', 'Thumbs.db'):
        (tmp_path / stray).write_text('x')
    images = [read_image(path) for path in list_images(tmp_path)]
    np.testing.assert_allclose(images, np.full((5, 8, 8, 3), 100), atol=2)


def test_broken_and_oversized_images(tmp_path, generated):
    (tmp_path / 'cut.jpg').write_bytes((generated / 'images/val/0001.jpg').read_bytes()[:3000])
    with pytest.raises(InputError, match='cut.jpg'):
        read_image(tmp_path / 'cut.jpg')
    for side in (10_001, 50_000):
        (tmp_path / 'huge.pgm').write_text(f'P5 {side} {side} 255 ')
        with pytest.raises(InputError, match='limit'):
            image_size(tmp_path / 'huge.pgm')


def test_a_holdout_is_never_trained_on(generated, tmp_path):
    held = read_labels(generated / 'train.json').subset(range(40))
    (tmp_path / 'held.json').write_text(held.as_json(image_dir=str(generated / 'images/train')))
    data = prepare_data(generated, tmp_path / 'held.json', None, print)
    assert [len(part.labels.images) for part in vars(data).values()] == [120, 15, 25, 13]
