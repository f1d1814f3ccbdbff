"""The bounded dual programme, for a batch of members of one shape: what every solver works on.

Member b maximises y'd subject to X'd = rhs and (tau - 1) w <= d <= tau w. The multipliers are the
coefficients, which minimise sum_i w_i rho_tau(y_i - x_i'coef) + rhs'coef. Rows of weight 0 are
padding.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from qrscale.backend.primitives import Array, apply, gram_solver, invert, namespace, pick


def total(values: Array) -> Array:
    return values.sum(-1, keepdims=True)


def largest(values: Array) -> Array:
    return values.max(-1, keepdims=True)


class Programme(NamedTuple):
    """A leading axis of 1 stands for an array that all B members share."""

    columns: Array  # (1 or B, p, m): the design, transposed so that long vectors are contiguous
    y: Array  # (1 or B, m)
    w: Array  # (1 or B, m)
    tau: Array  # (B, 1)
    rhs: Array | None = None  # (B, p): what rows held outside leave to these; None is 0

    @property
    def xp(self) -> Any:
        return namespace(self.tau)

    @property
    def shared(self) -> bool:
        return len(self.columns) == 1

    def fitted(self, coef: Array) -> Array:
        """X coef: (B, p) to (B, m)."""
        return coef @ self.columns[0] if self.shared else (coef[:, None] @ self.columns)[:, 0]

    def column_sums(self, values: Array) -> Array:
        """X' values: (B, m) to (B, p)."""
        return values @ self.columns[0].T if self.shared else apply(self.columns, values)

    def imbalance(self, dual: Array) -> Array:
        """X'd - rhs, which is also the downhill gradient of the loss whose slopes are d."""
        sums = self.column_sums(dual)
        return sums if self.rhs is None else sums - self.rhs

    def at_the_median(self) -> tuple[Programme, Array]:
        """The same programme with its bounds centred on 0, and what to add to its duals."""
        middle = (self.tau - 0.5) * self.w
        return self._replace(tau=self.tau * 0 + 0.5, rhs=-self.imbalance(middle)), middle

    def gram(self, weights: Array) -> Array:
        """X' diag(weights) X for weights (B, m) that are at least 0."""
        _, p, m = self.columns.shape
        if self.shared and len(weights) > p:
            products = self.columns[0, :, None] * self.columns[0]
            return (weights @ products.reshape(p * p, m).T).reshape(-1, p, p)
        scaled = self.columns * self.xp.sqrt(weights)[:, None]
        return scaled @ scaled.mT

    def solver(self, weights: Array) -> Callable[[Array], Array]:
        """Solves `gram(weights)` x = v."""
        return gram_solver(self.gram(weights))

    def ridged(self, weights: Array) -> Callable[[Array], Callable[[Array], Array]]:
        """From a ridge (B, 1) to a `solver` with that on the diagonal."""
        return partial(gram_solver, self.gram(weights))

    def rows(self, index: Array) -> Array:
        """The design's rows (B, j, p) at an index (B, j)."""
        return pick(self.columns.mT, index)

    def row(self, index: Array) -> Array:
        """(B, p) at an index (B, 1)."""
        return self.rows(index)[:, 0]

    def inverse(self, basis: Array, full_rank: Array) -> Array:
        """(B, p, p) of the rows of a basis, or the identity without `full_rank` (B, 1)."""
        identity = self.xp.eye(basis.shape[-1])
        return invert(self.xp.where(full_rank[..., None], self.rows(basis), identity))

    def updated(self, inverse: Array, edge: Array, change: Array, basis: Array) -> Array:
        """The inverse of a new `basis`, which is the old one's less edge change'."""
        return inverse - edge[:, :, None] * change[:, None, :]

    def dual_bounds(self) -> tuple[Array, Array]:
        return (self.tau - 1) * self.w, self.tau * self.w

    def losses(self, resid: Array) -> Array:
        return self.w * self.xp.maximum(self.tau * resid, (self.tau - 1) * resid)

    def typical(self, values: Array) -> Array:
        """The size (B, 1) of most rows' values: a power mean, which outliers hardly move."""
        xp, live = self.xp, self.w > 0
        roots = xp.sqrt(xp.sqrt(abs(values))) * live
        size = (total(roots) / xp.maximum(total(live.astype(roots.dtype)), 1)) ** 4
        return xp.where(size > 0, size, 1)


class Guess(NamedTuple):
    """What a solver hands to the exact finish."""

    coef: Array  # (B, p)
    dual: Array  # (B, m); it is read only for rows on the fitted plane
