"""Starts the ``mmdet-uncertainty`` command.

Importing the package loads torch and MMDetection, which takes seconds. Commands that build no model
run none of the user's code either, so they load their own few modules without that step.
"""

import sys
from importlib import util


def main() -> int:
    words = sys.argv[1:]
    builds_no_model = words[:1] in ([], ['config'], ['evaluate']) or {'-h', '--help'} & set(words)
    if builds_no_model and (package := util.find_spec('mmdet_uncertainty')):
        sys.modules[package.name] = util.module_from_spec(package)
    from mmdet_uncertainty.cli import main

    return main()
