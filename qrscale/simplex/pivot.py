"""Barrodale-Roberts long steps, without a tableau.

A vertex passes through p rows, its basis. Every other row has a dual: at the bound for its side,
or anywhere between if it lies on the plane too. X'd = rhs then fixes the duals of the basis, and
the vertex is optimal if they are within their bounds. One that is on a bound opens a flat edge.
"""

from typing import NamedTuple

from qrscale.backend.loops import only_if, while_active
from qrscale.backend.primitives import (
    EPS,
    GOLDEN,
    Array,
    apply,
    argmax,
    column_squares,
    first_reaching,
    namespace,
    pick,
)
from qrscale.design.programme import Programme, total

DUAL_ROUNDINGS = 8  # the violation that rounding alone may cause
PARALLEL = 1e-10  # a row at so small an angle to an edge would make the basis singular
# Rows on the plane are set off it by distinct distances this small beside a typical residual.
# That orders every tie, so no pivot stalls or cycles, and it moves no real number.
INFINITESIMAL = 1e-60
DISTINCT = 1e-12  # the relative spread that orders equal rows off the plane
HAIR = 1e-9  # of a row's weight: above the rounding of its own speed along an edge
FLATTEST = 1e-4  # of a row's weight: where rounding hides more slope, no edge is known to be flat
LEVEL = 1e-9  # the cosine under which an edge neither raises nor lowers a criterion


class Order(NamedTuple):
    """Among optimal planes, the least mean fitted value comes first, then each criterion."""

    mean_row: Array  # (1 or B, p) whitened, of any length
    criteria: Array  # (1 or B, c, p) whitened
    heeded: Array  # (B, 1)


class Box(NamedTuple):
    """The bounds of the duals, with the rows' lengths that scale their rounding."""

    low: Array  # (B, m)
    high: Array  # (B, m)
    lengths: Array  # (1 or B, m)
    rhs_terms: Array = 0.0  # (B, 1) the size of a sum that is rounded as much as the rhs
    order: Order | None = None  # without one, any optimum will do
    hard: Array | None = None  # (1, m) the rows that are constraints


class Vertex(NamedTuple):
    basis: Array  # (B, p) row numbers
    inverse: Array  # (B, p, p) of the basis rows
    dual: Array  # (B, m) within the box; for basis rows `Prices.change` is yet to be added
    distance: Array  # (B, m) abs(residual)


class Prices(NamedTuple):
    change: Array  # (B, p) what X'd = rhs asks of the basis rows' duals
    excess: Array  # (B, p) how far beyond its bounds that takes each; negative within them
    rounding: Array  # (B, p) the excess that means nothing
    edges: Array  # (B, p) the length of the move that lifts one basis row by 1
    lowering: Array  # (B, p) at an optimum, the flat edges that lead to an earlier one in the order

    @property
    def violated(self) -> Array:
        return (self.excess > self.rounding).any(-1, keepdims=True)

    @property
    def unfinished(self) -> Array:
        return ((self.excess > self.rounding) | self.lowering).any(-1, keepdims=True)


class Descent(NamedTuple):
    vertex: Vertex
    prices: Prices
    active: Array  # (B, 1)
    longest: Array  # (B, 1) the longest step taken
    endless: Array  # (B, 1) an edge ran past every row, so the programme has no solution


def untied_distance(lp: Programme, resid: Array, tied: Array, scale: Array) -> Array:
    return lp.xp.where(tied, INFINITESIMAL * scale * _spread(resid), _distinct(resid))


def _distinct(resid: Array, least: Array = 0.0) -> Array:
    return (abs(resid) + least) * (1 + DISTINCT * _spread(resid))


def _spread(resid: Array) -> Array:
    """A different number in [1, 2) for each row."""
    return 1 + namespace(resid).arange(resid.shape[-1]) * GOLDEN % 1


def price(lp: Programme, box: Box, vertex: Vertex) -> Prices:
    xp, basis = lp.xp, vertex.basis
    change = -apply(vertex.inverse.mT, lp.imbalance(vertex.dual))
    dual = pick(vertex.dual, basis) + change
    over, under = dual - pick(box.high, basis), pick(box.low, basis) - dual
    excess, edges = xp.maximum(over, under), xp.sqrt(column_squares(vertex.inverse))
    summed = total(abs(vertex.dual) * box.lengths) / basis.shape[-1] ** 0.5 + box.rhs_terms
    rounding, lowering = DUAL_ROUNDINGS * EPS * summed * edges, xp.zeros(basis.shape, bool)
    if (order := box.order) is None:
        return Prices(change, excess, rounding, edges, lowering)
    flat = (excess >= -rounding) & (rounding < -FLATTEST * (over + under))
    flat &= (excess <= rounding).all(-1, keepdims=True) & order.heeded
    # A row at its upper bound may leave the plane upwards, so the plane sinks there.
    sense = xp.where(over > under, -1, 1) * flat
    lowering = only_if(xp, flat.any(), lambda: _lowers(order, vertex.inverse, sense), lowering)
    return Prices(change, excess, rounding, edges, lowering)


