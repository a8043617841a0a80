"""Imports point one way, and the examples in docstrings hold."""

import ast
import doctest
import importlib
from pathlib import Path

import pytest

import mmdet_uncertainty

ROOT = Path(mmdet_uncertainty.__file__).parent
LAYERS = [
    {'errors', 'jit', 'registry'},
    {'files', 'shipped', 'ops', 'compat'},
    {'models', 'datasets'},
    {'evaluation', 'calibration', 'visualization'},
    {'engine', 'public'},
    {'cli', '__init__'},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = [path for path in ROOT.rglob('*.py') if 'configs' not in path.relative_to(ROOT).parts]


def test_imports_point_one_way():
    for path in SOURCES:
        parts = path.relative_to(ROOT).with_suffix('').parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                targets = (
                    [node.module.split('.')[0]] if node.module else [a.name for a in node.names]
                )
                assert all(RANK[target] <= RANK[parts[0]] for target in targets), (path, targets)
            elif isinstance(node, ast.ImportFrom | ast.Import) and parts[0] == 'ops':
                assert not ast.unparse(node).split()[1].startswith('mm'), path


@pytest.mark.parametrize(
    'path', [p for p in SOURCES if '>>>' in p.read_text()], ids=lambda p: p.stem
)
def test_docstring_examples(path):
    module = importlib.import_module('.'.join(path.relative_to(ROOT.parent).with_suffix('').parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
