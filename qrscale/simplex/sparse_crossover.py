"""From any point to a nearby vertex, on sparse columns.

Gaussian elimination takes the nearest row of each column. Columns whose rows do not meet are
eliminated together, as all the levels of a factor are in the first round.
"""

import numpy as np
from scipy.sparse import csc_array, diags_array

from qrscale.backend.primitives import GOLDEN, TINY, column_squares
from qrscale.design.programme import Programme
from qrscale.simplex.crossover import nearest_vertex

EQUALLY_NEAR = 1e-11  # of a far residual: of nearer rows, the most independent is taken
FAR = 0.99  # the quantile of the residuals, since most of a band may lie on the plane
INDEPENDENT = 1e-9  # of a row's length: what elimination leaves of a dependent one is less
DENSE_SHARE = 0.2  # of the entries, from which dense elimination is quicker


def nearest_sparse_vertex(
    lp: Programme, resid: np.ndarray, lengths: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Independent rows (1, p) near the plane, and whether p were found."""
    p, scale = lp.columns.shape[1], 1 / (lengths[0] + TINY)
    sparse = csc_array(diags_array(scale) @ lp.columns.sparse.matrix)
    # The residuals are eliminated too, as the last column, which moves the plane onto each key row.
    dense = np.column_stack([lp.columns.dense, resid[0]]) * scale[:, None]
    near = EQUALLY_NEAR * np.quantile(abs(dense[:, -1]), FAR) + TINY
    rows, basis, none = np.arange(len(scale)), [], (np.zeros((1, p), int), np.zeros((1, 1), bool))
    while sparse.nnz < DENSE_SHARE * np.prod(sparse.shape):
        if not np.diff(sparse.indptr).all():
            return none
        keys, pivots = _nearest_entries(sparse, near / (abs(dense[:, -1]) + near))
        chosen = _apart(sparse, keys)
        keys, others = keys[chosen], sparse[:, ~chosen].tocsr()
        multipliers = sparse[:, chosen].tocsr() @ diags_array(1 / pivots[chosen])
        others, dense = others - multipliers @ others[keys], dense - multipliers @ dense[keys]
        others.data[abs(others.data) < INDEPENDENT] = 0
        others.eliminate_zeros()
        left = (np.diff(others.indptr) > 0) | (abs(dense[:, :-1]) > INDEPENDENT).any(1)
        left[keys] = False
        basis.append(rows[keys])
        sparse, dense, rows = others[left].tocsc(), dense[left], rows[left]
    rest = np.hstack([sparse.toarray(), dense[:, :-1]]).T[None]
    if len(rows) < rest.shape[1]:
        return none
    if rest.shape[1]:
        remaining = Programme(rest, dense[None, :, -1], np.ones((1, len(rows))), lp.tau)
        keys, found = nearest_vertex(remaining, remaining.y, np.sqrt(column_squares(rest)))
        if not found.item():
            return none
        basis.append(rows[keys[0]])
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
