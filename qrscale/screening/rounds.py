"""Solve on a band, check on all rows, and widen until every member is proven."""

from typing import Any, NamedTuple

import numpy as np

from qrscale.direct import Solution, Solver, Task
from qrscale.direct.kernel import store
from qrscale.screening import passes
from qrscale.screening.band import Band, solve_band
from qrscale.screening.newton import least_band, narrow
from qrscale.screening.pilot import fit_pilot
from qrscale.screening.table import Members, Table
from qrscale.screening.zones import Gauge, Zones

WIDEST_BAND = 0.4  # a band with a larger share of the rows saves nothing
WIDENING = 3
# Screening costs more than it saves on fewer rows than this many least bands, or than this
# number over all the members.
LEAST_BANDS = 8
LEAST_SCREENED = 2**13


class Start(NamedTuple):
    """Planes known to be near the solutions, in place of a pilot's."""

    coef: np.ndarray  # (B, p)
    rows: float  # about how many lie in a zone that holds a solution


def worth_screening(rows: Any, rank: int, members: int) -> Any:
    return rows >= max(LEAST_BANDS * least_band(rank), LEAST_SCREENED / members)


def solve_table(
    table: Table,
    members: Members,
    solver: Solver,
    tol: float | None,
    preprocess: bool,
    start: Start | None = None,
) -> Solution:
    count = len(members.tau)
    if not (preprocess and worth_screening(table.n, table.rank, count)):
        return _solve_whole(table, members, solver, tol, None if start is None else start.coef)
    gauge, parts = Gauge(table), []
    for some in np.array_split(np.arange(count), -(-count // table.backend.members_at_once)):
        part = members.take(some)
        if start is None:
            coef, rows = fit_pilot(table, part, solver)
        else:
            coef, rows = (
                start.coef[some],
                np.full(len(some), start.rows + least_band(table.rank) / 2),
            )
        zones = narrow(table, gauge, part, gauge.zones_holding(part, coef, rows))
        parts.append(_solve_zones(table, gauge, part, solver, tol, zones))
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


def _solve_zones(
    table: Table, gauge: Gauge, members: Members, solver: Solver, tol: float | None, zones: Zones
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
        allowed = None if tol is None else tol * gauge.objective(some, zones.coef)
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
            zones = gauge.zones_holding(some.take(failed), zones.coef, wider, 2 * zones.width)
    return solution
