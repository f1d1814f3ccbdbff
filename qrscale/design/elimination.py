"""Solving the normal equations of sparse columns.

No row has two dummies of one factor, so their block of X'WX is diagonal. Eliminating it leaves a
system as small as the other columns are few.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array, issparse, tril
from scipy.sparse.linalg import splu

from qrscale.backend.memory import require_memory
from qrscale.backend.primitives import TINY, Array, cholesky, namespace

RIDGE = 1e-13  # of the diagonal: above what eliminating rounds off, so that no pivot is negative
ALWAYS_DENSE = 300  # columns, up to which LAPACK takes less time than SuperLU's set-up
DENSE_SHARE = 0.02  # of its entries: a fuller matrix fills in entirely as it is factorised
# So does one whose columns each meet many others, at this mean distance beside their number. Up to
# so many columns, LAPACK is then several times as quick.
MANY_NEIGHBOURS, SCATTERED, MOST_DENSE = 12, 0.2, 10_000
DIAGONAL_SHARE = 0.25  # of the columns: a smaller diagonal block is left to SuperLU


class Gram(NamedTuple):
    """A symmetric matrix whose first block is diagonal. The others are dense or sparse."""

    diagonal: Array  # (k,)
    cross: Any  # (k, m)
    rest: Any  # (m, m)

    def ridged(self, share: float, ridge: Array = 0.0) -> Gram:
        """With this share of its diagonal, and a `ridge`, added to that."""
        more = share * self.rest.diagonal() + ridge + TINY
        more = diags_array(more) if issparse(self.rest) else namespace(more).diag(more)
        return Gram((1 + share) * self.diagonal + ridge + TINY, self.cross, self.rest + more)


class Factorised(NamedTuple):
    solve: Callable[[Array], Array]  # (p, k) to (p, k)
    pivots: Callable[[], Array]  # (p,) what the columns eliminated before it leave of each


def eliminated(gram: Gram) -> Factorised:
    diagonal, cross, rest = gram
    xp, k = namespace(diagonal), len(diagonal)
    if not rest.shape[0]:
        return Factorised(lambda sides: sides / diagonal[:, None], lambda: diagonal)
    scale = diagonal[:, None] ** -0.5
    cross = diags_array(scale[:, 0]) @ cross if issparse(cross) else cross * scale
    inner, across = _factorised(rest - cross.T @ cross), cross.T

    def solve(sides: Array) -> Array:
        first = sides[:k] * scale
        second = inner.solve(sides[k:] - across @ first)
        return xp.concatenate([(first - cross @ second) * scale, second])

    return Factorised(solve, lambda: xp.concatenate([diagonal, inner.pivots()]))


def _factorised(matrix: Any) -> Factorised:
    if issparse(matrix) and (m := matrix.shape[0]) > ALWAYS_DENSE:
        if not _fills_in(matrix):
            return _kept_sparse(csr_array(matrix))
        require_memory(16 * m * m, f"factorising {m:,} columns that share many rows")
    solve, pivots = cholesky(matrix.toarray() if issparse(matrix) else matrix)
    return Factorised(solve, lambda: pivots)


def _fills_in(matrix: Any) -> bool:
    m = matrix.shape[0]
    if matrix.nnz >= DENSE_SHARE * m * m:
        return True
    if m > MOST_DENSE or matrix.nnz < MANY_NEIGHBOURS * m:
        return False
    return bool(abs(np.subtract(*matrix.tocoo().coords)).mean() > SCATTERED * m)


def _kept_sparse(matrix: csr_array) -> Factorised:
    k = tril(matrix, -1).row.min(initial=matrix.shape[0])
    if k >= DIAGONAL_SHARE * matrix.shape[0]:
        return eliminated(Gram(matrix.diagonal()[:k], matrix[:k, k:], matrix[k:, k:]))
    try:
        lu = splu(matrix.T, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
    except RuntimeError:  # the weights are not finite, which comes back as an unproven member
        return Factorised(lambda sides: np.nan * sides, lambda: np.nan * matrix.diagonal())
    return Factorised(lu.solve, lambda: lu.U.diagonal()[lu.perm_c])
