"""The lasso as extra rows: rho(b) + rho(-b) = abs(b) at every quantile."""

import numpy as np

from qrscale.backend.primitives import EPS

ZERO_ROUNDINGS = 16


def column_scales(X: np.ndarray) -> np.ndarray:
    """A power of two near each column's size, so that penalty rows look like any others."""
    return np.ldexp(1.0, np.frexp(np.sqrt(np.einsum("ij,ij->j", X, X) / max(len(X), 1)))[1])


def penalty_rows(scales: np.ndarray, penalty: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows (2q, p) with response 0 for the q penalised columns, and their weights (R, 2q)."""
    penalised = np.flatnonzero(penalty.any(0))
    rows = np.zeros((len(penalised), len(scales)))
    rows[np.arange(len(penalised)), penalised] = scales[penalised]
    return np.concatenate([rows, -rows]), np.tile((penalty / scales)[:, penalised], 2)


def with_true_zeros(coef: np.ndarray, scales: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Clear what rounding left of the coefficients that the penalty holds at 0."""
    effects = abs(coef) * scales
    rounding = ZERO_ROUNDINGS * EPS * np.nansum(effects, -1, keepdims=True)
    return np.where((effects <= rounding) & (penalty > 0), 0.0, coef)
