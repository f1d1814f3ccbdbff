"""The rank of a design with sparse columns, and a whitening that leaves them sparse.

The sparse columns are only scaled. They are taken out of the dense ones, which are then whitened.
"""

from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qrscale.backend.primitives import EPS, powers_of_two
from qrscale.design.columns import Compressed
from qrscale.design.elimination import RIDGE, Factorised, eliminated
from qrscale.design.sparse import Operator, Sparse
from qrscale.design.whitening import (
    COLLINEAR_ROUNDINGS,
    GRAM_INFLATION_LIMIT,
    require_usable,
    triangle,
    whiten_closely,
    whiten_gram,
    whiten_triangle,
)
from qrscale.inputs.sparsity import largest_entries

PROBING_RIDGE = 1e-12  # a pivot that grows with so small a ridge would be 0 without it
REFINEMENTS = 2  # of a projection, each of which gains as many digits as the first
MOST_REFINEMENTS = 12  # where the columns that are kept are nearly collinear themselves
CLEARLY_LEFT = 1e-4  # of a scaled column: with less, the normal equations could not hold it
MOST_RESTORED = 16  # columns that the pivots misjudged
FREE_DIRECTIONS = 2  # random ones, so that a row is not at right angles to all by chance


class Projection(NamedTuple):
    """Weighted least squares on sparse columns of full rank."""

    columns: Compressed
    weights: np.ndarray
    gram: Factorised

    @classmethod
    def onto(cls, columns: Compressed, weights: np.ndarray) -> Projection:
        return cls(columns, weights, eliminated(columns.quickest.gram(weights).ridged(RIDGE)))

    def split(self, X: np.ndarray, refinements: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The coefficients (L, k) of X (n, k), and what they leave of it."""
        coef = self.gram.solve(self.columns.quickest.sums(self.weights, X))
        left = X - self.columns.times(coef)
        if not refinements:
            return coef, left
        more, left = self.split(left, refinements - 1)
        return coef + more, left


class Absorption:
    """For sparse columns, of which no row has two of the first `levels`, and dense ones.

    Of collinear columns, a dense one is dropped before a sparse one. `white` and `raw` have the
    others, scaled. It is not `sound` if a sparse column that was dropped is only nearly collinear.
    """

    def __init__(
        self, sparse: csr_array, levels: int, dense: np.ndarray, wanted: np.ndarray | None = None
    ) -> None:
        """A column that is not `wanted` (p,) is dropped in any case."""
        require_usable(sparse.data)
        if wanted is not None:
            sparse, dense = sparse * wanted[: sparse.shape[1]], dense * wanted[sparse.shape[1] :]
            sparse = csr_array(sparse)
            sparse.eliminate_zeros()
        self._sparse, self._dense = sparse, dense
        self._scales = 1 / column_units(sparse)
        scaled = sparse.data * self._scales[sparse.indices]
        columns = Compressed(
            csr_array((scaled, sparse.indices, sparse.indptr), sparse.shape), levels
        )
        own, self.projection, self.sound = _spanning(columns)
        columns = self.projection.columns
        require_usable(dense)
        self._units = powers_of_two(np.asfortranarray(dense))  # whose long columns reduce quickly
        dense = dense / self._units
        self._means, left = self.projection.split(dense, 1)
        sizes = np.sqrt(np.einsum("ij,ij->j", dense, dense))
        kept, self._whitener, white = _whitened(left, sizes)
        self.kept = np.append(own, kept)
        self.white, self.raw = Sparse(columns, white), Sparse(columns, dense.compress(kept, axis=1))
        self._means, self._whitener = self._means[:, kept], self._whitener[kept]

    @cached_property
    def leverages(self) -> np.ndarray:
        """(n,) about, as if the sparse columns were uncorrelated."""
        squares, dense = self.white.sparse.matrix.power(2), self.white.dense
        return squares @ (1 / squares.sum(0)) + np.vecdot(dense, dense) / len(dense)

    @property
    def whitener(self) -> Operator:
        """From the coefficients of `white` to those of `raw`."""
        width, p = len(self._means), self.white.shape[1]

        def times(coef: np.ndarray) -> np.ndarray:
            slopes = self._whitener @ coef[width:]
            return np.append(coef[:width] - self._means @ slopes, slopes)

        return Operator(times, (1, p, p))

    def as_given(self, coef: np.ndarray) -> np.ndarray:
        """Coefficients (k, rank) of `raw`, as those of all the columns; NaN if dropped."""
        given = np.full((len(coef), len(self.kept)), np.nan)
        given[:, self.kept] = coef
        return given * np.append(self._scales, 1 / self._units)

    def free(self, amounts: np.ndarray) -> np.ndarray:
        """Directions (k, p) that fit nothing, with these amounts (k, dropped) of scaled columns."""
        directions = np.zeros((len(amounts), len(self.kept)))
        directions[:, ~self.kept] = amounts
        directions *= np.append(self._scales, 1 / self._units)
        width, white = len(self._scales), self.white.dense
        fitted = self._sparse @ directions[:, :width].T + self._dense @ directions[:, width:].T
        effects, left = self.projection.split(fitted, REFINEMENTS)
        slopes = self._whitener @ np.linalg.solve(white.T @ white, white.T @ left)
        coef = np.vstack([effects - self._means @ slopes, slopes])
        return directions - np.nan_to_num(self.as_given(coef.T))

    @cached_property
    def random_free(self) -> np.ndarray:
        dropped = np.count_nonzero(~self.kept)
        return self.free(np.random.default_rng(0).uniform(1, 2, (FREE_DIRECTIONS, dropped)))


def column_units(sparse: csr_array) -> np.ndarray:
    """Powers of two near the columns' root mean squares."""
    (n, p), units = sparse.shape, powers_of_two(largest_entries(sparse)[None])
    squares = np.bincount(sparse.indices, np.square(sparse.data / units[sparse.indices]), p)
    return units * powers_of_two(np.sqrt(squares / n)[None])


def _spanning(columns: Compressed) -> tuple[np.ndarray, Projection, bool]:
    """Independent columns, the projection on them, and whether they span the others to rounding."""
    kept, matrix, ones = _independent(columns), columns.matrix, np.ones(columns.matrix.shape[0])
    if kept.all():
        return kept, Projection.onto(columns, ones), True
    amounts = np.random.default_rng(0).uniform(1, 2, len(kept))
    for restored in count():
        levels = max(int(kept[: columns.levels].sum()), 1)  # any one column will do
        projection = Projection.onto(Compressed(matrix[:, kept], levels), ones)
        left = _beyond_rounding(projection, matrix @ (amounts * ~kept))
        if left is None or abs(left).max() < CLEARLY_LEFT or restored == MOST_RESTORED:
            break
        # Beside a nearly dependent column, the pivots of later ones are mostly rounding.
        kept[(abs(left @ matrix) * ~kept).argmax()] = True
    return kept, projection, left is None


def _beyond_rounding(projection: Projection, column: np.ndarray) -> np.ndarray | None:
    """What the projection leaves of a column, unless that is only rounding."""
    left, sizes, terms = column[:, None], abs(projection.columns.matrix), abs(column).max()
    for _ in range(MOST_REFINEMENTS):
        effects, left = projection.split(left)
        terms += (sizes @ abs(effects)).max()
        if abs(left).max() <= COLLINEAR_ROUNDINGS * EPS * terms:
            return None
    return left[:, 0]


def _independent(columns: Compressed) -> np.ndarray:
    gram = columns.quickest.gram(np.ones(columns.matrix.shape[0]))
    once, twice = (eliminated(gram.ridged(k * PROBING_RIDGE)).pivots() for k in (1, 2))
    return (twice < 1.5 * once) & (np.append(gram.diagonal, gram.rest.diagonal()) > 0)


def _whitened(left: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, ...]:
    """Which columns are kept, their whitener and its product. They had these `sizes` as given."""
    n, q = left.shape
    if not q:
        return np.ones(0, bool), np.eye(0), left
    whitener, trusted = whiten_gram((left.T @ left / n)[None])
    if trusted[0] and (sizes @ abs(whitener[0])).max() < GRAM_INFLATION_LIMIT * np.sqrt(n):
        return np.ones(q, bool), whitener[0], left @ whitener[0]
    kept, whitener = whiten_triangle(triangle(left), n, sizes)
    if not kept.any():
        return kept, whitener, left[:, :0]
    return kept, whitener, np.ascontiguousarray(whiten_closely(whitener[None], left.T[None])[0].T)
