"""MMDetection's test.py, with all its arguments. Also runs distributed on CPUs."""

from mmdet_uncertainty.compat.scripts import run_mmdet_tool

if __name__ == '__main__':
    run_mmdet_tool('test')
