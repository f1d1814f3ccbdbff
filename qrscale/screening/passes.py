"""The kernels that touch every row. Each takes one block, and returns sums and perhaps a mask.

A mask is (members, rows). Padding rows are all zeros, so they add nothing to any sum.
"""

from typing import NamedTuple

from qrscale.backend.primitives import Array, namespace

# A residual that shrinks to this share of the centre's may really be 0, or of the other sign.
TOUCHING = 1e-6


class Block(NamedTuple):
    X: Array  # (c, p)
    y: Array  # (1 or R, c)
    w: Array | None  # (1 or R, c)
    nearness: Array  # (c,) 1 / reach
    priority: Array  # (c,) a sample at some rate holds the rows whose priority is below it

    def of(self, variant: Array) -> "Block":
        """With one y and w for each member, where they do not share them."""
        y, w = (a if a is None or len(a) == 1 else a[variant] for a in (self.y, self.w))
        return self._replace(y=y, w=w)

    def weighted(self, values: Array) -> Array:
        return values if self.w is None else values * self.w

    def residuals(self, coef: Array) -> Array:
        resid = -coef @ self.X.T
        resid += self.y
        return resid

    def sides(self, coef: Array, width: Array) -> Array:
        """1 above the zone around each plane, -1 below it, and linear within."""
        sides = self.residuals(coef)
        sides *= self.nearness
        sides *= 1 / width[:, None]
        return sides.clip(-1, 1)


def cross_products(X: Array) -> Array:
    return X.T @ X


def importance(nearness: Array, w: Array | None, mean_weight: Array | None) -> Array:
    """How much likelier than average a row is to be sampled."""
    return (1 if mean_weight is None else 0.5 + w * (0.5 / mean_weight)) / nearness


def survey(
    X: Array,
    w: Array | None,
    mean_weight: Array | None,
    sketch: Array,
    uniform: Array,
    shift: Array,
) -> tuple[Array, Array, Array]:
    """Each row's nearness and priority, and the weighted column sums.

    A row's reach is (1 + leverage) / 2, with leverage 1 on average. The plane's error at the row
    grows only as the root of that, but the line keeps some rows of each rare category near.
    """
    xp, sketched = namespace(X), sketch.T @ X.T
    nearness = 2 / (1 + xp.einsum("jc,jc->c", sketched, sketched))
    uniform = uniform[: len(X)] + shift
    priority = (uniform - xp.floor(uniform)) / importance(
        nearness, None if w is None else w[0], mean_weight
    )
    return nearness, priority.astype(xp.float32), (xp.ones((1, len(X))) if w is None else w) @ X


def smoothed_sums(
    block: Block, variant: Array, coef: Array, width: Array, rate: Array
) -> tuple[Array, Array]:
    """The sum of w x side, and a sample of the rows in the zone."""
    block = block.of(variant)
    sides = block.sides(coef, width)
    return block.weighted(sides) @ block.X, (abs(sides) < 1) & (block.priority < rate[:, None])


def outer_sums(block: Block, variant: Array, coef: Array, width: Array) -> tuple[Array, Array]:
    """The sum of w x side over the rows outside the zone, and all the rows in it."""
    block = block.of(variant)
    sides = namespace(coef).trunc(block.sides(coef, width))
    return block.weighted(sides) @ block.X, sides == 0


def certificate(block: Block, variant: Array, centre: Array, coef: Array) -> tuple[Array, Array]:
    """The weighted residuals summed above and below, and the rows that left the centre's side."""
    block, xp = block.of(variant), namespace(coef)
    before, resid = block.residuals(centre), block.residuals(coef)
    weighted = block.weighted(resid)
    sums = xp.maximum(weighted, 0).sum(-1), -xp.minimum(weighted, 0).sum(-1)
    return xp.stack(sums, axis=-1), resid / before < TOUCHING
