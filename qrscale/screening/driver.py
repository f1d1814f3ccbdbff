"""Reduce, solve and certify, and refine the members that failed."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qrscale.backend.loops import store
from qrscale.design.dense import Dense
from qrscale.design.rank import whiten_rows
from qrscale.design.repeats import Repeats
from qrscale.design.whitening import Whitening
from qrscale.screening.attempt import Outcome, attempt
from qrscale.screening.direct import Solution, unproven
from qrscale.screening.plan import (
    Members,
    Plan,
    band_rows,
    group_count,
    least_tail,
    worth_screening,
)
from qrscale.screening.refine import Refinement
from qrscale.screening.sides import Coordinates
from qrscale.screening.solver import Solver
from qrscale.screening.subsample import Subsample
from qrscale.screening.survey import Sample
from qrscale.screening.whole import solve_whole

REFINED_ROWS = 2**24  # of all the members that are refined in step: each keeps every row's reach
MOST_LEFT = 0.5  # of the rows, once equal ones are merged: more are refined as quickly


def solve_rows(
    rows: Any, members: Members, solver: Solver, tol: float | None, preprocess: bool
) -> Solution:
    """Solutions on a `Dense` or `Streamed` design. A collinear column gets NaN coefficients."""
    driver, (n, p), count = Driver(rows, members, solver, tol), rows.shape, len(members.tau)
    if preprocess and worth_screening(n, p, count):
        driver.screen()
    driver.solve_whole()
    if driver.whitening is None or (kept := driver.whitening.kept).all():
        return driver.solution
    coef = np.where(kept, driver.solution.coef, np.nan)
    return driver.solution._replace(coef=coef, unique=np.zeros(count, bool))


class Driver:
    """Each step takes the members that those before it left with an infinite gap."""

    def __init__(self, rows: Any, members: Members, solver: Solver, tol: float | None) -> None:
        self.rows, self.members, self.solver, self.tol = rows, members, solver, tol
        self.everyone = np.arange(len(members.tau))
        self.solution = unproven(np.zeros((len(members.tau), rows.shape[1])))
        self.near = np.zeros(len(members.tau), bool)  # whether a failed member's plane is close
        self.whitening: Whitening | None = None  # once it has been found from all rows
        self.closely = False  # whether that showed nearly collinear columns

    def screen(self) -> None:
        backend, waiting = self.solver.backend, self.everyone
        waiting = waiting[np.lexsort((self.members.tau[waiting], self.members.variant[waiting]))]
        shares = -(-len(waiting) // backend.members_at_once)
        for some in np.array_split(waiting, shares) if shares else ():
            for groups, plan in self._groups(some):
                self._screen(groups, plan)
        self.solver = self.solver.for_stragglers()

    def solve_whole(self) -> None:
        if len(some := self._failed(self.everyone)):
            problem = self._whiten().whitener, self.members.take(some), self.solver, self.tol
            start = self.solution.coef[some] if self.near[some].all() else None
            store(self.solution, some, solve_whole(self.rows.whole(), *problem, start))

    def _failed(self, some: np.ndarray) -> np.ndarray:
        return some[~np.isfinite(self.solution.gap[some])]

    def _groups(self, some: np.ndarray) -> Iterator[tuple[np.ndarray, Plan]]:
        """Members as (programs, G, s), whose quantiles rise, with those in thin tails apart."""
        (n, p), members, backend = self.rows.shape, self.members.take(some), self.solver.backend
        plan = Plan.of(self.solver.method_for(len(some) * band_rows(p), p), n, p, len(some))
        thin = np.minimum(members.tau, 1 - members.tau) < least_tail(n, p)
        if len(bulk := some[~thin]):
            shared = members.are_one_problem and self.rows.in_memory
            count = group_count(len(bulk)) if shared else len(bulk)
            programs = min(backend.programs(), count) if self.rows.in_memory else 1
            count += -count % programs
            size = -(-len(bulk) // count)
            groups = np.pad(bulk, (0, count * size - len(bulk)), "edge").reshape(programs, -1, size)
            spanning = plan.spanning(n, size / len(bulk)) if size > 1 else plan
            yield groups, spanning.sliced(backend, size, p)
        if thin.any():
            yield some[None, thin, None], plan.for_thin_tails(n, p).sliced(backend, 1, p)

    def _screen(self, shares: np.ndarray, plan: Plan) -> None:
        backend = self.solver.backend
        rows = self.rows.placed(backend, shares[0].size)

        def first(groups: np.ndarray) -> Outcome | None:
            whitener = self.whitening and self.whitening.whitener
            if whitener is not None and not whitener.size:
                return None
            members, own = self.members.take(groups), plan._replace(closely=self.closely)
            if outcome := attempt(rows, members, whitener, own, self.solver, self.tol):
                store(self.solution, groups.ravel(), outcome.solution)
                self.near[groups.ravel()] = outcome.near
            return outcome

        outcomes = backend.map(first, list(shares), "screening")
        if not all(outcomes) and not self.whitening:
            self._whiten()
            outcomes = backend.map(first, list(shares), "screening")
        if outcomes[0] and all(outcomes) and len(failed := self._failed(np.unique(shares))):
            found = outcomes[0].found
            sample, coordinates, terms = backend.to_host(
                (found.sample, found.coordinates, found.start.rhs_terms)
            )
            closely = self.closely or bool(coordinates.hides_slopes(terms).any())
            self._solve_merged(failed, sample)
            if len(failed := self._failed(failed)):
                self._refine(failed, sample, coordinates, plan._replace(closely=closely))

    def _solve_merged(self, failed: np.ndarray, sample: Sample) -> None:
        """Equal rows make mass points, which are gone when each set of them is one row."""
        if not (self.rows.in_memory and _shows_repeats(sample, self.rows.shape[0])):
            return
        X, y, w = self.solver.backend.to_host(self.rows[:3])
        first, _ = repeats = Repeats.of(X, y.T)
        if repeats.share <= MOST_LEFT:
            w = repeats.summed(np.ones_like(y[:1]) if w is None else w)
            problem = self.members.take(failed), self.solver.for_stragglers(), self.tol
            store(
                self.solution, failed, solve_rows(Dense(X[first], y[:, first], w), *problem, True)
            )

    def _refine(
        self, failed: np.ndarray, sample: Sample, coordinates: Coordinates, plan: Plan
    ) -> None:
        backend, (n, p) = self.solver.backend.for_stragglers(), self.rows.shape
        refinement = Refinement(self.rows, plan._replace(band=band_rows(p)), backend)
        together = min(backend.in_step(2 * plan.sample, p), REFINED_ROWS // n)

        def refine(some: np.ndarray) -> None:
            subsample = Subsample.of(sample, self.members.take(some[:, None]), coordinates)
            near = self.solution.coef[some] if self.near[some[0]] else None
            store(self.solution, some, refinement.solve(subsample, near))

        kinds = filter(len, (failed[self.near[failed]], failed[~self.near[failed]]))
        shares = [some for kind in kinds for some in backend.shares(kind, together)]
        # Processes must pass over a stream in one order.
        backend.map(refine, shares, "refining") if self.rows.in_memory else list(
            map(refine, shares)
        )

    def _whiten(self) -> Whitening:
        if not self.whitening:
            solver = self.solver
            self.whitening, self.closely = whiten_rows(
                self.rows, solver.backend, solver.constraints
            )
        return self.whitening


def _shows_repeats(sample: Sample, n: int) -> bool:
    """Whether as many sampled rows are equal as would be if all n came in pairs."""
    live = sample.stands_for.ravel() > 0
    repeats = Repeats.of(sample.rows.X[live], sample.rows.y[:, 0, live].T)
    return repeats.share <= 1 - live.sum() / (2 * n)
