"""Solving on every row of a table: for short ones, and as the last resort."""

from dataclasses import replace

import numpy as np

from qrscale.direct import Solution, Solver, Task
from qrscale.direct.kernel import store
from qrscale.screening.table import Members, Table

STRIDE = 4  # of a grid's quantiles, one in so many is solved first, to start the others from
LEAST_GRID = 8 * STRIDE
# With no more rows than this between neighbours, a few pivots beat a fresh interior point.
CLOSE_ROWS = 2.0


def solve_whole(
    table: Table, members: Members, solver: Solver, tol: float | None, start: np.ndarray | None
) -> Solution:
    table.prepare_all()
    if start is None and _is_close_grid(table, members, solver):
        return _from_neighbours(table, members, solver, tol)

    def task(some: np.ndarray, rows: int) -> Task:
        index = np.arange(rows)[None]
        task = table.task(members.take(some), np.minimum(index, table.n - 1), index < table.n)
        return task._replace(
            start=None if start is None else start[some],
            tol=None if tol is None else np.full(len(some), tol),
        )

    return solver.solve(task, np.full(len(members.tau), table.n), table.p)


def _is_close_grid(table: Table, members: Members, solver: Solver) -> bool:
    count = len(members.tau)
    if count < LEAST_GRID or members.pull is not None or np.ptp(members.variant):
        return False
    close = table.n * np.ptp(members.tau) <= CLOSE_ROWS * count
    return solver.method == "simplex" or (solver.method == "auto" and close)


def _from_neighbours(table: Table, members: Members, solver: Solver, tol: float | None) -> Solution:
    """Warm starts for the simplex."""
    tau, order = members.tau, members.tau.argsort()
    first = np.append(order[:-1:STRIDE], order[-1])
    anchors = solve_whole(table, members.take(first), solver, tol, None)
    start = np.stack([np.interp(tau, tau[first], column) for column in anchors.coef.T], axis=1)
    solution = Solution(*(np.empty((len(tau), *part.shape[1:]), part.dtype) for part in anchors))
    rest, simplex = np.setdiff1d(order, first), replace(solver, method="simplex")
    store(solution, first, anchors)
    store(solution, rest, solve_whole(table, members.take(rest), simplex, tol, start[rest]))
    return solution
