"""A check of the default's density against the order statistics of the residuals.

A mode or a heap beside the quantile falls in the window, and overstates the density at the
quantile. Woodruff's interval, between the ranks that the quantile could have, needs no density.
"""

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import segment_sums
from qrscale.inference.rows import Part, Rows

RANK_ERRORS = 1.96  # of a 95% interval
BINS_PER_REACH = 32  # a reach is then good to 3%
REACHES = 16  # the most that an error is multiplied by
# Woodruff's reach starts to count when it exceeds the density's by the first of these numbers of
# its own standard errors, and counts fully at the second. Smooth laws seldom pass the first.
CHANCE, PLAIN = 1.5, 2
# Repeated rows make real residuals lumpy, which the fit smooths over. So however many rows a reach
# spans, it counts as known no better than from so many: an excess of a quarter is no gap.
MOST_ROWS = 36
SHARE_ROUNDING = 1e-11  # so that a sum that meets a level exactly does so for y and -y alike


def understatement(
    rows: Rows, hessian: np.ndarray, centre: np.ndarray, n: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """(k,) the factor, at least 1, by which errors from `hessian` fall short for n effective rows.

    The `steps` to a discrete response's next value are no gaps: they are allowed for elsewhere.
    """
    ranks = RANK_ERRORS * np.sqrt(rows.tau * (1 - rows.tau) / n)
    density = rows.at_constant(hessian) / rows.n
    reach = ranks / np.where(density > 0, density, np.nan)
    ratio = np.fmax(farther_side(rows, centre, reach, ranks) - steps / reach, 1)
    # A distance across m rows varies by 1 / √m of itself.
    surprise = np.log(ratio) * np.sqrt(np.minimum(ranks * n, MOST_ROWS))
    return ratio ** np.clip((surprise - CHANCE) / (PLAIN - CHANCE), 0, 1)


def farther_side(
    rows: Rows, centre: np.ndarray, reach: np.ndarray, ranks: np.ndarray
) -> np.ndarray:
    """(k,) the longer distance, in reaches, from the residuals' quantile to those at tau ± ranks.

    They are taken from the window's centre, since the fit can tilt across a gap and so blur it.
    """
    scale = np.nan_to_num(BINS_PER_REACH / reach)[..., None]
    centre = np.where(np.isnan(centre), rows.coef, centre)
    counts = rows.sum(_histogram, 2 * len(rows.tau) + rows.p, centre, scale).cumsum(axis=-1)
    shares = counts / counts[..., -1:]

    def quantile(level: np.ndarray) -> np.ndarray:
        edges = level[..., None, None] + [[-SHARE_ROUNDING], [SHARE_ROUNDING]]
        return (shares[..., None, :] < edges).sum(axis=-1).mean(axis=-1)

    ranks = np.minimum(ranks, rows.tail / 2)  # the outermost rows are far apart under any law
    lower, middle, upper = (quantile(rows.tau + side * ranks) for side in (-1, 0, 1))
    return np.maximum(middle - lower, upper - middle) / BINS_PER_REACH


def _histogram(part: Part, centre: Array, scale: Array) -> Array:
    """(k, bins) the weight at each scaled residual."""
    xp, last, bins = namespace(part.y), BINS_PER_REACH * REACHES, part.residuals(centre)
    bins *= scale
    bins = xp.rint(bins.clip(-last, last)).astype(int)
    bins += (last + (2 * last + 1) * xp.arange(scale.size)).reshape(scale.shape)
    weights = xp.broadcast_to(part.weight[..., None, :], bins.shape).ravel()
    counts = segment_sums(weights, bins.ravel(), (2 * last + 1) * scale.size)
    return counts.reshape(*scale.shape[:-1], -1)
