"""Config merging leaves the replaced loss's keys in ours. These are all that stock losses take."""

import inspect

from mmdet.models import losses

_STOCK = (kind for _, kind in inspect.getmembers(losses, inspect.isclass))
LEFTOVER_KEYS = frozenset({'_scope_'}).union(*(inspect.signature(k).parameters for k in _STOCK))
