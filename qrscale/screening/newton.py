"""Newton steps on a smoothed loss, until few rows' sides are in doubt.

The loss is smoothed over a zone around the plane, `width` times each row's reach. After each
step the zone shrinks to what still holds the exact solution.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from qrscale.backend.loops import each, while_loop
from qrscale.backend.primitives import EPS, TINY, Array, apply, namespace
from qrscale.design.block import Block, Design, Sums
from qrscale.design.programme import largest, total
from qrscale.screening.plan import least_band
from qrscale.screening.room import Room
from qrscale.screening.sides import Coordinates

MAX_STEPS = 8  # smooth data take two or three
HESSIAN_ROWS_PER_COLUMN = 50  # fewer leave an error that costs another step
HESSIAN_FILL = 0.8  # of their capacity, since a zone's rows are only estimated
MOST_BEND = 4.0  # widths: the density bends no further over a longer step
BEYOND = 2.0  # times its residual: the smoothing at which such a row resists about as the loss does
STEP_COVER = 0.2  # the next zone beside the last step, for the error of a sampled Hessian
BEND_COVER = 0.08  # and more for each scale that the step or the zone spans, as the density bends
NOISE_COVER = 3.5  # smoothing over c rows displaces the plane by less than this * sqrt(p c) rows
LONGEST_STEP = 3.0  # in widths: the Hessian says nothing about rows far outside the zone
SLOWEST_SHRINK = 0.6  # of a zone, that unequal weights may keep it to
FASTEST_SHRINK = 16  # one sampled Hessian cannot place the plane more closely
RIDGE = 0.1  # beside the score: it bounds the step along directions that no near row spans
LOST = 5.0  # widths: so long a step shows that the zone has shrunk too far
ASTRAY = 2.5  # times the rows of the first zone: one that has grown so much never closes in
STALLED = 3  # times the rows that a zone should hold: it has closed in on a mass point
MAX_TRIALS = 14  # of a width; only tied rows take so many, and they never get there
SCALING_TRIALS = 4  # after these the count is plainly not proportional, and bisection takes over
NEARLY = 0.88  # of the rows wanted, that a width must hold


class Zone(NamedTuple):
    coef: Array  # (G, s, p) the plane at the centre
    width: Array  # (G, s, 1)
    rows: Array  # (G, s, 1) about how many lie within
    even: Array  # (G, s, 1) rows over which the density is much the same

    @property
    def scale(self) -> Array:
        """The width of those rows. Wider smoothing would shift the plane."""
        return self.width * self.even / self.rows


class Smoothed(NamedTuple):
    """What the steps need beside the rows."""

    variant: Array  # (G,)
    tau: Array  # (G, s, 1)
    rhs: Array  # (G, s, rank) whitened
    coordinates: Coordinates
    probe: Block  # a few rows that show how far a step moves the plane
    closely: bool  # whether the columns are too nearly collinear for a raw Hessian


class Progress(NamedTuple):
    steps: Array
    zone: Zone
    before: Zone
    move: Array  # (G, s, 1) the most that the last step moved a row, for its reach
    active: Array


def narrow(
    design: Design, loss: Smoothed, zone: Zone, enough: Array, active: Array, sampled: int = 0
) -> Zone:
    """Step the `active` members until their zones hold `enough` rows, or stop closing in.

    Hessians are taken from at least so many `sampled` rows.
    """
    xp, rank = namespace(zone.coef), loss.coordinates.whitener.shape[1]
    capacity = max(min(HESSIAN_ROWS_PER_COLUMN * rank + 100, 20 * rank + 1000), sampled)

    def step(state: Progress) -> Progress:
        zone, before = state.zone, state.before
        after, held, move = _step(design, loss, zone, state.move, capacity)
        stalled = (state.steps > 0) & (held > STALLED * zone.rows)
        # A heavy row, or the edge of a mass point, is a kink that the zone must not shrink past.
        lost = (move > LOST * zone.width) & (zone.width < before.width)
        after = each(partial(xp.where, lost), before, after)
        astray = after.rows > ASTRAY * first.zone.rows
        active = state.active & (after.rows > enough) & ~(stalled | lost | astray)
        after = each(partial(xp.where, state.active), after, zone)
        return Progress(state.steps + 1, after, zone._replace(rows=held), move, active)

    first = Progress(xp.asarray(0), zone, zone, xp.inf * zone.width, active)
    return while_loop(xp, lambda s: (s.steps < MAX_STEPS) & s.active.any(), step, first).zone


def _step(
    design: Design, loss: Smoothed, zone: Zone, before: Array, capacity: int
) -> tuple[Zone, Array, Array]:
    """The next zone, the rows that this one held, and the step's move, which was `before`."""
    xp, (whitener, _, mean_weight, metric, constraints) = namespace(zone.coef), loss.coordinates
    doubt = xp.maximum(zone.rows / zone.even, 1)  # in widths of the zone that is smoothed over
    zone = zone._replace(width=zone.width / doubt, rows=zone.rows / doubt)
    rank, rate = whitener.shape[1], HESSIAN_FILL * capacity / zone.rows
    (sums,), marks = design.sweep(_smoothed_sums, loss.variant, loss.tau, zone, rate, mean_weight)
    near, marked = design.gather(marks, loss.variant, capacity), design.count(marks)
    stands_for = xp.maximum(marked / capacity, 1) * (near.w > 0)
    stands_for /= near.chance(rate, mean_weight)

    # A rare row beyond the smoothing still resists a step, or the plane would shoot past it.
    resid = abs(near.y - apply(near.X, zone.coef))
    thickness = xp.minimum(zone.width / near.nearness, zone.scale)
    thickness = xp.where(resid > zone.scale, BEYOND * resid, thickness)
    roots = xp.sqrt(near.w * stands_for * zone.width / (2 * thickness))
    score = (sums @ whitener - loss.rhs).reshape(-1, rank)
    scaled = (near.X * roots[..., None]).reshape(len(score), -1, len(whitener))
    if loss.closely:
        hessian = (scaled @ whitener).mT @ (scaled @ whitener)
    else:
        hessian = whitener.T @ (scaled.mT @ scaled) @ whitener
    room = Room.left(constraints, whitener, zone.coef, zone.width)
    free = room.along(score)
    ridge = RIDGE * xp.sqrt(total(free * free))[..., None] * metric
    step = (room.step(hessian + ridge, score) @ whitener.T).reshape(zone.coef.shape)  # in widths
    length = largest(abs(loss.probe.fitted(step)) * loss.probe.nearness) + TINY
    coef = zone.coef + step * zone.width * xp.minimum(1, LONGEST_STEP * doubt / length)

    held = xp.maximum(total(stands_for), 1)
    # Unequal weights are as noisy as fewer rows, but a heavy row on the plane needs it to shrink.
    weights = near.w * stands_for
    effective = total(weights) ** 2 / (total(weights * near.w) + TINY) + TINY
    noise = NOISE_COVER * xp.sqrt(rank / effective)
    noise = xp.minimum(noise, xp.maximum(NOISE_COVER * xp.sqrt(rank / held), SLOWEST_SHRINK))
    fewest = xp.maximum(noise * held, least_band(rank))
    move = length * zone.width
    # In a heavy tail, the steps shrink only slowly, and those to come add up.
    bend = zone.rows / zone.even
    slow = bend * xp.minimum(move / before, 1)
    error = length * (
        xp.maximum(STEP_COVER, slow) + BEND_COVER * bend * xp.minimum(length, MOST_BEND)
    )
    error += BEND_COVER * bend
    factor = xp.clip(xp.maximum(error, fewest / held), 1 / FASTEST_SHRINK, 2 * doubt)
    width = xp.maximum(zone.width * factor, loss.coordinates.least_width(coef))
    return Zone(coef, width, held * width / zone.width, zone.even), held * doubt, move


