"""Solve on a band, check on all rows, and widen until every member is proven."""

from typing import NamedTuple

import numpy as np

from qrscale.direct import Solution, Solver, Task
from qrscale.direct.kernel import store
from qrscale.screening import passes
from qrscale.screening.band import Band, solve_band
from qrscale.screening.newton import Zones, least_band, narrow
from qrscale.screening.pilot import Pilot, pilot_rows
from qrscale.screening.table import Members, Table

WIDEST_BAND = 0.4  # a band with a larger share of the rows saves nothing
WIDENING = 3
FIRST_ZONE = 3.5  # in standard errors of the pilot
LEAST_SCREENED = 2**12  # rows times members, under which screening costs more than it saves


class Start(NamedTuple):
    """Planes known to be near the solutions, in place of a pilot's."""

    coef: np.ndarray  # (B, p)
    rows: float  # about how many lie in a zone that holds a solution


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
            few = solver.for_stragglers(np.full(whole.sum(), table.n), table.p)
            part = _solve_whole(table, members.take(waiting[whole]), few, tol, zones.coef[whole])
            store(solution, waiting[whole], part)
        waiting, zones = waiting[~whole], zones.take(~whole)
        if not len(waiting):
            break
        some = members.take(waiting)
        outer, rows = table.sweep(passes.outer_sums, some, zones.coef, zones.width)
        allowed = None if tol is None else tol * pilot.objective(some, zones.coef)
        band = Band(some, zones.coef, rows, outer, allowed)
        again = len(waiting) < count
        part = solve_band(
            table, band, solver.for_stragglers(rows.sizes, table.p) if again else solver, tol
        )
        store(solution, waiting, part)
        failed = np.isinf(part.gap)
        wider = WIDENING * np.maximum(rows.sizes, zones.rows)[failed]
        waiting, zones = waiting[failed], zones.take(failed)
        if len(waiting):
            zones = _zones_holding(pilot, some.take(failed), zones.coef, wider, 2 * zones.width)
    return solution
