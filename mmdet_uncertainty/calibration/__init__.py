"""Fits a calibration. Applying one is an op, since it must also run where no hook does."""

from .conformal import fit_calibration, matches_needed

__all__ = ['fit_calibration', 'matches_needed']
