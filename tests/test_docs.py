"""The docs' snippets work: configs build, and commands and Python run on a finished `fit`."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from detectors import shrunk

from mmdet_uncertainty import IoULoss, KLLoss, WithEdgeHead
from mmdet_uncertainty.runs.config import read_config
from mmdet_uncertainty.runs.detector import build_detector

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / 'README.md', *sorted(ROOT.glob('docs/*.md'))]


def snippets(kind):
    return [
        pytest.param(code, id=f'{page.stem}-{number}')
        for page in PAGES
        for number, code in enumerate(re.findall(f'```{kind}\n(.*?)```', page.read_text(), re.S))
    ]


@pytest.fixture
def filled(run, generated, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, 'RUN')
    shutil.copytree(generated / 'images/val', 'IMAGES')
    shutil.copy(run / 'labels/val.json', 'LABELS.json')
    Path('DATA').symlink_to(generated)
    shutil.copy('IMAGES/0001.jpg', 'IMAGE.jpg')


@pytest.mark.parametrize('code', snippets('python config'))
def test_configs(code, tmp_path):
    (tmp_path / 'user.py').write_text(code)
    cfg = read_config(tmp_path / 'user.py')
    cfg.model = shrunk(cfg.model)
    ours = KLLoss | IoULoss | WithEdgeHead
    assert sum(isinstance(module, ours) for module in build_detector(cfg).modules()) == 1


@pytest.mark.parametrize('code', snippets('python run'))
def test_python(code, filled):
    assert 'assert ' in code
    exec(code, dict(__name__='snippet'))


@pytest.mark.parametrize('code', snippets('sh run'))
def test_commands(code, filled, cli):
    for line in code.splitlines():
        cli(*shlex.split(line.replace('LABELS', 'LABELS.json'))[1:])


@pytest.mark.parametrize('page', PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r'\]\(([^):#]*)#?([^):]*)\)', page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall('^#+ (.*)', target.read_text(), re.M)
            assert anchor in [heading.lower().replace(' ', '-') for heading in headings]
