"""The rank of a design, and a change of basis that makes its columns orthonormal.

A whitener T gives X T uncorrelated columns of mean square 1, so that no later tolerance depends
on the units of X. Weights play no part, except that rows of weight 0 do not count.
"""

from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import EPS, Array, inverse_factor, namespace, powers_of_two
from qrscale.design.constraints import Inequalities
from qrscale.inputs.values import NonFiniteDesign

# X'X squares the condition number. Up to this much inflation it still whitens to six digits.
GRAM_INFLATION_LIMIT = 1e4
# A column is collinear if the earlier ones leave only this many roundings of it.
COLLINEAR_ROUNDINGS = 64
QR_BLOCK_ROWS = 2**13
CLOSE_GAIN = 1e6  # by which `whiten_closely` lessens the rounding
MAGNITUDE_LIMIT = 1e100  # beyond it, or under its inverse, a Gram matrix may overflow or underflow


class Whitening(NamedTuple):
    kept: np.ndarray  # (p,) false for a column that earlier ones determine
    whitener: np.ndarray  # (p, rank), with zeros in the rows of the other columns


def require_usable(X: np.ndarray) -> None:
    if not np.isfinite([X.max(initial=0), X.min(initial=0)]).all():
        raise NonFiniteDesign("X holds NaN or infinity")


def whiten_gram(gram: Array) -> tuple[Array, Array]:
    """Whiteners (B, p, p) from mean cross-products, and whether each can be trusted."""
    xp, p = namespace(gram), gram.shape[-1]
    squares = gram.diagonal(axis1=1, axis2=2)
    usable = ((squares > MAGNITUDE_LIMIT**-2) & (squares < MAGNITUDE_LIMIT**2)).all(-1)
    scale = xp.where(usable[:, None], squares, 1)[..., None] ** -0.5
    correlation = xp.where(usable[:, None, None], gram * scale * scale.mT, 0)
    factor = inverse_factor(correlation + 1e-12 * p * xp.eye(p))
    return scale * factor, usable & (abs(factor).max((1, 2)) < GRAM_INFLATION_LIMIT)


def whiten_stack(X: Array, w: Array) -> tuple[Array, Array]:
    """`whiten_gram` for designs (1 or B, m, p) with weights (1 or B, m)."""
    live = w > 0
    counted = X * live[..., None]
    return whiten_gram(counted.mT @ counted / (live.sum(-1)[:, None, None] + EPS))


def whiten_closely(whitener: Array, columns: Array) -> Array:
    """whitener' columns, with about six more digits left where its terms cancel.

    Leading parts of few bits multiply and add up without rounding, and the rest is small.
    """
    xp, bits = namespace(columns), (52 - columns.shape[1].bit_length()) // 2

    def unit(values: Array, axis: int) -> Array:
        return xp.ldexp(1.0, xp.frexp(abs(values).max(axis, keepdims=True))[1])

    def leading(values: Array) -> Array:
        step = unit(values, 1) * 2.0**-bits
        return xp.round(values / step) * step

    sizes = unit(columns, 2)
    whitener, columns = whitener * sizes, columns / sizes
    left, right = leading(whitener), leading(columns)
    return left.mT @ right + (left.mT @ (columns - right) + (whitener - left).mT @ columns)


def triangle(X: np.ndarray) -> np.ndarray:
    """The R of X = QR."""
    require_usable(X)
    starts = range(0, len(X), QR_BLOCK_ROWS)
    blocks = [np.linalg.qr(X[at : at + QR_BLOCK_ROWS], "r") for at in starts]
    return np.linalg.qr(np.concatenate(blocks), "r") if len(blocks) > 1 else blocks[0]


def whiten(
    X: np.ndarray, n: int | None = None, constraints: Inequalities | None = None
) -> Whitening:
    """For X itself, or for any n rows with the same cross-products."""
    n = n or len(X)
    whitener, trusted = whiten_gram((X.T @ X / n)[None])
    if trusted[0]:
        return Whitening(np.ones(X.shape[1], bool), whitener[0])
    return whiten_triangle(triangle(X), n, constraints=constraints)


def whiten_by_qr(X: np.ndarray, constraints: Inequalities | None = None) -> Whitening:
    """The slower way, for designs that are collinear or nearly so."""
    return whiten_triangle(triangle(X), len(X), constraints=constraints)


def whiten_triangle(
    upper: np.ndarray,
    n: int,
    sizes: np.ndarray | None = None,
    constraints: Inequalities | None = None,
) -> Whitening:
    """`sizes` are the columns' lengths, if they were longer before others were taken out."""
    most = n
    if constraints:
        upper, most = constraints.beneath(upper), n + constraints.bound.size
    p, units = upper.shape[1], powers_of_two(upper)
    upper = upper / units
    sizes = np.linalg.norm(upper, axis=0) if sizes is None else sizes / units
    kept, rank = np.zeros(p, bool), 0
    whitener, directions = np.zeros((p, min(most, p))), np.zeros((len(upper), min(most, p)))
    for column in range(p):
        rest, recipe = upper[:, column], np.eye(1, p, column)[0]
        for _ in range(2):  # Gram-Schmidt is exact to rounding only when done twice
            overlap = rest @ directions[:, :rank]
            rest = rest - directions[:, :rank] @ overlap
            recipe = recipe - whitener[:, :rank] @ overlap
        left = np.linalg.norm(rest)
        if rank < most and left > COLLINEAR_ROUNDINGS * EPS * (abs(recipe) @ sizes):
            directions[:, rank], whitener[:, rank] = rest / left, recipe / left
            kept[column], rank = True, rank + 1
    return Whitening(kept, whitener[:, :rank] * np.sqrt(n) / units[:, None])
