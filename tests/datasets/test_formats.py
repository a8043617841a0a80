"""YOLO and Pascal VOC, in the layouts that tools write."""

import os

import numpy as np
import pytest
from mmdet.datasets import XMLDataset
from PIL import Image

from mmdet_uncertainty import InputError, evaluate
from mmdet_uncertainty.datasets.folder import open_labelled_images, read_labels
from mmdet_uncertainty.runs.splits import open_data

ROWS = '1 0.5 0.5 0.25 0.5\r\n\r\n0 0.1 0.2 0.5 0.2 0.3 0.8\r\n'  # a box and a polygon
BOXES, NAMES = [[30, 10, 50, 30], [8, 8, 40, 32]], ['no', 'cat']


def xml(*objects, name='stale.jpg'):
    parts = [
        f'<object><name>{label}</name><difficult>{difficult}</difficult>'
        '<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part><bndbox>'
        + ''.join(f'<{k}>{v + 1}</{k}>' for k, v in zip(('xmin', 'ymin', 'xmax', 'ymax'), box))
        + '</bndbox></object>'
        for label, box, difficult in objects
    ]
    return f'<annotation><filename>{name}</filename>{"".join(parts)}</annotation>'


XML = xml(('no', BOXES[0], 0), ('cat', BOXES[1], 0))


def lay_out(folder, files):
    for number, (name, text) in enumerate(files.items()):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if text is None:
            Image.new('L', (80, 40), number).save(folder / name)
        else:
            (folder / name).write_text(text, 'utf-8-sig', newline='')
    return folder


def yolo(images, labels):
    """a in train and b in val have the rows; c in train has no label file."""
    files = {
        images.format(s, n) + '.png': None
        for s, n in (('train', 'a'), ('val', 'b'), ('train', 'c'))
    }
    return files | {labels.format(s, n) + '.txt': ROWS for s, n in (('train', 'a'), ('val', 'b'))}


def voc(images, labels):
    names = ('train', 'a', XML), ('val', 'b', XML), ('train', 'c', xml())
    files = {images.format(split, name) + '.png': None for split, name, _ in names}
    return files | {labels.format(split, name) + '.xml': text for split, name, text in names}


YAML, ULTRALYTICS = 'names: [cat, no]\n', yolo('images/{}/{}', 'labels/{}/{}')
LAYOUTS = dict(
    ultralytics=ULTRALYTICS
    | {'data.yaml': 'path: /gone\ntrain: images/train\nval: images/val\nnames: {0: cat, 1: no}'},
    absolute=ULTRALYTICS
    | {'set.yml': YAML + 'train: /c/set/images/train\nval: [/c/set/images/val]'},
    classes_txt=ULTRALYTICS | {'classes.txt': 'cat\r\nno\r\n'},
    roboflow=yolo('{}/images/{}', '{}/labels/{}')
    | {'data.yaml': YAML + 'train: ../train/images\nval: ../val/images\ntest: ../test/images'},
    lists=yolo('images/{1}', 'labels/{1}')
    | {'data.yaml': YAML + 'train: t.txt\nval: v.txt', 't.txt': './images/a.png\nimages\\c.png'}
    | {'v.txt': '/other/images/b.png'},
    darknet=yolo('obj_{}_data/{}', 'obj_{}_data/{}')
    | {'obj.names': 'cat\nno', 'val.txt': 'data/obj_val_data/b.png'}
    | {'train.txt': 'data/obj_train_data/a.png\ndata/obj_train_data/c.png'},
    labelimg=yolo('{}/{}', '{}/{}') | {'train/classes.txt': 'cat\nno'},
    voc=voc('JPEGImages/{1}', 'Annotations/{1}')
    | {'ImageSets/Main/train.txt': 'a\r\nc\r\n', 'ImageSets/Main/val.txt': 'b'}
    | {'ImageSets/Main/trainval.txt': 'a\nb\nc', 'ImageSets/Main/cat_train.txt': 'a 1'},
    voc_beside=voc('{}/{}', '{}/{}') | {'classes.txt': 'cat\nno', 'meta.json': '{}'},
    voc_apart=voc('images/{}/{}', 'annotations/{}/{}'),
)


def content(labels):
    np.testing.assert_allclose(labels.boxes, BOXES)
    assert [labels.class_names[index] for index in labels.category_of] == NAMES
    assert not labels.dropped
    return [labels.path(index).name for index in range(len(labels.images))]


@pytest.mark.parametrize('layout', LAYOUTS)
def test_layouts(layout, tmp_path):
    train, val = open_data(lay_out(tmp_path, LAYOUTS[layout]), None)
    assert content(train) == ['a.png', 'c.png'] and content(val) == ['b.png']
    assert content(open_labelled_images(tmp_path)) == ['b.png']


