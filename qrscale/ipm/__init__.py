"""The Frisch-Newton interior point: primal-dual, with Mehrotra's corrector.

The residual is split as r = over - under, both positive. The dual d has room `to_high` and
`to_low` from its bounds. The central path has over * to_high = under * to_low = mu, and X'd = rhs.

It has only to single out the rows of the optimal vertex, for which float32 is enough and twice
as fast; only a band of sparse rows needs float64. The vertex itself and its proof are computed
afterwards, in float64.
"""

from typing import NamedTuple

from qrscale.backend.loops import while_active
from qrscale.backend.primitives import Array
from qrscale.design.programme import Guess, Programme, largest, total

MAX_ITERATIONS = 100
TO_BOUNDARY = 0.995  # the share of the longest feasible step that is taken
# With mu this small beside a typical loss, the rows of the optimal vertex stand out.
RESOLVED = 3e-6
FEASIBLE = 1e-3  # the share of the first X'd that may be left
DIVERGED = 1e3  # times the first residuals
RANGE = 1e7  # weights and residuals are held within this factor of typical ones, to fit float32
FIRST_MU = 4.0  # beside a typical loss; a smaller one stalls when the start is far off
# A row with more than this many typical weights or residuals starts with a larger mu. Its dual
# could not move otherwise, and where scales differ that takes four times the steps.
LARGE = 2.0
CENTRING = 0.35  # the share of mu that the corrector aims at when the predictor gets nowhere
TRUSTED_REACH = 0.25  # of the predictor: after less, its curvature would throw the corrector off


class Point(NamedTuple):
    coef: Array  # (B, p)
    over: Array  # (B, m)
    under: Array
    to_low: Array
    to_high: Array
    gap: Array  # (B, 1)
    infeasibility: Array  # (B, 1)
    active: Array  # (B, 1)


def interior_point(lp: Programme, tol: Array | None, resolved: float = RESOLVED) -> Guess:
    """Solve from coef = 0, until mu is `resolved` or the relative gap is under `tol`."""
    xp = lp.xp
    dtype = xp.float32 if resolved >= RESOLVED else xp.float64
    y_unit, w_unit = lp.typical(lp.y), lp.typical(lp.w)
    y, w = xp.clip(lp.y / y_unit, -RANGE, RANGE), xp.clip(lp.w / w_unit, 1 / RANGE, RANGE)
    parts = lp.columns, y, w, lp.tau, *(() if lp.rhs is None else [lp.rhs / w_unit])
    unit = type(lp)(*(part.astype(dtype) for part in parts))
    low = ((lp.tau - 1) * w).astype(dtype)
    enough = (
        2 * y.shape[-1] * resolved * unit.typical(unit.w * unit.y) * 4 * unit.tau * (1 - unit.tau)
    )
    point = while_active(
        xp, MAX_ITERATIONS, _iterate, (unit, low, enough, tol), _centred_start(unit)
    )
    # The nearer bound gives the dual to more digits.
    dual = xp.where(
        point.to_low < point.to_high,
        (lp.tau - 1) * w + point.to_low,
        lp.tau * w - point.to_high,
    )
    return Guess(point.coef * y_unit, dual * w_unit)


def _centred_start(lp: Programme) -> Point:
    """Central but for X'd = rhs, and for the rows of great weight or residual."""
    xp, resid = lp.xp, lp.y
    mu = FIRST_MU * xp.sqrt(lp.tau * (1 - lp.tau) + 1 / RANGE)
    mu = mu * xp.maximum(lp.w / LARGE, 1) * xp.maximum(abs(resid) / LARGE, 1)
    width, half = mu / lp.w, abs(resid) / 2
    smaller = width + width * (width / (xp.sqrt(half * half + width * width) + half))
    over, under = smaller + xp.maximum(resid, 0), smaller - xp.minimum(resid, 0)
    coef, gap = xp.zeros((len(mu), lp.columns.shape[1]), mu.dtype), 2 * total(mu)
    return Point(coef, over, under, mu / under, mu / over, gap, xp.ones_like(gap), gap > 0)


def _iterate(lp: Programme, low: Array, enough: Array, tol: Array | None, point: Point) -> Point:
    xp = lp.xp
    coef, over, under, to_low, to_high, gap = point[:6]
    resid, dual = over - under, low + to_low
    curvature = 1 / (over / to_high + under / to_low)
    solve = lp.solver(curvature)

    def newton(aim: Array) -> tuple[Array, Array, Array, Array]:
        """The step in coef and dual, and the shares of its two rooms that the dual takes."""
        d_coef = solve(lp.imbalance(curvature * aim + dual))
        d_dual = curvature * (aim - lp.fitted(d_coef))
        return d_coef, d_dual, d_dual / to_high, d_dual / to_low

    def length(shrinking: Array) -> Array:
        return TO_BOUNDARY / xp.maximum(largest(shrinking), TO_BOUNDARY) * point.active

    # The predictor aims at mu = 0. How far it gets sets the corrector's aim.
    _, d_dual, rise, fall = newton(resid)
    reach = length(xp.maximum(xp.maximum(rise, -fall), 1 + xp.maximum(fall, -rise)))
    mu = CENTRING * (1 - reach) ** 3 * gap / (2 * over.shape[-1])
    trust = xp.minimum(reach / TRUSTED_REACH, 1)
    aim_over = mu / to_high + over * (rise - 1) * rise * trust
    aim_under = mu / to_low + under * (1 + fall) * fall * trust

    d_coef, d_dual, rise, fall = newton(resid - aim_over + aim_under)
    d_over, d_under = aim_over + over * (rise - 1), aim_under - under * (1 + fall)
    dual_length = length(xp.maximum(rise, -fall))
    primal_length = length(-xp.minimum(d_over / over, d_under / under))
    moved = dual_length * d_dual
    over, under = over + primal_length * d_over, under + primal_length * d_under
    to_low, to_high = to_low + moved, to_high - moved

    gap = total(over * to_high + under * to_low)
    infeasibility = point.infeasibility * (1 - dual_length)
    if tol is not None:
        enough = xp.maximum(enough, tol * total(lp.losses(over - under)))
    active = point.active & ((gap > enough) | (infeasibility > FEASIBLE)) & (gap > enough / 1e4)
    if lp.rhs is not None:  # no dual may reach it, and then the plane runs off
        active &= total(lp.w * (over + under)) < DIVERGED * total(lp.w * (abs(lp.y) + 1))
    # Where float32 breaks down, the gap is NaN and the member stops at its last sound plane.
    coef = xp.where(point.active & xp.isfinite(gap), coef + primal_length * d_coef, coef)
    return Point(coef, over, under, to_low, to_high, gap, infeasibility, active)
