"""Config merging leaves the replaced loss's keys in ours. These are the ones that stock has."""

LEFTOVER_KEYS = frozenset(
    {'alpha', 'beta', 'eps', 'gamma', 'linear', 'mode', 'neg_gamma', 'smooth_point', '_scope_'}
)
