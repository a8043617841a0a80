"""Fits a calibration. Applying one is an op, since it must also run where no hook does."""

from .conformal import at_level, fit_calibration, nll_after_rescaling
from .stages import Targets, calibrate_results

__all__ = ['Targets', 'at_level', 'calibrate_results', 'fit_calibration', 'nll_after_rescaling']
