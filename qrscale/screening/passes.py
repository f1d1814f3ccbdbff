"""The kernels that touch every row. Each takes one block, and returns sums and perhaps a mask.

A mask is (members, rows). Padding rows are all zeros, so they add nothing to any sum.
"""

from typing import NamedTuple

from qrscale.backend.primitives import Array, namespace

# A residual that shrinks to this share of the centre's may really be 0, or of the other sign.
TOUCHING = 1e-6
HEAP_SIDE = 0.98  # the most that a row on the plane leans to a side


def fitted(coef: Array, X: Array) -> Array:
    """coef X'. NumPy multiplies matrices slowly where they share only one column."""
    return coef * X.mT if X.shape[-1] == 1 else coef @ X.mT


class Block(NamedTuple):
    X: Array  # (c, p)
    y: Array  # (1 or R, c)
    w: Array | None  # (1 or R, c)
    nearness: Array = None  # (c,) 1 / reach
    priority: Array = None  # (c,) a sample at some rate holds the rows whose priority is below it

    def of(self, variant: Array) -> "Block":
        """With one y and w for each member, where they do not share them."""
        y, w = (a if a is None or len(a) == 1 else a[variant] for a in (self.y, self.w))
        return self._replace(y=y, w=w)

    def weighted(self, values: Array) -> Array:
        return values if self.w is None else values * self.w

    def residuals(self, coef: Array) -> Array:
        resid = fitted(-coef, self.X)
        resid += self.y
        return resid

    def offsets(self, coef: Array, width: Array) -> Array:
        """Residuals, scaled to be between -1 and 1 in the zone around each plane."""
        offsets = self.residuals(coef)
        offsets *= self.nearness
        offsets *= 1 / width[:, None]
        return offsets

    def above_and_below(self, resid: Array) -> Array:
        """(members, 2) sums of the weighted residuals' sizes."""
        xp, weighted = namespace(resid), self.weighted(resid)
        return xp.stack([xp.maximum(weighted, 0).sum(-1), -xp.minimum(weighted, 0).sum(-1)], -1)


def objective(tau: Array, above_and_below: Array) -> Array:
    return tau * above_and_below[:, 0] + (1 - tau) * above_and_below[:, 1]


def gram(X: Array) -> Array:
    return X.T @ X


def nearness(X: Array, sketch: Array) -> Array:
    """1 / reach, where a row's reach is (1 + leverage) / 2 and leverage is 1 on average.

    The plane's error at a row grows only as the root of that, but the line keeps some rows of
    each rare category near.
    """
    sketched = fitted(sketch.T, X)
    return 2 / (1 + namespace(X).einsum("...jc,...jc->...c", sketched, sketched))


def importance(nearness: Array, w: Array | None, mean_weight: Array | None) -> Array:
    """How much likelier than average a row is to be sampled."""
    return (1 if mean_weight is None else 0.5 + w * (0.5 / mean_weight)) / nearness


def stands_for(nearness: Array, w: Array, mean_weight: Array | None, rate: Array) -> Array:
    """How many rows each one of a sample at this rate stands for."""
    return 1 / namespace(w).minimum(rate * importance(nearness, w, mean_weight), 1)


def survey(
    X: Array,
    w: Array | None,
    mean_weight: Array | None,
    sketch: Array,
    uniform: Array,
    shift: Array,
) -> tuple[Array, Array]:
    """Each row's nearness and priority."""
    xp, near = namespace(X), nearness(X, sketch)
    uniform = uniform[: len(X)] + shift.astype(xp.float32)
    likelier = importance(near, None if w is None else w[0], mean_weight)
    return near, (uniform - xp.floor(uniform)) / likelier.astype(xp.float32)


def census(block: Block, rate: Array) -> tuple[Array, Array]:
    """For each variant the summed leverage and then the sum of w x, and a sample of the rows."""
    xp = namespace(block.X)
    totals = block.weighted(xp.ones((1, len(block.X)))) @ block.X
    leverage = xp.full((len(totals), 1), (2 / block.nearness - 1).sum())
    return xp.concatenate([leverage, totals], axis=1), block.priority < rate


def smoothed_sums(
    block: Block, variant: Array, coef: Array, width: Array, rate: Array
) -> tuple[Array, Array]:
    """The sum of w x side, and a sample of the rows in the zone."""
    block = block.of(variant)
    sides = block.offsets(coef, width).clip(-1, 1)
    return block.weighted(sides) @ block.X, (abs(sides) < 1) & (block.priority < rate[:, None])


def outer_sums(
    block: Block, variant: Array, coef: Array, width: Array, sides: Array, rare: Array
) -> tuple[Array, Array]:
    """The sum of w x side over the rows outside the band, and all the rows in it.

    The band has the zone, the rows less near than `rare`, and any of the two `sides` that is 0.
    """
    block, xp = block.of(variant), namespace(coef)
    block = block._replace(nearness=block.nearness * (block.nearness >= rare[0]))
    sides = xp.trunc(block.offsets(coef, width).clip(sides[:, :1], sides[:, 1:]))
    return block.weighted(sides) @ block.X, sides == 0


def certificate(block: Block, variant: Array, centre: Array, coef: Array) -> tuple[Array, Array]:
    """The residuals summed above and below, and the rows that left the centre's side."""
    block = block.of(variant)
    before, resid = block.residuals(centre), block.residuals(coef)
    return block.above_and_below(resid), resid / before < TOUCHING


def heap_sums(
    block: Block, variant: Array, coef: Array, zero: Array, slopes: Array, rate: Array
) -> tuple[Array, Array]:
    """The residuals summed above and below, the sum of w x side, and a sample of the heap."""
    block, xp = block.of(variant), namespace(coef)
    resid = block.residuals(coef)
    tied = abs(resid) <= zero[:, None]
    sides = xp.where(tied, (slopes @ block.X.T).clip(-HEAP_SIDE, HEAP_SIDE), xp.sign(resid))
    sums = xp.concatenate([block.above_and_below(resid), block.weighted(sides) @ block.X], axis=1)
    return sums, tied & (block.priority < rate[:, None])
