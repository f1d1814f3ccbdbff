"""A design with factors or sparse columns, in the order in which they are eliminated."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qrscale.design.absorption import Absorption
from qrscale.inputs.sparsity import is_sparse, largest_entries, side_by_side
from qrscale.models.dummies import DENSE_SHARE
lazy from qrscale.inputs.factors import Factor, dummies, largest

NEGLIGIBLE = 1e-7  # of a dependence among columns: so small a part in it is rounding
DIRECTIONS_AT_ONCE = 8  # each takes a few vectors as long as the design


class Layout(NamedTuple):
    """The caller's columns are those of the factors, and then those of X."""

    sparse: csr_array
    levels: int  # no row has two of the first so many
    dense: np.ndarray
    columns: np.ndarray  # (p,) the caller's, in this order

    @classmethod
    def of(cls, X: Any, factors: Sequence[Factor] = ()) -> Layout:
        """X may go on with rows that have no level."""
        if factors:
            sparse = dummies(factors)
            sparse.resize(X.shape[0], sparse.shape[1])
        if not is_sparse(X):
            columns = np.arange(sparse.shape[1] + X.shape[1])
            return cls(sparse, len(largest(factors).levels), np.ascontiguousarray(X), columns)
        X = side_by_side(sparse, X) if factors else X
        n, counts = X.shape[0], np.bincount(X.indices, minlength=X.shape[1])
        thin = counts <= DENSE_SHARE * n
        if not counts[thin].any():
            thin[np.where(counts > 0, counts, n + 1).argmin()] = True
        own, full = np.flatnonzero(thin), np.flatnonzero(~thin)
        run = _longest_run(X[:, own])
        own = np.append(own[run], np.delete(own, run))
        sparse = X[:, own].sorted_indices()
        return cls(sparse, run.stop - run.start, X[:, full].toarray(), np.append(own, full))

    @property
    def sizes(self) -> np.ndarray:
        """The columns' largest entries, in the caller's order."""
        return self.restored(np.append(largest_entries(self.sparse), abs(self.dense).max(0)))

    def rows(self, live: np.ndarray | None) -> Layout:
        if live is None or live.all():
            return self
        return self._replace(sparse=self.sparse[live], dense=self.dense[live])

    def absorbed(self) -> Absorption:
        return Absorption(*self[:3])

    def restored(self, values: np.ndarray) -> np.ndarray:
        """Values (..., p) in the caller's order."""
        return values[..., self.columns.argsort()]

    def without_last_collinear(self) -> Absorption:
        """`absorbed`, which of collinear columns drops the last in the caller's order."""
        design, sizes = self.absorbed(), self.sizes[self.columns]
        (which,) = np.nonzero(sizes[~design.kept] > 0)
        if not (len(which) and design.sound) or (np.diff(self.columns) > 0).all():
            return design
        dropped = np.arange(np.count_nonzero(~design.kept))
        shares = np.array_split(which, -(-len(which) // DIRECTIONS_AT_ONCE))
        free = np.vstack([design.free(some[:, None] == dropped) for some in shares]) * sizes
        wanted = ~_last_collinear(self.restored(free))[self.columns] & (sizes > 0)
        if (wanted == design.kept).all():
            return design
        again = Absorption(*self[:3], wanted)
        return again if again.kept.sum() == design.kept.sum() else design


def _last_collinear(free: np.ndarray) -> np.ndarray:
    """(p,) the columns that earlier ones determine, from all the directions (d, p) that fit 0."""
    dropped = np.zeros(free.shape[1], bool)
    while len(free):
        free = free / abs(free).max(1, keepdims=True)
        column = np.flatnonzero(abs(free).max(0) > NEGLIGIBLE)[-1]
        row, dropped[column] = abs(free[:, column]).argmax(), True
        free = np.delete(free - np.outer(free[:, column], free[row] / free[row, column]), row, 0)
    return dropped


def _longest_run(X: csr_array) -> slice:
    """Of columns of which no row has two."""
    p, row = X.shape[1], np.arange(X.shape[0]).repeat(np.diff(X.indptr))
    paired = row[1:] == row[:-1]
    clash = np.full(p, p)  # for each column, the first later one that shares a row with it
    np.minimum.at(clash, X.indices[:-1][paired], X.indices[1:][paired])
    stops = np.minimum.accumulate(clash[::-1])[::-1]
    start = int((stops - np.arange(p)).argmax())
    return slice(start, int(stops[start]))