def _lowers(order: Order, inverse: Array, sense: Array) -> Array:
    """Which of the edges `sense` times the inverse's columns lower the first criterion moved."""
    xp, sense = namespace(sense), sense[:, None]
    sizes = xp.sqrt(column_squares(inverse))[:, None] * abs(sense)

    def slopes(criteria: Array) -> Array:
        moves = criteria @ inverse * sense
        return moves * (abs(moves) > LEVEL * xp.sqrt(total(criteria * criteria)) * sizes)

    def by_criteria() -> Array:
        moves = slopes(order.criteria)
        first = xp.take_along_axis(moves, (moves != 0).argmax(-2)[:, None], axis=-2)
        return xp.where(mean == 0, first, mean)

    mean = slopes(order.mean_row[:, None])
    return only_if(xp, ((mean == 0) & (sizes > 0)).any(), by_criteria, mean)[:, 0] < 0


def exchange(lp: Programme, vertex: Vertex, leaving: Array, row: Array) -> tuple[Array, Array]:
    """The basis and its inverse once `row` (B, 1) takes the slot where `leaving` (B, p) is true."""
    xp, inverse = lp.xp, vertex.inverse
    weights = apply(inverse.mT, lp.row(row))
    pivot = xp.where(leaving.any(-1, keepdims=True), total(weights * leaving), 1)
    edge = apply(inverse, leaving / pivot)
    basis = xp.where(leaving, row, vertex.basis)
    return basis, lp.updated(inverse, edge, weights - leaving, basis)


def long_step(lp: Programme, box: Box, far: Array, descent: Descent) -> Descent:
    """Follow the steepest edge past as many rows as still lower the loss."""
    xp, (vertex, prices) = lp.xp, descent[:2]
    steepness = (prices.excess - prices.rounding) / prices.edges
    # Leaving a constraint may be a ray, at which lowering ends, so those edges come last.
    turn = 1 if box.hard is None else 2 - pick(box.hard, vertex.basis)
    slot = xp.where(prices.lowering, turn, steepness).argmax(-1)[:, None]
    leaving = (xp.arange(vertex.basis.shape[-1]) == slot) & descent.active
    change, flat = _needed_change(lp, box, vertex, prices, slot)
    # How fast each residual falls along the edge. Passing a row sends its dual to the far bound.
    fall = lp.fitted(apply(vertex.inverse, leaving * -xp.sign(change)))
    speed = abs(fall) * (abs(fall) > PARALLEL * pick(prices.edges, slot) * box.lengths)
    beyond = xp.where(fall > 0, box.low, box.high)
    gain = abs(beyond - vertex.dual) * speed
    ahead = gain > 0
    when = vertex.distance / (speed * ahead + ~ahead)  # NumPy's `where` is slow on mixed masks
    # Rounding must not carry the step past the row that ends the descent, along a flat edge.
    needed = abs(change) - pick(prices.rounding, slot) * ~flat
    step = first_reaching(when, gain, needed)
    unmet = descent.active & (total(gain) < needed)
    endless = unmet & (lp.rhs is not None)  # without one, a dual of 0 is feasible
    met = ahead & (when == step) & ~endless
    if box.hard is not None:  # a ray that moves constraints alone has no lowest point, and no cost
        ray = unmet & ~((speed > 0) & ~box.hard).any(-1, keepdims=True)
        met, endless = met & ~ray, endless & ~(ray & flat)
    row = argmax(gain * met)
    moving = pick(met, row)
    step = step * moving
    entering = (xp.arange(when.shape[-1]) == row) & moving
    vertex = Vertex(
        *exchange(lp, vertex, leaving & moving, row),
        xp.where(ahead & (when <= step) & ~entering, beyond, vertex.dual),
        # A real step swallows the infinitesimals. Equal rows that were passed as one could cycle.
        _distinct(vertex.distance - (2.0 * ahead - 1) * step * speed, INFINITESIMAL * step)
        * ~entering,
    )
    prices = price(lp, box, vertex)
    longest = xp.maximum(descent.longest, step)
    active = moving & prices.unfinished & (longest < far)
    return Descent(vertex, prices, active, longest, descent.endless | endless)


def _needed_change(
    lp: Programme, box: Box, vertex: Vertex, prices: Prices, slot: Array
) -> tuple[Array, Array]:
    """In the leaving row's dual, and whether its edge is flat: then a hair past the bound."""
    xp, row = namespace(slot), pick(vertex.basis, slot)
    change, flat = pick(prices.change, slot), pick(prices.lowering, slot)
    down, up = (pick(bound, row) - pick(vertex.dual, row) for bound in (box.low, box.high))
    hair = HAIR * pick(lp.w, row)
    return xp.where(flat, xp.where(2 * change > down + up, up + hair, down - hair), change), flat


def descend(
    lp: Programme, box: Box, start: tuple[Vertex, Prices], active: Array, limit: int, far: Array
) -> Descent:
    """Pivot the active members to their optimum, but stop at `limit` pivots or a `far` step."""
    zeros = lp.xp.zeros(active.shape)
    first = Descent(*start, active & start[1].unfinished, zeros, zeros > 0)
    return while_active(lp.xp, limit, long_step, (lp, box, far), first)
