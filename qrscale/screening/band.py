"""From a window to each member's band: solve on it, and check the window's other rows."""

from functools import partial
from typing import NamedTuple

from qrscale.backend.blocks import count_set, packed, positions
from qrscale.backend.loops import each, only_where, while_loop
from qrscale.backend.primitives import Array, apply, namespace
from qrscale.design.block import Block
from qrscale.design.programme import total
from qrscale.screening import direct
from qrscale.screening.direct import Solution, Task
from qrscale.screening.newton import Smoothed, Zone, narrow, width_holding
from qrscale.screening.plan import Members, Plan
from qrscale.screening.sides import Coordinates, settled_residuals

FILL = 0.9  # of a band: the rest is room for strays
ENOUGH = 1.25  # bands in a zone: its solution nearly always lies well within it
HOPELESS = 3.0  # bands in a zone, from which it seldom does
ROUNDS = 4  # in which strays join a band, before it is given up
PROBE_ROWS = 256  # enough to show how far a step moves the plane
BAND_SHARE = 0.5  # of the allowed gap; the rest is for rows that stray
WINDOW_SHARE = 0.8  # and with the window's strays; the rest is for those outside it


class Start(NamedTuple):
    """What the members of a window are solved from. Arrays lead with (G, s)."""

    tau: Array  # (G, s, 1)
    zone: Zone
    rhs: Array  # (G, s, rank) whitened
    rhs_terms: Array  # (G, s, 1) the size of a sum that is rounded as much
    outer_row: Array  # (G, s, rank) the whitened sum of w x outside the window
    allowed: Array | None  # (G, s, 1) the absolute gap that the tolerance allows

    @classmethod
    def of(
        cls,
        members: Members,
        zone: Zone,
        above: Array,
        below: Array,
        duals: Array,
        coordinates: Coordinates,
        closely: bool,
    ) -> Start:
        tau = members.tau[..., None]
        rhs, terms = outer_rhs(
            members, tau * above + (tau - 1) * below, duals, coordinates, closely
        )
        outer_row = namespace(rhs).broadcast_to(above + below, rhs.shape)
        return cls(tau, zone, rhs, terms, outer_row, None)

    def regrouped(self, groups: int) -> Start:
        return each(lambda field: field.reshape(groups, -1, field.shape[-1]), self)


def outer_rhs(
    members: Members, score: Array, duals: Array, coordinates: Coordinates, closely: bool
) -> tuple[Array, Array]:
    """`Start.rhs` and its terms, from the held rows' whitened score, and all |duals|."""
    rhs, terms = -score, duals * coordinates.blur(closely)
    if members.rhs is not None:
        rhs += members.rhs @ coordinates.whitener
    if members.held is not None:
        terms += members.held[..., None] * coordinates.blur(closely=False)
    return rhs, terms


class Inner(NamedTuple):
    """What holds if the rows outside the window keep their sides."""

    solution: Solution  # (G s,) whose gap is absolute, and infinite where there is none
    zone: Zone  # (G s, 1, ...) as far as Newton's method got


class Round(NamedTuple):
    number: Array
    sides: Array  # (G, s, m)
    active: Array  # (G, s, 1)
    solution: Solution  # (G s,)


