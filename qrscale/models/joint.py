"""Quantiles that are fitted as one problem: so that they never cross, or with shared slopes.

Each round takes the rows near every plane, and ever fewer of the farther ones, with the exact
score of all. Once no row crosses a plane but those near it, that is the optimum on all rows. A
row at which two planes cross becomes a constraint, and only planes so linked are solved together.
"""

from typing import NamedTuple

import numpy as np

from qrscale.backend.blocks import long_sums
from qrscale.backend.primitives import EPS, TINY, column_squares
from qrscale.design.block import noise
from qrscale.design.constraints import Inequalities
from qrscale.design.dense import Dense
from qrscale.design.whitening import whiten, whiten_closely
from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.options import Options
from qrscale.screening.direct import Solution, unproven
from qrscale.screening.driver import solve_rows
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver, of_members
from qrscale.screening.stacked import Entries, Stacked, approximate, solve_stacked
from qrscale.simplex.finish import TIE_ROUNDINGS

NEAR_ROWS_PER_COLUMN = 12  # a round then leaves under a third of the rows that the last did
GROWTH = 1.1  # of the near rows in each round, so that the last resort is all of them
CLOSE = 1.0  # times the near rows: if no more have strayed, the next round is likely the last
JOINING_PER_COLUMN = 4  # rows at which two planes cross most, or nearly do, in each round
WHOLE_SHARE = 0.25  # of the rows: with so many near, a sample of the others spares too few


class Held(NamedTuple):
    sides: np.ndarray  # (n,) of a plane, that the far rows are taken to keep; 0 for the near ones
    standing_in: np.ndarray  # (n,) the far rows that were drawn, with the weight of others too


def solve_jointly(
    rows: Dense, fitted: int, members: Members, solver: Solver, options: Options
) -> Solution:
    """The members are one response's quantiles. Planes may cross beyond the `fitted` rows."""
    shared, order = options.joint == "composite", members.tau.argsort(kind="stable")
    columns = np.arange(rows.shape[1])
    if shared:
        if not (constant := constant_columns(rows.X[:fitted])).any():
            raise ValueError(
                "joint='composite' needs an intercept: a constant column of X. Write any absorbed "
                "effects as terms, as in C(firm)"
            )
        columns = np.argsort(columns != constant.argmax(), kind="stable")
    apart = solve_rows(rows, members.take(order), solver, None, options.preprocess)
    w = np.ones((1, rows.shape[0])) if rows.w is None else rows.w
    weights = [of_members(w, variant[None])[0] for variant in members.variant[order]]
    limits = solver.constraints
    limits = limits and limits._replace(matrix=limits.matrix[..., columns])
    planes = Planes(rows.X[:, columns], rows.y[0], weights, members.tau[order], fitted, limits)
    found = planes.solve(apart._replace(coef=apart.coef[:, columns]), shared, options.preprocess)
    found = found._replace(coef=found.coef[:, columns.argsort()])
    return Solution(*(field[order.argsort()] for field in found))


