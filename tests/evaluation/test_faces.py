import json
import math
import shutil

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

from mmdet_uncertainty import (
    FDDBDataset,
    FDDBMetric,
    InputError,
    WiderFaceMetric,
    WiderFaceTextDataset,
)
from mmdet_uncertainty.datasets.face_lists import read_face_list, read_face_results
from mmdet_uncertainty.evaluation.fddb import evaluate_fddb, overlaps
from mmdet_uncertainty.evaluation.wider import evaluate_wider

WIDER = (
    '0--A/a.jpg\n2\n1 2 10 20 0 0 0 0 0 0 \n5 5 3 3 0 0 0 1 0 0\n'
    '0--A/b.jpg\n0\n0 0 0 0 0 0 0 0 0 0\n'
    '0--A/c.jpg\n1\n4 4 0 0 0 0 0 0 0 0\n'
)


def as_samples(results):
    return [
        dict(
            img_id=name,
            ori_shape=(10**4, 10**4),
            pred_instances=dict(
                bboxes=torch.tensor(np.hstack([rows[:, :2], rows[:, :2] + rows[:, 2:4]])),
                scores=torch.tensor(rows[:, 4]),
            ),
        )
        for name, rows in results.items()
    ]


@pytest.mark.parametrize(
    'text', [WIDER, '\ufeff' + WIDER.replace('\n', '\r\n\r\n') + '\x1a', WIDER.replace('/', '\\')]
)
def test_wider_dataset(tmp_path, text):
    (tmp_path / 'gt.txt').write_bytes(text.encode())
    (tmp_path / '0--A').mkdir()
    for name in 'abc':
        Image.new('RGB', (30, 20)).save(tmp_path / f'0--A/{name}.jpg')
    dataset = WiderFaceTextDataset(
        ann_file='gt.txt', data_root=str(tmp_path), data_prefix=dict(img='')
    )
    instances = [[(i['bbox'], i['ignore_flag']) for i in entry['instances']] for entry in dataset]
    assert instances == [[([1, 2, 11, 20], 0), ([5, 5, 8, 8], 1)], [], []]


@pytest.mark.parametrize(
    'text, message',
    [
        ('', 'empty'),
        (WIDER[:-22], 'ends'),
        (WIDER.replace('10 20', '10,5 20'), 'line 3'),
        (WIDER.replace('\n2\n', '\n1\n'), 'line 5'),
    ],
)
def test_a_damaged_list_is_named(tmp_path, text, message):
    (tmp_path / 'gt.txt').write_text(text)
    with pytest.raises(InputError, match=f'gt.txt.*{message}'):
        read_face_list(tmp_path / 'gt.txt', (10,))


def test_fddb_dataset(tmp_path):
    (tmp_path / 'FDDB-fold-01-ellipseList.txt').write_text(f'a\n1\n20 10 {math.pi / 2} 30 15  1\n')
    Image.new('RGB', (60, 50)).save(tmp_path / 'a.jpg')
    entry = FDDBDataset(ann_file=str(tmp_path), data_prefix=dict(img=str(tmp_path)))[0]
    assert entry['instances'][0]['bbox'] == pytest.approx([20, 0, 40, 35])


def test_wider_by_hand():
    faces = np.array([[0, 0, 9, 9], [50, 50, 9, 9]], float)
    truth = {'e/a': (faces, np.array([[True, False], [True, True], [True, True]]))}
    found = np.array([[*faces[1], 0.9], [99, 99, 5, 5, 0.6], [*faces[0], 0.3]])
    # Easy: the first is ignored, then a miss, then the one face. Otherwise: a hit, a miss, a hit.
    both = 100 * (1 + 2 / 3) / 2
    assert evaluate_wider(truth, {'a.jpg': found}) == pytest.approx(
        dict(easy=50, medium=both, hard=both)
    )


@pytest.mark.parametrize('size', [(math.inf, math.inf), (330, 260)])
def test_fddb_overlaps_are_pixel_counts(size):
    face, rectangle, ellipse = (
        [200, 120, 1.0, 150, 170],
        [-50, 40, 330, 300, 1],
        [170, 90, 0.3, 190, 150, 1],
    )

    def mask(shape):
        canvas = np.zeros((600, 600), np.uint8)
        if shape is rectangle:
            canvas[40:340, :280] = 1
        else:
            cv2.ellipse(
                canvas, (shape[3:5], (2 * shape[0], 2 * shape[1]), -math.degrees(shape[2])), 1, -1
            )
        return canvas[: min(size[1], 600), : min(size[0], 600)]

    for shape in (rectangle, ellipse):
        expected = (mask(face) & mask(shape)).sum() / (mask(face) | mask(shape)).sum()
        assert overlaps(np.array([shape], float), np.array([face], float), size) == pytest.approx(
            expected, abs=0.005
        )


def test_fddb_by_hand():
    folds = dict(f=dict(a=np.array([[10.0, 10, 0, 50, 50]]), b=np.array([[10.0, 10, 0, 50, 50]])))
    roc = evaluate_fddb(folds, dict(a=np.array([[40, 40, 20, 20, 0.5], [0, 0, 5, 5, 0.9]])))
    assert roc.false_positives.tolist() == [0, 1, 1] and roc.discrete_tpr.tolist() == [0, 0, 0.5]
    assert roc.continuous_tpr[-1] == pytest.approx(math.pi / 8, abs=1e-3)


def test_wider_gives_the_official_figures(real_data, tmp_path, cli):
    wider, expected = real_data / 'formats/wider', dict(easy=93.249, medium=91.279, hard=82.972)
    shutil.unpack_archive(wider / 'yolov7_tiny_predictions.tar.gz', tmp_path / 'in')
    command = ['evaluate', '--protocol', 'wider', '--json', wider / 'ground_truth']
    assert json.loads(
        cli(*command, tmp_path / 'in', '--submission', tmp_path / 'out')
    ) == pytest.approx(expected, abs=0.01)
    files = [
        {p.relative_to(tmp_path / d) for p in (tmp_path / d).rglob('*.txt')} for d in ('in', 'out')
    ]
    assert files[0] == files[1]
    metric = WiderFaceMetric(str(wider / 'ground_truth'))
    metric.process(None, as_samples(read_face_results(tmp_path / 'out', (5,))))
    assert metric.compute_metrics(metric.results) == pytest.approx(expected, abs=0.01)
    assert (
        sum(map(len, read_face_list(wider / 'wider_face_val_bbx_gt.txt', (10,)).values())) == 39708
    )


@pytest.mark.parametrize(
    'detector, discrete, continuous', [('MTCNN', 0.896345, 0.674485), ('jfda', 0.899826, 0.676182)]
)
def test_fddb_is_near_the_official_figures(
    real_data, tmp_path, cli, detector, discrete, continuous
):
    folds, results = real_data / 'formats/fddb/FDDB-folds', real_data / 'formats/fddb' / detector
    metric = FDDBMetric(str(folds), out_dir=str(tmp_path))
    metric.process(None, as_samples(read_face_results(results, (5,))))
    figures = metric.compute_metrics(metric.results)
    assert (figures['discrete_tpr'], figures['continuous_tpr']) == pytest.approx(
        (discrete, continuous), abs=0.006
    )
    assert json.loads(
        cli('evaluate', folds, tmp_path, '--protocol', 'fddb', '--json')
    ) == pytest.approx(figures)
