"""Solve on a band, check on all rows, and widen until every member is proven."""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend.primitives import EPS
from qrscale.direct import Solution, Solver
from qrscale.direct.kernel import store
from qrscale.screening.band import gather_band, solve_band
from qrscale.screening.heaps import flat_planes, prove_heaps
from qrscale.screening.newton import least_band, narrow
from qrscale.screening.pilot import fit_pilot
from qrscale.screening.table import Members, Table
from qrscale.screening.whole import solve_whole
from qrscale.screening.zones import Gauge, Zones

WIDEST_BAND = 0.4  # a band with a larger share of the rows saves nothing
WIDENING = 3
# Sums over nearly collinear columns are rounded. They can stand for the outer rows only while
# that is this small beside the share of rows in the tail.
TAIL_BLUR = 1e-4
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
    count = len(members.tau)
    gauge = Gauge(table) if preprocess and worth_screening(table.n, table.rank, count) else None
    if gauge is None or _is_too_blurred(gauge, members.tau):
        return solve_whole(table, members, solver, tol, None if start is None else start.coef)
    parts: list[Solution] = []
    for some in np.array_split(np.arange(count), -(-count // table.backend.members_at_once)):
        if parts:
            table.forget_marks()
        parts.append(_screen(gauge, members.take(some), solver, tol, start and start.take(some)))
    return Solution(*map(np.concatenate, zip(*parts, strict=True)))


def _is_too_blurred(gauge: Gauge, tau: np.ndarray) -> bool:
    blur = EPS * (gauge.column_sizes @ abs(gauge.table.whitener)).max()
    return blur > TAIL_BLUR * np.minimum(tau, 1 - tau).min()


def _screen(
    gauge: Gauge, members: Members, solver: Solver, tol: float | None, start: Start | None
) -> Solution:
    table = gauge.table
    solution = prove_heaps(
        table, gauge, members, start.coef if start else flat_planes(gauge, members)
    )
    rest = np.flatnonzero(~solution.exact)
    if len(rest):
        members = members.take(rest)
        coef, rows = start.take(rest) if start else fit_pilot(table, members, solver)
        zones = narrow(table, gauge, members, gauge.zones_holding(members, coef, rows))
        store(solution, rest, _solve_zones(table, gauge, members, solver, tol, zones))
    return solution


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
