"""The scores and the Hessian of the coefficients at one quantile, with the effects absorbed.

With few rows in a level, its effect passes through one of them. The scores are then the optimal
duals, and the Hessian is the rate at which the other rows take that row's place. With many, both
are Kato, Galvao and Montes-Rojas's.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import EPS, TINY, weighted_gram
from qrscale.design.sparse import Sparse
from qrscale.inference import hessians
from qrscale.inference.density import edges_of, halved_to_fit
from qrscale.inference.panel import Panel
from qrscale.inference.rows import order_statistics
from qrscale.models import solve_sample

# With these numbers the panels of benchmarks/panel_coverage.py are covered.
PRIOR_ROWS = 3  # a level of so many rows has a scale halfway to the common one
CHANCE = 3.0  # twice the mean square of the log scale's whitened slopes, where it has none
MOST_SPREAD = 1.5  # by which the columns may move the logarithm of a row's scale
TRUSTED_ROWS = 50  # near the plane for each column: a count of so many is as good as the model
LEAST_ROWS = 12  # under the kernel
# Real responses are lumpy, so the window is up to so many times the usual one, and reaches so far
# into the tail. But where a level has hardly a row in it, the density falls off too quickly.
WIDEST, TAIL_SHARE = 4.0, 0.6
# Rows on one side only show the density some way off the plane, at a mean distance of 3/8. This
# takes most of that bias out; all of it would double the noise.
TILT = 4.0
LEAST_DENSITY = 1e-9  # of the mean, so that every level has a weighted mean
LEAST_LEFT = 0.1  # of a row, that its effects are taken to leave
BIAS = 0.35  # times the spread's slope and the sparsity, over the rows of a level
SKEW = 0.3  # beside abs(1 - 2 tau): even a median is biased if the errors are skewed


class Linearised(NamedTuple):
    """The whitened coefficients are off by the inverse of `hessian` times the sum of scores."""

    psi: np.ndarray  # (n,) times Z, and the row's weight, is its score
    Z: np.ndarray  # (n, p)
    hessian: np.ndarray  # (p, p); NaN if the data show no spread
    near: float  # rows that the density rests on
    heaped: bool
    bias: np.ndarray  # (p,) about, in either direction


def linearised(panel: Panel, t: int, h: float, se: str | None) -> Linearised:
    """For the half-width h of a window in tau. `se` is "ker", "nid" or None for the default."""
    rows, residuals = panel.rows, panel.residuals(t)
    part, tau, on_plane = rows.whole, rows.tau[t], residuals == 0
    h, ties = halved_to_fit(tau, h).item(), part.copies @ on_plane
    heaped = bool(hessians.is_heap(rows, ties - panel.columns.width, h))
    psi, scale, spread = _duals(panel, tau, residuals), *_scales(panel, residuals)
    share = min(panel.columns.width / rows.n, 1)  # of the rows, that the effects pass through
    if se is None:
        h = max(h, min(h * min(2 * h / share, WIDEST), TAIL_SHARE * rows.tail[t]))
        density, near = _density(
            panel, residuals / scale, psi - tau + 1, h, max(ties - panel.rank, 0)
        )
        Z = panel.within(part.weight / scale)
        density = _steadied(panel, density / scale, 1 / scale, near)
    else:
        density, near = (_gaussian if se == "ker" else _local)(panel, t, residuals, h), np.inf
        floor = LEAST_DENSITY * np.nanmean(density) + TINY
        Z = panel.within(part.weight * (np.nan_to_num(density) + floor))
    hessian = weighted_gram(Z, part.weight * density)
    sparsity = 1 / (np.average(density, weights=part.weight) + TINY)
    bias = BIAS * (abs(1 - 2 * tau) + SKEW) * share * sparsity * spread
    return Linearised(psi, Z, hessian, near, heaped, bias)


def _duals(panel: Panel, tau: float, residuals: np.ndarray) -> np.ndarray:
    """Over the weights. Rows on the plane share what it takes for all scores to sum to 0."""
    design, weight = Sparse(panel.columns, panel.Z), panel.rows.whole.weight
    psi, (tied,) = tau - 0.5 + np.sign(residuals) / 2, np.nonzero(residuals == 0)
    if len(tied):
        own = design.take(tied).quickest()
        taken_up = own.times(own.solver(weight[tied])(design.quickest().sums(weight * psi)))
        psi[tied] -= np.nan_to_num(taken_up).clip(-0.5, 0.5)
    return psi


def _scales(panel: Panel, residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(n,) the size of each row's error, and (p,) the slopes of its logarithm."""
    part = panel.rows.whole
    if not (off := residuals != 0).any():
        return np.ones(len(off)), np.zeros(panel.rows.p)
    logs, copies = np.log(abs(np.where(off, residuals, 1))), part.copies * off
    mean = np.average(logs, weights=copies)
    sums, counts = panel.by_level(copies * (logs - mean)), panel.by_level(copies)
    slopes = (part.weight * off * (logs - mean - sums / (counts + TINY))) @ panel.Z
    slopes *= 1 - CHANCE * len(slopes) / max(slopes @ slopes, CHANCE * len(slopes))
    within = (panel.Z @ slopes).clip(-MOST_SPREAD, MOST_SPREAD)
    # A row's own residual is left out, or the kernel would stretch it away from the plane.
    level = (sums - off * (logs - mean)) / (counts - off + PRIOR_ROWS)
    return np.exp(mean + level + within), slopes