@pytest.mark.parametrize(
    'layout, part',
    [
        ('ultralytics', 'data.yaml'),
        ('ultralytics', 'labels/val'),
        ('ultralytics', 'images/val'),
        ('roboflow', 'val'),
        ('roboflow', 'val/labels'),
        ('lists', 'v.txt'),
        ('voc', 'ImageSets/Main/val.txt'),
        ('voc', 'Annotations/b.xml'),
        ('voc_beside', 'val'),
        ('voc_apart', 'annotations/val'),
    ],
)
def test_one_split_serves_as_labels(layout, part, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path, LAYOUTS[layout]))
    assert content(open_labelled_images(tmp_path.relative_to(tmp_path) / part)) == ['b.png']


@pytest.mark.parametrize(
    'layout, folder', [('ultralytics', 'images'), ('classes_txt', 'images'), ('voc', 'JPEGImages')]
)
def test_images_elsewhere(layout, folder, tmp_path):
    data = lay_out(tmp_path / 'a/b/data', LAYOUTS[layout])
    os.rename(data / folder, tmp_path / 'photos')
    with pytest.raises(InputError, match='--images'):
        open_data(data, None)
    train, val = open_data(data, tmp_path / 'photos')
    assert content(train) == ['a.png', 'c.png'] and content(val) == ['b.png']


@pytest.mark.parametrize(
    'row, message',
    [
        ('2 0.5 0.5 0.1 0.1', 'class 2 is not among'),
        ('0 40 20 10 10', 'not fractions'),
        ('0 0.5 0.5 0.1 0.1 0.9', '5 numbers'),
        ('0 0,5 0,5 0,1 0,1', '0,5'),
    ],
)
def test_a_bad_row_is_named(row, message, tmp_path):
    with pytest.raises(InputError, match=f'b.txt, line 1: .*{message}'):
        read_labels(lay_out(tmp_path, LAYOUTS['ultralytics'] | {'labels/val/b.txt': row}))


def test_a_difficult_object_is_neither_hit_nor_miss(tmp_path):
    lay_out(tmp_path, {'set/a.xml': xml(('cat', BOXES[0], 0), ('cat', BOXES[1], 1), name='a.png')})
    record = (
        '[{"file_name": "a.png", "category_name": "cat", "bbox": [30, 10, 20, 20], "score": 1}]'
    )
    (tmp_path / 'results.json').write_text(record)
    assert evaluate(tmp_path / 'set', tmp_path / 'results.json').ap == pytest.approx(100)


def test_supervision_reads_the_same(tmp_path):
    dataset = pytest.importorskip('supervision').DetectionDataset
    files = {'images/a.png': None, 'labels/a.txt': ROWS, 'xml/a.xml': XML}
    lay_out(tmp_path, files)
    (tmp_path / 'labels/a.txt').write_text(ROWS.replace('\r\n\r\n', '\n'))
    (tmp_path / 'data.yaml').write_text("names: [cat, 'no']")
    images, labels, description, annotations = (
        str(tmp_path / n) for n in ('images', 'labels', 'data.yaml', 'xml')
    )
    # MMDetection takes 1 off all four VOC numbers, as we do. supervision counts the last pixel in.
    for peer, ours, last_pixel in (
        (dataset.from_yolo(images, labels, description), read_labels(tmp_path), 0),
        (dataset.from_pascal_voc(images, annotations), read_labels(tmp_path / 'xml'), 1),
    ):
        (theirs,) = peer.annotations.values()
        np.testing.assert_allclose(
            ours.boxes + [0, 0, last_pixel, last_pixel], theirs.xyxy, atol=1e-4
        )
        assert [peer.classes[n] for n in theirs.class_id] == NAMES


def test_mmdetection_reads_the_same_voc_boxes(tmp_path):
    lay_out(tmp_path, LAYOUTS['voc'])
    sized = XML.replace('<filename>', '<size><width>80</width><height>40</height></size><filename>')
    (tmp_path / 'Annotations/b.xml').write_text(sized)
    (tmp_path / 'list.txt').write_text('b')
    places = dict(
        ann_file=str(tmp_path / 'list.txt'), data_prefix=dict(sub_data_root=str(tmp_path))
    )
    peer = XMLDataset(metainfo=dict(classes=NAMES), **places).get_data_info(0)['instances']
    assert [each['bbox'] for each in peer] == read_labels(tmp_path).boxes.tolist()


def test_real_voc_files_give_bccds_boxes(real_data):
    labels = open_labelled_images(real_data / 'formats/voc', real_data / 'bccd/images')
    assert len(labels.annotations) == 48 and labels.dropped == {'with no area': 1}
    known = {}
    for split in (read_labels(real_data / f'bccd/{name}.json') for name in ('train', 'val')):
        known |= {
            i['file_name']: split.boxes[split.image_of == n] for n, i in enumerate(split.images)
        }
    for index, image in enumerate(labels.images):
        assert labels.boxes[labels.image_of == index].tolist() == known[image['file_name']].tolist()
