"""One problem under many penalties, which are measured in the columns' own spreads."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.options import ON_HOST, Options
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.inputs.sparsity import is_sparse, on_host
from qrscale.models.lasso import column_scales
from qrscale.models.single import solve_quantiles, with_dummies

STEPS = 24  # of a path: the loss of a choice between neighbours is lost in its noise
BEYOND = 1.02  # times the penalty at which the first column enters
# Of a useless column's score, at which a path ends: nearly all columns have entered by then. On a
# wide design it ends sooner, since the fit would only go on to pass through every row.
FAINT, WIDE_FAINT = 0.1, 0.5
LEAST_SPAN = 4  # from a path's first penalty to its last
FOLD_TOL = 3e-3  # takes half the time of an exact fit, and the same penalty is chosen
ON_PLANE = 1e-10  # of a typical residual


class Steps(NamedTuple):
    """Fits under m penalties at each of k quantiles."""

    penalty: np.ndarray  # (m, k, p)
    coef: np.ndarray  # (m, k, p); 0 for a column that was dropped


class Paths:
    """The columns are those of any factors, and then the sample's own."""

    def __init__(self, sample: Sample, tau: np.ndarray, options: Options) -> None:
        X, options = with_dummies(sample, replace(options, joint=None, tol=None))
        self.X, self.y, self.tau, self.options = on_host(X), sample.y, tau, options
        self.weights, self.first = sample.weights, X.shape[1] - len(sample.names)
        self.w = np.ones(len(self.y)) if sample.weights is None else sample.weights
        # Each row's score is multiplied by this, where a frequency stands for independent rows.
        self.noise = np.sqrt(self.w) if sample.weight_type == "frequency" else self.w
        self.constant = constant_columns(self.X if self.w.all() else self.X[self.w > 0])

    @cached_property
    def effective_rows(self) -> float:
        return float((self.w.sum() / lengths(self.noise)) ** 2)

    @cached_property
    def means(self) -> np.ndarray:
        """(p,) that an intercept or a factor takes up; else 0."""
        return self.w / self.w.sum() @ self.X * bool(self.first or self.constant.any())

    @cached_property
    def spreads(self) -> np.ndarray:
        """(p,) 0 for the columns that no rule penalises."""
        shares, own = self.w / self.w.sum(), np.arange(self.X.shape[1]) >= self.first
        if is_sparse(self.X):
            units = column_scales(self.X)
            squares = shares @ (self.X / units).power(2) - (self.means / units) ** 2
            return units * np.sqrt(squares.clip(0)) * (own & ~self.constant)
        return lengths((self.X - self.means).T * np.sqrt(shares)) * (own & ~self.constant)

    @cached_property
    def useless_score(self) -> np.ndarray:
        """(k,) the standard deviation of the score of a column of spread 1 that has no effect."""
        return np.sqrt(self.tau * (1 - self.tau)) * lengths(self.noise)

    def solved(self, penalty: np.ndarray, fold: np.ndarray | None = None) -> Steps:
        """As one batch. A fit to a fold's rows is only scored, so it need not be exact."""
        rows, options = slice(None) if fold is None else fold, self.options
        if fold is not None:
            options = replace(options, tol=FOLD_TOL)
        weights = None if self.weights is None else self.w[rows]
        tau, flat = np.tile(self.tau, len(penalty)), penalty.reshape(-1, penalty.shape[-1])
        solution = solve_quantiles(self.X[rows], self.y[rows], weights, tau, options, flat)
        return Steps(penalty, np.nan_to_num(solution.coef).reshape(penalty.shape))

    def losses(self, coef: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(m, k) on these rows."""
        X, y, w = self.X[rows], self.y[rows, None], self.w[rows]
        residuals = (y - X @ own.T for own in coef)
        return np.array([w @ (resid * (self.tau - (resid < 0))) for resid in residuals])

    def sparsity(self, coef: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """(k,) one over the density of the residuals of planes (k, p), where they are 0."""
        resid, w, found = self.y[rows, None] - self.X[rows] @ coef.T, self.w[rows], []
        for own, tau in zip(resid.T, self.tau, strict=True):
            # The rows that the plane was drawn through would feign a density.
            off = (abs(own) > ON_PLANE * abs(own).mean()) & (w > 0)
            h = min(tau, 1 - tau) * min(2 * self.effective_rows ** (-1 / 3), 0.9)
            ends = np.zeros(2)
            if off.any():
                ends = np.quantile(
                    own[off], [tau - h, tau + h], weights=w[off], method="inverted_cdf"
                )
            found.append((ends[1] - ends[0]) / (2 * h))
        return np.array(found)

    def entering(self, units: np.ndarray, held: np.ndarray) -> np.ndarray:
        """(k,) the multiple of a penalty `units` (p,) above which its columns are all 0.

        That is if the `held` columns are, and it is exact only beside an intercept alone.
        """
        free, resid = (units == 0) & ~held, self.y[:, None].repeat(len(self.tau), axis=1)
        if free.any():
            X = self.X[:, free]
            fit = solve_quantiles(X, self.y, self.weights, self.tau, ON_HOST)
            resid -= X @ np.nan_to_num(fit.coef).T
        tied = self.w[:, None] * (abs(resid) <= ON_PLANE * abs(resid).mean(0))
        dual = (self.w[:, None] - tied) * (self.tau - (resid < 0))
        shared = -dual.sum(0) / np.where(tied.any(0), tied.sum(0), np.inf)
        scores = abs((dual + tied * shared.clip(self.tau - 1, self.tau)).T @ self.X)
        return BEYOND * (scores[:, units > 0] / units[units > 0]).max(axis=1, initial=0)

    def strengths(self, units: np.ndarray, held: np.ndarray) -> np.ndarray:
        """(m, k) multiples of the `units`, from where no column has entered to where most have."""
        wide = 2 * np.count_nonzero(units) > self.effective_rows
        least = self.useless_score * (WIDE_FAINT if wide else FAINT)
        return np.geomspace(
            np.maximum(self.entering(units, held), LEAST_SPAN * least), least, STEPS
        )


def default_path(
    sample: Sample, tau: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """Strengths (m,) that serve all the quantiles, and their penalties (m, p)."""
    paths = Paths(sample, tau, options)
    strengths = paths.strengths(paths.spreads, np.zeros(len(sample.names), bool))
    shared = np.geomspace(strengths.max(), strengths.min(), STEPS)
    return shared, np.outer(shared, paths.spreads)
