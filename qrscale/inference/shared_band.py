"""The rows near a fit, on which all of its resamples are solved.

The other rows keep their sides and enter each resample as one sum. Each solution is then checked
against those of them that its distance from the fit could reach.
"""

from collections.abc import Iterator

import numpy as np

from qrscale.backend.primitives import EPS
from qrscale.screening.passes import TOUCHING

BLOCK_SIZE = 2**17  # numbers that stay in cache between one operation and the next


def blocks(n: int, breadth: int) -> Iterator[slice]:
    rows = max(BLOCK_SIZE // breadth, 256)
    return (slice(at, at + rows) for at in range(0, n, rows))


def squared_lengths(X: np.ndarray, whitener: np.ndarray) -> np.ndarray:
    whitened = (X[rows] @ whitener for rows in blocks(*X.shape))
    return np.concatenate([np.einsum("ij,ij->i", part, part) for part in whitened])


class Plane:
    """One quantile's fit, with every row's residual."""

    def __init__(
        self, X: np.ndarray, y: np.ndarray, tau: float, coef: np.ndarray, squares: np.ndarray
    ) -> None:
        self.X, self.tau, self.coef, self.squares = X, tau, coef, squares
        self.resid = y - X @ coef
        terms = np.maximum(X.max(0), -X.min(0)) @ abs(coef)
        self.resid[abs(self.resid) <= 64 * EPS * terms] = 0

    @property
    def psi(self) -> np.ndarray:
        return self.tau - (self.resid < 0)

    def nearest(self, rows: int) -> np.ndarray:
        """A mask of at least so many rows, with all those on the plane."""
        distance = abs(self.resid) / (self.X.shape[1] + self.squares)
        return distance <= np.partition(distance, rows - 1)[rows - 1]

    def keeps_sides(self, near: np.ndarray, coef: np.ndarray, whitener: np.ndarray) -> np.ndarray:
        """Whether each solution (D, p) leaves every row outside `near` on its side."""
        moves = coef - self.coef
        farthest = np.linalg.norm(np.linalg.solve(whitener, moves.T), axis=0).max(initial=0)
        # Cauchy-Schwarz: a row moves by at most its whitened length times the plane's move.
        exposed = np.flatnonzero(~near & (self.resid**2 <= 1.01 * farthest**2 * self.squares))
        closest = np.zeros(len(coef))
        for part in blocks(len(exposed), max(len(coef), 1)):
            rows = exposed[part]
            shares = moves @ (self.X[rows] / self.resid[rows, None]).T
            closest = np.maximum(closest, shares.max(1))
        return closest < 1 - TOUCHING
