"""Rows that are at hand, and the operations that screening asks of any design.

Members come in G groups of s, whose planes are (G, s, p). Values by row are (1 or G, 1 or s, m).
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from qrscale.backend.blocks import count_set, packed, positions
from qrscale.backend.loops import each
from qrscale.backend.primitives import Array, gather_rows, inner, namespace

type Sums = tuple[Array, ...]
# From a block to sums, and rows that it marks.
type Kernel = Callable[..., tuple[Sums, Array | None]]

# Multiples of these fill the unit square evenly, so a row's priority says nothing of its dither.
PRIORITY_STEP, DITHER_STEP = 0xC13FA9A9, 0x91E10DA5


def noise(number: Array) -> Array:
    """Each row's fixed share of the dither."""
    return _uniform(number, DITHER_STEP) - 0.5


def _uniform(number: Array, step: int) -> Array:
    return (number.astype(np.uint32) * np.uint32(step)).astype(np.float32) * 2.0**-32


class Design(Protocol):
    def sweep(self, kernel: Kernel, *arrays: Any, **settings: Any) -> tuple[Sums, Any]:
        """One pass: the kernel's sums over all blocks, and its marks."""

    def count(self, marks: Any) -> Array:
        """(G, s, 1) how many rows were marked."""

    def gather(self, marks: Any, variant: Array, capacity: int) -> Block:
        """Each member's first marked rows, with X (G, s, capacity, p). Filling has weight 0."""


class Block(NamedTuple):
    X: Array  # (m, p), or (G, m, p) where each group has rows of its own
    y: Array
    w: Array  # None if all are 1
    nearness: Array  # 1 / reach, where reach is how far the plane may be off at this row
    number: Array  # of each row, among all
    dither: Array = None  # the size of a fixed noise that gives tied rows their sides

    def of(self, variant: Array) -> Block:
        """With the response and weights of each group (G,), where they do not share them."""
        y, w = (a if a is None or len(a) == 1 else a[variant] for a in (self.y, self.w))
        return self._replace(y=y, w=w)

    def weighted(self, values: Array) -> Array:
        return values if self.w is None else values * self.w

    def live(self, mask: Array) -> Array:
        return mask if self.w is None else mask & (self.w > 0)

    def fitted(self, coef: Array) -> Array:
        if self.X.ndim > 2 and len(self.X) > 1:
            return inner(coef, self.X)
        flat = inner(coef.reshape(-1, coef.shape[-1]), self.X.reshape(self.X.shape[-2:]))
        return flat.reshape(*coef.shape[:-1], -1)

    def column_sums(self, values: Array) -> Array:
        if self.X.ndim > 2 and len(self.X) > 1:
            return values @ self.X
        flat = values.reshape(-1, values.shape[-1])
        flat = (flat if len(flat) > 1 else flat[0]) @ self.X.reshape(self.X.shape[-2:])
        return flat.reshape(*values.shape[:-1], -1)

    def residuals(self, coef: Array) -> Array:
        resid = self.fitted(-coef)
        resid += self.y
        return resid

    def dithered(self, coef: Array) -> Array:
        resid = self.residuals(coef)
        if self.dither is not None:
            resid += self.dither * noise(self.number)
        return resid

    def distances(self, coef: Array) -> Array:
        """Dithered residuals over each row's reach."""
        resid = self.dithered(coef)
        resid *= self.nearness
        return resid

    def chance(self, rate: Array, mean_weight: Array) -> Array:
        """Of being drawn in a sample at this rate: more for rows of great reach or weight."""
        return namespace(self.y).minimum(rate * self._heaviness(mean_weight) / self.nearness, 1)

    def drawn(self, rate: Array, mean_weight: Array) -> Array:
        return _uniform(self.number, PRIORITY_STEP) * self.nearness < rate * self._heaviness(
            mean_weight
        )

    def _heaviness(self, mean_weight: Array) -> Array:
        return 1 if self.w is None else 0.5 + self.w * (0.5 / mean_weight)

    def sweep(self, kernel: Kernel, *arrays: Any, **settings: Any) -> tuple[Sums, Any]:
        sums, mask = kernel(self, *arrays, **settings)
        return sums, None if mask is None else packed(mask)

    def count(self, marks: Array) -> Array:  # type: ignore[override]
        return count_set(marks)

    def gather(self, marks: Array, variant: Array, capacity: int) -> Block:
        return self.take(*positions(marks, capacity))

    def take(self, index: Array, real: Array) -> Block:
        """The rows (G, s, capacity) of each member, from its group's."""
        xp, (m, p) = namespace(index), self.X.shape[-2:]

        def flat(count: int, size: int) -> Array:
            return index + m * xp.arange(count * size).reshape(count, size, 1)

        def of(values: Array) -> Array:
            return values.ravel().take(flat(*values.shape[:2]), mode="clip")

        X = gather_rows(self.X.reshape(-1, p), flat(len(self.X), 1))
        y, w, nearness, number = each(of, self[1:5])
        return Block(X, y, w * real, nearness, number, self.dither)

    def filled(self, capacity: int) -> Block:
        """Rows with X (m, p), followed by others of weight 0."""
        if capacity == len(self.X):
            return self
        index = np.arange(capacity)[None, None]
        longer = self._replace(X=self.X[None]).take(index, index < len(self.X))
        return longer._replace(X=longer.X[0, 0])

    def among(self, mask: np.ndarray) -> Block:
        """The rows of a mask (G, 1, m), with X (G, as many as the fullest has, p)."""
        return self.take(*positions(packed(mask), mask.shape[-1])).by_group()

    def by_group(self) -> Block:
        """Rows that were gathered for groups of one, as rows that a larger group can share."""
        return self._replace(X=self.X[:, 0])
