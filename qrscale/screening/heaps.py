"""Proving a plane that passes through a heap of rows, as 0 does for a response that is mostly 0.

No band could hold such a heap, and none has to. Any side between -1 and 1 is valid for a row on
the plane, so it is enough to find sides that make the score 0. Newton's method gets close with
sides that are linear in x, and a sample of the heap takes up the rest.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.primitives import EPS
from qrscale.direct import Solution, Solver, Task
from qrscale.screening import passes
from qrscale.screening.newton import least_band
from qrscale.screening.table import Members, Table
from qrscale.screening.zones import TELLING_ROWS, Gauge
from qrscale.simplex.finish import TIE_ROUNDINGS

MAX_SWEEPS = 6
LEAST_BANDS = 8  # a smaller heap is solved as quickly inside a band
LENIENCE = 1.2  # sides cannot exceed 1, but the gauge's estimate of them is noisy
SAMPLE_SHARE = 1 / 64
SAMPLE_ROWS_PER_COLUMN = 200  # the error of a step is about the root of the inverse
SPANNING = 1e-8  # least eigenvalue over the greatest, of a sample that holds the plane in place
ROOM_USED = 0.9  # of what each sampled row has left, so that the optimum is unique too


class Candidates(NamedTuple):
    coef: np.ndarray  # (B, p)
    zero: np.ndarray  # (B,) residuals up to this size lie on them

    @classmethod
    def without_rounding(cls, coef: np.ndarray) -> "Candidates":
        return cls(coef, np.zeros(len(coef)))


def sampled_planes(gauge: Gauge, members: Members, solver: Solver, start: np.ndarray) -> Candidates:
    """The sample's exact solutions, which lie on any heap that holds the whole table's."""

    def task(some: np.ndarray, _: int) -> Task:
        task = gauge.table.task(members.take(some), gauge.index[None], gauge.stands_for)
        return task._replace(start=start[some])

    on_host = replace(solver, backend=Backend(progress=False))
    coef = on_host.solve(task, np.full(len(start), len(gauge.index)), gauge.table.p).coef
    terms = np.median(abs(coef) @ abs(gauge.X).T, axis=-1)
    return Candidates(coef, 2 * TIE_ROUNDINGS * EPS * terms)


def flat_planes(gauge: Gauge, members: Members) -> np.ndarray:
    """(B, p): an intercept at the response's own quantile, or 0 if there is no intercept."""
    coef = np.zeros((len(members.tau), gauge.table.p))
    for column in np.flatnonzero((gauge.X == 1).all(0))[:1]:
        for variant in np.unique(members.variant):
            y, w = (part[0] for part in gauge.responses(variant[None]))
            order, some = y.argsort(), members.variant == variant
            mass = (w * gauge.stands_for)[order].cumsum()
            coef[some, column] = y[order[mass.searchsorted(members.tau[some] * mass[-1])]]
    return coef


def prove_heaps(gauge: Gauge, members: Members, planes: Candidates) -> Solution:
    """`exact` says which planes lie on a heap and are optimal."""
    table, count, (coef, zero) = gauge.table, len(members.tau), planes
    heap = _promising_heaps(gauge, members, coef, zero)
    active = np.flatnonzero(heap > LEAST_BANDS * least_band(table.rank))
    rate = np.maximum(SAMPLE_SHARE, SAMPLE_ROWS_PER_COLUMN * table.rank / np.maximum(heap, 1))
    slopes, last_norm = np.zeros_like(coef), np.full(count, np.inf)
    objective, proven = np.zeros(count), np.zeros(count, bool)
    for _ in range(MAX_SWEEPS):
        if not len(active):
            break
        some = members.take(active)
        arguments = coef[active], zero[active], slopes[active], rate[active].astype(np.float32)
        sums, sampled = table.sweep(passes.heap_sums, some, *arguments)
        objective[active] = passes.objective(some.tau, sums[:, :2])
        scores = table.score(some, sums[:, 2:]) @ table.whitener
        norms = np.linalg.norm(scores, axis=-1)
        for place, b in enumerate(active):
            X, _, w = table.rows_of(members.variant[b], sampled.part(place))
            proven[b], slopes[b] = _balance(table, X, w, rate[b], slopes[b], scores[place])
        converging = (norms < last_norm[active] / 2) & np.isfinite(slopes[active]).all(-1)
        last_norm[active] = norms
        active = active[converging & ~proven[active]]
    return Solution(coef.copy(), objective, np.where(proven, 0, np.inf), proven, proven.copy())


def _promising_heaps(
    gauge: Gauge, members: Members, coef: np.ndarray, zero: np.ndarray
) -> np.ndarray:
    """About how many rows lie on each plane; 0 where they are plainly too few to hold it."""
    resid = gauge.residuals(members, coef)
    tied = abs(resid) <= zero[:, None]
    if tied.sum(-1).max() < TELLING_ROWS:
        return np.zeros(len(coef))
    w = gauge.responses(members.variant)[1] * gauge.stands_for
    score = (w * (members.tau[:, None] - 0.5 + np.sign(resid) * ~tied / 2)) @ gauge.X
    score = score if members.pull is None else score + members.pull
    needed = 2 * np.linalg.norm(score @ gauge.table.whitener, axis=-1)
    return tied @ gauge.stands_for * (needed < LENIENCE * (w * tied).sum(-1))


def _balance(
    table: Table, X: np.ndarray, w: np.ndarray, rate: float, slopes: np.ndarray, score: np.ndarray
) -> tuple[bool, np.ndarray]:
    """Whether these rows of the heap can take up the whitened score, and the next slopes."""
    Z, sides = X @ table.whitener, abs(X @ slopes)

    def shift(weights: np.ndarray) -> np.ndarray:
        values, vectors = np.linalg.eigh(Z.T * weights @ Z)
        spans = values[0] > SPANNING * values[-1]
        return vectors @ (2 * score @ vectors / values) if spans else np.nan * score

    room = 1 - np.minimum(sides, passes.HEAP_SIDE)
    stands_for = passes.stands_for(passes.nearness(X, table.sketch), w, table.mean_weight, rate)
    step = shift(w * stands_for * (sides < passes.HEAP_SIDE))
    used = abs(Z @ shift(w * room))
    return len(X) > 0 and bool(used.max() < ROOM_USED), slopes - table.whitener @ step
