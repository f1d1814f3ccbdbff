"""Many designs with their responses and weights, as a stack or as ranges of rows."""

from typing import Protocol

import numpy as np

from qrscale.backend.primitives import Array, gather_rows, namespace
from qrscale.inputs.options import Options
from qrscale.models import lasso

type Rows = tuple[Array, Array, Array]  # X, y and w


class Designs(Protocol):
    p: int
    sizes: np.ndarray  # (B,) rows of each design

    def gather(self, groups: np.ndarray, size: int) -> Rows:
        """Some designs, padded to `size` with rows of weight 0. A leading axis of 1 is shared."""


class Given(Designs, Protocol):
    """Designs that can also be had one at a time."""

    weighted: np.ndarray  # (B,) rows of positive weight

    def one(self, group: int) -> Rows:
        """A design on the host, uncopied if possible. Weights that are all 1 may be None."""


class Stack:
    """X (1 or B, n, p), y (B, n) and w (1 or B, n)."""

    def __init__(self, X: Array, y: Array, w: np.ndarray) -> None:
        self.X, self.y, self.w = X, y, w
        self.p, self.sizes = X.shape[-1], np.full(len(y), y.shape[1])
        self.weighted = np.broadcast_to(np.count_nonzero(w, -1), len(y))

    def one(self, group: int) -> Rows:
        X, y, w = (np.asarray(part)[group % len(part)] for part in (self.X, self.y, self.w))
        return X, y, w

    def gather(self, groups: np.ndarray, size: int) -> Rows:
        def part(array: Array) -> Array:
            array, more = (
                array if len(array) == 1 else gather_rows(array, groups),
                size - array.shape[1],
            )
            return (
                namespace(array).pad(array, [(0, 0), (0, more), (0, 0)][: array.ndim])
                if more
                else array
            )

        return part(self.X), part(self.y), part(self.w)


class Ranges:
    """Design g is the rows starts[g] : stops[g] of X (n, p) and y. They may overlap.

    Its weights lie `shifts[g]` further on in w, so designs with the same rows can differ in them.
    """

    def __init__(
        self,
        X: Array,
        y: np.ndarray,
        w: np.ndarray | None,
        starts: np.ndarray,
        stops: np.ndarray,
        shifts: np.ndarray | None = None,
    ) -> None:
        self.X, self.y, self.w, self.starts, self.stops = X, y, w, starts, stops
        self.shifts = 0 * starts if shifts is None else shifts
        self.p, self.sizes = X.shape[1], stops - starts
        self.weighted = self.sizes
        if w is not None:
            before = np.append(0, np.cumsum(w > 0))
            self.weighted = before[stops + self.shifts] - before[starts + self.shifts]

    def one(self, group: int) -> Rows:
        rows = slice(self.starts[group], self.stops[group])
        w = None if self.w is None else self.w[self.shifts[group] :][rows]
        return np.asarray(self.X)[rows], self.y[rows], w

    def gather(self, groups: np.ndarray, size: int) -> Rows:
        at, end = self.starts[groups, None] + np.arange(size), self.stops[groups, None]
        index = np.minimum(at, end - 1)
        w = (at < end) * (1.0 if self.w is None else self.w.take(index + self.shifts[groups, None]))
        return gather_rows(self.X, index), self.y.take(index), w


class Penalised:
    """Other designs, each followed by the rows of a lasso penalty."""

    def __init__(
        self, designs: Given, scales: np.ndarray, penalty: np.ndarray, options: Options
    ) -> None:
        self.designs, self.scales, self.penalty, self.options = (
            designs,
            scales,
            penalty[None],
            options,
        )
        self.rows = lasso.penalty_rows(scales, self.penalty)
        self.p, self.sizes = designs.p, designs.sizes + len(self.rows)
        self.weighted = designs.weighted + len(self.rows) * (designs.weighted > 0)

    def one(self, group: int) -> Rows:
        X, y, w = self.designs.one(group)
        X, y, w = self._followed(X[None], y[None], np.ones((1, len(y))) if w is None else w[None])
        return X[0], y[0], w[0]

    def gather(self, groups: np.ndarray, size: int) -> Rows:
        return self._followed(*self.designs.gather(groups, size - len(self.rows)))

    def _followed(self, X: Array, y: Array, w: np.ndarray) -> Rows:
        weights = lasso.penalty_weights(self.scales, self.penalty, X, w, self.options)
        return (
            np.hstack([X, self.rows[None].repeat(len(X), 0)]),
            np.pad(y, [(0, 0), (0, len(self.rows))]),
            np.hstack([np.broadcast_to(w, (len(weights), w.shape[1])), weights]),
        )


class Pinned:
    """Other designs, whose `pinned` (B, p) columns are each 0 but in an added row of response 0.

    That holds a coefficient at 0 at no loss, so designs of any rank can share a compiled solver.
    """

    def __init__(self, designs: Designs, pinned: np.ndarray) -> None:
        self.designs, self.pinned, self.added = designs, pinned, int(pinned.sum(1).max())
        self.p, self.sizes = designs.p, designs.sizes + self.added

    def gather(self, groups: np.ndarray, size: int) -> Rows:
        pinned = self.pinned[groups]
        place = np.where(pinned, pinned.cumsum(1) - 1, -1)
        rows = place[:, None] == np.arange(self.added)[:, None]
        X, y, w = self.designs.gather(groups, size - self.added)
        w = np.broadcast_to(w, (len(groups), w.shape[1]))
        usual = w.sum(1, keepdims=True) / (w > 0).sum(1, keepdims=True)
        return (
            namespace(X).concatenate([X * (1.0 - pinned[:, None]), 1.0 * rows], axis=1),
            namespace(y).pad(y, [(0, 0), (0, self.added)]),
            np.hstack([w, usual * rows.any(-1)]),
        )
