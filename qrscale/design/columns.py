"""Sparse columns, of which the first so many are levels: no row has two of those.

`Compressed` holds any. `Slots` holds a few factors in arrays of fixed shape, which is quicker and
can be compiled.
"""

from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from qrscale.backend.primitives import Array, namespace, segment_sums
from qrscale.design.elimination import ALWAYS_DENSE, Gram

MOST_SLOTS = 5  # their pairs are each a pass over the rows
CELLS_PER_ROW = 12  # of levels by other columns: with more, a sparse product is the quicker


class Slots(NamedTuple):
    """Each row's level, and then its entries among the other columns. A free slot has value 0."""

    column: Array  # (slots, n)
    value: Array  # (slots, n)
    extent: Array  # (levels, others, 0): a shape stays a number under `jit`

    @property
    def width(self) -> int:
        return sum(self.extent.shape)

    def times(self, coef: Array) -> Array:
        levels = len(self.extent)
        fitted = coef.take(self.column[0], mode="clip") * self.value[0]
        for column, value in zip(self.column[1:], self.value[1:], strict=True):
            fitted += coef[levels:].take(column, mode="clip") * value
        return fitted

    def sums(self, weights: Array, rows: Array = None) -> Array:
        """The columns' products with weights (n,), or with weighted rows (n, k)."""
        (levels, others, _), xp = self.extent.shape, namespace(weights)
        slots = zip(self.column, self.value, [levels] + [others] * MOST_SLOTS, strict=False)
        first, *rest = (segment_sums(weights * v, at, count, rows) for at, v, count in slots)
        return xp.concatenate([first, sum(rest)]) if rest else first

    def gram(self, weights: Array) -> Gram:
        (levels, m, _), xp = self.extent.shape, namespace(weights)
        column, value = self[:2]
        weighted = value * weights
        cross, rest = xp.zeros((levels, m)), xp.zeros((m, m))
        diagonal = segment_sums(weighted[0] * value[0], column[0], levels)
        for a, b in list(combinations_with_replacement(range(len(column)), 2))[1:]:
            products, rows = weighted[a] * value[b], m if a else levels
            if a == b:
                rest += xp.diag(segment_sums(products, column[a], m))
                continue
            block = segment_sums(products, column[a] * m + column[b], rows * m).reshape(rows, m)
            cross, rest = (cross, rest + block + block.T) if a else (cross + block, rest)
        return Gram(diagonal, cross, rest)

    def astype(self, dtype: type) -> Slots:
        return self._replace(value=self.value.astype(dtype))


class Compressed:
    """Rows of a CSR matrix, whose entries are sorted."""

    def __init__(self, matrix: csr_array, levels: int) -> None:
        self.matrix, self.levels, self.width = matrix, levels, matrix.shape[1]

    def times(self, coef: np.ndarray) -> np.ndarray:
        return self.matrix @ coef

    def sums(self, weights: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
        if rows is None:
            return self._transposed @ weights
        return _weighted(self.matrix, weights).T @ rows

    def gram(self, weights: np.ndarray) -> Gram:
        _, others, squares = self._parts
        both = self._by_column @ _weighted(others, weights)
        return Gram(squares @ weights, both[: self.levels], both[self.levels :])

    def astype(self, _: type) -> Compressed:
        """Long sums of single precision would lose too much."""
        return self

    def take(self, index: np.ndarray) -> Compressed:
        return Compressed(self.matrix[index], self.levels)

    @cached_property
    def quickest(self) -> Slots | Compressed:
        (n, p), (first, others, _) = self.matrix.shape, self._parts
        m, counts = p - self.levels, np.diff(others.indptr)
        slots = 1 + counts.max()
        if slots > MOST_SLOTS or p * m > max(CELLS_PER_ROW * n, ALWAYS_DENSE**2):
            return self
        column, value = np.zeros((slots, n), np.intp), np.zeros((slots, n))
        own = np.diff(first.indptr) > 0
        column[0, own], value[0, own] = first.indices, first.data
        for slot in range(1, slots):
            at = others.indptr[:-1][own := counts >= slot] + (slot - 1)
            column[slot, own], value[slot, own] = others.indices[at], others.data[at]
        return Slots(column, value, np.zeros((self.levels, m, 0)))

    @cached_property
    def _parts(self) -> tuple[csr_array, csr_array, csr_array]:
        first = self.matrix[:, : self.levels]
        return first, self.matrix[:, self.levels :], first.power(2).T

    @cached_property
    def _transposed(self) -> csr_array:
        return self.matrix.T

    @cached_property
    def _by_column(self) -> csr_array:
        return csr_array(self.matrix.T)


def _weighted(matrix: csr_array, weights: np.ndarray) -> csr_array:
    data = matrix.data * weights.repeat(np.diff(matrix.indptr))
    return csr_array((data, matrix.indices, matrix.indptr), matrix.shape)