def _density(
    panel: Panel, residuals: np.ndarray, above: np.ndarray, h: float, ties: float
) -> tuple[np.ndarray, float]:
    """(n,) Epanechnikov's kernel over the rows that the fit does not pass through, and how many.

    A row on the plane whose dual is a share `above` its lower bound passes that much of its score
    to a row from below, and the rest to one from above. `ties` more rows are on it than have to be.
    """
    part, off = panel.rows.whole, residuals != 0
    on = part.copies * ~off
    above = panel.by_level(on * (above - 0.5)) / (panel.by_level(on) + TINY)
    above /= np.maximum(2 * h * panel.by_level(part.copies), 1)  # in a wider window it fades
    counted = np.where(off, 1 - 2 * np.sign(residuals) * above, ties / (on.sum() + TINY))
    wanted = max(2 * h * (part.copies @ panel.left), LEAST_ROWS)
    distances, copies = abs(residuals[off]), part.copies[off]
    if len(distances) < 2:
        return np.full(len(off), np.nan), 0.0
    place = int(min(wanted, copies.sum() - 1))
    if panel.rows.repeated:
        width = distances[order_statistics(distances, copies, np.array(place))]
    else:
        width = np.partition(distances, place)[place]
    distance = np.minimum(abs(residuals) / width, 1)
    kernel = counted * (1 - distance**2) * (1 + TILT * abs(2 * above) * off * (3 / 8 - distance))
    near = (kernel @ part.weight) ** 2 / (kernel**2 @ (part.weight * part.scale) + TINY)
    return 0.75 / width * kernel, near


def _steadied(panel: Panel, density: np.ndarray, model: np.ndarray, near: float) -> np.ndarray:
    """The density over 1 - leverage, drawn to a multiple of `model` where near rows are few."""
    part, left = panel.rows.whole, panel.left
    model = model * ((density @ part.weight) / ((left * model) @ part.weight + TINY))
    leverage = np.vecdot(panel.Z, panel.Z) * panel.rows.n / (near + TINY)
    trust = 1 / (1 + np.minimum(TRUSTED_ROWS * leverage, 1 / EPS) ** 2)
    return model + trust * (density / np.maximum(left, LEAST_LEFT) - model)


def _gaussian(panel: Panel, t: int, residuals: np.ndarray, h: float) -> np.ndarray:
    kernel = hessians.gaussian_kernel(panel.rows, t, h, residuals, stretched=True)
    return kernel(panel.rows.whole, residuals)


def _local(panel: Panel, t: int, _residuals: np.ndarray, h: float) -> np.ndarray:
    estimate = panel.estimate
    options = replace(estimate.options, method="auto")
    solution = solve_sample(estimate.sample, edges_of(estimate.tau[t], h), options)
    spread = np.diff(np.nan_to_num(solution.coef), axis=0)[0]
    effects, slopes = np.split(spread, [panel.dummies.shape[1]])
    distance = panel.dummies @ effects + panel.X @ slopes
    density = 2 * h / np.where(distance > panel.rows.zero[t], distance, np.inf)
    return density if solution.exact.all() else np.nan * density
