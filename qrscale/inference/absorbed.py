"""Sandwich covariances of the coefficients beside absorbed effects."""

from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csc_array

from qrscale.backend import Backend
from qrscale.backend.primitives import TINY
from qrscale.inference.clusters import SUMS_PER_COLUMN, Clusters
from qrscale.inference.covariance import Covariance, bridge
from qrscale.inference.density import bandwidth
from qrscale.inference.jackknife import Halves
from qrscale.inference.panel import Panel
from qrscale.inference.rows import SCARCE_TAIL
from qrscale.inference.sandwich import inverse
from qrscale.inference.within import LEAST_LEFT, Linearised, linearised

DF_PER_NEAR_ROW = 0.8  # so t allows for a density that is counted from so many rows
LEAST_DF = 4
# A cluster of more leverage draws the fit so that its score is often 0. Its square then counts as
# at least this share of what independent rows would give.
HEAVY_CLUSTER, LEAST_SQUARE = 0.1, 0.5


class AbsorbedSandwich(NamedTuple):
    covariance: Covariance
    heaped: np.ndarray  # (k,)
    df: np.ndarray  # (k,) that the density leaves
    bias: np.ndarray  # (k, p) about, in either direction


def absorbed_sandwich(
    panel: Panel, se: str | None, rule: str, clusters: Clusters | None, halves: Halves | None
) -> AbsorbedSandwich:
    """Of the coefficients, or with `halves` of their jackknife."""
    rows, part = panel.rows, panel.rows.whole
    codes, count = (None, None) if clusters is None else (clusters.codes, len(clusters))
    left = np.maximum(panel.left_of_rows(codes), LEAST_LEFT) * (1 - rows.p / rows.n)
    if clusters is not None:
        members = csc_array((part.weight / np.sqrt(left), codes, np.arange(len(left) + 1)))

    def at(t: int) -> tuple[Any, ...]:
        own = linearised(panel, t, bandwidth(rows.tau[t], rows.n, rule).item(), se)
        bread = rows.basis @ inverse(own.hessian[None])[0]
        scores = own.psi[:, None] * own.Z
        if halves is not None:
            scores = halves.scores(t, se, rule, scores, bread)
        if clusters is not None:
            meat = members @ scores
        elif se is None or halves is not None:
            meat = scores.T * (part.weight * part.scale / left) @ scores
            meat += _unseen(panel, own, rows.tail[t], left)
        else:
            meat = rows.tau[t] * (1 - rows.tau[t]) * own.Z.T * (part.weight * part.scale) @ own.Z
        psi = (own.psi * np.sqrt(part.weight * part.scale)).astype(np.float32)
        return bread, meat, psi if clusters is None else psi[:0], own.near, own.heaped, own.bias

    backend = Backend(rows.estimate.options.progress)
    with backend.scope():
        found = backend.map(at, range(len(rows.tau)), "summing")
    bread, meat, psi, near, heaped, bias = map(np.array, zip(*found, strict=True))
    df = np.maximum(DF_PER_NEAR_ROW * near, LEAST_DF)
    missing = np.isnan(meat).any(axis=(1, 2), keepdims=True)
    bread, meat = np.where(missing, np.nan, bread), np.nan_to_num(meat)
    if clusters is None:
        root, coupling = _symmetric_root(meat), bridge(rows.tau) if se else psi @ psi.T
        sizes = np.sqrt(coupling.diagonal().astype(float)) + TINY**0.25
        coupling = coupling / sizes / sizes[:, None]
    else:
        root, coupling = _cluster_root(clusters, meat, se is None), np.ones((len(df), len(df)))
    covariance = Covariance(bread @ root, coupling, count)
    return AbsorbedSandwich(covariance, heaped, df, bias @ rows.basis.T)


def _unseen(panel: Panel, own: Linearised, tail: float, left: np.ndarray) -> np.ndarray:
    """What the meat gains if a small group's rows, which draw the fit, have the usual score."""
    part, squares = panel.rows.whole, own.psi**2
    usual = (squares @ part.copies) / (panel.left @ part.copies)
    doubt = np.square(SCARCE_TAIL / tail * np.vecdot(panel.Z, panel.Z) * part.scale)
    gain = doubt / (1 + doubt) * (usual - squares / left)
    return own.Z.T * (part.weight * part.scale * gain) @ own.Z


def _symmetric_root(meat: np.ndarray) -> np.ndarray:
    """So that the quantiles' roots are alike, and their scores' correlation can couple them."""
    values, vectors = np.linalg.eigh(meat)
    return vectors * np.sqrt(np.maximum(values, 0))[:, None] @ vectors.mT


def _cluster_root(clusters: Clusters, sums: np.ndarray, guarded: bool) -> np.ndarray:
    """(k, p, m) from the sums (k, G, p)."""
    k, _, p = sums.shape
    sums = sums.swapaxes(0, 1).copy()
    clusters.correct(sums, 0)
    cluster, leverage, direction = clusters.leverages
    heavy, tau = (leverage > HEAVY_CLUSTER) & guarded, clusters.rows.tau
    least = LEAST_SQUARE * np.outer(leverage[heavy], tau * (1 - tau))
    direction = direction[heavy, None]
    along: np.ndarray = (sums[cluster[heavy]] * direction).sum(axis=-1)
    lacking = (least - along**2).clip(0)
    sums = np.concatenate([sums, np.sqrt(lacking)[..., None] * direction])
    flat = sums.reshape(-1, k * p)
    flat = np.linalg.qr(flat, mode="r") if len(flat) > SUMS_PER_COLUMN * k * p else flat
    return flat.T.reshape(k, p, -1)
