"""Designs that are stored sparse, without importing SciPy for those that are not."""

from typing import Any

import numpy as np
lazy from scipy import sparse

from qrscale.backend.memory import require_memory
from qrscale.inputs.messages import place
from qrscale.inputs.values import is_loaded_type, to_float


def is_sparse(value: Any) -> bool:
    return is_loaded_type(value, "scipy.sparse", "sparray", "spmatrix")


def on_host(X: Any) -> Any:
    """A NumPy array, unless it is sparse."""
    return X if is_sparse(X) else np.asarray(X)


def as_dense(X: Any) -> np.ndarray:
    if not is_sparse(X):
        return np.asarray(X)
    require_memory(
        8.0 * X.shape[0] * X.shape[1], "a dense copy of {:,} rows and {:,} columns".format(*X.shape)
    )
    return X.toarray()


def side_by_side(left: Any, right: Any) -> Any:
    if is_sparse(left) or is_sparse(right):
        return sparse.hstack([sparse.csr_array(left), sparse.csr_array(right)], "csr")
    return np.hstack([left, right])


def one_above_another(upper: Any, lower: Any) -> Any:
    if is_sparse(upper) or is_sparse(lower):
        return sparse.vstack([sparse.csr_array(upper), sparse.csr_array(lower)], "csr")
    return np.vstack([upper, lower])


def read_sparse(X: Any, name: str) -> Any:
    """A finite float64 copy in sorted rows, with no zero and no entry twice."""
    if X.ndim != 2:
        raise ValueError(f"a sparse {name} must have shape (n, p); got {X.shape}")
    X = sparse.coo_array(X)
    X = sparse.csr_array((to_float(X.data, name), X.coords), X.shape)
    X.eliminate_zeros()
    if not (finite := np.isfinite(X.data)).all():
        at = finite.argmin()
        where = place([X.indptr.searchsorted(at, "right") - 1], f"column {X.indices[at]} of {name}")
        raise ValueError(f"{where} is {X.data[at]}; NaN and infinite values are not allowed")
    return X


def largest_entries(X: Any) -> np.ndarray:
    """(p,) in size, of each column of a CSR matrix."""
    largest = np.zeros(X.shape[1])
    np.maximum.at(largest, X.indices, abs(X.data))
    return largest
