"""Fits a calibration. Applying one is an op, since it must also run where no hook does."""

from .conformal import fit_calibration, nll_after_rescaling

__all__ = ['fit_calibration', 'nll_after_rescaling']
