"""A first plane for each member, from a random sample of the rows."""

import numpy as np

from qrscale.direct import Solver, Task
from qrscale.screening.table import Members, Table

PILOT_TOL = 0.03  # the sample's own error is larger than what this leaves
ANCHORS = 5  # a finer grid of quantiles is interpolated between this many
TAIL_ROWS_PER_COLUMN = 2
COVER = 3.5  # standard errors of the pilot that its first zone spans


def thin_tails(table: Table, members: Members) -> np.ndarray:
    """(B, 2) whether too few sampled rows lie below, or above, a plane to place it by."""
    tails = np.stack([members.tau, 1 - members.tau], axis=1)
    return (tails < _least_tail(table)) & (members.pull is None)


def _least_tail(table: Table) -> float:
    return TAIL_ROWS_PER_COLUMN * table.rank / table.pilot_rows


def fit_pilot(table: Table, members: Members, solver: Solver) -> tuple[np.ndarray, np.ndarray]:
    """Planes (B, p), and how many rows (B,) a zone around each needs to hold the solution."""
    size = table.pilot_rows
    # A plane in a thin tail is started from nearer the middle, and its band gets the whole tail.
    tau = members.tau.clip(_least_tail(table), 1 - _least_tail(table))
    members = members._replace(tau=tau)
    rows = table.n * COVER * np.sqrt(table.rank / size * tau * (1 - tau))
    one_problem = members.pull is None and np.ptp(members.variant) == 0
    if not one_problem or len(np.unique(tau)) <= ANCHORS:
        return _fit(table, members, solver, size), rows
    logits = np.log(tau / (1 - tau))
    anchors = np.linspace(logits.min(), logits.max(), ANCHORS)
    coef = _fit(table, Members(1 / (1 + np.exp(-anchors)), members.variant[:ANCHORS]), solver, size)
    return np.stack([np.interp(logits, anchors, row) for row in np.eye(ANCHORS)], 1) @ coef, rows


def _fit(table: Table, members: Members, solver: Solver, size: int) -> np.ndarray:
    index, stands_for = table.sample(size)[:2]

    def task(some: np.ndarray, rows: int) -> Task:
        scale = np.append(stands_for, np.zeros(rows - len(index)))
        task = table.task(members.take(some), np.resize(index, (1, rows)), scale)
        return task._replace(tol=np.full(len(some), PILOT_TOL))

    return solver.approximate(task, np.full(len(members.tau), len(index)), table.p)
