"""Rows that are held to their sides: what they leave to the others, and whether they strayed."""

from typing import NamedTuple

from qrscale.backend.blocks import long_sums
from qrscale.backend.primitives import EPS, Array, namespace
from qrscale.design.block import Block, Sums
from qrscale.design.constraints import Inequalities
from qrscale.design.whitening import CLOSE_GAIN, whiten_closely
from qrscale.simplex.finish import TIE_ROUNDINGS
from qrscale.simplex.pivot import DUAL_ROUNDINGS

# A long sum of like terms is rounded this many times as much as the simplex allows for its own.
LONG_SUM = 8
UNSEEN_SLOPE = 3e-7  # of a row's weight: so few edges are this flat that none will be missed
LEAST_WIDTH = 64  # roundings of a fitted value, for each column


class Coordinates(NamedTuple):
    whitener: Array  # (p, rank)
    sizes: Array  # (p,) the mean of abs(x)
    mean_weight: Array
    metric: Array  # (rank, rank) about the whitened mean of x x' / reach
    constraints: Inequalities | None = None

    def sums(self, block: Block, values: Sums, closely: bool) -> Sums:
        """X' times each of the values, whitened."""
        X = block.X.reshape(-1, *block.X.shape[-2:])
        if closely:
            X = whiten_closely(self.whitener[None], X.mT).mT
        sums = long_sums([part.reshape(len(X), -1, X.shape[1]) for part in values], X)
        sums = [found.reshape(*values[0].shape[:-1], -1) for found in sums]
        return tuple(sums if closely else (found @ self.whitener for found in sums))

    def blur(self, closely: bool) -> Array:
        """The rounding of those sums, over that of a short one of the same values."""
        inflation = ((self.sizes @ abs(self.whitener)) ** 2).mean() ** 0.5
        return LONG_SUM * (1 + inflation / (CLOSE_GAIN if closely else 1))

    def hides_slopes(self, terms: Array) -> Array:
        """Whether an edge that is flat within the rounding of a sum so large may not be flat."""
        return DUAL_ROUNDINGS * EPS * terms > UNSEEN_SLOPE * self.mean_weight

    def least_width(self, coef: Array) -> Array:
        """(G, s, 1) of a zone outside which rounding cannot change a row's side."""
        return LEAST_WIDTH * len(self.sizes) * EPS * (abs(coef) @ self.sizes)[..., None] + 1e-200


def settled_residuals(block: Block, coef: Array, sizes: Array) -> Array:
    """Exactly 0 on the plane, where dither has left rows of a mass point outside the band."""
    resid, xp = block.residuals(coef), namespace(coef)
    if block.dither is None:
        return resid
    return xp.where(abs(resid) <= TIE_ROUNDINGS * roundings(block, coef, sizes), 0, resid)


def roundings(block: Block, coef: Array, sizes: Array) -> Array:
    """Of each residual: a row's own terms round it, and those of the others tilt the plane."""
    terms = block._replace(X=abs(block.X)).fitted(abs(coef))
    return EPS * (terms + abs(block.y) + (abs(coef) @ sizes)[..., None])
