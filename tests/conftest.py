import os
import shutil
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is first imported
    os.environ['TRITON_INTERPRET'] = '1'

from mmengine.registry import init_default_scope

from mmdet_uncertainty import calibrate, fit
from mmdet_uncertainty.cli import main
from mmdet_uncertainty.datasets.folder import read_labels
from mmdet_uncertainty.datasets.generated import generate_folder


@pytest.fixture(autouse=True)
def seeded_in_mmdet_scope():
    torch.manual_seed(0)
    init_default_scope('mmdet')


@pytest.fixture(scope='session')
def shared():
    folder = os.environ.get('MMDET_UNCERTAINTY_SHARED')
    if not folder or not Path(folder).is_dir():
        pytest.skip('set MMDET_UNCERTAINTY_SHARED to the folder with data/, cases/ and released/')
    return Path(folder)


@pytest.fixture(scope='session')
def real_data(shared):
    return shared / 'data'


@pytest.fixture(scope='session')
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp('generated')
    generate_folder(folder, train=160, val=13)
    return folder


@pytest.fixture(scope='session')
def run(generated, tmp_path_factory):
    """A finished `fit`. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp('run')
    options = ['--config', 'demo', '--iterations', '130']
    assert main(['fit', str(generated), '--work-dir', str(folder), *options]) == 0
    return folder


@pytest.fixture(scope='session')
def plain_run(run, generated, tmp_path_factory):
    """Next to the same detector, with no edge head."""
    options = dict(init=run, no_edge_head=True, iterations=2, lr=1e-7)
    return fit(generated, work_dir=tmp_path_factory.mktemp('plain'), **options).work_dir


@pytest.fixture(scope='session')
def few(generated, tmp_path_factory):
    """A label file of ten images, for a `fit` that need not learn."""
    path = tmp_path_factory.mktemp('few') / 'few.json'
    labels = read_labels(generated / 'train.json').subset(range(10))
    path.write_text(labels.as_json(image_dir=str(generated / 'images/train')))
    return path


@pytest.fixture
def own_run(run, tmp_path):
    return shutil.copytree(run, tmp_path / 'run')


@pytest.fixture
def image(generated):
    return generated / 'images/val/0001.jpg'


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed and returns its stdout, or fail and returns its stderr."""

    def call(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        call.notes = err
        return err if fails else out

    return call


@pytest.fixture(scope='session')
def promising_run(run, tmp_path_factory):
    """``run`` with a promise of recall, made on new images that lie in ``new/`` beside it."""
    folder = tmp_path_factory.mktemp('promising')
    generate_folder(folder / 'new', train=0, val=60, seed=5)
    calibrate(shutil.copytree(run, folder / 'run'), folder / 'new/val.json', recall=0.4)
    return folder / 'run'
