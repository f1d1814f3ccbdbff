"""The window around each quantile over which the density of the response is measured."""

from dataclasses import replace
from typing import Any

import numpy as np
lazy from scipy.special import ndtri

from qrscale.backend.loops import joined
from qrscale.inference.rows import Rows
from qrscale.inputs.options import Options
from qrscale.models import Solution, solve_groups, solve_sample

BANDWIDTHS = ("hall-sheather", "bofinger")
IQR_PER_SD = 1.34  # of a normal, rounded as quantreg rounds it


def bandwidth(tau: Any, n: float, rule: str = "hall-sheather") -> np.ndarray:
    """Half the width of the window, in units of tau. It may reach beyond (0, 1)."""
    z = ndtri(tau)
    density = np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi)
    shape = density**2 / (2 * z**2 + 1)
    if rule == "bofinger":
        return (4.5 * shape**2 / n) ** (1 / 5)
    return (1.5 * ndtri(0.975) ** 2 * shape / n) ** (1 / 3)


def halved_to_fit(tau: Any, h: Any) -> np.ndarray:
    """h, halved until tau - h and tau + h are quantiles."""
    halvings = np.floor(np.log2(h / np.minimum(tau, 1 - tau))) + 1
    return h / 2 ** np.maximum(halvings, 0)


def refits(rows: Rows, edges: np.ndarray) -> np.ndarray:
    """(2, k, rank) the planes at each window's edges (2, k); NaN for one that is not proven."""
    planes = np.empty((*edges.shape, rows.p))
    for at, own in rows.each(np.ones(edges.shape[1:], bool)):
        if (key := _key(levels := edges[:, *np.index_exp[at]])) not in own.refitted:
            solution = solve_sample(own.estimate.sample, levels.ravel(), _exactly(own))
            own.refitted[key] = _proven(solution)
        planes[:, *np.index_exp[at]] = own.refitted[key].reshape(2, -1, rows.p)
    return planes


def _key(edges: np.ndarray) -> bytes:
    """A stack may round a member's edges otherwise than it does itself."""
    return edges.astype(np.float32).tobytes()


def refit_together(members: list[Rows], edges: list[np.ndarray]) -> None:
    """Find the `refits` of many fits in memory as one batch, for each number of columns."""
    for p in {rows.p for rows in members}:
        alike = [(rows, own) for rows, own in zip(members, edges, strict=True) if rows.p == p]
        X, y, *_, w = joined(rows.whole.take(slice(None)) for rows, _ in alike)
        bounds = np.cumsum([0, *(rows.length for rows, _ in alike)])
        tau = np.array([own.ravel() for _, own in alike])
        solution = solve_groups(X, y, w, bounds, tau, _exactly(members[0]))
        for (rows, own), planes in zip(alike, _proven(solution), strict=True):
            rows.refitted[_key(own)] = planes


def _exactly(rows: Rows) -> Options:
    """A loose fit would drown so small a difference as that of two refits."""
    return replace(rows.estimate.options, method="auto", tol=None)


def _proven(solution: Solution) -> np.ndarray:
    return np.where(solution.exact[..., None], solution.coef, np.nan)


def edges_of(tau: np.ndarray, h: np.ndarray | float) -> np.ndarray:
    return np.stack([tau - h, tau + h])


def coef_spread(rows: Rows, h: np.ndarray) -> np.ndarray:
    """b(tau + h) - b(tau - h), shaped (k, rank)."""
    below, above = refits(rows, edges_of(rows.tau, h))
    return above - below
