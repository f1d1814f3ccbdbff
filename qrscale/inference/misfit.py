"""The variance of the scores where the quantiles are not linear in the columns.

Some parts of the design then have more than their share of the tail, where scores are large.
"""

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import TINY, column_squares
from qrscale.inference.duals import duals, leanings
from qrscale.inference.rows import Part, Rows

TRUSTED_ROWS = 30  # a smaller group draws the fit to itself, so its signs tell nothing of a misfit
CHANCE = 3  # times its mean, which the squared excess of a linear model seldom passes


def misfit(rows: Rows, variance: np.ndarray) -> np.ndarray:
    """(k, p, p) factors of the meat's root, for scores that vary more than `variance` (k,) says.

    The excess of the squared scores is shrunk by what chance gives, after James and Stein.
    """
    tau = rows.tau
    if (tau == 0.5).all():  # where a score has the same square on both sides
        return np.eye(rows.p)
    below, above = (1 - tau) ** 2 / variance - 1, tau**2 / variance - 1
    basis = rows.basis @ np.linalg.inv(rows.meat_root).mT
    planes = rows.coef, rows.zero, duals(rows) @ rows.basis.mT
    grams = rows.grams(_shares, len(tau) + 1, *planes, traced=1, basis=basis)
    lower, whole, noise = np.split(grams, [-2, -1], axis=-3)
    excess = (below - above)[..., None, None] * lower + above[..., None, None] * whole
    values, vectors = np.linalg.eigh(excess)
    chance = CHANCE * np.linalg.trace(noise) * (tau * below**2 + (1 - tau) * above**2)
    kept = 1 - chance / np.maximum(np.vecdot(values, values), chance + TINY)
    gains = np.sqrt(1 + kept[..., None] * np.maximum(values, 0))
    return vectors * gains[..., None, :] @ vectors.mT


def _shares(part: Part, Z: Array, coef: Array, zero: Array, tilt: Array) -> Array:
    """Weights for the meat below each fit, for all of it, and for the rows' squared shares."""
    scale = part.scale[..., None, :]
    leverage = column_squares(Z)[..., None, :] * scale**2
    trust = 1 / (1 + (TRUSTED_ROWS * leverage) ** 2)
    lower = (1 - leanings(part, coef, zero, tilt)) * (trust * scale / 2)
    return namespace(Z).concatenate([lower, trust * scale, trust**2 * leverage * scale], axis=-2)
