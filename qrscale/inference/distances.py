"""The width at each row of the default's window, between two planes around tau."""

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.loops import only_if
from qrscale.backend.primitives import TINY, apply
from qrscale.inference.rows import Part, Rows

# With these numbers the designs of benchmarks/coverage.py are covered.
EVEN_WINDOW = 0.01  # a window with under so many columns for each row holds the share it should
LOSS_CAP = 20  # in tau (1 - tau) sparsities: an outlier must not set its group's scale
PRIOR_ROWS = 10  # a distance measured across so many rows counts as much as its prediction
LEAST_SCALE = 0.3  # beside the mean: a regression of the losses can pass through 0
MOST_PULL = 0.1  # of a group on its centre; allowing for more adds width and no coverage
SCALE_ERRORS = 1.3  # a scale below the common one is raised towards it by so many of its errors
# A plane through a group's outermost row varies by this much more than the last gap suggests.
# That fades quickly as the group grows, and towards the median.
EDGE_EXCESS, EDGE_POWER = 0.4, 6
NO_EDGE = 1e-3  # leverage over the tail, below which that excess is lost in rounding


def share_between(rows: Rows, planes: np.ndarray, width: np.ndarray) -> np.ndarray:
    """(k,) the share of the rows between two planes, where one on a plane counts half.

    Groups give up their rows one by one, so it can differ from the `width` asked for by p / n.
    """
    slack = rows.p / rows.n
    if not (uneven := slack >= EVEN_WINDOW * width).any():
        return width
    some, share = uneven.reshape(-1, len(rows.tau)).any(axis=0), width.copy()
    arrays = *planes[..., some, :], rows.zero[..., some]
    share[..., some] = rows.sum(_between, some.sum() + rows.p, *arrays) / rows.n
    limits = np.maximum(width - slack, 1 / rows.n), width + slack
    return np.where(uneven, share.clip(*limits), width)


def _between(part: Part, lower: Array, upper: Array, zero: Array) -> Array:
    return apply(part.sides(lower, zero) - part.sides(upper, zero), part.weight) / 2


def scales_about(rows: Rows, centre: np.ndarray, sparsity: np.ndarray) -> np.ndarray:
    """(k, p) a regression on z of the rows' capped losses, divided by their mean.

    The centre is that of the window, since the fit itself is one of many where n·tau is whole.
    """
    cap = LOSS_CAP * rows.tau * (1 - rows.tau) * sparsity
    arrays = centre, rows.tau[:, None], cap[..., None], rows.basis
    scales = rows.sum(_capped_losses, 3 * len(rows.tau) + rows.p, *arrays)
    mean = apply(scales, rows.influence.constant) / rows.n
    return scales / np.where(mean > 0, mean, np.nan)[..., None]


def _capped_losses(part: Part, centre: Array, tau: Array, cap: Array, basis: Array) -> Array:
    xp, residuals = namespace(part.y), part.residuals(centre)
    loss = tau * residuals
    loss = xp.minimum(xp.maximum(loss, loss - residuals), cap)
    loss *= part.weight[..., None, :]
    return loss @ (part.X @ basis)  # in the other order, tiny units would underflow


def trusted_distances(
    distance: Array, scale: Array, leverage: Array, share: Array, tail: Array
) -> Array:
    """(k, rows) the distances between the planes, in mean distances, shrunk where rows are few.

    A row is as well known as a group of 1 / leverage rows, of which `share` are in the window.
    """
    xp, share, tail = namespace(distance), share[..., None], tail[:, None]
    error = xp.sqrt(leverage)  # of a scale, beside its size
    scale = xp.maximum(scale, LEAST_SCALE)
    narrow = xp.minimum(scale * (1 / xp.maximum(1 - SCALE_ERRORS * error, TINY)), 1)
    # A group draws the centre to itself, so its losses understate how much wider it is.
    scale -= 1
    scale *= 1 / (1 - xp.minimum(leverage, MOST_PULL))
    scale = xp.maximum(scale + 1, narrow)
    doubt = leverage * (PRIOR_ROWS / share)
    distance = scale + (xp.maximum(distance, 0) - scale) / (1 + doubt)
    # No distance is under its own error, or one row on which the planes meet would outweigh all.
    narrow *= xp.minimum(error * share**-0.5, 1)
    distance = xp.maximum(distance, narrow)

    def widened() -> Array:
        edge = xp.minimum(leverage**EDGE_POWER * tail**-EDGE_POWER, 1)  # powers of short vectors
        return distance * (1 + EDGE_EXCESS * (1 - 2 * tail) * edge)

    return only_if(xp, leverage.max(initial=0) > NO_EDGE * tail.min(), widened, distance)
