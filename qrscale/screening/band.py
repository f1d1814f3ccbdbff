"""Solve with the rows outside a band held to their sides, then check that they kept to them."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qrscale.direct import Ragged, Solution, Solver, Task
from qrscale.direct.kernel import store
from qrscale.screening import passes
from qrscale.screening.pilot import thin_tails
from qrscale.screening.table import Members, Table
from qrscale.screening.zones import Zones

WIDEST_BAND = 0.4  # a band with a larger share of the rows saves nothing
WIDENING = 3  # of a band that failed: so all its attempts cost little more than the last
REPAIRS = 4  # times that stray rows join a band before it is given up
# A solution within its band gains less than this many times the band's sum of w |r|.
LEASH = 6.0
TAIL_LEASH = 1e3  # in a thin tail the plane may have far to go
RARE_ROWS = 64  # rows with the leverage of a category this small are always in the band
RARE_LEVERAGE = 20  # but on a short table, only those that stand out from the rest


class Band(NamedTuple):
    members: Members
    centre: np.ndarray  # (B, p) the planes that gave the outer rows their sides
    rows: Ragged  # those in doubt
    # The check loss is abs(r) / 2 plus a linear term. With that in the pull, every band is a
    # median regression, which takes fewer iterations than one far out in a tail.
    pull: np.ndarray  # (B, p) that term of all rows, and the other rows' w x side / 2
    allowed: np.ndarray | None = None  # (B,) about the absolute gap that the tolerance allows

    def take(self, index: np.ndarray) -> "Band":
        allowed = None if self.allowed is None else self.allowed[index]
        rows = Ragged.of([self.rows.part(b) for b in index])
        return Band(self.members.take(index), self.centre[index], rows, self.pull[index], allowed)


def gather_band(table: Table, members: Members, zones: Zones) -> Band:
    # Rows too few to screen join whole, so that they can hold the plane: a tail, a rare category.
    thin = thin_tails(table, members)
    rare = np.full(len(thin), 2 / (1 + max(table.n / (RARE_ROWS * table.rank), RARE_LEVERAGE)))
    sides = np.where(thin, 0.0, [-1.0, 1.0])
    outer, rows = table.sweep(passes.outer_sums, members, zones.coef, zones.width, sides, rare)
    band = Band(members, zones.coef, rows, table.score(members, outer))
    if not thin.any():
        return band
    # In a tail, crossing a row of the bulk costs so much that a sample of them keeps a plane out.
    guards = Ragged.of([table.survey.sampled[: table.n * needed] for needed in thin.any(-1)])
    return _joined(table, band, guards.without(rows))


def solve_band(
    table: Table, band: Band, solver: Solver, tol: float | None, repairs: int = REPAIRS
) -> Solution:
    """A member that is not proven on all rows comes back with an infinite gap."""
    members, sizes = band.members, band.rows.sizes
    inner = solve_inside(table, band, solver)
    sums, changed = table.sweep(
        passes.certificate, members, band.centre, inner.coef, most=2 * sizes, surveyed=False
    )
    objective = passes.objective(members.tau, sums)
    strays = changed.without(band.rows)
    complete = changed.sizes <= 2 * sizes
    gap = np.where(np.isfinite(inner.gap) & complete, inner.gap * inner.objective, np.inf)
    straying = np.flatnonzero(complete & (strays.sizes > 0))
    for b in straying:
        X, y, w = table.rows_of(members.variant[b], strays.part(b))
        gap[b] += w @ abs(y - X @ inner.coef[b])
    gap = np.where(gap == 0, 0, gap / objective)
    exact = inner.exact & complete & (strays.sizes == 0)
    proven = exact if tol is None else exact | (gap <= tol)
    solution = Solution(
        inner.coef, objective, np.where(proven, gap, np.inf), exact, inner.unique & exact
    )
    again = straying[~proven[straying]]
    if repairs and len(again):
        wider = _joined(table, band.take(again), Ragged.of([strays.part(b) for b in again]))
        few = solver.for_stragglers(wider.rows.sizes, table.p)
        store(solution, again, solve_band(table, wider, few, tol, repairs - 1))
    return solution


def solve_inside(table: Table, band: Band, solver: Solver) -> Solution:
    """The solutions that hold if the other rows keep their sides."""
    sizes = np.maximum(band.rows.sizes, table.rank) + 1
    return solver.solve(partial(_task, table, band), sizes, table.p)


def _joined(table: Table, band: Band, more: Ragged) -> Band:
    """The band with some of the outer rows."""
    pull = band.pull.copy()
    for b in np.flatnonzero(more.sizes):
        X, y, w = table.rows_of(band.members.variant[b], more.part(b))
        pull[b] -= w / 2 * np.sign(y - X @ band.centre[b]) @ X
    rows = [np.sort(np.append(band.rows.part(b), more.part(b))) for b in range(len(pull))]
    return band._replace(rows=Ragged.of(rows), pull=pull)


def _task(table: Table, band: Band, some: Any, rows: int) -> Task:
    members = band.members.take(some)
    task = table.task(members, *band.rows.padded(some, rows - 1))  # the pull takes the last row
    leash = np.where(thin_tails(table, members).any(-1, keepdims=True), TAIL_LEASH, LEASH)
    task = task._replace(
        tau=np.full(len(some), 0.5), start=band.centre[some], pull=band.pull[some], leash=leash
    )
    if band.allowed is None:
        return task
    # Half of the allowed gap is for the band, and half for rows that stray.
    resid = task.y - np.asarray(task.X @ band.centre[some, :, None])[..., 0]
    losses = task.w * abs(resid) / 2
    return task._replace(tol=np.minimum(band.allowed[some] / 2 / losses.sum(-1), 0.5))
