"""Estimates of H = Σ weight·f·zz', where f is a row's density at its fitted quantile.

Each takes the rows and the half-widths h (k,), and gives (k, p, p), NaN where the data show no
spread to measure.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
lazy from scipy.special import ndtri

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import apply
from qrscale.inference.clusters import Clusters
from qrscale.inference.counts import Window, counted_hessian
from qrscale.inference.density import (
    IQR_PER_SD,
    bandwidth,
    coef_spread,
    edges_of,
    halved_to_fit,
    refits,
)
from qrscale.inference.distances import scales_about, share_between
from qrscale.inference.effective import Effective
from qrscale.inference.gaps import understatement
from qrscale.inference.rows import Part, Rows, order_statistics
from qrscale.inputs.options import ON_HOST
from qrscale.inputs.sizes import lengths, units_of
from qrscale.inputs.sparsity import on_host, side_by_side
from qrscale.models import solve_quantiles

KERNEL_REACH = 37  # in widths; beyond it the Gaussian underflows, which is slow
# So many rows per column on three neighbouring planes at once are a heap within one group.
PINNED_PER_COLUMN = 10
HEAP_SHARE = 0.2  # of the window; a top code that fills two fifths of it halves the errors
FEW_TIES = 50  # in a short sample so many arise by chance, and count only if they fill half of it
SPANNED = 0.999  # of a column of ones: enough for the planes at other quantiles to shift
OUTERMOST = 0.01  # of the tail, that a window leaves beyond it
# Where uneven weights leave few effective rows, the window reaches so many to each side, but no
# further into the tail than this. Without it, lognormal(0, 2) weights are covered 90% in a tail.
REACH_ROWS, WIDEST = 5, 0.75
ERRORS_PER_STEP = 1.9  # of a discrete response, so that a 95% interval reaches the next value


def pooled(rows: Rows, h: np.ndarray) -> np.ndarray:
    """One density for all (weighted) residuals, from the slope of their quantile function."""
    density = np.array([1 / sparsity(rows, t, h[t]) for t in range(len(h))])
    return density[:, None, None] * (rows.meat_root @ rows.meat_root.T)


def sparsity(rows: Rows, t: int, h: float) -> float:
    residuals = rows.whole.scale * rows.residuals(t, rows.whole)
    first = rows.whole.copies[residuals == 0].sum()
    size = max(rows.p + 1, np.ceil(rows.n * h)) + 1
    places = np.arange(first, min(first + size, rows.n))
    if len(places) < 2:
        return np.nan
    # Of rows that lie as far above as below, those above come first, whatever their rounding.
    distances = abs(residuals) + rows.zero[t] * rows.whole.scale * (residuals < 0)
    picked = residuals[order_statistics(distances, rows.whole.copies, places)]
    nearest = np.sort(picked)
    line = np.column_stack([np.ones(len(places)), places - first])
    step = solve_quantiles(line, nearest, None, np.array([0.5]), ON_HOST).coef[0, 1]
    return step * (rows.n - rows.p) if step * len(places) > rows.zero[t] else np.nan


def local(rows: Rows, h: np.ndarray) -> np.ndarray:
    """Hendricks and Koenker: each row's density from the distance of two neighbouring planes."""
    h = halved_to_fit(rows.tau, h)
    return 2 * h[..., None, None] * over_distances(rows, coef_spread(rows, h))


def over_distances(rows: Rows, spread: np.ndarray) -> np.ndarray:
    """Σ weight·zz' / x'spread, over the rows where that is positive."""
    return rows.grams(_over_distance, len(rows.tau), spread, rows.zero)


def _over_distance(part: Part, Z: Array, spread: Array, zero: Array) -> Array:
    distance = part.fitted(spread)
    return 1 / namespace(Z).where(distance <= zero[..., None], np.inf, distance)


class Guarded(NamedTuple):
    hessian: np.ndarray  # (k, p, p)
    heaped: np.ndarray  # (k,) where a wide kernel took over


