"""The exact finish: pivot to an optimal vertex and prove it on the data as given.

No pivot crosses a constraint that holds. One that the guess violates has a price, as in the
composite simplex, which rises from round to round until it holds too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from qrscale.backend.loops import only_if, while_active
from qrscale.backend.primitives import EPS, TINY, Array, added, apply, column_squares, pick
from qrscale.design.constraints import Hard
from qrscale.design.programme import Guess, Programme, largest, total
from qrscale.design.whitening import whiten_closely
from qrscale.simplex.bound import proven_gap
from qrscale.simplex.crossover import nearest_vertex
from qrscale.simplex.pivot import (
    INFINITESIMAL,
    Box,
    Order,
    Prices,
    Vertex,
    descend,
    price,
    untied_distance,
)

TIE_ROUNDINGS = 4  # a residual within this many roundings of its own terms is 0
AT_BOUND = 1e-4  # a solver's dual this near a bound, beside the weight, is meant to be on it
MAX_CONDITION = 1e9  # of a basis whose proof is believed
LARGEST_BLUR = 1e-13  # of a whitened row, well under the angle at which rows count as parallel
HIDDEN_SLOPE = 1e-3  # that rounding may hide, beside a row's weight
HIDDEN_LOSS = 1e-9  # or else what that slope gains over a typical residual, beside the loss
MAX_ROUNDS = 60
LOWERING_ROUNDS = 6  # in case rounding makes one edge flat from one end and steep from the other
LEAST_SCALE = 1e-200  # of residuals, so that the infinitesimals that order ties do not underflow
UNBOUNDED = 1e150  # for the infinite bound of a constraint's dual, so that 0 times it is 0
PRICE_GROWTH = 4.0
CONSTRAINT_ROUNDINGS = 32  # of ties: redundant constraints can contradict each other by a few
UNIQUE_MARGIN = 1e-8  # the slope, beside a row's weight, under which a direction counts as flat


class Frames(NamedTuple):
    """One programme in two coordinate systems: pivots run whitened, and residuals are taken raw."""

    raw: Programme
    white: Programme
    whitener: Array  # (1 or B, p, q): raw coef = whitener @ white coef
    mean_row: Array  # (1 or B, q) whitened, of all the problem's rows
    rhs_terms: Array  # as in `Box`
    criteria: Array  # as in `Order`
    hard: Hard | None = None


class Setting(NamedTuple):
    """What stays the same from one round of pivots to the next."""

    frames: Frames
    sizes: Programme  # the raw programme in absolute values
    box: Box
    full_rank: Array  # (B, 1)
    tol: Array | None  # (B, 1)


class Checked(NamedTuple):
    """A vertex computed afresh from its basis, free of the drift of pivots."""

    vertex: Vertex
    prices: Prices
    coef: Array  # (B, p) raw
    resid: Array  # (B, m)
    scale: Array  # (B, 1) of a typical residual
    tied: Array  # (B, m) on the plane
    sound: Array  # (B, 1) the basis is well enough conditioned to believe
    active: Array  # (B, 1) more pivots are needed
    endless: Array  # (B, 1)
    rounds: Array


class Proof(NamedTuple):
    coef: Array  # (B, p) raw
    resid: Array  # (B, m); 0 for a constraint
    dual: Array  # (B, m) it proves the members that are exact
    gap: Array  # (B, 1) loss minus the dual objective
    exact: Array  # (B, 1)
    unique: Array  # (B, 1)


def finish(frames: Frames, guess: Guess, tol: Array | None, crossover: Callable[..., Any]) -> Proof:
    """Pivot from a guess in rounds, until a fresh check finds nothing left to do.

    The guess's duals are within their bounds. With `tol`, a member stops once its gap is within it.
    """
    sizes = frames.raw._replace(columns=abs(frames.raw.columns), y=abs(frames.raw.y))
    white, xp = frames.white, frames.white.xp
    lengths = xp.sqrt(column_squares(white.columns))
    order = Order(frames.mean_row, frames.criteria, white.tau > 0)
    hard = frames.hard.rows if frames.hard else None
    box = Box(*dual_bounds(white, frames.hard), lengths, frames.rhs_terms, order, hard)
    resid = white.y - white.fitted(xp.where(xp.isfinite(guess.coef), guess.coef, 0))
    basis, full_rank = crossover(white, resid, lengths)
    setting = Setting(frames, sizes, box, full_rank, tol)
    checked = while_active(
        xp, MAX_ROUNDS, _round, (setting,), _unchecked(frames, basis, guess.dual)
    )
    coef, resid, sound = checked.coef, checked.resid, checked.sound & ~checked.endless
    if frames.hard:
        sound &= ~_violated(frames.hard, resid, checked.tied).any(-1, keepdims=True)
        resid = xp.where(frames.hard.rows, 0, resid)
    losses = white.losses(resid)
    gap = total(losses - checked.vertex.dual * resid)
    exact = sound & _is_balanced(white, checked, total(losses))
    dual = added(checked.vertex.dual, checked.vertex.basis, checked.prices.change)
    return Proof(coef, resid, dual, gap, exact, _is_unique(white, box, checked, exact))


def finish_dense(frames: Frames, guess: Guess, tol: Array | None) -> Proof:
    """`finish` for a guess in single precision, on rows that were whitened in double."""
    white, xp = frames.white, frames.white.xp
    (low, high), margin = dual_bounds(white, frames.hard), AT_BOUND * white.w
    dual = xp.where(guess.dual > low + margin, guess.dual, low)
    dual = xp.where(dual < high - margin, dual, high)
    return finish(_sharpened(frames), guess._replace(dual=dual), tol, nearest_vertex)


def dual_bounds(lp: Programme, hard: Hard | None) -> tuple[Array, Array]:
    low, high = lp.dual_bounds()
    if not hard:
        return low, high
    return lp.xp.where(hard.rows, 0, low), lp.xp.where(hard.rows, UNBOUNDED, high)


def _violated(hard: Hard, resid: Array, tied: Array) -> Array:
    return hard.rows & (resid > 0) & ~tied


def _priced(setting: Setting, resid: Array, tied: Array, rounds: Array) -> Box:
    """The box in which a constraint that is violated has a finite bound."""
    box, hard, xp = setting.box, setting.frames.hard, setting.frames.white.xp
    if not hard:
        return box
    price = hard.price * PRICE_GROWTH**rounds
    return box._replace(high=xp.where(_violated(hard, resid, tied), price, box.high))


def _is_balanced(white: Programme, checked: Checked, loss: Array) -> Array:
    """Whether the duals are within their bounds, up to a rounding that cannot hide a descent.

    Rows that outweigh the others by twelve decades or so make that rounding too large.
    """
    excess, rounding = checked.prices.excess, checked.prices.rounding
    hidden = excess + rounding
    harmless = hidden <= HIDDEN_SLOPE * pick(white.w, checked.vertex.basis)
    harmless |= (hidden * checked.scale <= HIDDEN_LOSS * loss) | (loss == 0)
    return ((excess <= rounding) & harmless).all(-1, keepdims=True)


def _sharpened(frames: Frames) -> Frames:
    """Whitening rounds the rows of nearly collinear columns so much that it hides which depend."""
    raw, white, whitener = frames[:3]
    blurred = EPS * apply(abs(whitener).mT, abs(raw.columns).mean(-1)).max() > LARGEST_BLUR
    columns = only_if(raw.xp, blurred, lambda: whiten_closely(whitener, raw.columns), white.columns)
    return frames._replace(white=white._replace(columns=columns))


def _unchecked(frames: Frames, basis: Array, dual: Array) -> Checked:
    """With no prices to pivot on, so that its round is a check alone, which is compiled once."""
    xp, (count, rank) = frames.white.xp, basis.shape
    by_slot, by_row, no = xp.zeros(basis.shape), xp.zeros(dual.shape), xp.zeros((count, 1), bool)
    vertex = Vertex(basis, xp.broadcast_to(0.0, (count, rank, rank)), dual, by_row)
    prices = Prices(by_slot, by_slot, by_slot, by_slot, by_slot > 0)
    coef, scale = xp.zeros((count, frames.whitener.shape[1])), xp.zeros((count, 1))
    return Checked(vertex, prices, coef, by_row, scale, by_row > 0, no, ~no, no, xp.asarray(-1))


def _round(setting: Setting, checked: Checked) -> Checked:
    # Under a tolerance, short rounds look up more often.
    limit = checked.vertex.basis.shape[-1] * (8 if setting.tol is None else 1) + 8
    white, box, rounds = setting.frames.white, setting.box, checked.rounds + 1
    assert box.order is not None
    heeded = box.order.heeded & (rounds < LOWERING_ROUNDS)
    setting = setting._replace(box=box._replace(order=box.order._replace(heeded=heeded)))
    box = _priced(setting, checked.resid, checked.tied, checked.rounds)
    descent = descend(white, box, checked[:2], checked.active, limit, white.xp.inf)
    vertex = descent.vertex
    return _check(setting, vertex.basis, vertex.dual, checked.endless | descent.endless, rounds)


def _check(setting: Setting, basis: Array, dual: Array, endless: Array, rounds: Array) -> Checked:
    (raw, white, whitener, *_), sizes, box, full_rank, tol = setting
    xp = raw.xp
    inverse = white.inverse(basis, full_rank)
    rows, y = raw.rows(basis), pick(raw.y, basis)
    coef = apply(whitener, apply(inverse, y))
    for _ in range(2):  # refinement wins back what whitening and inverting rounded away
        coef = coef + apply(whitener, apply(inverse, y - apply(rows, coef)))
    resid = raw.y - raw.fitted(coef)
    rounding = TIE_ROUNDINGS * EPS * (sizes.y + sizes.fitted(abs(coef)))
    # The rounding of the basis rows tilts the whole plane, the more so the closer they lie.
    unit = largest(pick(rounding, basis)) + TINY  # so that its squares stay in range
    edges, unsure = column_squares(inverse), (pick(rounding, basis) / unit) ** 2
    tilt = unit * xp.sqrt(total(edges * unsure))
    steady = xp.minimum(tilt, unit * xp.sqrt(total(unsure)) / basis.shape[-1])
    limits = rounding + steady * box.lengths, rounding + tilt * box.lengths
    coef, resid, tied = _ties(setting.frames, coef, resid, *limits)
    if hard := setting.frames.hard:
        tied |= hard.rows & (abs(resid) <= CONSTRAINT_ROUNDINGS * limits[0])
    box = _priced(setting, resid, tied, rounds)
    dual = xp.where(tied, dual, xp.where(resid > 0, box.high, box.low))
    scale = xp.maximum(white.typical(resid), LEAST_SCALE)
    vertex = Vertex(basis, inverse, dual, untied_distance(white, resid, tied, scale))
    conditioned = largest(edges * pick(box.lengths, basis) ** 2) < MAX_CONDITION**2
    sound = full_rank & conditioned & xp.isfinite(tilt)
    prices = price(white, box, vertex)
    unfinished = prices.unfinished
    if hard:
        unfinished |= _violated(hard, resid, tied).any(-1, keepdims=True)
    active = full_rank & unfinished & ~endless
    if tol is not None:
        active &= ~proven_gap(white, resid, tol)[1]
    return Checked(vertex, prices, coef, resid, scale, tied, sound, active, endless, rounds)


def _ties(
    frames: Frames, coef: Array, resid: Array, surely: Array, perhaps: Array
) -> tuple[Array, Array, Array]:
    """The plane, its residuals and the rows on it.

    Rows that are `perhaps` on it count only if one plane passes `surely` through them all.
    """
    raw, white, whitener = frames[:3]
    xp, live = raw.xp, white.w > 0
    sure, candidates = abs(resid) <= surely, (abs(resid) <= perhaps) & live

    def settled() -> tuple[Array, Array, Array]:
        solve = white.solver(candidates * 1.0)
        through_all = coef + apply(whitener, solve(white.column_sums(resid * candidates)))
        left = raw.y - raw.fitted(through_all)
        fits = ~(candidates & ~(abs(left) <= surely)).any(-1, keepdims=True)
        pairs = (through_all, coef), (left, resid), (candidates, sure)
        return tuple(xp.where(fits, *pair) for pair in pairs)

    crowded = (total(candidates) > whitener.shape[-1]).any()
    return only_if(xp, crowded, settled, (coef, resid, sure))


def _is_unique(white: Programme, box: Box, checked: Checked, exact: Array) -> Array:
    """An optimum is unique if it stays one when the rows on its plane hold it a little less."""
    xp, basis = white.xp, checked.vertex.basis
    flat = xp.clip(2 * largest(checked.prices.rounding), UNIQUE_MARGIN * white.w, white.w / 2)
    clear = (checked.prices.excess < -pick(flat, basis)).all(-1, keepdims=True)
    doubtful = exact & ~clear

    def stays() -> Array:
        narrow = box._replace(
            low=box.low + flat * checked.tied, high=box.high - flat * checked.tied, order=None
        )
        vertex = checked.vertex._replace(dual=xp.clip(checked.vertex.dual, *narrow[:2]))
        real = INFINITESIMAL**0.5 * checked.scale
        start, limit = (vertex, price(white, narrow, vertex)), MAX_ROUNDS * basis.shape[-1]
        descent = descend(white, narrow, start, doubtful, limit, real)
        return (descent.longest < real) & ~descent.prices.violated

    return exact & (clear | only_if(xp, doubtful.any(), stays, clear))
