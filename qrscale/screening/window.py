"""The two stages that touch every row: reducing them to windows, and certifying the solutions.

A group of neighbouring quantiles shares one window: the rows between two anchor planes, and
those in doubt beyond either. So all but the last pass cost as much as the anchors alone.
"""

from typing import Any, NamedTuple

from qrscale.backend.loops import map_slices, taken
from qrscale.backend.primitives import TINY, Array, namespace
from qrscale.design.block import Block, Sums
from qrscale.design.constraints import Inequalities
from qrscale.design.programme import total
from qrscale.screening import direct
from qrscale.screening.band import Start
from qrscale.screening.newton import Smoothed, Zone, narrow
from qrscale.screening.plan import Members, Plan, least_tail
from qrscale.screening.sides import Coordinates, settled_residuals
from qrscale.screening.survey import Sample, survey_rows

PILOT_TOL = 0.03  # the sample's own error is larger than what this leaves
PILOT_ROWS = 2**13  # of all pilots that are solved at once, and so wait for the slowest
COVER = 3.5  # times the pilot's standard error: the rows that its zone holds
BENDING = 0.8  # of the rows between two anchors, in doubt for the bend of the planes between
CROWDED = 6  # planned windows: a zone with more rows lies on a mass point, or has lost its way
EDGE = 0.9  # of a window: rows beyond it are checked, so that rounding can hide none


class Margins(NamedTuple):
    """Rows farther than these distances from the anchors are held to their sides."""

    anchors: Array  # (G or G + 1, 1, p)
    below: Array  # (G or G + 1, 1, 1) infinite where a thin tail is taken whole
    above: Array

    def sides(self, block: Block, groups: int, share: float = 1.0) -> tuple[Array, Array]:
        """(G, 1, m) whether each row is held above, and whether below."""
        distances = block.distances(self.anchors)
        above, below = distances > share * self.above, distances < -share * self.below
        if len(self.anchors) == groups:
            return above, below
        return above[:-1] & above[1:], below[:-1] & below[1:]  # the planes may cross


class Reduction(NamedTuple):
    nearness: Any  # the design's, from now on
    marks: Any  # of each window
    sample: Sample
    margins: Margins
    start: Start
    coordinates: Coordinates
    counts: Array  # (G,) rows in each window; 0 where it would hold too many
    trusted: Array


