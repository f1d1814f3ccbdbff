"""Many variants of one problem, whose solutions lie near its own and so share its window."""

from collections.abc import Callable
from functools import cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import joined, store, taken
from qrscale.backend.progress import with_progress
from qrscale.design.block import Block
from qrscale.design.dense import Dense
from qrscale.design.rank import whiten_rows
from qrscale.screening.attempt import WIDEST_BAND, widen_bands
from qrscale.screening.band import Inner, Start, solve_window
from qrscale.screening.centre import Centre, rows_within, windows_around
from qrscale.screening.direct import Solution, unproven
from qrscale.screening.driver import solve_rows
from qrscale.screening.newton import Zone
from qrscale.screening.plan import WIDEST, Members, Plan
from qrscale.screening.refine import Refinement
from qrscale.screening.sides import Coordinates
from qrscale.screening.solver import Solver
from qrscale.screening.subsample import Plane
from qrscale.screening.survey import survey_rows

VARIANT_SIZE = 2**22  # weights that are held at once
LEAST_TOGETHER = 8
LEAST_BANDS = 3  # a shorter window is solved as quickly whole
REFINED_BANDS = 9  # a shorter design has too small a sample to tell its errors by


class Variants(NamedTuple):
    """A leading axis of 1 is shared."""

    y: Array  # (1 or B, m)
    w: Array
    rhs: Array | None  # (B, p) what the rows outside the window leave to it


type VariantsOf = Callable[[Backend, Block, np.ndarray], Variants]  # some of them, on these rows


class Neighbours(NamedTuple):
    """The variants around one centre. They are one group, which needs no pilot of its own."""

    centre: Centre
    window: Block  # with X (m, p)
    variants: VariantsOf
    rows: np.ndarray  # (B,) within so many, each one's solution lies

    def launch(self, plan: Plan, backend: Backend, some: np.ndarray, start: Start) -> Inner:
        variants, coordinates = self.variants(backend, self.window, some), self.centre.coordinates
        return backend.run(_solve_variants, self.window, variants, start, coordinates, plan=plan)


