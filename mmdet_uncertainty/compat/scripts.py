"""Runs MMDetection's own ``train.py`` and ``test.py``, which it installs as data files."""

import runpy
from pathlib import Path

import mmdet

from .distributed import start_cpu_group


def run_mmdet_tool(name: str) -> None:
    """Run ``tools/<name>.py`` of the installed MMDetection on this process's arguments."""
    start_cpu_group()
    script = Path(mmdet.__file__).parent / '.mim' / 'tools' / f'{name}.py'
    runpy.run_path(str(script), run_name='__main__')
