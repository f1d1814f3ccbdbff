"""One attempt: the program, and wider bands for the members that it could not solve."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import joined, store, taken
from qrscale.design.block import Block
from qrscale.screening.band import ENOUGH, Inner, Start, solve_window
from qrscale.screening.direct import Solution
from qrscale.screening.plan import WIDENING, Members, Plan
from qrscale.screening.program import certified, screened_fit
from qrscale.screening.sides import Coordinates
from qrscale.screening.solver import Solver
from qrscale.screening.window import Reduction

OVERLONG = 2  # capacities: a longer window holds a mass point, which another attempt will split
HELD_WINDOWS = 4  # times as many as a program holds, so that the threads have some each
WIDEST_BAND = 81  # usual ones: beyond, it is the window or the reach that is at fault


# Solves some members, each a group of its own, from their start.
type Launch = Callable[[Plan, Backend, np.ndarray, Start], Inner]


class Outcome(NamedTuple):
    solution: Solution  # (G s,); an infinite gap marks the members that need another attempt
    near: np.ndarray  # (G s,) whether the coefficients are at least those of the window's optimum
    found: Reduction  # where the backend left it


def attempt(
    rows: Any,
    members: Members,
    whitener: Array | None,
    plan: Plan,
    solver: Solver,
    tol: float | None,
) -> Outcome | None:
    """For members in groups (G, s). None if the design has to be whitened with care first."""
    backend, problem = solver.backend, (members, whitener, tol, solver.constraints)
    answer, found = rows.run(backend, screened_fit, *problem, plan=plan, eager=False)
    solution, inner, waiting, trusted = backend.to_host(answer)
    if not trusted:
        return None
    if waiting.any():
        rows, inner = rows._replace(nearness=found.nearness), joined([inner])
        _solve_on_host(rows, members, found, inner, waiting, plan, backend)
        if np.isfinite(inner.gap).any():
            proof = members, found.margins, found.coordinates, found.start.rhs_terms, inner, tol
            solution = rows.run(backend, certified, *proof, closely=plan.closely)
            solution = backend.to_host(solution)
    return Outcome(solution, np.isfinite(inner.gap), found)


def _solve_on_host(
    rows: Any,
    members: Members,
    found: Reduction,
    inner: Solution,
    waiting: np.ndarray,
    plan: Plan,
    backend: Backend,
) -> None:
    counts, start, coordinates = backend.to_host((found.counts, found.start, found.coordinates))
    group = np.arange(len(counts)).repeat(members.tau.shape[1])
    waiting = waiting & (counts[group] <= OVERLONG * plan.capacity)
    # Where Newton's method has had its turn and left too many rows in doubt, it gets no further.
    widest = WIDEST_BAND / WIDENING * plan.band
    waiting &= (counts[group] > plan.capacity) | (start.zone.rows.ravel() <= ENOUGH * widest)
    groups, host = np.unique(group[waiting]), Backend(backend.progress)
    for share in backend.equal_shares(groups, HELD_WINDOWS * plan.together) if len(groups) else ():
        longest = int(counts[share].max())
        capacity, variant = backend.capacity(longest, plan.capacity), members.variant[share, 0]
        windows = fetched(rows, backend, found.marks, share, variant, capacity, longest)
        place = (group[:, None] == share).argmax(1)
        launch = partial(_launch, windows, place, coordinates)
        (some,) = np.nonzero(waiting & np.isin(group, share))
        # A window that overflowed has not been tried, however short it is.
        wider = plan._replace(capacity=longest, band=min(plan.band, longest - 1))
        widen_bands(launch, inner, some, start, wider, host)


def _launch(
    windows: Block,
    place: np.ndarray,
    coordinates: Coordinates,
    plan: Plan,
    backend: Backend,
    some: np.ndarray,
    start: Start,
) -> Inner:
    window, usable = taken(windows, place[some]), some >= 0
    if len(windows.X) == 1:
        start, usable = start.regrouped(1), usable[:1]
    return solve_window(window, start, coordinates, usable, plan=plan)


def fetched(
    rows: Any,
    backend: Backend,
    marks: Any,
    groups: np.ndarray,
    variant: np.ndarray,
    capacity: int,
    longest: int,
) -> Block:
    """Some groups' windows on the host, with X (G, longest, p)."""
    block = rows.run(backend, _gathered, marks, groups, variant, capacity=capacity)
    X, *vectors, dither = backend.to_host(block)
    return Block._make([X[:, 0, :longest], *(part[..., :longest] for part in vectors), dither])


def _gathered(rows: Any, marks: Any, groups: Array, variant: Array, *, capacity: int) -> Block:
    return rows.windows(marks).gather(groups, variant, capacity)[0]


def widen_bands(
    launch: Launch,
    solution: Solution,
    waiting: np.ndarray,
    start: Start,
    plan: Plan,
    host: Backend,
) -> None:
    """Store the solutions of the members that the plan's band left `waiting`, from wider ones.

    Each band would take longer to compile for than NumPy takes to solve these few.
    """
    start, band = start._replace(zone=joined([start.zone])), plan.band
    while len(waiting) and band < (last := min(WIDEST_BAND * plan.band, plan.capacity)):
        band = min(WIDENING * band, last)
        # Newton's method has its turn with the first, and after that it would get no further.
        always = band <= WIDENING * plan.band or band == plan.capacity
        if len(some := waiting[always | (start.zone.rows[waiting, 0, 0] <= ENOUGH * band)]):
            wider = plan._replace(band=band).sliced(host, 1, start.zone.coef.shape[-1])
            solve = partial(_launch_from, partial(launch, wider, host), start)
            parts = host.map(solve, host.shares(some, wider.together), "solving")
            store(Inner(solution, start.zone), some, joined(parts))
            waiting = waiting[~np.isfinite(solution.gap[waiting])]


def _launch_from(launch: Callable[..., Inner], start: Start, some: np.ndarray) -> Inner:
    return launch(some, taken(start, some))
