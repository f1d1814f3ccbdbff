"""A first plane for each member, from a random sample of the rows."""

import numpy as np

from qrscale.backend.primitives import EPS
from qrscale.direct import Solver, Task
from qrscale.screening.table import Members, Table

ROWS_PER_COLUMN = 20
USUAL_ROWS = 1536  # fewer save no time, and on long tables more save a sweep
PILOT_TOL = 1e-2  # the sample's own error is larger than what this leaves
ANCHORS = 9  # a finer grid of quantiles is interpolated between this many


def pilot_rows(n: int, rank: int) -> int:
    return max(ROWS_PER_COLUMN * rank, min(n // 8, USUAL_ROWS), n // 64)


class Pilot:
    """The sample, which also tells how many rows lie within any distance of a plane."""

    def __init__(self, table: Table) -> None:
        self.table, survey = table, table.survey
        rate = pilot_rows(table.n, table.rank) / table.n
        self.index = np.flatnonzero(survey.priority < rate)
        self.stands_for = 1 / np.minimum(rate * survey.importance[self.index], 1)
        self.X = np.asarray(table.take(np.zeros(1, int), self.index[None])[0][0])

    def planes(self, members: Members, solver: Solver) -> np.ndarray:
        one_problem = members.pull is None and np.ptp(members.variant) == 0
        logits = np.log(members.tau / (1 - members.tau))
        if not one_problem or len(np.unique(logits)) <= ANCHORS:
            return self._fit(members, solver)
        anchors = np.linspace(logits.min(), logits.max(), ANCHORS)
        coef = self._fit(Members(1 / (1 + np.exp(-anchors)), members.variant[:ANCHORS]), solver)
        return np.stack([np.interp(logits, anchors, row) for row in np.eye(ANCHORS)], 1) @ coef

    def _fit(self, members: Members, solver: Solver) -> np.ndarray:
        def task(some: np.ndarray, rows: int) -> Task:
            index = np.resize(self.index, (1, rows))
            scale = np.pad(self.stands_for, (0, rows - len(self.index)))
            task = self.table.task(members.take(some), index, scale)
            return task._replace(tol=np.full(len(some), PILOT_TOL))

        return solver.approximate(task, np.full(len(members.tau), len(self.index)), self.table.p)

    def residuals(self, members: Members, coef: np.ndarray) -> np.ndarray:
        y = self.table.y
        y = y[:, self.index] if len(y) == 1 else y[members.variant[:, None], self.index]
        return y - coef @ self.X.T

    def distances(self, members: Members, coef: np.ndarray) -> np.ndarray:
        return abs(self.residuals(members, coef)) / self.table.survey.reach[self.index]

    def largest_move(self, step: np.ndarray) -> np.ndarray:
        """The most that a change of coefficients moves any row, for its reach."""
        return (abs(step @ self.X.T) / self.table.survey.reach[self.index]).max(-1)

    def width_holding(self, members: Members, coef: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The width of the zone around each plane that holds about so many of the table's rows."""
        distances = np.sort(self.distances(members, coef))
        size = len(self.index)
        place = np.minimum(rows * size / self.table.n, size - 1).astype(int)
        return distances[np.arange(len(coef)), place]

    def rows_within(self, members: Members, coef: np.ndarray, width: np.ndarray) -> np.ndarray:
        """At least how many rows each zone holds: a count that notices heaps."""
        inside = self.distances(members, coef) <= width[:, None]
        sampled = inside.sum(-1)
        return (inside @ self.stands_for) * np.maximum(1 - 3 / np.sqrt(sampled + EPS), 0)

    def least_width(self, members: Members, coef: np.ndarray) -> np.ndarray:
        """Outside a zone this wide, rounding cannot change which side a row is on."""
        sizes = np.sqrt(self.stands_for @ self.X**2 / self.table.n)
        typical = np.sqrt(self.distances(members, coef)).mean(-1) ** 2
        return 64 * EPS * self.table.p * (abs(coef) @ sizes) + 1e-9 * typical + 1e-200

    def objective(self, members: Members, coef: np.ndarray) -> np.ndarray:
        resid, tau = self.residuals(members, coef), members.tau[:, None]
        w = self.table.take(members.variant, self.index[None])[2]
        return (w * np.maximum(tau * resid, (tau - 1) * resid)) @ self.stands_for