def guarded(rows: Rows, h: np.ndarray, clusters: Clusters | None = None) -> Guarded:
    """`local`, with each distance between the planes trusted as far as the rows in it allow.

    A small group has one or two rows in the window. Its distance is then shrunk towards the mean
    distance times the group's scale, which the losses of all its rows tell.
    """
    if (rows.constant_share < SPANNED).any():
        return guarded_with_intercept(rows, h, clusters)
    lower, upper = edges = guarded_edges(rows, h)
    h, effective = halved_to_fit(rows.tau, h), Effective(rows, clusters)
    planes = refits(rows, edges)
    spread, share = planes[1] - planes[0], share_between(rows, planes, upper - lower)
    mean = apply(spread, rows.influence.mean)
    tied, many = ties(rows), PINNED_PER_COLUMN * rows.p
    pinned = ties(rows, spread) if (tied > many).any() else tied
    centre = planes.mean(axis=0)
    scales = scales_about(rows, centre, mean / share)
    heaped = is_heap(rows, tied, h) | (pinned > many) | (mean <= rows.zero)
    unit = np.where(heaped, np.nan, mean)[..., None]
    window = Window(centre, spread, unit, scales, share, rows.tail, effective.leverage)
    hessian = counted_hessian(rows, window) / unit[..., None]
    for at, own in rows.each(heaped):
        across_heap = halved_to_fit(rows.tau, np.maximum(h[at], tied[at] / own.n / 2))
        for t in np.flatnonzero(heaped[at]).tolist():
            hessian[at][t] = gaussian_at(own, t, across_heap[t], stretched=False)
    jumping, steps = (tied > rows.p) & (mean > rows.zero), np.zeros(h.shape)
    for at, own in rows.each(jumping):
        for t in np.flatnonzero(jumping[at]).tolist():
            gaps = abs(own.residuals(t, own.at_hand))
            steps[at][t] = gaps.min(where=gaps > 0, initial=np.inf)
    hessian /= understatement(rows, hessian, centre, effective.n, steps)[..., None, None]
    for at, own in rows.each(jumping):
        some = jumping[at]
        hessian[at][some] = reaching_next_value(own, some, hessian[at][some], steps[at][some])
    return Guarded(hessian, heaped)


def guarded_edges(rows: Rows, h: np.ndarray) -> np.ndarray:
    """(2, k) the quantiles of the planes on either side."""
    # At least a row for each column, or the planes coincide.
    reach = np.hypot(halved_to_fit(rows.tau, h), rows.p / rows.n)
    shortage = 1 / Effective(rows).n - 1 / rows.n  # 0 without sampling weights
    reach = np.hypot(reach, np.minimum(REACH_ROWS * shortage, WIDEST * rows.tail))
    return edges_of(rows.tau, reach).clip(OUTERMOST * rows.tau, 1 - OUTERMOST * (1 - rows.tau))


