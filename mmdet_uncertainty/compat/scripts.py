"""Runs MMDetection's own ``train.py`` and ``test.py``, which it installs as data files."""

import contextlib
import runpy
from pathlib import Path

import mmdet
import torch
from mmengine.device import get_device

from .distributed import process_group, runner_on


def run_mmdet_tool(name: str) -> None:
    """Run ``tools/<name>.py`` of the installed MMDetection on this process's arguments."""
    script = Path(mmdet.__file__).parent / '.mim' / 'tools' / f'{name}.py'
    with contextlib.ExitStack() as stack:
        if get_device() in ('cpu', 'mps'):  # the Runner would ask for NCCL
            stack.enter_context(process_group(torch.device('cpu')))
            stack.enter_context(runner_on(torch.device('cpu')))
        runpy.run_path(str(script), run_name='__main__')
