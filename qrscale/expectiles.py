"""Expectile regression: least squares that weighs residuals tau above and 1 - tau below."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrscale.inputs import arrays
from qrscale.inputs.source import Source, source_of
from qrscale.quantile_process import weighted_rows
from qrscale.results import tables
from qrscale.results.dependence import Dependence, breaks, dependence_of, determined
from qrscale.results.stored import Stored
lazy from qrscale.results.model_file import save

MAX_STEPS = 200
CONVERGED = 1e-13  # the last step's move of the fitted values, beside y
MAX_HALVINGS = 30


@dataclass(frozen=True, eq=False, repr=False)
class Expectile(Stored):
    tau: np.ndarray  # () or (k,)
    coef: np.ndarray  # (k, p), or (p,) for a scalar tau; NaN in a column dropped as collinear
    names: tuple[str, ...]
    _source: Source
    _dependence: Dependence | None = None

    def predict(self, new: Any) -> np.ndarray:
        """The (rows, k) expectiles of new data."""
        X = self._source.design(new, self.names)
        return determined(X, breaks(X, self._dependence)) @ np.nan_to_num(self.coef).T

    def save(self, path: str | os.PathLike) -> None:
        """Write a model file for `qrscale.load`."""
        save(replace(self, _source=self._source.without_rows()), path)

    def __repr__(self) -> str:
        columns, values = tables.tau_labels(self.tau), np.atleast_2d(self.coef).T
        return tables.of_coefficients(["Expectile regression"], self.names, columns, values).text()


def expectile(X: Any, y: Any, tau: Any = 0.5, weights: Any = None) -> Expectile:
    """Fit linear expectile regressions of y on the columns of X. At 0.5 this is least squares.

    Args:
        X: (n, p) design, as an array or a frame. No intercept is added.
        y: (n,) response.
        tau: a level strictly between 0 and 1, or a list of them.
        weights: (n,) row weights, none negative.
    """
    levels = arrays.read_tau(tau)
    sample = arrays.read_sample(X, y, weights)
    source = source_of(sample, X, y, weights)
    X, y, w, (kept, whitener) = weighted_rows(sample)
    white, unit = X @ whitener, abs(y).max() or 1.0  # so that squares cannot overflow
    coef = np.array([whitener @ _minimise(white, y / unit, w, level) for level in levels.flat])
    coef = np.where(kept, coef * unit, np.nan)
    return Expectile(
        levels[()],
        coef if levels.ndim else coef[0],
        sample.names,
        source,
        dependence_of(sample, kept),
    )


def _minimise(X: np.ndarray, y: np.ndarray, w: np.ndarray, tau: float) -> np.ndarray:
    """Newton's method: a weighted least-squares fit, repeated until no row changes sides."""

    def weigh(resid: np.ndarray) -> np.ndarray:
        return w * np.where(resid > 0, tau, 1 - tau)

    coef, resid = np.zeros(X.shape[1]), y
    for _ in range(MAX_STEPS):
        weights = weigh(resid)
        step = np.linalg.solve(X.T * weights @ X, (weights * resid) @ X)
        move, loss = X @ step, weights @ resid**2
        if weights @ move**2 <= CONVERGED**2 * (weights @ y**2):
            return coef + step
        for length in 0.5 ** np.arange(MAX_HALVINGS):  # full steps can cycle at extreme levels
            moved = resid - length * move
            if weigh(moved) @ moved**2 <= loss * (1 + CONVERGED):
                break
        coef, resid = coef + length * step, moved
    raise ArithmeticError(f"the expectile at tau = {tau} did not converge")
