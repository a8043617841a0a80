"""All that exists because of mmcv's and mmengine's age. Imported before either is used."""

import _mmdet_uncertainty_site  # noqa: F401  (already loaded, unless run from a bare checkout)

from .checkpoints import allow_mmengine_checkpoints

allow_mmengine_checkpoints()
