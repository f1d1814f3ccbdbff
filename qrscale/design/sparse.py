"""The programme of one member on sparse columns, followed by a few dense ones.

The solvers take its matrices for dense ones of shape (1, ., .), and only multiply by them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array, hstack
from scipy.sparse.linalg import splu

from qrscale.backend.blocks import long_sums
from qrscale.backend.primitives import Array, gram_solver, namespace, weighted_gram
from qrscale.design.columns import Compressed
from qrscale.design.elimination import RIDGE, eliminated
from qrscale.design.programme import Programme

SKETCH_ROWS = 8  # random sums that tell a length to within a factor of about two
MOST_UPDATES = 48  # of an inverse: applying more costs as much as factorising anew
DENSE_ROUNDINGS = 4  # of the dense columns' squares, that taking the others out may leave
SPLIT_BITS = 24  # so many leading bits of a value add up without rounding, over any design


class Sparse(NamedTuple):
    """A design (n, p), which stands for its transpose (1, p, n) in a programme."""

    sparse: Any  # `Compressed` or `Slots`
    dense: Array  # (n, q)

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, self.sparse.width + self.dense.shape[1], len(self.dense)

    def times(self, coef: Array) -> Array:
        width = self.sparse.width
        return self.dense @ coef[width:] + self.sparse.times(coef[:width])

    def sums(self, values: Array) -> Array:
        return namespace(values).concatenate([self.sparse.sums(values), values @ self.dense])

    def close_sums(self, values: np.ndarray) -> np.ndarray:
        """`sums` with no more rounding than a short sum has."""
        step = np.ldexp(1.0, np.frexp(abs(values).max())[1] - SPLIT_BITS)
        leading = np.rint(values / step) * step
        sparse = self.sparse.sums(leading) + self.sparse.sums(values - leading)
        if not self.dense.size:
            return sparse
        return np.append(sparse, long_sums([values[None, None]], self.dense[None])[0])

    def solver(self, weights: Array, ridge: Array = 0.0) -> Callable[[Array], Array]:
        """Solves (X'WX + ridge I) x = v."""
        xp, width, dense = namespace(weights), self.sparse.width, self.dense
        solve_sparse = eliminated(self.sparse.gram(weights).ridged(RIDGE, ridge)).solve
        if not dense.shape[1]:
            return lambda sums: solve_sparse(sums[:, None])[:, 0]
        cross, squares = self.sparse.sums(weights, dense), weighted_gram(dense, weights)
        means = solve_sparse(cross)
        rounding = max(DENSE_ROUNDINGS * float(xp.finfo(squares.dtype).eps), RIDGE)
        left = squares.astype(float) - cross.T @ means
        solve_dense = gram_solver(left[None], ridge + rounding * squares.diagonal())

        def solve(sums: Array) -> Array:
            slopes = solve_dense((sums[width:] - sums[:width] @ means)[None])[0]
            effects = solve_sparse(sums[:width, None])[:, 0] - means @ slopes
            return xp.concatenate([effects, slopes])

        return solve

    def take(self, index: np.ndarray) -> Sparse:
        return Sparse(self.sparse.take(index), self.dense.take(index, axis=0))

    def quickest(self) -> Sparse:
        return self._replace(sparse=self.sparse.quickest)

    def astype(self, dtype: type) -> Sparse:
        return Sparse(self.sparse.astype(dtype), self.dense.astype(dtype, copy=False))

    def column_squares(self) -> np.ndarray:
        """(1, n) of the rows."""
        return (self.sparse.matrix.power(2).sum(1) + np.vecdot(self.dense, self.dense))[None]

    def __abs__(self) -> Sparse:
        return Sparse(Compressed(abs(self.sparse.matrix), self.sparse.levels), abs(self.dense))


class Operator(NamedTuple):
    """A matrix that is known by its product with a vector."""

    times: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...] = ()

    def __matmul__(self, column: np.ndarray) -> np.ndarray:
        return self.times(column.ravel())[None, :, None]


@dataclass(frozen=True)
class Inverse:
    """Of a basis: that of an earlier one, as LU factors, less `edges`' `changes`."""

    lu: Any
    edges: np.ndarray  # (updates, p)
    changes: np.ndarray
    sketch: np.ndarray  # (SKETCH_ROWS, p) `noise` times the inverse
    noise: np.ndarray

    __array_ufunc__ = None  # so that an array leaves `array @ inverse` to this class

    @classmethod
    def of(cls, rows: Sparse) -> Inverse:
        """Not finite if there is none."""
        p = rows.shape[1]
        none, noise = np.zeros((0, p)), np.random.default_rng(0).normal(size=(SKETCH_ROWS, p))
        try:
            lu = splu(
                hstack([rows.sparse.matrix, csc_array(rows.dense)], "csc"), relax=1, panel_size=1
            ).solve
        except RuntimeError:
            return cls(lambda sides, *_: np.nan * sides, none, none, np.nan * noise, noise)
        return cls(lu, none, none, lu(noise.T, "T").T, noise)

    def __matmul__(self, column: np.ndarray) -> np.ndarray:
        vector = column.ravel()
        return (self.lu(vector) - self.changes @ vector @ self.edges)[None, :, None]

    def __rmatmul__(self, row: np.ndarray) -> np.ndarray:
        return self._transposed_times(row.ravel())[None, None]

    @property
    def mT(self) -> Operator:
        return Operator(self._transposed_times)

    def _transposed_times(self, vector: np.ndarray) -> np.ndarray:
        return self.lu(vector, "T") - self.edges @ vector @ self.changes

    def column_squares(self) -> np.ndarray:
        return np.square(self.sketch).mean(0, keepdims=True)

    def less(self, edge: np.ndarray, change: np.ndarray) -> Inverse:
        return replace(
            self,
            edges=np.vstack([self.edges, edge]),
            changes=np.vstack([self.changes, change]),
            sketch=self.sketch - self.noise @ edge.T * change,
        )


class SparseProgramme(Programme):
    """One member, whose `columns` are `Sparse`."""

    def fitted(self, coef: Array) -> Array:
        return self.columns.times(coef[0]).astype(coef.dtype, copy=False)[None]

    def column_sums(self, values: Array) -> Array:
        return self.columns.sums(values[0])[None]

    def solver(self, weights: Array, ridge: Array = 0.0) -> Callable[[Array], Array]:
        solve = self.columns.solver(weights[0], ridge)
        return lambda sums: solve(sums[0]).astype(weights.dtype, copy=False)[None]

    def ridged(self, weights: Array) -> Callable[[Array], Callable[[Array], Array]]:
        return lambda ridge: self.solver(weights, ridge[0, 0])

    def rows(self, index: Array) -> Operator:
        return Operator(self.columns.take(index[0]).times)

    def row(self, index: Array) -> Array:
        own = self.columns.take(index[0])
        return np.hstack([own.sparse.matrix.toarray(), own.dense])

    def inverse(self, basis: Array, full_rank: Array) -> Inverse:
        return Inverse.of(self.columns.take(basis[0]))

    def updated(self, inverse: Inverse, edge: Array, change: Array, basis: Array) -> Inverse:
        if len(inverse.edges) < MOST_UPDATES:
            return inverse.less(edge, change)
        return self.inverse(basis, True)
