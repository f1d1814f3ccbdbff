"""The Frisch-Newton interior point: primal-dual, with Mehrotra's corrector.

The residual is split as r = over - under, both positive. The dual d has room `to_high` and
`to_low` from its bounds. The central path has over * to_high = under * to_low = mu, and X'd = 0.
"""

from typing import NamedTuple

from qrscale.backend.primitives import Array, gram_solver, while_loop
from qrscale.problem.batch import Batch, Guess, largest, total

MAX_ITERATIONS = 100
TO_BOUNDARY = 0.9995  # the share of the longest feasible step that is taken
# With mu this small beside a typical loss, the rows of the optimal vertex stand out.
RESOLVED = 1e-6
FEASIBLE = 1e-4  # the share of the first X'd that may be left
PADDING_WEIGHT = 1e-30  # gives rows of weight 0 an interior, too small to matter


class Point(NamedTuple):
    coef: Array  # (B, p)
    over: Array  # (B, m)
    under: Array
    to_low: Array
    to_high: Array
    infeasibility: Array  # (B, 1)
    active: Array  # (B, 1)
    iteration: Array


def interior_point(batch: Batch, tol: Array | None) -> Guess:
    """Solve from coef = 0, until the vertex stands out or the relative gap is under `tol`."""
    xp = batch.xp
    w = xp.maximum(batch.w, PADDING_WEIGHT * largest(batch.w))
    low = (batch.tau - 1) * w
    point = while_loop(
        xp,
        lambda point: point.active.any() & (point.iteration < MAX_ITERATIONS),
        lambda point: _iterate(batch, low, tol, point),
        _centred_start(batch, w),
    )
    return Guess(point.coef, low + point.to_low)


def _centred_start(batch: Batch, w: Array) -> Point:
    """On the central path but for X'd = 0. Far rows start at their bounds, so outliers are free."""
    xp, resid = batch.xp, batch.y
    mu = batch.typical(w * resid) * xp.sqrt(batch.tau * (1 - batch.tau))
    width, half = mu / w, abs(resid) / 2
    smaller = width + width * (width / (xp.sqrt(half * half + width * width) + half))
    over, under = smaller + xp.maximum(resid, 0), smaller - xp.minimum(resid, 0)
    coef = xp.zeros((len(mu), batch.columns.shape[1]))
    return Point(coef, over, under, mu / under, mu / over, xp.ones_like(mu), mu > 0, xp.asarray(0))


def _iterate(batch: Batch, low: Array, tol: Array | None, point: Point) -> Point:
    xp = batch.xp
    coef, over, under, to_low, to_high = point[:5]
    pairs = 2 * over.shape[-1]
    resid, dual = over - under, low + to_low
    per_low, per_high = 1 / to_low, 1 / to_high
    curvature = 1 / (over * per_high + under * per_low)
    solve = gram_solver(batch.gram(curvature))

    def newton(aim: Array) -> tuple[Array, Array]:
        d_coef = solve(batch.column_sums(curvature * aim + dual))
        return d_coef, curvature * (aim - batch.fitted(d_coef))

    def length(fastest_shrink: Array) -> Array:
        return TO_BOUNDARY / xp.maximum(largest(fastest_shrink), TO_BOUNDARY)

    # The predictor aims at mu = 0. How far it gets sets the corrector's aim.
    _, d_dual = newton(resid)
    rise, fall = d_dual * per_high, d_dual * per_low
    d_over, d_under = over * (rise - 1), under * (-1 - fall)
    dual_length, primal_length = (
        length(xp.maximum(rise, -fall)),
        length(1 + xp.maximum(fall, -rise)),
    )
    gap = total(over * to_high + under * to_low)
    moved = dual_length * d_dual
    predicted = total(
        (over + primal_length * d_over) * (to_high - moved)
        + (under + primal_length * d_under) * (to_low + moved)
    )
    mu = (predicted / gap) ** 3 * gap / pairs

    aim_over, aim_under = (mu + d_over * d_dual) * per_high, (mu - d_under * d_dual) * per_low
    d_coef, d_dual = newton(resid - aim_over + aim_under)
    rise, fall = d_dual * per_high, d_dual * per_low
    d_over, d_under = aim_over + over * (rise - 1), aim_under - under * (1 + fall)
    dual_length = length(xp.maximum(rise, -fall)) * point.active
    primal_length = length(-xp.minimum(d_over / over, d_under / under)) * point.active

    moved = dual_length * d_dual
    over, under = over + primal_length * d_over, under + primal_length * d_under
    to_low, to_high = to_low + moved, to_high - moved
    infeasibility = point.infeasibility * (1 - dual_length)
    gap, resid = total(over * to_high + under * to_low), over - under
    enough = pairs * RESOLVED * batch.typical(batch.w * resid)
    enough = xp.maximum(
        enough, 1e-14 * total(batch.w * xp.minimum(abs(batch.y), batch.typical(batch.y)))
    )
    if tol is not None:
        enough = xp.maximum(enough, tol * total(batch.losses(resid)))
    active = point.active & ((gap > enough) | (infeasibility > FEASIBLE))
    coef = coef + primal_length * d_coef
    return Point(coef, over, under, to_low, to_high, infeasibility, active, point.iteration + 1)
