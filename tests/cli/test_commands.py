import csv
import json
import os
import shutil

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmengine.config import Config
from mmengine.runner import Runner
from PIL import Image

from mmdet_uncertainty import InputError, Predictor, UncertaintyInferencer, audit, evaluate
from mmdet_uncertainty.runs.checkpoints import read_checkpoint
from mmdet_uncertainty.runs.detector import choose_device

SHORT = ['--config', 'demo', '--iterations', 4]


def read(path):
    return json.loads(path.read_text())


def assert_same(ours, theirs):
    """Our commands fold and pack layers, and so round otherwise than MMDetection's own."""
    for a, b in zip(ours, theirs, strict=True):
        assert a.keys() == b.keys() and all(a[k] == pytest.approx(b[k], abs=0.01) for k in a)


def test_every_interface_gives_the_same_numbers(run, image, cli, tmp_path):
    expected = [record for record in read(run / 'val_results.json') if record['image_id'] == 1]
    config, checkpoint = str(run / 'config.py'), str(run / 'model.pth')
    cli('predict', config, checkpoint, image, '--out', tmp_path)
    predicted = read(tmp_path / 'results.json')
    assert_same(predicted, expected)

    stds = pytest.approx(np.array([record['bbox_std'] for record in expected]), abs=0.01)
    found = inference_detector(
        init_detector(config, checkpoint, device=str(choose_device(None))), str(image)
    ).pred_instances
    assert found.bbox_stds.cpu().numpy() == stds and found.coverage_level == 0.9
    assert next(Predictor.from_run(run)(image)).stds == stds
    output = UncertaintyInferencer(run)(str(image), out_dir=str(tmp_path), no_save_pred=False)
    assert output['predictions'][0] == read(tmp_path / 'preds/0001.json')
    assert np.array(output['predictions'][0]['bbox_stds']) == stds
    assert (tmp_path / 'vis/0001.jpg').is_file()

    cfg = Config.fromfile(config)
    cfg.merge_from_dict(
        {
            'test_evaluator.0.outfile_prefix': str(tmp_path / 't'),
            'load_from': checkpoint,
            'work_dir': str(tmp_path),
        }
    )
    figures = Runner.from_cfg(cfg).test()
    tested = read(tmp_path / 't.bbox.json')[: len(expected)]
    assert_same([record | dict(file_name='0001.jpg') for record in tested], expected)
    scores = json.loads(
        cli('evaluate', run / 'labels/val.json', tmp_path / 't.bbox.json', '--json')
    )
    assert figures['uncertainty/nll'] == pytest.approx(
        scores['uncertainty']['model']['nll']['value']
    )
    assert 100 * figures['coco/bbox_mAP'] == pytest.approx(scores['AP'], abs=0.06)


def test_predict_takes_the_hook_form(own_run, image, cli, tmp_path):
    cfg = Config.fromfile(own_run / 'config.py')
    cfg.custom_hooks = [dict(type='VarVotingNMS', method='gaussian')]
    cfg.model.test_cfg.nms = dict(type='nms', iou_threshold=0.5)
    cfg.dump(own_run / 'config.py')
    cli('predict', own_run, image, '--out', tmp_path)
    assert read(tmp_path / 'results.json')[0]['bbox'] == pytest.approx(
        read(own_run / 'val_results.json')[0]['bbox'], abs=0.01
    )


def test_predict_names_a_broken_image_and_does_the_rest(run, image, cli, tmp_path):
    (tmp_path / 'in/sub').mkdir(parents=True)
    shutil.copy(image, tmp_path / 'in/sub/клетка 1.JPG')
    Image.new('L', (8, 8)).save(tmp_path / 'in/tiny.tif')
    (tmp_path / 'in/broken.png').write_text('no')
    for _ in range(2):  # the second time, its own pictures are in the folder
        assert 'broken.png' in cli(
            'predict', run, tmp_path / 'in', '--out', tmp_path / 'in', fails=True
        )
    pictures = {path.name for path in (tmp_path / 'in/pictures').rglob('*.*')}
    assert pictures == {'клетка 1.JPG', 'tiny.tif.png'}
    assert 'sub/клетка 1.JPG' in {
        record['file_name'] for record in read(tmp_path / 'in/results.json')
    }
    assert "`predict`'s own" in cli(
        'predict', run, tmp_path / 'in/pictures', '--out', tmp_path / 'in', fails=True
    )


