"""The edge head, and how it gets a backbone's maps. ``WithEdgeHead`` puts them on a detector."""

from .backbone_maps import MapSource, View, find_sources, watching
from .head import EdgeHead

__all__ = ['EdgeHead', 'MapSource', 'View', 'find_sources', 'watching']
