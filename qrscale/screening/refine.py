"""The members that the program could not prove: subsamples that close in on their planes.

Each pass takes the exact score at the plane, and adds some of the rows still in doubt. Solved with
that score, the subsample gives a better plane. When few rows are in doubt, all of them are solved.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import store, taken
from qrscale.design.block import Block, Sums
from qrscale.design.leverage import Errors
from qrscale.design.programme import total
from qrscale.screening.attempt import fetched
from qrscale.screening.band import Start, solve_window
from qrscale.screening.direct import Solution, unproven
from qrscale.screening.mass_point import prove_on_mass_point
from qrscale.screening.newton import Zone
from qrscale.screening.plan import WIDEST, Plan
from qrscale.screening.program import certified
from qrscale.screening.sides import Coordinates
from qrscale.screening.subsample import Estimate, Subsample, reached
from qrscale.screening.window import Margins

DOUBT = 4.0  # standard errors, within which a row may yet change its side
LEAST_BANDS = 10  # in a window: a shorter one saves less than the passes of a failure cost
MAX_FAILURES = 3  # of windows: together they have cost about as much as all rows
SOLVED_SHARE = 0.05  # of the rows: solving so many costs as much as another pass and subsample
SHRINK = 0.6  # of the rows in doubt: a pass that leaves more shows that the next would gain little
GROWTH = 2  # of the doubt, each time that solving all the rows in it has failed


class Doubt(NamedTuple):
    """Which rows may yet change their sides, for B members that take their passes together."""

    subsample: Subsample
    estimate: Estimate
    margins: Margins
    within: np.ndarray  # (B, 1, m) which of the subsample's rows lie between them
    rows: np.ndarray  # (B,) about how many of all do

    def take(self, some: np.ndarray) -> Doubt:
        return Doubt(self.subsample.take(some), *taken(self[1:], some))


class Drawn(NamedTuple):
    """Some or all of the rows in doubt, and what the others leave to them."""

    design: Any  # with the reach and the dither that chose them
    marks: Any
    counts: np.ndarray  # (B,)
    start: Start


class Refinement:
    def __init__(self, rows: Any, plan: Plan, backend: Backend) -> None:
        self.rows, self.plan, self.backend = rows, plan, backend
        self.n, self.p = rows.shape

    def solve(self, subsample: Subsample, near: np.ndarray | None) -> Solution:
        """`near` (B, p) are windows' optima, which some rows outside them did not bear out."""
        if near is not None:
            return self._solve(subsample, subsample.about(near[:, None]), 1)
        optimum = subsample.optimum()
        solution = prove_on_mass_point(self.rows, subsample, optimum, self.plan, self.backend)
        if (left := ~solution.exact).any():
            subsample = subsample.take(left)
            estimate = subsample.estimate(taken(optimum, left))
            store(solution, left, self._solve(subsample, estimate, 1))
        return solution

    def close_in(self, subsample: Subsample, rows: float) -> Estimate:
        """For one member, an estimate that leaves so many rows in doubt, or as few as it can."""
        estimate = subsample.estimate(subsample.optimum())
        return next(self._closed_in(subsample, estimate, rows, 1, 0))[1].estimate

    def _solve(self, subsample: Subsample, estimate: Estimate, spread: float) -> Solution:
        solution = unproven(estimate.plane.coef[:, 0])
        enough = spread * (SOLVED_SHARE * self.n + self.plan.sample)
        for some, doubt in self._closed_in(subsample, estimate, enough, spread, LEAST_BANDS):
            if (hopeful := doubt.rows <= WIDEST * self.n).any():
                store(solution, some[hopeful], self._solve_in_doubt(doubt.take(hopeful), spread))
        return solution

    def _closed_in(
        self, subsample: Subsample, estimate: Estimate, enough: float, spread: float, bands: int
    ) -> Iterator[tuple[np.ndarray, Doubt]]:
        """The members that come to have few `enough` rows in doubt, after each pass."""
        some, before = np.arange(len(estimate.error)), np.array(np.inf)
        while True:
            doubt = self._doubt(subsample, estimate, spread, bands)
            closing = (enough < doubt.rows) & (doubt.rows < SHRINK * before)
            if not closing.all():
                yield some[~closing], doubt.take(~closing)
            if not closing.any():
                return
            some, doubt = some[closing], doubt.take(closing)
            rate, before = self.plan.sample / doubt.rows[:, None, None], doubt.rows
            drawn = self._draw(doubt, rate)
            subsample, estimate = self._step(doubt, drawn, np.arange(len(some)), rate)

    def _doubt(self, subsample: Subsample, estimate: Estimate, spread: float, bands: int) -> Doubt:
        (plane, errors, error), least = estimate, spread * bands * self.plan.band
        distances = subsample.residuals(plane) * errors.nearness(subsample.rows)
        margin = reached(abs(distances), subsample.stands_for, least)
        margin = np.maximum(spread * DOUBT * error, margin)
        margin += subsample.coordinates.least_width(plane.coef)
        # A tail is sparse, so the plane can be far off there, and all its rows cost little.
        below, above = (
            np.where(self.n * share <= least, np.inf, margin)
            for share in (subsample.tau, 1 - subsample.tau)
        )
        within = (distances >= -below) & (distances <= above)
        rows = np.where(np.isfinite(error), total(subsample.stands_for * within), np.inf)
        return Doubt(subsample, estimate, Margins(plane.coef, below, above), within, rows.ravel())

    def _solve_in_doubt(self, doubt: Doubt, spread: float) -> Solution:
        """On all the rows in doubt. Where that fails, they make for a better estimate."""
        drawn, count = self._draw(doubt, np.inf), len(doubt.rows)
        members, coordinates = doubt.subsample[2:]
        solution = unproven(doubt.margins.anchors[:, 0])
        slices = [some for some, _ in Backend().slices(drawn.counts, self.p)]
        for some in slices:
            block, start = self._fetched(doubt, drawn, some), taken(drawn.start, some)
            plan = self.plan._replace(band=block.X.shape[1])
            store(
                solution, some, solve_window(block, start, coordinates, some < count, plan=plan)[0]
            )
        if solution.exact.any():
            proof = members, doubt.margins, coordinates, drawn.start.rhs_terms, solution, None
            proven = drawn.design.run(self.backend, certified, *proof, closely=self.plan.closely)
            store(solution, slice(None), self.backend.to_host(proven))
        for some in slices if GROWTH * spread < GROWTH**MAX_FAILURES else ():
            if len(failed := some[~solution.exact[some]]):
                closer = self._step(doubt, drawn, failed, np.inf)
                store(solution, failed, self._solve(*closer, GROWTH * spread))
        return solution

    def _step(
        self, doubt: Doubt, drawn: Drawn, some: np.ndarray, rate: Any
    ) -> tuple[Subsample, Estimate]:
        block, start = self._fetched(doubt, drawn, some), taken(drawn.start, some)
        subsample, estimate, _, within, _ = doubt.take(some)
        duals = block.w * (start.tau - (block.dithered(start.zone.coef) < 0))
        imbalance = block.column_sums(duals) @ subsample.whitener - start.rhs
        subsample = subsample.joined(block, within, rate)
        return subsample, subsample.step(estimate.plane, imbalance)

    def _draw(self, doubt: Doubt, rate: Any) -> Drawn:
        (subsample, (plane, errors, _)), backend, closely = (
            doubt[:2],
            self.backend,
            self.plan.closely,
        )
        members, coordinates = subsample[2:]
        rows = plane.dithering(self.rows.placed(backend, len(doubt.rows) * self.p))
        arrays = errors, members.variant[:, 0], doubt.margins, coordinates, rate
        nearness, marks, found = rows.run(backend, _surveyed, *arrays, closely=closely)
        (above, below), counts = backend.to_host(found)
        duals, ones = total(subsample.mass * abs(subsample.slopes(plane))), np.ones(counts.shape)
        zone = Zone(plane.coef, ones, ones, ones)  # its band is all of it
        start = Start.of(members, zone, above, below, duals, coordinates, closely)
        return Drawn(rows._replace(nearness=nearness), marks, counts.ravel().clip(1), start)

    def _fetched(self, doubt: Doubt, drawn: Drawn, some: np.ndarray) -> Block:
        variant, longest = doubt.subsample.members.variant[some, 0], int(drawn.counts[some].max())
        sizes = self.backend.capacity(longest, self.plan.capacity), longest
        block = fetched(drawn.design, self.backend, drawn.marks, some, variant, *sizes)
        block = block._replace(nearness=np.ones((1, 1, block.X.shape[1])))  # none is held to a side
        return taken(doubt.estimate.plane, some).dithering(block)


def _surveyed(rows: Any, errors: Errors, *arrays: Any, closely: bool) -> tuple[Any, ...]:
    rows, sums, marks = rows.survey(errors, _drawn_in_doubt, *arrays, closely=closely)
    return rows.nearness, marks, (sums, rows.count(marks))


def _drawn_in_doubt(
    block: Block,
    variant: Array,
    margins: Margins,
    coordinates: Coordinates,
    rate: Array,
    *,
    closely: bool,
) -> tuple[Sums, Array]:
    """The whitened sums of w x over the other rows above and below, and the rows drawn."""
    block = block.of(variant)
    distances = block.distances(margins.anchors)
    drawn = ~((distances < -margins.below) | (distances > margins.above))
    drawn &= block._replace(nearness=1).drawn(rate, coordinates.mean_weight)
    sides = (distances >= 0) & ~drawn, (distances < 0) & ~drawn
    weights = tuple(block.weighted(side.astype(float)) for side in sides)
    return coordinates.sums(block, weights, closely), block.live(drawn)
