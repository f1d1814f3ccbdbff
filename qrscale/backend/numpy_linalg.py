"""Batched factorisations on NumPy, with SciPy's LAPACK where the matrices repay importing it."""

from collections.abc import Callable

import numpy as np
lazy from scipy.linalg.lapack import dgetrf, dgetrs, dlaswp, dpotrf, dpotrs, dtrtri
lazy from scipy.sparse import csc_array

LARGE_ORDER = 100


def invert(matrices: np.ndarray) -> np.ndarray:
    try:
        return np.linalg.inv(matrices)
    except np.linalg.LinAlgError:  # one singular member must not spoil the others
        singular = np.linalg.slogdet(matrices).sign[:, None, None] == 0
        return np.linalg.inv(np.where(singular, np.nan, matrices))


def inverse_factor(grams: np.ndarray) -> np.ndarray:
    uppers = np.linalg.cholesky(grams, upper=True)
    if grams.shape[-1] < LARGE_ORDER:
        return np.linalg.inv(uppers)
    return np.stack([dtrtri(upper.T, lower=True)[0].T for upper in uppers])


def cholesky(gram: np.ndarray) -> tuple[Callable[[np.ndarray], np.ndarray], np.ndarray]:
    factor, failed = dpotrf(gram.T, lower=True, clean=False)
    if failed:
        factor[:] = np.nan
    return lambda sides: dpotrs(factor, sides, lower=True)[0], factor.diagonal() ** 2


def segment_sums(
    values: np.ndarray | None, weights: np.ndarray, index: np.ndarray, count: int
) -> np.ndarray:
    if values is None:
        return np.bincount(index, weights, count)
    return csc_array((weights, index, np.arange(len(index) + 1)), (count, len(index))) @ values


def pivot_rows(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def of(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        factors, swaps, _ = dgetrf(matrix)
        order = dlaswp(np.arange(len(matrix), dtype=float)[:, None], swaps)
        return order[: len(swaps), 0].astype(int), abs(factors.diagonal())

    rows, pivots = map(np.stack, zip(*map(of, matrices), strict=True))
    return rows, pivots


def solver(grams: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    if grams.shape[-1] < LARGE_ORDER:
        return lambda vectors: np.linalg.solve(grams, vectors[..., None])[..., 0]
    factors = [dgetrf(gram.T)[:2] for gram in grams]  # LU also survives a slightly negative root

    def solve(vectors: np.ndarray) -> np.ndarray:
        each = zip(factors * (len(vectors) // len(factors)), vectors, strict=True)
        return np.stack([dgetrs(*factor, vector)[0] for factor, vector in each])

    return solve
