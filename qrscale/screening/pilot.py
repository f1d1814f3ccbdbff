"""A first plane for each member, from a random sample of the rows."""

import numpy as np

from qrscale.direct import Solver, Task
from qrscale.screening.table import Members, Table

ROWS_PER_COLUMN = 20
USUAL_ROWS = 1536  # fewer save no time
LONG_TABLE_SHARE = 1 / 64  # on a long table a sample this large saves a sweep
PILOT_TOL = 1e-2  # the sample's own error is larger than what this leaves
ANCHORS = 9  # a finer grid of quantiles is interpolated between this many
COVER = 3.5  # standard errors of the pilot that its first zone spans


def small_sample_rows(table: Table) -> int:
    return max(ROWS_PER_COLUMN * table.rank, min(table.n // 8, USUAL_ROWS))


def fit_pilot(table: Table, members: Members, solver: Solver) -> tuple[np.ndarray, np.ndarray]:
    """Planes (B, p), and how many rows (B,) a zone around each needs to hold the solution."""
    size = max(small_sample_rows(table), int(LONG_TABLE_SHARE * table.n))
    tau, share = members.tau, table.rank / size
    rows = table.n * np.maximum(COVER * np.sqrt(share * tau * (1 - tau)), 2 * share)
    one_problem = members.pull is None and np.ptp(members.variant) == 0
    if not one_problem or len(np.unique(tau)) <= ANCHORS:
        return _fit(table, members, solver, size), rows
    logits = np.log(tau / (1 - tau))
    anchors = np.linspace(logits.min(), logits.max(), ANCHORS)
    coef = _fit(table, Members(1 / (1 + np.exp(-anchors)), members.variant[:ANCHORS]), solver, size)
    return np.stack([np.interp(logits, anchors, row) for row in np.eye(ANCHORS)], 1) @ coef, rows


def _fit(table: Table, members: Members, solver: Solver, size: int) -> np.ndarray:
    index, stands_for = table.sample(size)

    def task(some: np.ndarray, rows: int) -> Task:
        scale = np.append(stands_for, np.zeros(rows - len(index)))
        task = table.task(members.take(some), np.resize(index, (1, rows)), scale)
        return task._replace(tol=np.full(len(some), PILOT_TOL))

    return solver.approximate(task, np.full(len(members.tau), len(index)), table.p)
