"""The default's Hessian, from the window's width at each row and the rows that fall in it.

Only if the quantiles are linear is each row equally likely to fall in the window, as Hendricks and
Koenker assume. Powell's count of those that do is right for any model, but noisy. So it is used
where rows are many, and elsewhere once the rows near the plane are spread too unevenly for chance.
"""

from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import TINY
from qrscale.inference.distances import PRIOR_ROWS, trusted_distances
from qrscale.inference.effective import Leverage
from qrscale.inference.misfit import TRUSTED_ROWS
from qrscale.inference.rows import Part, Rows

REACH = (5 / 12) ** 0.5  # of Epanechnikov's kernel with the variance of a window of width 1
PEAK = 0.75 / REACH
WIDE = 3  # windows: one alone has too few rows for each column to show a misfit
MEAN_HEIGHT = 0.8  # of the kernel over the rows under it, beside its peak
MOST_UNDER = 0.5  # a kernel that covers more of the rows varies as much as at this mean height
# The unevenness starts to count at the first of these multiples of what chance gives, and counts
# fully at the second. Linear models pass them only with few columns, where counting costs little.
CHANCE, PLAIN = 1.3, 1.8
# A group draws the planes to its own rows, which inflates its count. Its rows count for less as the
# window holds fewer of them, but for at least this much, or small groups would have no density.
PULL, LEAST_WORTH = 1.25, 0.45
UNCOUNTED = 0.02  # of the linear model's density, kept for a group with no row near the plane
TINY_GROUP = 5  # so few rows keep all of it: their count tells nothing


class Window(NamedTuple):
    """The rows between two planes around each quantile."""

    centre: Array  # (k, p)
    spread: Array  # (k, p) from one plane to the other
    unit: Array  # (k, 1) the mean distance between them
    scales: Array  # (k, p) on z, of the rows' losses
    share: Array  # (k,) of the rows
    tail: Array  # (k,)
    leverage: Leverage


def counted_hessian(rows: Rows, window: Window) -> np.ndarray:
    """(k, p, p) in the window's unit.

    One pass sums the usual Hessian, the one counted by a wide kernel, and what `unevenness` needs.
    """
    k = len(rows.tau)
    leverages = 1 if window.leverage.correlation is None else k
    grams = rows.grams(_densities, 3 * k + leverages, window, traced=leverages)
    usual, counted, near, whole, noise = np.split(grams, np.cumsum([k, k, k, leverages]), -3)
    belief = np.clip((unevenness(rows, near, whole, noise) - CHANCE) / (PLAIN - CHANCE), 0, 1)
    for at in map(tuple, np.argwhere(belief > 0)):
        usual[at] = lowered(usual[at], counted[at], belief[at])
    return usual


def _densities(part: Part, Z: Array, window: Window) -> Array:
    """The weights of those five sums, one after another."""
    xp, leverage, share = namespace(Z), window.leverage.at(Z), window.share[..., None]
    distance, scale = part.fitted(window.spread / window.unit), window.scales @ Z
    inverse = 1 / trusted_distances(distance, scale, leverage, window.share, window.tail)
    squares, sparse = part.residuals(window.centre), leverage**2 * share**-2
    squares /= window.unit
    squares *= inverse
    squares *= squares
    usual = xp.maximum(PEAK - squares * (PEAK / REACH**2), 0)
    usual -= share
    usual /= 1 + PRIOR_ROWS**2 * sparse
    usual += share
    usual *= inverse
    near = xp.maximum(1 - squares * (WIDE * REACH) ** -2, 0)
    counted = xp.maximum(PEAK / WIDE / (1 + PULL * sparse), PEAK / WIDE * LEAST_WORTH)
    counted *= near
    counted += share * xp.minimum(UNCOUNTED + xp.square((TINY_GROUP * leverage) ** 2), 1)
    counted *= inverse
    whole = 1 / (1 + (TRUSTED_ROWS * leverage) ** 2)
    near *= whole
    return xp.concatenate([usual, counted, near, whole, whole**2 * leverage], axis=-2)


def unevenness(rows: Rows, near: np.ndarray, whole: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """(k,) the squared difference between the Gram matrices of near and all rows, over chance's."""
    mean = rows.at_constant(near) / (rows.at_constant(whole) + TINY)
    variance = mean * (MEAN_HEIGHT - np.minimum(mean, MOST_UNDER))
    excess = ((near - mean[..., None, None] * whole) ** 2).sum(axis=(-2, -1))
    return excess / (variance * np.linalg.trace(noise) + TINY)


def lowered(hessian: np.ndarray, counted: np.ndarray, belief: float) -> np.ndarray:
    """`hessian`, moved towards `counted` in the directions where that is smaller.

    Where it is larger, the planes have been drawn to a few rows, and following it loses coverage.
    """
    values, vectors = np.linalg.eigh(hessian)
    if values[0] <= 0:
        return hessian
    root, whitener = vectors * values**0.5, vectors * values**-0.5
    ratios, axes = np.linalg.eigh(whitener.T @ counted @ whitener)
    root = root @ axes
    return root * ratios.clip(0, 1) ** belief @ root.T
