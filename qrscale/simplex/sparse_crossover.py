"""From any point to a nearby vertex, on sparse columns.

Gaussian elimination takes the nearest row of each column. Columns whose rows do not meet are
eliminated together, as all the levels of a factor are in the first round.
"""

import numpy as np
from scipy.sparse import csc_array, diags_array

from qrscale.backend.primitives import GOLDEN, TINY, pivot_rows
from qrscale.design.programme import Programme

NEAREST = 1e-14  # of a typical residual: nearer rows count as equally near
INDEPENDENT = 1e-9  # of a row's length: what elimination leaves of a dependent one is less
DENSE_SHARE = 0.2  # of the entries, from which dense elimination is quicker
FEW_COLUMNS = 16  # and so it is for so few


def nearest_sparse_vertex(
    lp: Programme, resid: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Independent rows (1, p) near the plane, and whether p were found."""
    near, p = NEAREST * lp.typical(resid), lp.columns.shape[1]
    closeness = np.sqrt(near / (np.minimum(abs(resid), near / NEAREST) + near))[0]
    scale, rows, basis = 1 / (lengths[0] + TINY), np.arange(len(closeness)), []
    sparse = csc_array(diags_array(scale) @ lp.columns.sparse.matrix)
    dense = lp.columns.dense * scale[:, None]
    none = np.zeros((1, p), int), np.zeros((1, 1), bool)
    while sparse.shape[1] > FEW_COLUMNS and sparse.nnz < DENSE_SHARE * np.prod(sparse.shape):
        if not np.diff(sparse.indptr).all():
            return none
        keys, pivots = _nearest_entries(sparse, closeness[rows])
        chosen = _apart(sparse, keys)
        keys, others = keys[chosen], sparse[:, ~chosen].tocsr()
        multipliers = sparse[:, chosen].tocsr() @ diags_array(1 / pivots[chosen])
        others, dense = others - multipliers @ others[keys], dense - multipliers @ dense[keys]
        others.data[abs(others.data) < INDEPENDENT] = 0
        others.eliminate_zeros()
        left = (np.diff(others.indptr) > 0) | (abs(dense) > INDEPENDENT).any(1)
        left[keys] = False
        basis.append(rows[keys])
        sparse, dense, rows = others[left].tocsc(), dense[left], rows[left]
    rest = np.hstack([sparse.toarray(), dense]) * closeness[rows, None]
    if len(rest) < rest.shape[1]:
        return none
    if rest.shape[1]:
        (keys,), (pivots,) = pivot_rows(rest[None])
        if not (pivots > INDEPENDENT * closeness[rows[keys]]).all():
            return none
        basis.append(rows[keys])
    return np.concatenate(basis)[None], np.ones((1, 1), bool)


def _nearest_entries(sparse: csc_array, closeness: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The row and the value of each column's entry that is largest for its row's closeness."""
    sizes, starts = abs(sparse.data) * closeness[sparse.indices], sparse.indptr[:-1]
    largest = np.maximum.reduceat(sizes, starts).repeat(np.diff(sparse.indptr))
    at = np.maximum.reduceat(np.arange(len(sizes)) * (sizes == largest), starts)
    return sparse.indices[at], sparse.data[at]


def _apart(sparse: csc_array, keys: np.ndarray) -> np.ndarray:
    """Columns of which none is in another's key row. The shorter come first, to fill in least."""
    rank = np.diff(sparse.indptr) + np.arange(len(keys)) * GOLDEN % 1
    own, other = sparse.tocsr()[keys].nonzero()
    chosen = np.ones(len(keys), bool)
    chosen[np.where(rank[own] > rank[other], own, other)[own != other]] = False
    return chosen
