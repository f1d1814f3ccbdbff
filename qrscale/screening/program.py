"""Reduce, solve and certify as one pure function, whose capacities are fixed."""

from typing import Any, NamedTuple

from qrscale.backend.loops import map_slices, only_if, taken
from qrscale.backend.primitives import Array, namespace
from qrscale.design.constraints import Inequalities
from qrscale.screening import window
from qrscale.screening.band import Inner, solve_window
from qrscale.screening.direct import Solution, relative_gap
from qrscale.screening.plan import Members, Plan
from qrscale.screening.sides import Coordinates
from qrscale.screening.window import Margins, Reduction


def screened_fit(
    rows: Any,
    members: Members,
    whitener: Array | None,
    tol: Array,
    constraints: Inequalities | None = None,
    *,
    plan: Plan,
    eager: bool = True,
) -> tuple[Answer, Reduction]:
    """For members in groups (G, s).

    Unless `eager`, the last pass waits for the caller if any member needs a wider band first.
    """
    found = window.reduce(rows, members, whitener, tol, constraints, plan=plan)
    rows, xp = rows._replace(nearness=found.nearness), namespace(found.counts)
    windows, variant = rows.windows(found.marks), members.variant[:, 0]

    def solve(groups: Array) -> Inner:
        block, held = windows.gather(groups, variant[groups], plan.capacity)
        start, usable = taken(found.start, groups), held & (found.counts[groups] > 0)
        return solve_window(block.by_group(), start, found.coordinates, usable, plan=plan)

    inner, zone = map_slices(xp, solve, len(variant), plan.together)
    start = found.start.regrouped(members.tau.size)._replace(zone=zone)
    hopeful = (found.counts > 0).repeat(members.tau.shape[1])
    waiting = hopeful & ~xp.isfinite(inner.gap)
    ready = hopeful.any() & (eager | ~waiting.any())
    unproven = inner._replace(gap=xp.inf + inner.gap, exact=inner.exact & False)
    proof = rows, members, found.margins, found.coordinates, found.start.rhs_terms, inner, tol
    solution = only_if(xp, ready, lambda: certified(*proof, closely=plan.closely), unproven)
    return Answer(solution, inner, waiting, found.trusted), found._replace(start=start)


class Answer(NamedTuple):
    solution: Solution  # (G s,); an infinite gap marks the members that are not proven
    inner: Solution  # on the windows alone, with an absolute gap
    waiting: Array  # (G s,) for a wider band or a longer window
    trusted: Array  # whether the whitening was


def certified(
    rows: Any,
    members: Members,
    margins: Margins,
    coordinates: Coordinates,
    rhs_terms: Array,
    inner: Solution,
    tol: Array,
    *,
    closely: bool,
) -> Solution:
    xp, coef = namespace(inner.gap), inner.coef.reshape(*members.tau.shape, -1)
    loss, strayed = window.certify(rows, members, margins, coef, coordinates.sizes)
    exact = inner.exact & (strayed == 0)
    if not closely:  # an edge that is flat within the rounding of raw sums may not be flat
        exact &= inner.unique | ~coordinates.hides_slopes(rhs_terms).ravel()
    gap = relative_gap(inner.gap + strayed, loss, exact)
    proven = exact if tol is None else exact | (gap <= tol)
    return Solution(inner.coef, loss, xp.where(proven, gap, xp.inf), exact, inner.unique & exact)
