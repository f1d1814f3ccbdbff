"""Powell's estimator: the least check loss of y less the plane, once that is cut off at limits.

The loss is not convex. Chernozhukov and Hong's steps refit on the rows whose plane is within the
limits. Fitzenberger's then follow each edge to its lowest point, however far off that is.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrscale.backend import Backend
from qrscale.design.programme import Programme
from qrscale.design.whitening import whiten
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample
from qrscale.models.single import solve_quantiles
from qrscale.screening.direct import Solution, unproven
from qrscale.simplex.crossover import nearest_vertex

SAFE_MARGIN = 0.05  # by which a row's chance of being censored must leave room for the quantile
MOST_STEPS = 50
GAIN = 1e-12  # of the loss: less is rounding
NEAR_ROWS = 2000  # that edges are followed across; a longer way is found by a refit
ROUNDED = 1e-9  # of a typical residual: a plane so near a limit is at it
# Fewer rows within the limits, for each column or as a share, are a corner that chance has cut off.
ROWS_PER_COLUMN, LEAST_SHARE, ENOUGH_SHARE = 10, 0.02, 0.25


def solve_censored(
    sample: Sample, limits: np.ndarray, tau: np.ndarray, options: Options
) -> tuple[Solution, np.ndarray]:
    """The response is within the limits (2, n). A quantile that is not identified is NaN.

    Also the columns that the rows within the limits leave open at some quantile.
    """
    naive = solve_quantiles(sample.X, sample.y, sample.weights, tau, options).coef
    w = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    kept, live = ~np.isnan(naive[0]), w > 0
    # Each refit has other rows, for which JAX would compile anew.
    X, options = sample.X[live][:, kept], replace(options, progress=False, backend="numpy")
    copies = w[live] if sample.weight_type == "frequency" else w[live] ** 0
    n = copies.sum()
    least = max(min(ROWS_PER_COLUMN * X.shape[1], ENOUGH_SHARE * n), LEAST_SHARE * n)
    whitener, (lower, upper) = whiten(X).whitener, limits[:, live]
    rows = X, X @ whitener, whitener, sample.y[live], w[live], lower, upper

    def solve(t: int) -> tuple[np.ndarray, float, np.ndarray]:
        own = Powell(*rows, tau[t], options)
        best = own.descended(naive[t, kept])
        if not (inside := own.within(best, ROUNDED)).all():
            best = min([best, *map(own.descended, own.safe_start())], key=own.loss)
            inside = own.within(best, ROUNDED)
        enough = copies @ inside >= least
        left_open = ~whiten(X[inside]).kept if enough else np.zeros(len(best), bool)
        missing = 0 if enough and not left_open.any() else np.nan
        return best + missing, own.loss(best) + missing, left_open

    with (backend := Backend(options.progress)).scope():
        coef, losses, left_open = zip(*backend.map(solve, range(len(tau)), "solving"), strict=True)
    naive[:, kept] = coef
    solution = unproven(naive)._replace(objective=np.array(losses))
    return solution, np.flatnonzero(kept)[np.any(left_open, axis=0)]


class Powell(NamedTuple):
    X: np.ndarray
    Z: np.ndarray  # whitened
    whitener: np.ndarray
    y: np.ndarray
    w: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    tau: float
    options: Options

    def loss(self, coef: np.ndarray) -> float:
        resid = self.y - (self.X @ coef).clip(self.lower, self.upper)
        return float(self.w @ (resid * (self.tau - (resid < 0))))

    def within(self, coef: np.ndarray, margin: float) -> np.ndarray:
        fitted = self.X @ coef
        margin *= abs(self.y - fitted).mean() + abs(fitted).mean() / 1e4
        return (self.lower + margin < fitted) & (fitted < self.upper - margin)

    def safe_start(self) -> Iterator[np.ndarray]:
        """From the rows whose quantile is unlikely to be censored, by a linear chance."""
        ends = np.array([self.y <= self.lower, self.y >= self.upper])
        low, high = ends @ self.Z @ self.Z.T / len(self.y)
        safe = (low < self.tau - SAFE_MARGIN) & (high < 1 - self.tau - SAFE_MARGIN)
        if self.X.shape[1] < safe.sum() < len(safe):
            yield self._refitted(safe, np.zeros(self.X.shape[1]))

    def descended(self, coef: np.ndarray) -> np.ndarray:
        """Until neither a refit nor an edge lowers the loss."""
        for _ in range(MOST_STEPS):
            if (loss := self.loss(coef)) == 0:
                break
            inside = self.within(coef, -ROUNDED)
            way = self._refitted(inside, coef) - coef if inside.any() else 0 * coef
            length, _ = self._kinks(coef, len(self.y)).lowest(
                np.linalg.solve(self.whitener, way)[None]
            )
            new = coef + length * way
            if not self.loss(new) < loss * (1 - GAIN):
                new = coef + self.whitener @ self._kinks(coef, NEAR_ROWS).along_edges(GAIN * loss)
            if not self.loss(new) < loss * (1 - GAIN):
                break
            coef = new
        return coef

    def _refitted(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """What these rows leave open stays as it is."""
        X, tau = self.X[rows], np.array([self.tau])
        step = solve_quantiles(X, self.y[rows] - X @ coef, self.w[rows], tau, self.options).coef
        return coef + np.nan_to_num(step[0])

    def _kinks(self, coef: np.ndarray, most: int) -> Kinks:
        """A row's loss bends at its lower limit, at its response and at its upper limit."""
        y, w, tau = self.y, self.w, self.tau
        falls, rises = tau * w * (y > self.lower), (1 - tau) * w * (y < self.upper)
        gaps = np.array([self.lower, y, self.upper]) - self.X @ coef
        bends = np.array([-falls, falls + rises, -rises])
        distances = np.where(bends == 0, np.inf, abs(gaps))
        most = min(3 * most, int(np.isfinite(distances).sum()))
        near = np.zeros(gaps.shape, bool)
        near.flat[np.argpartition(distances.ravel(), most - 1)[:most]] = True
        slope = (bends * ((gaps < 0) & ~near)).sum(axis=0) @ self.Z
        return Kinks(self.Z[near.nonzero()[1]], gaps[near], bends[near], slope)


