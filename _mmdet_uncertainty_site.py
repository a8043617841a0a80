"""Serves ``mmcv._ext`` from ``mmdet_uncertainty/compat/mmcv_ext.py`` where mmcv has none.

MMDetection's scripts import ``mmcv.ops`` before they read a config, so ``custom_imports`` is too
late. ``mmdet_uncertainty.pth`` imports this module when Python starts, which is why it lives
outside the package and imports next to nothing. The finder comes last: a compiled mmcv wins.
"""

import sys


class MmcvExtFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> object:
        if name != 'mmcv._ext':
            return None
        from importlib import util
        from pathlib import Path

        # By path: importing the package here would import mmcv.ops, which is half loaded.
        source = Path(__file__).parent / 'mmdet_uncertainty' / 'compat' / 'mmcv_ext.py'
        return util.spec_from_file_location(name, source)


sys.meta_path.append(MmcvExtFinder)  # type: ignore[arg-type]
