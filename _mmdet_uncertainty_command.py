"""Starts the ``mmdet-uncertainty`` command.

Importing the package loads torch and MMDetection, which takes seconds. Commands that build no model
run none of the user's code either, so they load their own few modules without that step.
"""

import atexit
import ctypes
import gc
import platform
import sys
from importlib import util


def _reuse_freed_memory() -> None:
    """glibc returns each large tensor to the system, and faulting it in again takes a fifth of a
    network's time. The settings are its trim threshold, its most mappings and its most arenas."""
    if platform.libc_ver()[0] == 'glibc':
        for setting, value in ((-1, 2**30), (-4, 0), (-8, 1)):
            ctypes.CDLL(None).mallopt(setting, value)


def main() -> int:
    words = sys.argv[1:]
    builds_no_model = words[:1] in ([], ['config'], ['evaluate']) or {'-h', '--help'} & set(words)
    if builds_no_model and (package := util.find_spec('mmdet_uncertainty')):
        sys.modules[package.name] = util.module_from_spec(package)
    if words[:1] in (['predict'], ['calibrate']):
        _reuse_freed_memory()
    gc.disable()  # what the imports make lives to the end, so no collection need look at it
    from mmdet_uncertainty.cli import main

    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # or Triton reports leaks
    return main()