class Kinks(NamedTuple):
    """The loss of a whitened step s: slope's + Σ bend · max(z's - gap, 0), and a constant."""

    Z: np.ndarray  # (m, p)
    gaps: np.ndarray
    bends: np.ndarray
    slope: np.ndarray  # (p,)

    def lowest(self, ways: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each way (q, p), the multiple at whose kink the loss is least, and its change."""
        speeds = ways @ self.Z.T
        moving = abs(speeds) > ROUNDED * abs(speeds).max(axis=1, keepdims=True)
        times = np.pad(self.gaps / np.where(moving, speeds, np.inf), [(0, 0), (1, 0)])
        turns = np.pad(self.bends * abs(speeds) * moving, [(0, 0), (1, 0)])
        order, way = times.argsort(axis=1, kind="stable"), np.arange(len(ways))[:, None]
        first = ways @ self.slope + np.minimum(speeds, 0) * moving @ self.bends
        times, slopes = times[way, order], first[:, None] + turns[way, order].cumsum(axis=1)
        # Outwards from 0, so that far kinks do not round the near ones away.
        rises = slopes[:, :-1] * np.diff(times)
        ahead = np.pad((rises * (times[:, 1:] > 0)).cumsum(axis=1), [(0, 0), (1, 0)])
        behind = np.pad((rises * (times[:, :-1] < 0))[:, ::-1].cumsum(axis=1), [(0, 0), (1, 0)])
        losses = ahead - behind[:, ::-1]
        best = losses.argmin(axis=1)[:, None]
        return times[way, best].ravel(), losses[way, best].ravel()

    def along_edges(self, least_gain: float) -> np.ndarray:
        step, ones = np.zeros(len(self.slope)), np.ones((1, len(self.gaps)))
        lengths = np.linalg.norm(self.Z, axis=1)
        for _ in range(MOST_STEPS * len(step)):
            here = self._replace(gaps=self.gaps - self.Z @ step)
            rows = Programme(self.Z.T[None], here.gaps[None], ones, ones[:, :1] / 2)
            (basis,), found = nearest_vertex(rows, rows.y, lengths[None])
            if not found.item():
                break
            times, changes = here.lowest(edges := np.linalg.inv(self.Z[basis]).T)
            if changes.min() >= -least_gain:
                break
            step += times[changes.argmin()] * edges[changes.argmin()]
        return step