def reaching_next_value(
    rows: Rows, quantiles: np.ndarray, hessian: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """The Hessians, lowered until each fitted value's interval reaches the response's next value.

    A quantile of a discrete response is either right or a whole step off, however many rows.
    """
    tau, root = rows.tau[quantiles], np.linalg.cholesky(rows.grams(_errors, 1, rows.meat_root)[0])
    whitener = np.linalg.inv(root)
    values, vectors = np.linalg.eigh(whitener @ np.nan_to_num(hessian) @ whitener.T)
    values = np.minimum(values, (ERRORS_PER_STEP * np.sqrt(tau * (1 - tau)) / steps)[:, None])
    return root @ (vectors * values[:, None]) @ vectors.mT @ root.T


def _errors(part: Part, Z: Array, meat_root: Array) -> Array:
    return namespace(Z).linalg.norm(meat_root.T @ Z, axis=0, keepdims=True)


def guarded_with_intercept(rows: Rows, h: np.ndarray, clusters: Clusters | None) -> Guarded:
    """The planes at tau ± h need an intercept, even if the one at tau has none."""

    def padded(matrix: np.ndarray, value: float) -> np.ndarray:
        return side_by_side(on_host(matrix), np.full((matrix.shape[0], 1), value))

    sample = rows.estimate.sample
    sample = sample.redesigned(lambda X: padded(X, 1), (*sample.names, "Intercept"))
    wider = Rows(replace(rows.estimate, sample=sample, coef=padded(rows.coef, 0)))
    hessian, heaped = guarded(wider, h, clusters and replace(clusters, rows=wider))
    units = units_of(wider.basis)
    back = np.linalg.solve(wider.basis / units, padded(rows.basis.T, 0).T / units)
    return Guarded(back.T @ hessian @ back, heaped)


def ties(rows: Rows, spread: np.ndarray | None = None) -> np.ndarray:
    """(k,) the rows on each plane, or only those of them where `spread` vanishes too."""
    return rows.sum(_ties, len(rows.tau) + rows.p, rows.coef, spread, rows.zero[..., None])


def _ties(part: Part, coef: Array, spread: Array | None, zero: Array) -> Array:
    tied = abs(part.residuals(coef)) <= zero
    if spread is not None:
        tied &= abs(part.fitted(spread)) <= zero
    return apply(1.0 * tied, part.copies)


def heaped_quantiles(rows: Rows) -> np.ndarray:
    """(k,) where the response has a mass point on the fit, and so no density."""
    return is_heap(rows, ties(rows), halved_to_fit(rows.tau, bandwidth(rows.tau, rows.n)))


def is_heap(rows: Rows, tied: np.ndarray, h: np.ndarray) -> np.ndarray:
    """Whether ties, beyond the p rows that any fit passes through, fill much of the window."""
    return tied - rows.p > np.maximum(HEAP_SHARE * 2 * h * rows.n, np.minimum(h * rows.n, FEW_TIES))


def gaussian(rows: Rows, h: np.ndarray) -> np.ndarray:
    """Powell's kernel estimate, on the weighted residuals."""
    h = halved_to_fit(rows.tau, h)
    return np.array([gaussian_at(rows, t, h[t], stretched=True) for t in range(len(h))])


def gaussian_at(rows: Rows, t: int, h: float | np.ndarray, *, stretched: bool) -> np.ndarray:
    density = gaussian_kernel(rows, t, h, rows.residuals(t, rows.at_hand), stretched=stretched)
    return rows.grams(
        lambda part, Z: density(part, rows.residuals(t, part))[None], 1, on_host=True
    )[0]


def gaussian_kernel(
    rows: Rows, t: int, h: float | np.ndarray, residuals: np.ndarray, *, stretched: bool
) -> Callable[[Part, np.ndarray], np.ndarray]:
    """From rows and their residuals to densities, with the width that suits those at hand."""

    def stretch(part: Part) -> np.ndarray | float:
        return part.scale if stretched else 1.0

    some = rows.at_hand
    residuals = stretch(some) * residuals
    centred = residuals - np.average(residuals, weights=some.copies)
    sd = lengths(np.sqrt(some.copies / (some.copies.sum() - 1)) * centred)
    lower, upper = rows.quantiles(residuals, [0.25, 0.75])
    width = kernel_width(rows, t, h, float(min(sd, (upper - lower) / IQR_PER_SD) or sd))

    def density(part: Part, residuals: np.ndarray) -> np.ndarray:
        distance = np.minimum(abs(stretch(part) * residuals) / width, KERNEL_REACH)
        return stretch(part) * np.exp(-(distance**2) / 2) / (np.sqrt(2 * np.pi) * width)

    return density


def uniform(rows: Rows, h: np.ndarray) -> np.ndarray:
    """Parente and Santos Silva's kernel estimate, on the plain residuals."""
    hessians = []
    for t, half in enumerate(halved_to_fit(rows.tau, h)):
        residuals = rows.residuals(t, rows.whole)
        deviations = abs(residuals - rows.quantiles(residuals, [0.5]))
        width = kernel_width(rows, t, half, rows.quantiles(deviations, [0.5])[0])
        near = np.flatnonzero(abs(residuals) <= width)
        Z = rows.whole.X[near] @ rows.basis
        hessians.append(Z.T * rows.whole.weight[near] @ Z / (2 * width))
    return np.array(hessians)


def kernel_width(rows: Rows, t: int, h: float | np.ndarray, scale: float) -> float:
    return scale * (ndtri(rows.tau[t] + h) - ndtri(rows.tau[t] - h)) if scale > 0 else np.nan