def test_names_stay_text_in_pages_and_tables(own_run, generated, cli, tmp_path):
    name, labels = '=1+1<script>', read(generated / 'val.json')
    labels['categories'][0]['name'], labels['images'][0]['file_name'] = name, '@<b>.jpg'
    for record in labels['annotations'][:6]:
        record['category_id'] = 3 - record['category_id']
    images = shutil.copytree(generated / 'images/val', tmp_path / 'images')
    (images / '0001.jpg').rename(images / '@<b>.jpg')
    (tmp_path / 'l.json').write_text(json.dumps(labels))
    checkpoint = read_checkpoint(own_run / 'model.pth')
    checkpoint.meta['dataset_meta']['classes'][0] = name
    checkpoint.write(own_run / 'model.pth')
    cli('predict', own_run, tmp_path / 'l.json', '--out', tmp_path, '--no-pictures')

    cli('audit', own_run, tmp_path / 'l.json', '--out', tmp_path)
    cli(
        'evaluate',
        tmp_path / 'l.json',
        tmp_path / 'results.json',
        '--report',
        tmp_path / 'report.html',
    )
    for page in ('audit.html', 'report.html'):
        text = (tmp_path / page).read_text()
        assert (
            '=1+1&lt;script&gt;' in text and '<script>' not in text and 'http' + '://' not in text
        )
    rows = list(csv.DictReader((tmp_path / 'audit.csv').open()))
    assert len(rows) == len(labels['annotations']) and read(tmp_path / 'l.json') == labels
    assert f"'{name}" in {row['class'] for row in rows} and "'@<b>.jpg" in {
        row['file_name'] for row in rows
    }


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.skipif(torch.__version__ < '2.6', reason='older torch has no allow-list')
def test_a_checkpoint_that_carries_code_is_not_run(own_run, image, cli, tmp_path):
    checkpoint, marker = torch.load(own_run / 'model.pth'), tmp_path / 'ran'
    checkpoint['meta']['cfg'] = f'import os; os.mkdir({str(marker)!r})'
    torch.save(checkpoint, own_run / 'model.pth')
    UncertaintyInferencer(own_run, device='cpu')
    torch.save(dict(checkpoint, extra=Payload(marker)), own_run / 'model.pth')
    assert 'was not run' in cli('predict', own_run, image, '--out', tmp_path, fails=True)
    with pytest.raises(InputError, match='was not run'):
        UncertaintyInferencer(own_run)
    assert not marker.exists()


def test_mistakes_get_one_clear_error(run, generated, image, cli, tmp_path):
    config, checkpoint, out = run / 'config.py', run / 'model.pth', ['--out', tmp_path / 'out']
    fit = ['fit', generated, '--work-dir', tmp_path / 'new', *SHORT]
    (tmp_path / 'five.py').write_text(
        f'_base_ = {str(config)!r}\nmodel = dict(bbox_head=dict(num_classes=5))'
    )
    (tmp_path / 'cut.pth').write_bytes(checkpoint.read_bytes()[:9000])
    for command, message in (
        (['fit', tmp_path / 'gone', '--work-dir', tmp_path / 'new'], 'no folder'),
        ([*fit, '--config', 'nope'], 'no config nope'),
        ([*fit, '--cfg-options', 'model.test_cfg.nms.sigmat=1'], "Did you mean 'sigma_t'"),
        ([*fit, '--cfg-options', 'model.test_cfg.score_tr=1'], "Did you mean 'score_thr'"),
        (
            [*fit, '--cfg-options', 'train_pipeline.2.prob=1'],
            'train_pipeline.2.prob changes nothing',
        ),
        ([*fit, '--cfg-options', 'model.bbox_head.num_classes=9'], 'num_classes changes nothing'),
        ([*fit, '--cfg-options', 'optim_wrapper.optimizer.lr=fast'], 'lr takes a number'),
        ([*fit, '--cfg-options', 'train_dataloader.batch_size=2.5'], 'a whole number'),
        ([*fit, '--batch-size', 0], '--batch-size is 0'),
        ([*fit, '--device', 'cuda:99'], 'cuda:99'),
        (['predict', tmp_path, image, *out], 'not a run'),
        (['predict', run, tmp_path / 'gone.jpg', *out], 'gone.jpg'),
        (['predict', run, image, *out, '--confidence'], 'Only UnitBox'),
        (['predict', config, tmp_path / 'cut.pth', image, *out], 'cut.pth'),
        (['predict', tmp_path / 'five.py', checkpoint, image, *out], 'num_classes'),
        (['evaluate', run / 'labels/val.json', config], 'not valid JSON'),
    ):
        errors = [
            line for line in cli(*command, fails=True).splitlines() if line.startswith('error')
        ]
        assert len(errors) == 1 and message in errors[0]
    assert not (tmp_path / 'new').exists() and not (tmp_path / 'out').exists()


def test_predict_never_draws_over_a_users_picture_or_reads_its_own(run, image, cli, tmp_path):
    photos = tmp_path / 'photos'
    (photos / 'pictures').mkdir(parents=True)
    shutil.copy(image, photos / 'a.jpg'), shutil.copy(image, photos / 'pictures/a.jpg')
    assert 'overwrite' in cli('predict', run, photos, '--out', photos, fails=True)
    assert (photos / 'pictures/a.jpg').read_bytes() == image.read_bytes()
    (photos / 'pictures/a.jpg').rename(photos / 'pictures/b.jpg')
    for out in (photos, tmp_path / 'other'):
        cli('predict', run, photos, '--out', out)
        assert {r['file_name'] for r in read(out / 'results.json')} == {'a.jpg', 'pictures/b.jpg'}


