import json
import shutil

import cv2
import numpy as np
import pytest
from PIL import Image

from mmdet_uncertainty import InputError
from mmdet_uncertainty.datasets.depth import for_network
from mmdet_uncertainty.datasets.folder import open_labelled_images, read_labels
from mmdet_uncertainty.datasets.images import image_size, list_images, read_image, read_pixels
from mmdet_uncertainty.datasets.results import read_results
from mmdet_uncertainty.runs.splits import categories_of, open_data, open_holdout, split_data


def prepare_data(folder, holdout=None):
    train, val = open_data(folder, None)
    holdout = holdout and open_holdout(holdout, None)
    return split_data(train, val, holdout, categories_of(train, None, fixed=False))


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
    data = prepare_data(tmp_path)
    assert data.val.categories == [dict(id=1, name='red'), dict(id=2, name='blue')]
    paths = [part.path(n) for part in vars(data).values() for n in range(len(part.images))]
    assert len(set(paths)) == len(paths) == 160 + 13 * ('val' in places)
    if 'val' in places:
        assert (data.val.category_of == read_labels(generated / 'val.json').category_of).all()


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
    grey.save(tmp_path / 'moving.gif')
    for stray in ('notes.txt', '._grey.png', 'Thumbs.db'):
        (tmp_path / stray).write_text('x')
    paths = [p for p in list_images(tmp_path) if p.suffix != '.gif' or cv2.haveImageReader(str(p))]
    images = [for_network(read_pixels(path), None) for path in paths]
    assert len(list_images(tmp_path)) == 6
    np.testing.assert_allclose(images, np.full((len(paths), 8, 8, 3), 100), atol=2)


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
    data = prepare_data(generated, tmp_path / 'held.json')
    assert [len(part.images) for part in vars(data).values()] == [120, 15, 25, 13]


def test_a_holdout_that_is_val_is_not_reported_on(generated):
    data = prepare_data(generated, generated / 'val.json')
    paths = [part.path(n) for part in vars(data).values() for n in range(len(part.images))]
    assert len(set(paths)) == len(paths) == 173 and len(data.val.images) == 6


def test_copies_of_a_photo_stay_in_one_split(generated, tmp_path):
    """Two augmented by Roboflow, and one of those again under another name and format."""
    images = []
    for n in range(1, 41):
        photo = Image.open(generated / f'images/train/{n:04}.jpg')
        names = [f'{n}_jpg.rf.aa{n}.png', f'{n}_jpg.rf.bb{n}.png', f'{n}_copy.bmp']
        for name, picture in zip(names, (photo.rotate(180), photo, photo)):
            picture.save(tmp_path / name)
            images.append(dict(id=len(images), file_name=name))
    boxes = [dict(image_id=n, category_id=7, bbox=[1, 2, 30, 40]) for n in range(120)]
    data = prepare_data(write(tmp_path / 'l.json', coco(images=images, annotations=boxes)))
    photos = [{i['file_name'].split('_')[0] for i in part.images} for part in vars(data).values()]
    assert all(photos) and sum(map(len, photos)) == 40


def test_linked_folders_are_followed_once(image, tmp_path):
    (tmp_path / 'elsewhere').mkdir(), (tmp_path / 'photos').mkdir()
    shutil.copy(image, tmp_path / 'elsewhere')
    (tmp_path / 'photos/link').symlink_to(tmp_path / 'elsewhere')
    (tmp_path / 'elsewhere/back').symlink_to(tmp_path / 'photos')
    assert list_images(tmp_path / 'photos') == [tmp_path / 'photos/link/0001.jpg']


def one_box(**fields):
    return coco(
        annotations=[
            dict(image_id='a', category_id=7, bbox=[3, 5, 20, 10]) | f for f in ({}, fields)
        ]
    )


@pytest.mark.parametrize(
    'fields, box, crowd',
    [
        (dict(attributes=dict(occluded=True, rotation=0.0)), [3, 5, 20, 10], 0),
        (dict(iscrowd='false', area=-1), [3, 5, 20, 10], 0),
        (dict(ignore=1), [3, 5, 20, 10], 1),
        (dict(attributes=dict(is_crowd=True)), [3, 5, 20, 10], 1),
        (dict(bbox_mode=0), [3, 5, 17, 5], 0),
        (dict(bbox=[], segmentation=[[1, 2, 9, 2, 5, 7]]), [1, 2, 8, 5], 0),
    ],
)
def test_attributes_that_say_what_a_box_means(tmp_path, fields, box, crowd):
    record = read_labels(write(tmp_path / 'l.json', one_box(**fields))).annotations[1]
    assert (record['bbox'], record['iscrowd'], record['area']) == (box, crowd, box[2] * box[3])


