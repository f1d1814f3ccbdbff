"""Solve on a band, check on all rows, and widen until every member is proven."""

from typing import Any, NamedTuple

import numpy as np

from qrscale.direct import Solution, Solver
from qrscale.direct.kernel import joined, store, unproven
from qrscale.screening.absorbed import solve_absorbed
from qrscale.screening.band import WIDENING, WIDEST_BAND, gather_band, solve_band
from qrscale.screening.heaps import Candidates, flat_planes, prove_heaps, sampled_planes
from qrscale.screening.newton import least_band, narrow
from qrscale.screening.pilot import fit_pilot
from qrscale.screening.table import Members, Table
from qrscale.screening.whole import solve_whole
from qrscale.screening.zones import Gauge, Zones

CROWDED_SAMPLES = 12  # a zone with so many times the sample's rows repays looking for a heap
# Screening costs more than it saves on fewer rows than this many least bands, or than this
# number over all the members.
LEAST_BANDS = 8
LEAST_SCREENED = 2**13


class Start(NamedTuple):
    """Planes known to be near the solutions, in place of a pilot's."""

    coef: np.ndarray  # (B, p)
    rows: np.ndarray  # (B,) about how many lie in a zone that holds a solution

    def take(self, index: Any) -> "Start":
        return Start(self.coef[index], self.rows[index])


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
    if not (preprocess and table.category and members.pull is None):
        return _solve_dense(table, members, solver, tol, preprocess, start)
    solution = solve_absorbed(table, table.category, members, solver)
    if len(rest := np.flatnonzero(~solution.exact)):
        arguments = solver, tol, preprocess, start and start.take(rest)
        store(solution, rest, _solve_dense(table, members.take(rest), *arguments))
    return solution


def _solve_dense(
    table: Table,
    members: Members,
    solver: Solver,
    tol: float | None,
    preprocess: bool,
    start: Start | None,
) -> Solution:
    count = len(members.tau)
    gauge = Gauge(table) if preprocess and worth_screening(table.n, table.rank, count) else None
    if gauge is None or table.is_too_blurred(gauge.column_sizes, members.tau).any():
        return solve_whole(table, members, solver, tol, None if start is None else start.coef)
    parts: list[Solution] = []
    for some in np.array_split(np.arange(count), -(-count // table.backend.members_at_once)):
        if parts:
            table.forget_marks()
        parts.append(_screen(gauge, members.take(some), solver, tol, start and start.take(some)))
    return joined(parts)


def _screen(
    gauge: Gauge, members: Members, solver: Solver, tol: float | None, start: Start | None
) -> Solution:
    first = start.coef if start else flat_planes(gauge, members)
    solution = prove_heaps(gauge, members, Candidates.without_rounding(first))
    rest = np.flatnonzero(~solution.exact)
    if not len(rest):
        return solution
    some = members.take(rest)
    coef, rows = start.take(rest) if start else fit_pilot(gauge.table, some, solver)
    zones = narrow(gauge, some, gauge.zones_holding(some, coef, rows))
    (crowded,) = np.nonzero(zones.rows > CROWDED_SAMPLES * len(gauge.index))
    if len(crowded):
        some = some.take(crowded)
        planes = sampled_planes(gauge, some, solver, zones.coef[crowded])
        store(solution, rest[crowded], prove_heaps(gauge, some, planes))
    zones, rest = zones.take(~solution.exact[rest]), rest[~solution.exact[rest]]
    store(solution, rest, _solve_zones(gauge, members.take(rest), solver, tol, zones))
    return solution


def _solve_zones(
    gauge: Gauge, members: Members, solver: Solver, tol: float | None, zones: Zones
) -> Solution:
    table, count = gauge.table, len(members.tau)
    solution = unproven(zones.coef)
    waiting = np.arange(count)
    while len(waiting):
        whole = ~(zones.rows <= WIDEST_BAND * table.n)
        if whole.any():
            few = solver.for_stragglers(np.full(whole.sum(), table.n), table.p)
            part = solve_whole(table, members.take(waiting[whole]), few, tol, zones.coef[whole])
            store(solution, waiting[whole], part)
        waiting, zones = waiting[~whole], zones.take(~whole)
        if not len(waiting):
            break
        some = members.take(waiting)
        band = gather_band(table, some, zones)
        if tol is not None:
            band = band._replace(allowed=tol * gauge.objective(some, zones.coef))
        rows = band.rows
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