class Planes:
    """Those of k rising quantiles, on the columns that are not collinear."""

    def __init__(
        self,
        X: np.ndarray,
        y: np.ndarray,
        weights: list[np.ndarray],
        tau: np.ndarray,
        fitted: int,
        limits: Inequalities | None,
    ) -> None:
        self.kept, whitener = whiten(X, constraints=limits)
        self.X, self.whitener = X.compress(self.kept, axis=1), whitener[self.kept]
        self.y, self.weights, self.tau, self.fitted = y, weights, tau, fitted
        self.limits = limits and limits._replace(matrix=limits.matrix[..., self.kept])
        self.crossings = [np.zeros(0, int) for _ in tau[1:]]  # of each plane with the next

    def solve(self, apart: Solution, shared: bool, preprocess: bool) -> Solution:
        if not self.kept.any():
            return apart
        (k, (n, p)), X = (len(self.tau), self.X.shape), self.X
        self.Z = np.ascontiguousarray(whiten_closely(self.whitener[None], X.T[None])[0].T)
        self.sizes, self.nearness = abs(X).mean(0), 1 / np.sqrt(column_squares(self.Z.T) + 1)
        self.uniform, self.mean_row = noise(np.arange(n)) + 0.5, self.weights[0] @ self.Z
        coef = np.nan_to_num(apart.coef[:, self.kept])
        coef = self._with_shared_slopes(coef) if shared else coef
        settled, unique = apart.exact & (not shared), apart.unique.copy()
        near = np.full(k, NEAR_ROWS_PER_COLUMN * p if preprocess else n, float)
        changed, close = np.ones(k, bool), np.zeros(k, bool)
        while True:
            for t in () if shared else np.flatnonzero(changed[:-1] | changed[1:]).tolist():
                if self._add_crossings(t, coef[t : t + 2]):
                    settled[t : t + 2] = close[t : t + 2] = False
            if settled.all():
                return self._solution(coef, unique)
            changed[:] = False
            for run in self._runs(shared):
                if settled[run].all():
                    continue
                stacked, held = self._stacked(run, coef[run], int(near[run].max()), shared)
                whole, exact = not any(own.sides.any() for own in held), False
                if whole or close[run].all():
                    planes, exact, unique[run] = solve_stacked(stacked)
                    found = planes if exact else None
                else:
                    found = approximate(stacked)
                if found is None and whole:
                    failed = self._solution(coef, unique)
                    return unproven(failed.coef)._replace(objective=failed.objective)
                near[run] *= 2 if found is None else GROWTH
                settled[run] = False
                if found is not None:
                    strays = list(map(self._strays, found, held, strict=True))
                    coef[run], changed[run], settled[run] = found, True, exact and not any(strays)
                    close[run] = max(strays) <= CLOSE * near[run].max()

    def _runs(self, shared: bool) -> list[np.ndarray]:
        apart = [not (shared or len(rows)) for rows in self.crossings]
        return np.split(np.arange(len(self.tau)), np.flatnonzero(apart) + 1)

    def _with_shared_slopes(self, coef: np.ndarray) -> np.ndarray:
        coef = np.median(coef, axis=0) + 0 * coef
        resid = (self.y - self.X @ coef[0])[: self.fitted]
        coef[:, 0] += np.quantile(resid, self.tau) / self.X[0, 0]
        return coef

    def _beyond_rounding(self, excess: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The rows where it is positive, for coefficients of these sizes, which all rows tilt."""
        (rows,) = np.nonzero(excess > 0)
        terms = abs(self.X[rows]) @ sizes + self.sizes @ sizes
        return rows[excess[rows] > TIE_ROUNDINGS * EPS * terms]

    def _add_crossings(self, t: int, pair: np.ndarray) -> bool:
        """Whether these two planes cross at a row that is no constraint yet."""
        excess = self.X @ (pair[0] - pair[1])
        excess[self.crossings[t]] = excess[self.fitted :] = -np.inf
        if not len(crossing := self._beyond_rounding(excess, abs(pair).sum(0))):
            return False
        excess *= self.nearness
        count = min(JOINING_PER_COLUMN * len(pair[0]), int(np.sum(excess > -np.inf)))
        joining = np.union1d(np.argpartition(-excess, count - 1)[:count], crossing[:1])
        self.crossings[t] = np.append(
            self.crossings[t], joining[np.unique(self.X[joining], axis=0, return_index=True)[1]]
        )
        return True

    def _strays(self, coef: np.ndarray, held: Held) -> int:
        """A row that stands for others may not even touch the plane: its dual has their room."""
        margin = held.sides * (self.y - self.X @ coef)
        clear = self._beyond_rounding(margin * held.standing_in, abs(coef))
        crossed = self._beyond_rounding(-margin * ~held.standing_in, abs(coef))
        return len(crossed) + int(held.standing_in.sum()) - len(clear)

    def _stacked(
        self, run: np.ndarray, coef: np.ndarray, near: int, shared: bool
    ) -> tuple[Stacked, list[Held]]:
        """The problem of some planes, and what it assumes of each."""
        places = np.arange(coef.size).reshape(coef.shape)
        if shared:  # the intercepts come first
            places = np.column_stack(
                [np.arange(len(run)), places[:1, 1:] - 1 + len(run) + 0 * places[:, 1:]]
            )
        rows, held, rhs, mean_row = [], [], *np.zeros((2, places.max() + 1))
        for t, plane, own in zip(run, coef, places, strict=True):
            w, tau, resid = self.weights[t], self.tau[t], self.y - self.X @ plane
            chance = self._chance(resid, plane, w, near)
            far, taken = chance < 1, (self.uniform < chance) | (chance == 1)
            (drawn,) = taken.nonzero()
            stands_for, slopes = w[drawn] / chance[drawn], tau - (resid < 0)
            # The drawn rows are solved as for a median, so the rest of their tau is held too.
            duals = w * slopes
            duals[drawn] += stands_for * (tau - 0.5 - slopes[drawn])
            rhs[own] -= long_sums([duals[None, None]], self.Z[None])[0].ravel()
            mean_row[own] += self.mean_row
            rows.append(Entries(own, self.X[drawn], self.Z[drawn], self.y[drawn], stands_for))
            held.append(Held(np.where(resid < 0, -1, 1).astype(np.int8) * far, taken & far))
        limits = [*self._crossing_rows(run, places), *self._limit_rows(places)]
        total = sum(self.weights[t].sum() for t in run)
        return Stacked(rows, limits, places, self.whitener, coef, rhs, total, mean_row), held

    def _chance(self, resid: np.ndarray, plane: np.ndarray, w: np.ndarray, near: int) -> np.ndarray:
        """1 for the rows on the plane and so many near it, and then in inverse to distance."""
        distance = abs(resid) * self.nearness
        distance[distance <= 2 * TIE_ROUNDINGS * EPS * self.sizes @ abs(plane)] = 0
        if (last := near + np.count_nonzero(distance == 0)) >= WHOLE_SHARE * len(w):
            return np.ones(len(w))
        margin = np.partition(distance, last)[last]
        return np.minimum(margin * np.maximum(w / w.mean(), 1) / (distance + TINY), 1)

    def _crossing_rows(self, run: np.ndarray, places: np.ndarray) -> list[Entries]:
        def rise(columns: np.ndarray, rows: np.ndarray) -> np.ndarray:
            return np.hstack([-columns[rows], columns[rows]])

        return [
            Entries(places[at : at + 2].ravel(), rise(self.X, rows), rise(self.Z, rows), 0.0 * rows)
            for at, t in enumerate(run[:-1])
            if len(rows := self.crossings[t])
        ]

    def _limit_rows(self, places: np.ndarray) -> list[Entries]:
        if not self.limits:
            return []
        (columns,), (bound,) = self.limits.scaled(self.whitener[None])
        return [Entries(own, columns.T, columns.T @ self.whitener, bound) for own in places]

    def _solution(self, coef: np.ndarray, unique: np.ndarray) -> Solution:
        every = np.full((len(coef), len(self.kept)), np.nan)
        every[:, self.kept] = coef
        losses = [
            w * (resid := self.y - self.X @ plane) @ (tau - (resid < 0))
            for plane, w, tau in zip(coef, self.weights, self.tau, strict=True)
        ]
        exact = np.ones(len(coef), bool)
        return Solution(every, np.array(losses), 0.0 * exact, exact, unique & self.kept.all())