def reduce(
    rows: Any,
    members: Members,
    known: Array | None,
    tol: Array,
    constraints: Inequalities | None,
    *,
    plan: Plan,
) -> Reduction:
    """For members in groups (G, s). If s > 1 they share one problem, and their quantiles rise.

    A whitener that is `known` is kept.
    """
    rows, (sample, coordinates, trusted) = survey_rows(rows, plan.sample, known)
    coordinates = coordinates._replace(constraints=constraints)
    xp, whitener, n = namespace(trusted), coordinates.whitener, rows.shape[0]
    variant, tau = members.variant[:, 0], members.tau[..., None]
    tail = least_tail(n, whitener.shape[1])
    rhs, grouped = None if members.rhs is None else members.rhs @ whitener, tau.shape[1] > 1
    # A plane in a thin tail is started from nearer the middle, and its window has the whole tail.
    asked = xp.concatenate([tau[:, :1], tau[-1:, -1:]]) if grouped else tau
    thin = (asked < tail) | (asked > 1 - tail)
    levels = xp.where(thin, sample.resolved(asked, whitener.shape[1]), asked)
    own = variant[:1].repeat(len(asked)) if grouped else variant
    zone = _pilot(sample, own, levels, rhs, coordinates, n)
    rhs = 0.0 if rhs is None else rhs
    loss = Smoothed(own, levels, rhs, coordinates, sample.probe, plan.closely)
    smooth = trusted & ~sample.is_on_mass_point(own, zone)
    zone = narrow(rows, loss, zone, plan.window, smooth, plan.sample // 2)

    planned = sample.zone(own, levels, zone.coef, plan.window + 0 * levels, coordinates)
    margin = xp.maximum(zone.width, planned.width)
    seen = total((abs(sample.rows.of(own).distances(zone.coef)) < margin) * sample.stands_for)
    crowded = ~(seen <= CROWDED * plan.window) | ~smooth
    # A tail is sparse, so the plane can be far off there, and all its rows cost little.
    sparse = (n * share <= plan.window / 2 for share in (asked, 1 - asked))
    margins = Margins(zone.coef, *(xp.where(crowded, -xp.inf, margin / ~whole) for whole in sparse))
    if grouped:
        crowded, zone = crowded[:-1] | crowded[1:], _between(zone, levels, tau, n)
    (above, below), marks = rows.sweep(
        outer_sums, variant, margins, coordinates, closely=plan.closely
    )

    objective, duals = sample.loss_and_duals(variant, tau, zone.coef)
    start = Start.of(members, zone, above, below, duals, coordinates, plan.closely)
    start = start._replace(allowed=None if tol is None else tol * objective)
    counts = (rows.count(marks) * ~crowded)[:, 0, 0]
    trusted = trusted & xp.isfinite(start.rhs).all()
    return Reduction(
        rows.nearness, marks, sample, margins, start, coordinates, counts * trusted, trusted
    )


def certify(rows: Any, members: Members, margins: Margins, coef: Array, sizes: Array) -> Sums:
    """(G s,) the loss on all rows, and what the rows that left their sides add to the gap."""
    arrays = members.variant[:, 0], members.tau[..., None], margins, coef, sizes
    return tuple(part.ravel() for part in rows.sweep(_losses, *arrays)[0])


def _pilot(
    sample: Sample,
    variant: Array,
    tau: Array,
    rhs: Array | None,
    coordinates: Coordinates,
    n: int,
) -> Zone:
    """Planes fitted loosely to the sample, in zones that cover their error."""
    xp, (size, _), rank = namespace(tau), sample.rows.X.shape, coordinates.whitener.shape[1]
    levels = sample.resolved(tau, rank)
    rows = COVER * n * xp.sqrt(rank / size * levels * (1 - levels))
    task = sample.task(variant, levels[:, 0, 0], rhs, coordinates.whitener)
    task = task._replace(tol=xp.full(len(tau), PILOT_TOL), constraints=coordinates.constraints)
    together = max(PILOT_ROWS // size, 1)
    coef = map_slices(xp, lambda some: _approximate(taken(task, some)), len(tau), together)[0]
    return sample.zone(variant, tau, coef, rows, coordinates)


def _approximate(task: direct.Task) -> tuple[Array]:
    return (direct.approximate(task, method="ipm").coef[:, None],)


def _between(anchors: Zone, levels: Array, tau: Array, n: int) -> Zone:
    """Each member's zone, from those at its group's ends. Planes are straighter over the logit."""
    xp = namespace(tau)
    ends, own = (xp.log(t / (1 - t)) for t in (levels, tau))
    share = ((own - ends[:-1]) / (ends[1:] - ends[:-1] + TINY)).clip(0, 1)
    coef, width, rows, even = (field[:-1] + share * (field[1:] - field[:-1]) for field in anchors)
    more = rows + BENDING * n * (levels[1:] - levels[:-1]) * share * (1 - share)
    return Zone(coef, width * more / rows, more, even)


def outer_sums(
    block: Block, variant: Array, margins: Margins, coordinates: Coordinates, *, closely: bool
) -> tuple[Sums, Array]:
    """The whitened sums of w x over the rows held above and below, and the other rows."""
    block = block.of(variant)
    above, below = margins.sides(block, len(variant))
    weights = block.weighted(above.astype(float)), block.weighted(below.astype(float))
    return coordinates.sums(block, weights, closely), block.live(~(above | below))


def _losses(
    block: Block, variant: Array, tau: Array, margins: Margins, coef: Array, sizes: Array
) -> tuple[Sums, None]:
    block, xp = block.of(variant), namespace(coef)
    above, below = margins.sides(block, len(variant), EDGE)
    resid = block.weighted(settled_residuals(block, coef, sizes))
    loss = total(xp.maximum(tau * resid, (tau - 1) * resid))
    resid *= below.astype(float) - above
    return (loss, total(xp.maximum(resid, 0))), None
