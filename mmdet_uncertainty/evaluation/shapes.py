"""The distribution of an edge's error in σ: Gaussian, or a Student-t with heavier tails."""

import math
from typing import NamedTuple

import numpy as np
from scipy import optimize, special


class Gaussian:
    def half_width(self, level: float | np.ndarray) -> np.ndarray:
        """In σ, of the central interval that holds this share."""
        return special.ndtri(0.5 + np.asarray(level) / 2)

    def nll(self, errors: np.ndarray, stds: np.ndarray) -> np.ndarray:
        return (errors / stds) ** 2 / 2 + np.log(stds) + math.log(2 * math.pi) / 2

    def crps(self, errors: np.ndarray, stds: np.ndarray) -> np.ndarray:
        z = errors / stds
        density = np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
        return stds * (z * special.erf(z / math.sqrt(2)) + 2 * density - 1 / math.sqrt(math.pi))


class StudentT(NamedTuple):
    dof: float
    scale: float

    def half_width(self, level: float | np.ndarray) -> np.ndarray:
        return self.scale * special.stdtrit(self.dof, 0.5 + np.asarray(level) / 2)

    def nll(self, errors: np.ndarray, stds: np.ndarray) -> np.ndarray:
        dof, unit = self.dof, self.scale * stds
        constant = special.betaln(0.5, dof / 2) + math.log(dof) / 2
        return (dof + 1) / 2 * np.log1p((errors / unit) ** 2 / dof) + np.log(unit) + constant

    def crps(self, errors: np.ndarray, stds: np.ndarray) -> np.ndarray:
        dof, unit = self.dof, self.scale * stds
        z, density = errors / unit, np.exp(-self.nll(errors, stds)) * unit
        spread = math.sqrt(dof) * special.beta(0.5, dof - 0.5) / special.beta(0.5, dof / 2) ** 2
        rest = 2 * (density * (dof + z * z) - spread) / (dof - 1)
        return unit * (z * (2 * special.stdtr(dof, z) - 1) + rest)


Shape = Gaussian | StudentT


def fit_shape(distances: np.ndarray) -> StudentT:
    """The Student-t whose central intervals hold these errors in σ as often as they promise.

    It matches coverage, not likelihood, which a few errors of exactly 0 would make infinite.
    """
    levels = np.linspace(0.02, 0.98, 49)
    widths = np.quantile(np.abs(distances), levels)

    def gaps(logs: np.ndarray) -> np.ndarray:
        return 2 * special.stdtr(np.exp(logs[0]), widths / np.exp(logs[1])) - 1 - levels

    bounds = np.log([(1.1, 1e-3), (100, 1e3)])  # at 1 degree, no score of the error has a mean
    best = optimize.least_squares(gaps, np.log([4, 0.7]), bounds=bounds)
    return StudentT(*np.exp(best.x).tolist())
