"""Sandwich covariances H⁻¹ J H⁻¹, for independent rows, clusters and series."""

from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import apply
from qrscale.inference import hessians
from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import Covariance, bridge
from qrscale.inference.density import bandwidth, halved_to_fit
from qrscale.inference.duals import duals, leanings
from qrscale.inference.misfit import misfit
from qrscale.inference.rows import Part, Rows
from qrscale.inference.scores import meat_of

SINGULAR = 1e-12  # least eigenvalue over the greatest; in whitened columns that is rounding
# A density from m rows gives a variance m / (1 + kurtosis / 3) degrees of freedom, where that is
# the kurtosis of the rows' influence on the coefficient. With these, bands cover as they should
# in benchmarks/coverage.py.
KURTOSIS_SHARE = 1 / 3
LEAST_DF = 10  # with fewer, t would make a band in a thin tail uselessly wide


class Sandwich(NamedTuple):
    covariance: Covariance
    heaped: np.ndarray  # (k,) the response has no density at this quantile


def sandwich(
    rows: Rows, se: str | None, rule: str, clusters: Clusters | None, lags: int | None = None
) -> Sandwich:
    """`se` is "iid", "nid", "ker" or None for the default."""
    if clusters is None and lags is None and (se, rule) in rows.sandwiches:
        return rows.sandwiches[se, rule]
    h = bandwidth(rows.tau, rows.n, rule)
    if se is None:
        hessian, heaped = hessians.guarded(rows, h, clusters)
    else:
        kernel = hessians.gaussian if clusters is None else hessians.uniform
        hessian = {"iid": hessians.pooled, "nid": hessians.local, "ker": kernel}[se](rows, h)
        heaped = hessians.heaped_quantiles(rows)
    if lags is not None:
        (meat, count), coupling = serial_meat(rows, lags), np.ones((len(h), len(h)))
    elif clusters is None:
        count, meat = None, rows.meat_root[..., None, :, :]
        coupling = weighted_bridge(rows) if se is None and rows.sampled else bridge(rows.tau)
        if se is None:
            meat = meat @ misfit(rows, np.linalg.diagonal(coupling))
    else:
        on_plane = None if se == "ker" else clusters.on_plane  # Stata's qreg2 has no dual
        count, meat = len(clusters), clusters.scores(on_plane, corrected=se is None)
        if se is None:
            meat = np.concatenate([meat, clusters.hidden()], axis=2)
        coupling = np.ones((len(h), len(h)))
    window = (2 * rows.n * halved_to_fit(rows.tau, h))[..., None]
    kurtosis = rows.influence.kurtosis[..., None, :]
    density_df = np.maximum(window / (1 + KURTOSIS_SHARE * kurtosis), LEAST_DF)
    factor = rows.basis[..., None, :, :] @ inverse(hessian) @ meat
    return Sandwich(Covariance(factor, coupling, count, density_df), heaped)


def serial_meat(rows: Rows, lags: int) -> tuple[np.ndarray, int | None]:
    """(k, p, m), and how many independent blocks it is worth."""
    tilt = duals(rows) @ rows.basis.T

    def scores(some: slice) -> np.ndarray:
        part = rows.whole.take(some)
        psi = rows.tau[:, None] - 0.5 + leanings(part, rows.coef, rows.zero, tilt) / 2
        return (psi[:, None] * part.whitened(rows.basis)).reshape(rows.coef.size, -1).T

    root, replicates = meat_of(rows, scores, rows.coef.size, None, lags)
    return root.reshape(*rows.coef.shape, -1), replicates


def inverse(hessian: np.ndarray) -> np.ndarray:
    """The inverses of (k, p, p) matrices; NaN for one that is missing or singular."""
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian))
    values[values[..., 0] <= SINGULAR * values[..., -1]] = np.nan
    return vectors / values[..., None, :] @ vectors.mT


def weighted_bridge(rows: Rows) -> np.ndarray:
    """`bridge` for sampling weights that may be heavier on one side of the fit than the other."""
    below, on, all_ = rows.sum(_weights_by_side, len(rows.tau) + rows.p, rows.coef, rows.zero)
    # Rows on the plane count as below it just so far that a share tau of the weight is below.
    fraction = np.clip((rows.tau * rows.n - below[0]) / np.where(on[0] > 0, on[0], 1), 0, 1)
    share = (below[1] + fraction * on[1]) / all_[1]
    off = (rows.tau - share)[..., None]
    return bridge(share) + off * off.mT


def _weights_by_side(part: Part, coef: Array, zero: Array) -> Array:
    """(3, 2, k) below each plane, on it and in all: the weights, and their squares."""
    xp, sides = namespace(part.y), part.sides(coef, zero)
    powers = xp.stack([part.weight, part.weight**2])
    return xp.stack([apply(1.0 * side, powers) for side in (sides < 0, sides == 0, sides < 2)])
