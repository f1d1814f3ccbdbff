"""The dummies of a large category, held as one number for each row.

No row has two of them, so their block of X'WX is diagonal. Taking each level's mean out of the
other columns then leaves a system as small as those are few.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.primitives import gram_solver, inverse_factor, steadied
from qrscale.backend.tally import Tally
from qrscale.problem.batch import Batch

PROBE_ROWS = 64  # enough to see that a design is dense


class Levels(NamedTuple):
    """A design whose rows are sorted by level. Its q other columns come before its L dummies."""

    others: np.ndarray  # (q, n)
    value: np.ndarray  # (n,) each row's entry in its level's column, which may be 0
    sizes: np.ndarray  # (L,) rows of each level, at least 1

    @property
    def shape(self) -> tuple[int, int, int]:
        return 1, len(self.others) + len(self.sizes), len(self.value)

    def astype(self, dtype: type) -> "Levels":
        return Levels(self.others.astype(dtype), self.value.astype(dtype), self.sizes)

    def sums(self, values: np.ndarray, weights: np.ndarray | float = 1.0) -> np.ndarray:
        """Each dummy's weighted product with values: (..., n) to (..., L)."""
        starts = self.sizes.cumsum() - self.sizes
        return np.add.reduceat(values * (weights * self.value), starts, axis=-1)

    def spread(self, effects: np.ndarray) -> np.ndarray:
        """The dummies times their coefficients: (..., L) to (..., n)."""
        spread = effects.repeat(self.sizes, axis=-1)
        spread *= self.value
        return spread

    def within(self, weights: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The dummies' weighted squares (L,), the others' means (q, L), and what those leave."""
        squares = self.sums(self.value, weights)
        squares[squares == 0] = 1  # an empty column
        means = self.sums(self.others, weights) / squares
        left = self.spread(-means)
        left += self.others
        return squares, means, left

    def leverages(self, weights: np.ndarray) -> np.ndarray:
        squares, _, left = self.within(weights)
        whitened = inverse_factor(steadied((left * weights @ left.T)[None]))[0].T @ left
        return weights * ((whitened**2).sum(0) + self.value * self.spread(1 / squares))


class LevelBatch(Batch):
    """One member, whose `columns` are `Levels`."""

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        q = len(self.columns.others)
        return coef[:, :q] @ self.columns.others + self.columns.spread(coef[:, q:])

    def column_sums(self, values: np.ndarray) -> np.ndarray:
        return np.hstack([values @ self.columns.others.T, self.columns.sums(values)])

    def solver(self, weights: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        squares, means, left = self.columns.within(weights[0])
        left *= np.sqrt(weights)
        q, solve_others = len(left), gram_solver((left @ left.T)[None])

        def solve(sums: np.ndarray) -> np.ndarray:
            slopes = solve_others(sums[:, :q] - sums[:, q:] @ means.T)
            return np.hstack([slopes, sums[:, q:] / squares - slopes @ means])

        return solve


class Category(NamedTuple):
    """X as `Levels`, less any dummies that are all 0."""

    levels: Levels
    rows: np.ndarray  # (n,) where their rows are in X
    columns: np.ndarray  # (q + L,) and their columns

    def root(self, p: int) -> np.ndarray:
        """A short matrix with the same cross-products as X."""
        levels, q = self.levels, len(self.levels.others)
        squares, means, left = levels.within(1.0)
        _, rest, left = levels._replace(others=left).within(1.0)  # what the sums rounded off
        upper = np.linalg.qr(left.T, "r")
        root = np.zeros((len(squares) + len(upper), p))
        root[np.arange(len(squares)), self.columns[q:]] = np.sqrt(squares)
        root[:, self.columns[:q]] = np.vstack([((means + rest) * np.sqrt(squares)).T, upper])
        return root


def find_category(X: np.ndarray, backend: Backend, pays: Callable[[int], bool]) -> Category | None:
    """The longest run of columns of which no row has two, if it `pays` to absorb so many."""
    n, p = X.shape
    if not pays(p):
        return None
    if not pays(len(_longest_run(np.flatnonzero(X[:: n // PROBE_ROWS + 1] != 0), p))):
        return None
    step = backend.block_size // p + 1

    def nonzeros(first: int) -> Tally:
        return np.zeros(0), np.flatnonzero(X[first : first + step] != 0) + first * p

    entries = backend.fold(nonzeros, range(0, n, step), "surveying")[1]
    run = _longest_run(entries, p)
    row, column = np.divmod(entries, p)
    inside = (column >= run.start) & (column < run.stop)
    if not pays(len(run)) or not inside.any():
        return None
    level = np.full(n, column[inside][0])  # a row with no dummy joins any level, with the value 0
    level[row[inside]] = column[inside]
    rows, sizes = level.argsort(kind="stable"), np.bincount(level)
    others = np.r_[: run.start, run.stop : p]
    levels = Levels(X[:, others].T.take(rows, axis=1), X[rows, level[rows]], sizes[sizes > 0])
    return Category(levels, rows, np.append(others, np.flatnonzero(sizes)))


def _longest_run(entries: np.ndarray, p: int) -> range:
    """From the flat positions of the entries that are not 0. It leaves out at least one column."""
    row, column = np.divmod(entries, p)
    paired = row[1:] == row[:-1]
    clash = np.full(p, p)  # for each column, the first later one that shares a row with it
    np.minimum.at(clash, column[:-1][paired], column[1:][paired])
    stops = np.minimum.accumulate(clash[::-1])[::-1]
    start = int((stops - np.arange(p)).argmax())
    return range(start, min(stops[start], start + p - 1))
