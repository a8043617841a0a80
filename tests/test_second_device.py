"""A tensor that is left on the CPU fails only on a GPU, so a stand-in finds it on any machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from torch.utils import backend_registration


@pytest.mark.skipif(
    not hasattr(backend_registration, '_setup_privateuseone_for_python_backend'),
    reason='this torch has no devices written in Python',
)
def test_nothing_is_left_on_the_cpu(run, few, image, tmp_path):
    here, given = Path(__file__).parent, dict(RUN=str(run), LABELS=str(few), IMAGE=str(image))
    tests = here / 'on_second_device.py', '--basetemp', tmp_path, '-p', 'no:cacheprovider'
    command = sys.executable, here / 'second_device.py', '-m', 'pytest', *tests
    done = subprocess.run(command, env=os.environ | given, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
