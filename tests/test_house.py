"""Imports point one way, and the examples in docstrings hold."""

import ast
import doctest
import graphlib
import importlib
import re
from pathlib import Path

import pytest

import mmdet_uncertainty

ROOT = Path(mmdet_uncertainty.__file__).parent
LAYERS = [
    {'errors', 'jit', 'registry', 'progress', 'config_tree', 'overlap'},
    {'files', 'shipped', 'ops', 'compat'},
    {'models', 'datasets'},
    {'evaluation', 'calibration'},
    {'visualization'},
    {'engine'},
    {'runs'},
    {'api'},
    {'cli', '__init__'},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
SOURCES = [path for path in ROOT.rglob('*.py') if 'configs' not in path.relative_to(ROOT).parts]


def imports_of(path):
    """The package's own files that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or '').split('.'))
            for alias in node.names:
                places = (base / alias.name, base)
                files = (f for p in places for f in (p.with_suffix('.py'), p / '__init__.py'))
                yield next(file for file in files if file in SOURCES)


def room(path):
    return path.relative_to(ROOT).with_suffix('').parts[0]


def test_imports_point_one_way_and_never_in_a_circle():
    files, rooms = {path: set(imports_of(path)) - {path} for path in SOURCES}, {}
    for path, targets in files.items():
        assert all(RANK[room(target)] <= RANK[room(path)] for target in targets), path
        rooms.setdefault(room(path), set()).update(set(map(room, targets)) - {room(path)})
        if room(path) == 'ops':
            assert not re.search('^ *(from|import) mm', path.read_text(), re.M), path
    for graph in (files, rooms):
        graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


@pytest.mark.parametrize(
    'path', [p for p in SOURCES if '>>>' in p.read_text()], ids=lambda p: p.stem
)
def test_docstring_examples(path):
    module = importlib.import_module('.'.join(path.relative_to(ROOT.parent).with_suffix('').parts))
    failed, attempted = doctest.testmod(module)
    assert attempted and not failed
