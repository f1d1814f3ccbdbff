"""Sandwich covariances H⁻¹ J H⁻¹, for independent rows and for clusters."""

from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import TINY
from qrscale.inference import hessians
from qrscale.inference.covariance import Covariance, bridge
from qrscale.inference.density import bandwidth, halved_to_fit
from qrscale.inference.rows import Part, Rows, chunks

SINGULAR = 1e-12  # least eigenvalue over the greatest; in whitened columns that is rounding
# Heteroskedasticity seldom multiplies an error by more; a gap between a few rows often does.
ERRATIC = 6
# A density from m rows gives a variance m / (1 + kurtosis / 3) degrees of freedom, where that is
# the kurtosis of the rows' influence on the coefficient. With these, bands cover as they should
# in benchmarks/coverage.py.
KURTOSIS_SHARE = 1 / 3
KURTOSIS_ROWS = 4096  # enough to estimate it from
LEAST_DF = 10  # with fewer, t would make a band in a thin tail uselessly wide
# Beyond so many, cluster sums are replaced by their root, so that memory does not grow with them.
SUMS_PER_COLUMN = 4


class Sandwich(NamedTuple):
    covariance: Covariance
    heaped: np.ndarray  # (k,) the response has no density at this quantile
    erratic: np.ndarray  # (k, p) far above the error that a common density would give


def sandwich(rows: Rows, se: str | None, rule: str, clusters: np.ndarray | None) -> Sandwich:
    """`se` is "iid", "nid", "ker" or None for the default; `clusters` are codes of `rows`."""
    h = bandwidth(rows.tau, rows.n, rule)
    if se is None:
        hessian, heaped, sparsity = hessians.guarded(rows, h)
    else:
        kernel = hessians.gaussian if clusters is None else hessians.uniform
        hessian = {"iid": hessians.pooled, "nid": hessians.local, "ker": kernel}[se](rows, h)
        heaped = hessians.heaped_quantiles(rows)
        sparsity = np.full(len(h), np.nan)
    bread = rows.basis @ inverse(hessian)
    factor = bread @ rows.meat_root
    common = np.outer(sparsity, np.linalg.norm(rows.basis @ rows.meat_root, axis=-1))
    erratic = np.linalg.norm(factor, axis=-1) > ERRATIC * common
    if clusters is None:
        count = None
        coupling = weighted_bridge(rows) if se is None and rows.sampled else bridge(rows.tau)
    else:
        count, factor = int(clusters.max()) + 1, bread @ cluster_scores(rows, clusters)
        coupling = np.full((len(h), len(h)), count / (count - 1) if se is None else 1.0)
    window = 2 * rows.n * halved_to_fit(rows.tau, h)[:, None]
    density_df = np.maximum(window / (1 + KURTOSIS_SHARE * kurtosis(rows)), LEAST_DF)
    return Sandwich(Covariance(factor, coupling, count, density_df), heaped, erratic)


def kurtosis(rows: Rows) -> np.ndarray:
    """(p,) of the rows' influence on each coefficient, under a common density."""
    some = rows.at_hand.take(slice(None, None, len(rows.at_hand.y) // KURTOSIS_ROWS + 1))
    squares = (some.X @ rows.basis @ rows.basis.T * some.scale[:, None]) ** 2
    squares /= np.average(squares, 0, some.copies) + TINY
    return np.average(squares**2, 0, some.copies)


def inverse(hessian: np.ndarray) -> np.ndarray:
    """The inverses of (k, p, p) matrices; NaN for one that is missing or singular."""
    values, vectors = np.linalg.eigh(np.nan_to_num(hessian))
    values[values[:, 0] <= SINGULAR * values[:, -1]] = np.nan
    return vectors / values[:, None] @ vectors.mT


def weighted_bridge(rows: Rows) -> np.ndarray:
    """`bridge` for sampling weights that may be heavier on one side of the fit than the other."""

    def sums(part: Part) -> np.ndarray:
        residuals = part.y[:, None] - part.X @ rows.coef.T
        powers = np.stack([part.scale, part.scale**2])
        sides = residuals < -rows.zero, abs(residuals) <= rows.zero, np.ones(residuals.shape)
        return powers @ np.stack(sides)

    # Each is (2, k): by weight and by squared weight.
    below, on, all_ = rows.total(sums, len(rows.tau) + rows.p)
    # Rows on the plane count as below it just so far that a share tau of the weight is below.
    fraction = np.clip((rows.tau * rows.n - below[0]) / np.where(on[0] > 0, on[0], 1), 0, 1)
    share = (below[1] + fraction * on[1]) / all_[1]
    return bridge(share) + np.outer(rows.tau - share, rows.tau - share)


def cluster_scores(rows: Rows, clusters: np.ndarray) -> np.ndarray:
    """(k, p, m): the sums of weight·psi·z in each cluster, or a narrower root of their squares."""
    k, p = len(rows.tau), rows.p
    small = clusters.astype(np.min_scalar_type(clusters.max()))  # short integers sort by radix
    order = np.argsort(small, kind="stable")
    done, unfinished, last = np.empty((0, k * p)), np.zeros(k * p), 0
    for part in chunks(rows.length, k * p):
        picked = order[part]
        X, codes = rows.whole.X[picked], clusters[picked]
        below = rows.whole.y[picked] - rows.coef @ X.T < -rows.zero[:, None]
        psi = (rows.tau[:, None] - below) * rows.whole.weight[picked]
        scores = (psi[:, None] * (rows.basis.T @ X.T)).reshape(k * p, -1)
        sums = np.add.reduceat(scores, np.flatnonzero(np.diff(codes, prepend=-1)), axis=1).T
        if codes[0] == last:
            sums[0] += unfinished
            done = np.concatenate([done, sums[:-1]])
        else:
            done = np.concatenate([done, unfinished[None], sums[:-1]])
        unfinished, last = sums[-1], codes[-1]
        if len(done) > SUMS_PER_COLUMN * k * p:
            done = np.linalg.qr(done, mode="r")
    return np.concatenate([done, unfinished[None]]).T.reshape(k, p, -1)