def test_images_of_one_name_keep_their_own_results(run, generated, cli, tmp_path):
    paths = [tmp_path / name for name in ('a.jpg', 'a.png', 'b/a.jpg')]
    (tmp_path / 'b').mkdir()
    for number, path in enumerate(paths, 1):
        Image.open(generated / f'images/val/000{number}.jpg').save(path)
    cli('predict', run, *paths, '--out', tmp_path / 'out')
    assert {r['file_name'] for r in read(tmp_path / 'out/results.json')} == {
        'a.jpg',
        'a.png',
        'b/a.jpg',
    }
    output = UncertaintyInferencer(run)(
        list(map(str, paths)), out_dir=str(tmp_path), no_save_pred=False
    )
    stored = [read(tmp_path / f'preds/{stem}.json') for stem in ('a', 'a-2', 'a-3')]
    assert stored == output['predictions'] and len(list((tmp_path / 'vis').iterdir())) == 3


def test_results_take_the_ids_of_the_labels_at_hand(run, generated, cli, tmp_path):
    labels = read(generated / 'val.json')
    for record, key in [(c, 'id') for c in labels['categories']] + [
        (a, 'category_id') for a in labels['annotations']
    ]:
        record[key] = 3 - record[key]
    (tmp_path / 'l.json').write_text(json.dumps(labels))
    cli(
        'predict',
        run,
        tmp_path / 'l.json',
        '--images',
        generated / 'images/val',
        '--out',
        tmp_path,
        '--no-pictures',
    )
    records = read(tmp_path / 'results.json')
    assert {(r['category_name'], r['category_id']) for r in records} == {('red', 2), ('blue', 1)}
    for results in (tmp_path / 'results.json', run / 'val_results.json'):
        scores = json.loads(cli('evaluate', tmp_path / 'l.json', results, '--json'))
        assert scores['AP'] == pytest.approx(read(run / 'metrics.json')['AP'])


def test_detections(run, generated, image):
    predictor, opened = Predictor.from_run(run, device='cpu'), []
    stream = predictor(
        opened.append(n) or source for n, source in enumerate([image, cv2.imread(str(image))])
    )
    first = next(stream)
    assert opened == [0] and first.path == image and np.array_equal(next(stream).outer, first.outer)
    assert len(list(predictor(generated / 'images/val'))) == 13
    red = first[first.names == 'red']
    assert 0 < len(red) < len(first) and red.inner.shape == (len(red), 4) and not red.labels.any()
    pytest.importorskip('supervision')
    theirs = first.to_supervision()[first.names == 'red']
    assert np.array_equal(theirs.xyxy, red.boxes) and np.array_equal(theirs.data['stds'], red.stds)


def test_what_536459a_stored_gives_its_numbers(shared, cli, tmp_path):
    stored = shared / 'released/536459a'
    cli('predict', stored / 'run', stored / 'images', '--out', tmp_path, '--device', 'cpu')
    for ours, theirs in zip(
        read(tmp_path / 'results.json'), read(stored / 'results.json'), strict=True
    ):
        assert all(ours[key] == pytest.approx(value, abs=0.02) for key, value in theirs.items())
    labels = shared / 'cases/other-ids/labels.json'
    cli('predict', stored / 'run', labels, '--out', tmp_path, '--no-pictures')
    assert evaluate(labels, tmp_path / 'results.json').ap == pytest.approx(100)
    same_name = shared / 'cases/same-name'
    assert evaluate(same_name / 'labels.json', same_name / 'results.json').ap == pytest.approx(100)
    copy = shutil.copytree(stored / 'run', tmp_path / 'run', copy_function=shutil.copyfile)
    copy.chmod(0o755)
    cli('calibrate', copy, '--remove')
    assert not {'calibration', 'uncertainty'} & set(read(copy / 'metrics.json'))


def test_audit_says_what_the_model_has_seen_and_folds_see_nothing(
    run, generated, few, cli, tmp_path
):
    cli('audit', run, few, '--out', tmp_path)
    assert (
        'The model trained on' in cli.notes
        and 'The model trained on' in (tmp_path / 'audit.html').read_text()
    )
    assert audit(run, generated / 'val.json', out=tmp_path).seen == 0
    options = dict(out=tmp_path, folds=2, iterations=2)
    assert audit(run, generated / 'val.json', init=run, **options).seen == 0
    folds = [read_checkpoint(path) for path in tmp_path.glob('folds/*/run/model.pth')]
    judged = [read(path)['images'] for path in tmp_path.glob('folds/*/run/labels/val.json')]
    assert (
        sorted(map(len, judged)) == [6, 7] and len({i['id'] for each in judged for i in each}) == 13
    )
    for fold, images in zip(folds, judged):
        assert not fold.marks('trained_on') & {mark for i in images for mark in i['marks']}
    with pytest.raises(InputError, match='trained on these images'):
        audit(run, few, init=run, **options)
