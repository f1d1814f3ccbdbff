"""Whether a design is best solved sparse, and the dummies of a dense one."""

from typing import Any

import numpy as np
lazy from scipy.sparse import csr_array

from qrscale.backend import Backend
from qrscale.backend.tally import Tally
from qrscale.inputs.sparsity import is_sparse
from qrscale.screening.solver import numpy_seconds

PROBE_ROWS = 64  # enough to see that a design is dense
DENSE_SHARE = 0.25  # of the rows: a column with more entries is held dense
SMALL_DESIGN = 2**25  # numbers, that may be made dense where that is quicker
# Estimated from timings of a few panels.
FIXED_SECONDS = 0.012
SECONDS_PER_ROW = 6e-7
SECONDS_PER_ENTRY = 8e-8
DENSE_ROWS = 200  # per column: screening dummies takes as long as solving so many
SWEEP_SECONDS = 4e-9  # for each number of a dense design


def sparse_seconds(rows: int, entries: float) -> float:
    """About how long one member takes, with so many entries in each row."""
    return FIXED_SECONDS + rows * (SECONDS_PER_ROW + SECONDS_PER_ENTRY * entries**1.3)


def as_best_solved(X: Any) -> Any:
    """X as a CSR matrix where that is quicker, or too large to be dense; else dense."""
    n, p = X.shape
    dense = numpy_seconds(min(n, DENSE_ROWS * p), p) + SWEEP_SECONDS * n * p
    if is_sparse(X):
        pays = n * p > SMALL_DESIGN or n < p or sparse_seconds(n, X.nnz / n) < dense
        return X if pays and X.nnz <= DENSE_SHARE * n * p else X.toarray()
    if not isinstance(X, np.ndarray) or sparse_seconds(n, 1) > dense:
        return X
    entries = np.count_nonzero(X[:: n // PROBE_ROWS + 1], axis=1).mean()
    return (
        _compressed(X)
        if entries < DENSE_SHARE * p / 2 and sparse_seconds(n, entries) < dense
        else X
    )


def _compressed(X: np.ndarray) -> Any:
    (n, p), backend = X.shape, Backend(progress=False)
    step = backend.block_size // p + 1

    def nonzeros(first: int) -> Tally:
        return np.zeros(0), np.flatnonzero(X[first : first + step] != 0) + first * p

    row, column = np.divmod(backend.fold(nonzeros, range(0, n, step), "")[1], p)
    return csr_array((X[row, column], column, row.searchsorted(np.arange(n + 1))), (n, p))
