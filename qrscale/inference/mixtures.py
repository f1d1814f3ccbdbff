"""The quantiles of all rows together, from each row's quantiles on a grid."""

from typing import NamedTuple

import numpy as np
lazy from scipy.interpolate import make_interp_spline
lazy from scipy.special import ndtri

from qrscale.design.repeats import Repeats
from qrscale.inference.rows import chunks, probe

BINS = 2**14  # in which the values are counted, so that only those of a few bins are sorted
# A grid is filled in to these, or the outermost planes would draw the tails in.
LEVELS = np.array([0.002, *np.arange(1, 100) / 100, 0.998])


class Population(NamedTuple):
    """Rows, of which the equal ones are held once."""

    X: np.ndarray  # (distinct, p)
    codes: np.ndarray  # (n,)

    @classmethod
    def of(cls, X: np.ndarray) -> Population:
        first, codes = Repeats.of(X)
        return cls(X[first], codes)

    def quantiles(
        self, weights: np.ndarray | None, grid: np.ndarray, coef: np.ndarray, tau: np.ndarray
    ) -> np.ndarray:
        """From planes (k, p) at a rising grid, which are taken as linear in its normal scores."""
        if np.isnan(coef).any():
            return np.full(len(tau), np.nan)
        shares = np.bincount(self.codes, weights) / (
            len(self.codes) if weights is None else weights.sum()
        )
        between = make_interp_spline(ndtri(grid), coef, k=1)
        coef = between(ndtri(grid := np.union1d(grid.round(12), LEVELS.round(12))))
        widths = np.diff([0, *(grid[1:] + grid[:-1]) / 2, 1])
        parts = list(chunks(len(self.X), len(grid)))
        seen = probe(self.X) @ coef.T
        low, scale = seen.min(), BINS / (np.ptp(seen) or np.inf)

        def binned(some: slice) -> tuple[np.ndarray, np.ndarray]:
            values = self.X[some] @ coef.T
            return values, ((values - low) * scale).clip(0, BINS - 1).astype(np.intp)

        masses = np.zeros(BINS)
        for some in parts:
            masses += np.bincount(
                binned(some)[1].ravel(), np.outer(shares[some], widths).ravel(), BINS
            )
        wanted, tau = np.zeros(BINS, bool), tau * (1 - 1e-12)  # so that rounding skips no value
        wanted[holding := masses.cumsum().searchsorted(tau)] = True
        found = []
        for some in parts:
            values, bins = binned(some)
            row, t = np.divmod(np.flatnonzero(wanted[bins]), len(grid))
            found.append([values[row, t], shares[some][row] * widths[t]])
        values, mass = (near := np.hstack(found))[:, near[0].argsort()]
        skipped = (masses * ~wanted).cumsum()[holding]
        return values[mass.cumsum().searchsorted(tau - skipped).clip(max=len(values) - 1)]
