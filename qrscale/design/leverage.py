"""How far the plane may be off at each row, and how likely the row is to be sampled."""

from functools import cache
from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import Array, column_squares, inner, namespace
from qrscale.design.block import Block

SKETCH_COLUMNS = 8  # random directions: enough to tell a rare row from the rest
RARE_ROWS = 24  # of a category so small, every row is in the band
RARE_LEVERAGE = 20  # but on a short table, only those that stand out from the rest
MOST_RARITY = 100.0  # so that a nearness stays within float32


class Sketch(NamedTuple):
    """The reach that follows from a row's leverage, which is 1 on average."""

    leverage: Array  # (q, p): its product with a row has about that squared length
    rare: Array  # (a number) the leverage from which a row is near wherever the plane is

    @classmethod
    def of(cls, whitener: Array, n: int) -> Sketch:
        rank = whitener.shape[1]
        return cls(_directions(rank) @ whitener.T, max(n / (RARE_ROWS * rank), RARE_LEVERAGE))

    def nearness(self, block: Block) -> Array:
        """(1, 1, m) 1 / reach.

        The plane's error grows only as the root of the leverage, but a reach that grows as the
        leverage itself keeps some rows of each rare category near.
        """
        xp = namespace(self.leverage)
        products = inner(block.X, self.leverage)
        products *= products
        leverage = products @ np.ones(len(self.leverage))
        rarity = xp.minimum(leverage / self.rare, MOST_RARITY) ** 2
        near = 2 / ((1 + leverage) * (1 + rarity * rarity))
        return xp.maximum(near, 1e-30).astype(xp.float32)[None, None]


class Errors(NamedTuple):
    """The reach that is each plane's standard error, in units of about its least."""

    root: Array  # (G, rank, p): its product with a row has that length
    sketch: Sketch | None = None  # to keep rare rows near in a band that is narrower than the error

    def nearness(self, block: Block) -> Array:
        """(G, 1, m) 1 / reach."""
        xp, variance = namespace(self.root), column_squares(block.fitted(self.root))[:, None]
        rarity = 1 if self.sketch is None else self.sketch.nearness(block)
        return xp.sqrt(rarity / variance.astype(xp.float32).clip(1, 1e30))


type Reach = Sketch | Errors


@cache
def _directions(rank: int) -> np.ndarray:
    """Fixed, so that the same input takes the same path."""
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(rank, SKETCH_COLUMNS)))[0]
    return directions.T / np.sqrt(directions.shape[1])
