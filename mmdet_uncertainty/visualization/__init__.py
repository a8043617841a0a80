"""Pictures, charts and pages."""

from .visualizer import UncertaintyVisualizer

__all__ = ['UncertaintyVisualizer']