def solve_window(
    window: Block, start: Start, coordinates: Coordinates, usable: Array, *, plan: Plan
) -> Inner:
    """For the groups whose window is `usable` (G,)."""
    xp, tau, live = namespace(start.tau), start.tau, window.w > 0
    count, all_fit = tau.size, count_set(packed(live)) <= plan.band
    usable = usable[:, None, None] & (tau > 0)
    enough = xp.where(usable & ~all_fit, ENOUGH * plan.band, xp.inf)
    zone = _narrowed(window, start, coordinates, enough, plan.closely)
    usable &= (zone.rows <= HOPELESS * plan.band) | all_fit
    mean_row = start.outer_row + coordinates.sums(window, (window.w,), closely=False)[0]
    start = start._replace(zone=zone, outer_row=mean_row)

    def has_room(sides: Array) -> Array:
        return count_set(packed(live & (sides == 0))) <= plan.band

    def solve(state: Round) -> Round:
        task = _task(window, state.sides, start, coordinates, plan)
        kernel = partial(_solve_band, method=plan.method)
        solution = only_where(xp, state.active.ravel(), kernel, task, state.solution)
        resid = settled_residuals(window, solution.coef.reshape(zone.coef.shape), coordinates.sizes)
        resid *= state.sides
        strays, gap = resid < 0, solution.gap.reshape(tau.shape)
        proven = kept = count_set(packed(strays)) == 0
        if start.allowed is not None:
            gap = gap - total(xp.minimum(resid, 0) * window.w)
            proven = kept | (gap <= WINDOW_SHARE * start.allowed)
        sides = state.sides * ~strays
        again = state.active & ~proven & xp.isfinite(gap) & has_room(sides)
        gap = xp.where(proven & xp.isfinite(gap), gap, xp.inf).ravel()
        exact = solution.exact & kept.ravel()
        checked = solution._replace(gap=gap, exact=exact, unique=solution.unique & exact)
        solution = each(
            lambda new, old: xp.where(state.active.ravel(), new.T, old.T).T, checked, state.solution
        )
        return Round(state.number + 1, sides, again, solution)

    zeros = xp.zeros(count)
    nothing = Solution(zone.coef.reshape(count, -1), zeros, zeros + xp.inf, zeros > 0, zeros > 0)
    sides = _sides(window, tau, zone, plan.band, all_fit)
    first = Round(xp.asarray(0), sides, usable & has_room(sides), nothing)
    last = while_loop(xp, lambda r: (r.number < ROUNDS) & r.active.any(), solve, first)
    return Inner(last.solution, each(lambda field: field.reshape(count, 1, -1), zone))


def _sides(window: Block, tau: Array, zone: Zone, band: int, all_fit: Array) -> Array:
    """(G, s, m) 1 for rows held above the plane, -1 below, and 0 in the band or of no weight."""
    xp, distances, live = namespace(tau), window.distances(zone.coef), window.w > 0

    def limits(width: Array) -> tuple[Array, Array]:
        """A tail grows sparser with its distance, so its rows are nearer in rank than they look."""
        stretched = width / xp.maximum(1 - width / zone.scale, 0)
        return -xp.where(tau > 0.5, width, stretched), xp.where(tau > 0.5, stretched, width)

    def held(width: Array) -> Array:
        low, high = limits(width)
        return count_set(packed(live & (distances >= low) & (distances <= high)))

    wanted = FILL * band
    width = width_holding(held, wanted, zone.width * wanted / zone.rows * ~all_fit)
    low, high = limits(width)
    live = live & ~all_fit
    return ((distances > high) & live).astype(xp.int8) - ((distances < low) & live)


def _task(window: Block, sides: Array, start: Start, coordinates: Coordinates, plan: Plan) -> Task:
    """The members' programmes on their bands, in one list. `outer_row` is now of all rows."""
    xp, tau = namespace(start.tau), start.tau
    duals = xp.clip(sides.astype(float), tau - 1, tau)
    duals *= window.w
    rhs = start.rhs - coordinates.sums(window, (duals,), plan.closely)[0]
    terms = start.rhs_terms + total(abs(duals)) * coordinates.blur(plan.closely)
    rows = window.take(*positions(packed(window.live(sides == 0)), plan.band))
    parts = *rows[:3], tau[..., 0], start.zone.coef, rhs, terms, start.outer_row
    X, y, w, tau, centre, *outside = (
        part.reshape(start.tau.size, *part.shape[2:]) for part in parts
    )
    task = Task(X, y, w, tau, coordinates.whitener[None], centre, None, *outside)
    task = task._replace(constraints=coordinates.constraints)
    if start.allowed is None:
        return task
    resid = y - apply(X, centre)
    loss = (w * resid * (tau[:, None] - (resid < 0))).sum(-1)
    return task._replace(tol=xp.minimum(BAND_SHARE * start.allowed.ravel() / loss, 0.5))


def _narrowed(
    window: Block, start: Start, coordinates: Coordinates, enough: Array, closely: bool
) -> Zone:
    xp, step = namespace(start.tau), -(-window.X.shape[1] // PROBE_ROWS)
    nearness = (window.nearness * (window.w > 0).any(1, keepdims=True))[..., ::step]
    probe = window._replace(X=window.X[:, ::step], nearness=nearness)
    loss = Smoothed(xp.arange(len(start.tau)), start.tau, start.rhs, coordinates, probe, closely)
    return narrow(window, loss, start.zone, enough, start.zone.rows > enough)


def _solve_band(task: Task, *, method: str) -> Solution:
    solution = direct.solve(task, method=method)
    xp = namespace(solution.gap)
    gap = xp.where(xp.isfinite(solution.gap), solution.gap * solution.objective, xp.inf)
    return solution._replace(gap=gap)
