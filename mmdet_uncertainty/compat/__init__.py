"""All that exists because of mmcv's and mmengine's age. Imported before either is used."""

import _mmdet_uncertainty_site  # noqa: F401  (already loaded, unless run from a bare checkout)

from . import mmcv_mends, mmengine_mends  # noqa: F401
