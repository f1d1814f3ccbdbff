"""The quantiles of all rows together, from each row's quantiles on a grid."""

from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from qrscale.inference.rows import chunks, probe

BINS = 2**14  # in which the values are counted, so that only those of a few bins are sorted


class Population(NamedTuple):
    """Rows, of which the equal ones are held once."""

    X: np.ndarray  # (distinct, p)
    codes: np.ndarray  # (n,)

    @classmethod
    def of(cls, X: np.ndarray) -> Population:
        codes = pd.DataFrame(X).groupby(list(range(X.shape[1])), sort=False).ngroup().to_numpy()
        return cls(X[np.unique(codes, return_index=True)[1]], codes)

    def quantiles(
        self, weights: np.ndarray | None, grid: np.ndarray, coef: np.ndarray, tau: np.ndarray
    ) -> np.ndarray:
        """Each of the planes (k, p) stands for the levels that are nearest to its own."""
        if np.isnan(coef).any():
            return np.full(len(tau), np.nan)
        shares = np.bincount(self.codes, weights) / (
            len(self.codes) if weights is None else weights.sum()
        )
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
