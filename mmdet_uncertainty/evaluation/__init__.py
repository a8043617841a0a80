"""Matching, average precision, the scores of σ and the face protocols."""

from .metrics import CocoMetricWithStds, FDDBMetric, UncertaintyMetric, WiderFaceMetric

__all__ = ['CocoMetricWithStds', 'FDDBMetric', 'UncertaintyMetric', 'WiderFaceMetric']
