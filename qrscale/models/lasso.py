"""The lasso as extra rows: rho(b) + rho(-b) = abs(b) at every quantile."""

import numpy as np
lazy from scipy import sparse

from qrscale.backend.primitives import EPS, Array
from qrscale.design.whitening import MAGNITUDE_LIMIT
from qrscale.inputs.options import ON_HOST, Options
from qrscale.inputs.sparsity import is_sparse, largest_entries, on_host

ZERO_ROUNDINGS = 16


def column_scales(X: np.ndarray) -> np.ndarray:
    """A power of two near each column's size, so that penalty rows look like any others."""
    if is_sparse(X):
        return np.ldexp(1.0, np.frexp(largest_entries(X))[1])
    sizes = np.sqrt(np.einsum("ij,ij->j", X, X) / max(len(X), 1))
    if (extreme := ~((sizes > 1 / MAGNITUDE_LIMIT) & (sizes < MAGNITUDE_LIMIT))).any() and len(X):
        sizes[extreme] = abs(X[:, extreme]).max(0)
    return np.ldexp(1.0, np.frexp(sizes)[1])


def penalty_rows(scales: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Rows (2q, p) with response 0 for the q columns that any penalty (R, p) applies to."""
    penalised = np.flatnonzero(penalty.any(0))
    rows = np.zeros((len(penalised), len(scales)))
    rows[np.arange(len(penalised)), penalised] = scales[penalised]
    return np.concatenate([rows, -rows])


def with_penalty_rows(
    X: Array, w: np.ndarray, scales: np.ndarray, penalty: np.ndarray, options: Options = ON_HOST
) -> Array:
    if not is_sparse(X):
        return np.concatenate([X, penalty_rows(scales, penalty)])
    # No dual can outweigh so large a penalty. Emptied, such a column fills in no factorisation.
    needed = penalty.min(0) <= w @ abs(X)
    needed[options.tied_columns] = True
    X = X @ sparse.diags_array(1.0 * needed)
    rows = sparse.diags_array(scales).tocsr()[penalty.any(0)]
    return sparse.vstack([X, rows, -rows], "csr").sorted_indices()


def penalty_weights(
    scales: np.ndarray, penalty: np.ndarray, X: Array, w: Array, options: Options = ON_HOST
) -> np.ndarray:
    """Their weights (R, 2q) beside the rows X (n, p) and w (n,), or (B, 2q) beside a stack.

    A penalty above the sum of w |x| holds its coefficient at 0 whatever the data. More would
    change nothing, but its rounding would drown the other rows. That fails for a coefficient that
    is tied to others.
    """
    X, w = on_host(X), np.asarray(w)
    enough = 2 * (w[..., None, :] @ abs(X))[..., 0, :] / scales + w.max(-1, keepdims=True)
    enough[..., options.tied_columns] = np.inf
    return np.tile(np.minimum(penalty / scales, enough)[:, penalty.any(0)], 2)


def with_true_zeros(coef: np.ndarray, scales: np.ndarray, penalty: np.ndarray) -> np.ndarray:
    """Clear what rounding left of the coefficients that the penalty holds at 0."""
    effects = abs(coef) * scales
    rounding = ZERO_ROUNDINGS * EPS * np.nansum(effects, -1, keepdims=True)
    return np.where((effects <= rounding) & (penalty > 0), 0.0, coef)
