"""Solve on a band, check on all rows, and widen until every member is proven."""

from typing import NamedTuple

import numpy as np

from qrscale.direct import Ragged, Solution, Solver, Task
from qrscale.screening import passes
from qrscale.screening.newton import Zones, least_band, narrow
from qrscale.screening.pilot import Pilot, pilot_rows
from qrscale.screening.table import Members, Table

WIDEST_BAND = 0.4  # a band with a larger share of the rows saves nothing
WIDENING = 3
REPAIRS = 4  # times that stray rows join a band before it is widened instead
FIRST_ZONE = 3.5  # in standard errors of the pilot
LEAST_SCREENED = 2**12  # rows times members, under which screening costs more than it saves


class Start(NamedTuple):
    """Planes known to be near the solutions, in place of a pilot's."""

    coef: np.ndarray  # (B, p)
    rows: float  # about how many lie in a zone that holds a solution


class Band(NamedTuple):
    """The rows in doubt, and the sum of w x side over all the others."""

    rows: Ragged
    outer: np.ndarray  # (B, p)


def solve_table(
    table: Table,
    members: Members,
    solver: Solver,
    tol: float | None,
    preprocess: bool,
    start: Start | None = None,
) -> Solution:
    count = len(members.tau)
    long_enough = table.n >= max(6 * least_band(table.rank), LEAST_SCREENED / count)
    if not (preprocess and long_enough):
        return _solve_whole(table, members, solver, tol, None if start is None else start.coef)
    pilot, parts = Pilot(table), []
    for some in np.array_split(np.arange(count), -(-count // table.backend.members_at_once)):
        part = members.take(some)
        if start is None:
            coef, rows = pilot.planes(part, solver), _pilot_error(table, part.tau)
        else:
            coef, rows = (
                start.coef[some],
                np.full(len(some), start.rows + least_band(table.rank) / 2),
            )
        zones = narrow(table, pilot, part, _zones_holding(pilot, part, coef, rows, 0.0))
        parts.append(_solve_zones(table, pilot, part, solver, tol, zones))
    return Solution(*map(np.concatenate, zip(*parts, strict=True)))


def _solve_whole(
    table: Table, members: Members, solver: Solver, tol: float | None, start: np.ndarray | None
) -> Solution:
    def task(some: np.ndarray, rows: int) -> Task:
        index = np.arange(rows)[None]
        task = table.task(members.take(some), np.minimum(index, table.n - 1), index < table.n)
        return task._replace(
            start=None if start is None else start[some],
            tol=None if tol is None else np.full(len(some), tol),
        )

    return solver.solve(task, np.full(len(members.tau), table.n), table.p)


def _pilot_error(table: Table, tau: np.ndarray) -> np.ndarray:
    """The rows in a zone that holds the solution, around a pilot's plane."""
    share = table.rank / pilot_rows(table.n, table.rank)
    return table.n * np.maximum(FIRST_ZONE * np.sqrt(share * tau * (1 - tau)), 2 * share)


def _zones_holding(
    pilot: Pilot, members: Members, coef: np.ndarray, rows: np.ndarray, least: np.ndarray | float
) -> Zones:
    least = np.maximum(least, pilot.least_width(members, coef))
    width = np.maximum(pilot.width_holding(members, coef, rows), least)
    return Zones(coef, width, np.maximum(rows, pilot.rows_within(members, coef, width)))


def _solve_zones(
    table: Table, pilot: Pilot, members: Members, solver: Solver, tol: float | None, zones: Zones
) -> Solution:
    count = len(members.tau)
    solution = Solution(
        zones.coef.copy(), np.zeros(count), np.full(count, np.inf), *np.zeros((2, count), bool)
    )
    waiting = np.arange(count)
    while len(waiting):
        whole = ~(zones.rows <= WIDEST_BAND * table.n)
        if whole.any():
            part = _solve_whole(table, members.take(waiting[whole]), solver, tol, zones.coef[whole])
            _store(solution, waiting[whole], part)
        waiting, zones = waiting[~whole], zones.take(~whole)
        if not len(waiting):
            break
        some = members.take(waiting)
        outer, rows = table.sweep(passes.outer_sums, some, zones.coef, zones.width)
        part = _solve_band(table, pilot, some, solver, tol, zones.coef, Band(rows, outer))
        _store(solution, waiting, part)
        failed = np.isinf(part.gap)
        wider = WIDENING * np.maximum(rows.sizes, zones.rows)[failed]
        waiting, zones = waiting[failed], zones.take(failed)
        if len(waiting):
            zones = _zones_holding(pilot, some.take(failed), zones.coef, wider, 2 * zones.width)
    return solution


def _store(solution: Solution, index: np.ndarray, part: Solution) -> None:
    for field, values in zip(solution, part, strict=True):
        field[index] = values


def _solve_band(
    table: Table,
    pilot: Pilot,
    members: Members,
    solver: Solver,
    tol: float | None,
    centre: np.ndarray,
    band: Band,
    repairs: int = REPAIRS,
) -> Solution:
    """Solve with the outer rows held to their sides, then check that they kept to them.

    A member that is not proven comes back with an infinite gap.
    """
    # Half of the allowed gap is for the band, and half for rows that stray.
    allowed = None if tol is None else tol / 2 * pilot.objective(members, centre)

    def task(some: np.ndarray, rows: int) -> Task:
        part = members.take(some)
        task = table.task(part, *band.rows.padded(some, rows - 1))
        inner = np.asarray(task.w[:, None] @ task.X)[:, 0]
        pull = (part.tau[:, None] - 0.5) * (table.totals(part) - inner) + band.outer[some] / 2
        task = task._replace(
            start=centre[some], pull=pull if part.pull is None else pull + part.pull
        )
        if allowed is None:
            return task
        resid = task.y - np.asarray(task.X @ task.start[..., None])[..., 0]
        return task._replace(tol=np.minimum(allowed[some] / (task.w * abs(resid)).sum(-1), 0.5))

    solution = solver.solve(task, np.maximum(band.rows.sizes, table.rank) + 1, table.p)
    solved = np.flatnonzero(np.isfinite(solution.gap))
    if not len(solved):
        return solution
    some = members.take(solved)
    sums, changed = table.sweep(passes.certificate, some, centre[solved], solution.coef[solved])
    objective = some.tau * sums[:, 0] + (1 - some.tau) * sums[:, 1]
    gap = solution.gap[solved] * solution.objective[solved]
    solution.objective[solved] = objective
    solution.gap[solved] = np.where(gap > 0, gap / objective, 0)

    again, rows, outer = [], [], []
    for place, member in enumerate(solved):
        strays = np.setdiff1d(changed.part(place), band.rows.part(member), assume_unique=True)
        if not len(strays) and (solution.exact[member] or solution.gap[member] <= tol):
            continue
        solution.exact[member] = solution.unique[member] = False
        X, y, w = (np.asarray(a[0]) for a in table.take(members.variant[[member]], strays[None]))
        solution.gap[member] += w @ abs(y - X @ solution.coef[member]) / objective[place]
        if tol is not None and solution.gap[member] <= tol:
            continue
        solution.gap[member] = np.inf
        if repairs and 0 < len(strays) <= len(band.rows.part(member)):
            again.append(member)
            rows.append(np.concatenate([band.rows.part(member), strays]))
            outer.append(band.outer[member] - w * np.sign(y - X @ centre[member]) @ X)
    if again:
        band = Band(Ragged.of(rows), np.array(outer))
        part = _solve_band(
            table, pilot, members.take(again), solver, tol, centre[again], band, repairs - 1
        )
        _store(solution, np.array(again), part)
    return solution