def boxes_of(*boxes, **fields):
    return coco(annotations=[dict(fields, image_id='a', category_id=7, bbox=box) for box in boxes])


@pytest.mark.parametrize(
    'content, message',
    [
        (one_box(attributes=dict(rotation=30)), 'rotation'),
        (boxes_of([0.2, 0.1, 0.3, 0.4]), 'normalised'),
        (boxes_of([1, 2, 9, 9], [20, 10, 38, 28], [25, 5, 35, 15]), 'xyxy'),
        (boxes_of([1, 2, 9, 9], iscrowd=1), 'every box is marked as a crowd'),
        (
            coco(categories=[dict(id=7, name='a'), dict(id=7, name='b')]),
            "'a' and 'b' have the id 7",
        ),
    ],
)
def test_labels_that_cannot_be_meant_so_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=f'l.json.*{message}'):
        read_labels(write(tmp_path / 'l.json', content))


def test_a_class_is_its_name(tmp_path):
    content = one_box(category_id=9)
    content['categories'] += [dict(id=7, name='cell'), dict(id=9, name='cell ')]
    labels = read_labels(write(tmp_path / 'l.json', content))
    assert labels.class_names == ['parent', 'cell'] and labels.category_of.tolist() == [1, 1]
    plain = dict(image_id='a', bbox=[1, 2, 3, 4], score=0.5)
    records = [dict(plain, category_id=9), dict(plain, category_id=0, category_name='cell')]
    records.append(dict(plain, category_id=7, category_name='other'))
    results = read_results(write(tmp_path / 'r.json', records), labels)
    assert results.category_of.tolist() == [1, 1] and results.dropped == dict(classes=1)


def named(*names):
    return coco(images=[dict(id=n, file_name=name) for n, name in enumerate(names)], annotations=[])


@pytest.mark.parametrize(
    'own, theirs, expected',
    [
        (['a/1.png', 'a/2.png'], ['b/1.png', '2.png', 'C:\\d\\a\\1.png'], [1, 0]),
        (['1.png', 'a/1.png'], ['a/1.png', '1.png'], [1, 0]),
        (['1.png'], ['b/1.png', '1.png'], [0]),
        (['\xe9.png'], ['e\u0301.png'], [0]),
        (['a/1.png', 'b/1.png'], ['1.png'], 'fits both'),
        (['1.png'], ['a/1.png', 'b/1.png'], 'both a/1.png and b/1.png'),
    ],
)
def test_an_image_is_its_path(tmp_path, own, theirs, expected):
    labels = read_labels(write(tmp_path / 'l.json', named(*own)))
    plain = dict(image_id=0, category_id=7, bbox=[1, 2, 3, 4], score=0.5)
    results = write(tmp_path / 'r.json', [dict(plain, file_name=name) for name in theirs])
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_results(results, labels)
    else:
        assert read_results(results, labels).image_of.tolist() == expected


@pytest.mark.parametrize(
    'names, expected',
    [
        (['..\\..\\tool\\upload\\1\\x.png'], ['x.png']),
        (['/home/other/a/1.png', '/data/local-files/?d=set/b/1.png'], ['a/1.png', 'b/1.png']),
        (['https://host/set/y%20z.png'], ['y z.png']),
        (['1.png'], 'fits both'),
        (['c/1.png'], 'c/1.png, which is not'),
        (['/p/x.png', '/q/x.png'], 'only .* fits'),
        (['a/1.png', 'gone/x.png'], 'gone/x.png, which is not'),
    ],
)
def test_paths_from_another_machine(tmp_path, names, expected):
    for name in ('x.png', 'y z.png', 'a/1.png', 'b/1.png'):
        (tmp_path / 'images' / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new('L', (8, 8)).save(tmp_path / 'images' / name)
    file = write(tmp_path / 'l.json', named(*names))
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            open_labelled_images(file)
    else:
        labels = open_labelled_images(file)
        assert list(map(labels.path, range(len(names)))) == [
            tmp_path / 'images' / n for n in expected
        ]
