"""Sandwiches of fits that solve Σ w ψ(y − x'b) z = 0, over the rows whose x'b is within limits."""

from typing import NamedTuple

import numpy as np

from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import Covariance
from qrscale.inference.density import bandwidth
from qrscale.inference.hessians import WIDEST, is_heap
from qrscale.inference.rows import Rows
from qrscale.inference.sandwich import SINGULAR
from qrscale.inference.scores import meat_of

WIDER = 1.5  # than a plain fit's bandwidth: the density also measures the instruments' strength
DF_PER_NEAR_ROW = 0.5  # so t allows for a density that is counted from so many rows
LEAST_DF = 4


class Moments(NamedTuple):
    instruments: np.ndarray  # (n, rank) z
    limits: np.ndarray  # (2, n) at which the response is censored


class MomentSandwich(NamedTuple):
    covariance: Covariance
    heaped: np.ndarray  # (k,)
    df: np.ndarray  # (k,) that the density leaves


def densities(
    resid: np.ndarray,
    h: float,
    below: np.ndarray | float = np.inf,
    above: np.ndarray | float = np.inf,
) -> np.ndarray:
    """Of each row at 0, from a share 2 h of the rows, in windows that stop at their limits."""
    distances = abs(resid[(resid != 0) & (-below < resid) & (resid < above)])
    if not len(distances):
        return np.zeros(len(resid))
    width = np.quantile(distances, min(2 * h * len(resid) / len(distances), 1))
    low, high = np.minimum(below, width), np.minimum(above, width)
    return ((-low < resid) & (resid < high)) / (low + high)


def half_widths(tau: np.ndarray, n: float, rule: str = "hall-sheather") -> np.ndarray:
    return np.minimum(WIDER * bandwidth(tau, n, rule), WIDEST * np.minimum(tau, 1 - tau))


def moment_sandwich(
    rows: Rows, moments: Moments, rule: str, clusters: Clusters | None, lags: int | None
) -> MomentSandwich:
    whole, (k, p), (lower, upper) = rows.whole, rows.coef.shape, moments.limits[:, rows.used]
    X, Z = whole.X @ rows.basis, moments.instruments[rows.used] @ rows.basis
    bread, psi = np.full((k, p, p), np.nan), np.zeros((rows.length, k), np.float32)
    tied, near = np.zeros((2, k))
    for t in np.flatnonzero(~np.isnan(rows.coef[:, 0])).tolist():
        fitted, zero = whole.X @ rows.coef[t], rows.zero[t]
        (inside,) = np.nonzero((lower + zero < fitted) & (fitted < upper - zero))
        resid, copies = rows.residuals(t, whole)[inside], whole.copies[inside]
        psi[inside, t] = rows.tau[t] - 0.5 + np.sign(resid) / 2
        room = fitted[inside] - lower[inside] - zero, upper[inside] - fitted[inside] - zero
        density = densities(resid, half_widths(rows.tau[t], copies.sum(), rule).item(), *room)
        tied[t], near[t] = copies @ (resid == 0), copies @ (density > 0)
        if tied[t] <= p:  # the plane was drawn through those rows
            density[resid == 0] = 0
        own = inside[density > 0]
        hessian = Z[own].T * (whole.weight[own] * density[density > 0]) @ X[own]
        if np.linalg.matrix_rank(hessian, rtol=SINGULAR) == p:
            bread[t] = np.linalg.inv(hessian)

    def scores(some: slice) -> np.ndarray:
        return (psi[some, :, None] * Z[some, None]).reshape(-1, k * p)

    root, replicates = meat_of(rows, scores, k * p, clusters, lags)
    factor = rows.basis @ bread @ root.reshape(k, p, -1)
    heaped = is_heap(rows, tied, half_widths(rows.tau, rows.n, rule))
    df = np.maximum(DF_PER_NEAR_ROW * near, LEAST_DF)
    return MomentSandwich(Covariance(factor, np.ones((k, k)), replicates), heaped, df)