class Neighbourhood:
    """The rows around planes (k, p) that are known to be optimal."""

    def __init__(
        self, design: Any, tau: np.ndarray, coef: np.ndarray, solver: Solver, preprocess: bool
    ) -> None:
        (n, p), backend = design.shape, solver.backend
        self.design, self.solver, self.preprocess = design, solver, preprocess
        self.tau, self.coef = tau[:, None, None], coef
        self.plan = Plan.of(solver.method_for(n * n, p), n, p, 1)
        rows, size = design.placed(backend, len(tau)), min(self.plan.sample, n)
        nearness, survey = rows.run(backend, _surveyed, None, size=size)
        if not survey.trusted:
            whitening, closely = whiten_rows(design, backend, solver.constraints)
            nearness, survey = rows.run(backend, _surveyed, whitening.whitener, size=size)
            self.plan = self.plan._replace(closely=closely)
        self.rows = rows._replace(nearness=nearness)
        self.sample, coordinates = backend.to_host(survey[:2])
        self.coordinates = coordinates._replace(constraints=solver.constraints)

    @property
    def screens(self) -> bool:
        """The caller's sums over the rows outside are raw, which nearly collinear columns blur."""
        return self.preprocess and not self.plan.closely

    def as_fitted(self, t: int) -> Centre:
        return Centre(self.tau[[t]], Plane.at(self.coef[[t], None]), self.sample, self.coordinates)

    def centre(self, t: int) -> Centre:
        if not self.screens or self.design.shape[0] < REFINED_BANDS * self.plan.band:
            return self.as_fitted(t)
        backend = self.solver.backend.for_stragglers()
        return self.as_fitted(t).refined(Refinement(self.design, self.plan, backend))

    def windows(self, centres: list[Centre], rows: np.ndarray) -> list[Block]:
        """About so many rows around each centre, or all where fewer would not do."""
        narrow = (rows <= WIDEST * self.design.shape[0]) & self.screens
        chosen = list(compress(centres, narrow)), rows[narrow]
        found = iter(windows_around(self.rows, self.solver.backend, *chosen))
        everything = cache(self.everything)
        return [next(found) if is_narrow else everything() for is_narrow in narrow]

    def everything(self) -> Block:
        zone = self.coef[None, :1], np.full((1, 1, 1), np.inf)
        return rows_within(self.rows, self.solver.backend, *zone)[0]

    def solve(self, groups: list[Neighbours], backend: Backend, usual: int) -> list[np.ndarray]:
        """Each group's coefficients (B, p); NaN if unproven.

        Windows of up to the `usual` length share one compiled program, and all share one read.
        """
        n, host = self.design.shape[0], Backend(progress=False)
        starts = [_start(own.centre, own.rows, partial=len(own.window.X) < n) for own in groups]
        found = [Inner(unproven(start.zone.coef[:, 0]), joined([start.zone])) for start in starts]
        plans = {
            at: self._plan(own, backend, usual)
            for at, own in enumerate(groups)
            if self._is_near(own)
        }
        slices = [
            (at, some)
            for at, plan in plans.items()
            for some in backend.equal_shares(np.arange(len(groups[at].rows)), plan.together)
        ]

        filled = {
            at: groups[at]._replace(window=groups[at].window.filled(plan.capacity))
            for at, plan in plans.items()
        }

        def launch(part: tuple[int, np.ndarray]) -> Inner:
            at, some = part
            return filled[at].launch(plans[at], backend, some, taken(starts[at], some))

        parts = backend.to_host(backend.map(launch, slices, "resampling"))
        for (at, some), part in zip(slices, parts, strict=True):
            store(found[at], some, part)
        numbers = range(len(groups))
        for at in with_progress(numbers, len(groups), "widening", backend.progress):
            own, (solution, zone) = groups[at], found[at]
            if at in plans:
                waiting = np.flatnonzero(~np.isfinite(solution.gap))
                plan = plans[at]._replace(capacity=len(own.window.X))
                start = starts[at]._replace(zone=zone)
                widen_bands(own.launch, solution, waiting, start, plan, host)
            self._solve_afresh(own, solution)
        return [np.where(own.exact[:, None], own.coef, np.nan) for own, _ in found]

    def _extent(self, window: Block) -> tuple[bool, bool]:
        """Whether it is the whole design, and whether it is longer than the widest band."""
        return len(window.X) == self.design.shape[0], len(window.X) > WIDEST_BAND * self.plan.band

    def _is_near(self, own: Neighbours) -> bool:
        """Variants that need every row of a long design are too far off to start at the centre."""
        whole, long = self._extent(own.window)
        return self.preprocess and not (whole and (own.centre.errors or long))

    def _plan(self, own: Neighbours, backend: Backend, usual: int) -> Plan:
        (m, p), n = own.window.X.shape, self.design.shape[0]
        capacity = backend.padded(m, steps=4) if m == n else backend.capacity(m, usual)
        band = capacity if m < LEAST_BANDS * self.plan.band else self.plan.band
        plan = self.plan._replace(capacity=capacity, band=band).sliced(backend, 1, p)
        # The variants share the window's rows, and alone one would be all overhead.
        return plan._replace(
            together=max(plan.together, min(LEAST_TOGETHER, backend.window_size // capacity), 1)
        )

    def _solve_afresh(self, own: Neighbours, solution: Solution) -> None:
        # The widest band held all of a shorter window, so there the fault is the window's.
        failed = np.flatnonzero(~solution.exact & any(self._extent(own.window)))
        for at in range(0, len(failed), size := max(VARIANT_SIZE // len(own.window.X), 1)):
            some = failed[at : at + size]
            y, w, rhs = own.variants(Backend(), own.window, some)
            held = None if rhs is None else np.full(len(some), _duals(own.centre))
            members = Members(own.centre.tau.repeat(len(some)), np.arange(len(some)), rhs, held)
            problem = Dense(own.window.X, y, w), members, self.solver, None, self.preprocess
            store(solution, some, solve_rows(*problem))


def _solve_variants(
    window: Block, variants: Variants, start: Start, coordinates: Coordinates, *, plan: Plan
) -> Inner:
    if variants.rhs is not None:
        start = start._replace(rhs=variants.rhs[:, None] @ coordinates.whitener)
    window = window._replace(X=window.X[None], y=variants.y[None], w=variants.w[None])
    return solve_window(window, start.regrouped(1), coordinates, np.ones(1, bool), plan=plan)


def _start(centre: Centre, rows: np.ndarray, partial: bool) -> Start:
    """At the centre, in a window that is all rows unless it is `partial`."""
    typical, rows = centre.zone(np.median(rows)), rows[:, None, None]
    each, (sample, stands_for), coordinates = np.ones(rows.shape), centre.sample, centre.coordinates
    zone = Zone(typical.coef * each, typical.width * rows / typical.rows, rows, typical.even * each)
    outer = sample.column_sums(sample.w * stands_for) @ coordinates.whitener * each * partial
    terms = _duals(centre) * coordinates.blur(closely=False) * each * partial
    return Start(centre.tau * each, zone, 0 * outer, terms, outer, None)


def _duals(centre: Centre) -> float:
    """About the sum of all rows' absolute duals."""
    plane = np.zeros(1, int), centre.tau, centre.plane.coef
    return centre.sample.loss_and_duals(*plane)[1].item()


def _surveyed(rows: Any, whitener: Array | None, *, size: int) -> tuple[Any, Any]:
    rows, survey = survey_rows(rows, size, whitener)
    return rows.nearness, survey