def _smoothed_sums(
    block: Block, variant: Array, tau: Array, zone: Zone, rate: Array, mean_weight: Array
) -> tuple[Sums, Array]:
    """The sum of w x times the smoothed dual, and a sample of the rows in the zone."""
    block, xp = block.of(variant), namespace(rate)
    resid, steepness = block.dithered(zone.coef), block.nearness * (0.5 / zone.width)
    near = (abs(resid) * steepness < 0.5) & block.drawn(rate, mean_weight)
    resid *= xp.maximum(steepness, 0.5 / zone.scale)
    resid += tau - 0.5
    return (block.column_sums(block.weighted(resid.clip(tau - 1, tau))),), block.live(near)


def width_holding(held: Callable[[Array], Array], rows: Array, guess: Array) -> Array:
    """A width (G, s, 1) at which nearly so many `rows` are `held`, and no more.

    Sorting is slow under JAX, and the count is nearly proportional to the width.
    """
    xp = namespace(guess)

    def trial(state: tuple[Array, ...]) -> tuple[Array, ...]:
        trials, width, low, high, active = state
        count = held(width)
        fits = count <= rows
        low, high = xp.where(fits & active, width, low), xp.where(fits, high, width)
        scaled = width * xp.clip((1 + NEARLY) / 2 * rows / (count + 0.1), 1 / 64, 64)
        trusted = ((trials < SCALING_TRIALS) & (scaled > low) & (scaled < high)) | xp.isinf(high)
        width = xp.where(trusted, scaled, xp.sqrt(low) * xp.sqrt(high))
        return trials + 1, width, low, high, active & ~(fits & (count >= NEARLY * rows))

    start = xp.asarray(0), guess, EPS * guess, xp.full(guess.shape, xp.inf), guess > 0
    return while_loop(xp, lambda s: (s[0] < MAX_TRIALS) & s[4].any(), trial, start)[2]
