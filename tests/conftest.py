import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this when it is first imported
    os.environ['TRITON_INTERPRET'] = '1'

from mmengine.registry import init_default_scope

from mmdet_uncertainty.cli import main
from mmdet_uncertainty.datasets.generated import generate_folder


@pytest.fixture(autouse=True)
def seeded_in_mmdet_scope():
    torch.manual_seed(0)
    init_default_scope('mmdet')


@pytest.fixture(scope='session')
def real_data():
    folder = os.environ.get('MMDET_UNCERTAINTY_DATA')
    if not folder or not Path(folder).is_dir():
        pytest.skip('set MMDET_UNCERTAINTY_DATA to the folder that holds formats/ and coco/')
    return Path(folder)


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


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed and returns its stdout, or fail and returns its stderr."""

    def call(*arguments, fails=False):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert status == int(fails), err
        return err if fails else out

    return call
