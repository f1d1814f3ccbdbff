"""Chen's finite smoothing: Newton's method on a Huber-smoothed loss with a shrinking threshold.

Residuals between (tau - 1) and tau thresholds are `inside`, where the loss is quadratic. While the
same rows stay inside, the minimiser is linear in the threshold. From some positive threshold down
they do, so extrapolating to 0 gives the exact solution.
"""

from typing import Any, NamedTuple

from qrscale.backend.loops import only_if, while_active
from qrscale.backend.primitives import EPS, Array
from qrscale.design.programme import Guess, Programme, largest, total
from qrscale.smoothing.line_search import step_length

MAX_STEPS = 200
FIRST_THRESHOLD = 2.0  # in typical residuals
SHRINK = 0.3  # with these three values, ordinary data takes 10 to 40 steps
SETTLED = 0.5  # a step this small beside the residuals inside lets the threshold shrink
LONGEST_STEP = 20.0  # in thresholds, along directions that no row inside resists
NEARLY = 0.02  # the finite stop is tried once it can fail only by about this share
ON_PLANE = 1e-6  # in thresholds
NEGLIGIBLE = 1e-10  # beside the largest weight: above rounding, and far below one row
ROUNDINGS = 1e3  # a threshold of so few roundings of the residuals tells no rows apart


class State(NamedTuple):
    coef: Array  # (B, p)
    threshold: Array  # (B, 1)
    result: Guess  # of the members that are no longer active
    active: Array  # (B, 1)
    steps: Array


def finite_smoothing(lp: Programme, tol: Array | None) -> Guess:
    """Solve from coef = 0, until the finite stop or until the relative gap is under `tol`."""
    xp, scale = lp.xp, lp.typical(lp.y)
    threshold = FIRST_THRESHOLD * scale * xp.ones_like(lp.tau)
    coef = xp.zeros((len(threshold), lp.columns.shape[1]))
    nothing = Guess(coef, xp.zeros((len(coef), lp.y.shape[-1])))
    start = State(coef, threshold, nothing, lp.tau > 0, xp.asarray(1))
    return while_active(xp, MAX_STEPS, _step, (lp, tol, ROUNDINGS * EPS * scale), start).result


def _step(lp: Programme, tol: Array | None, least_threshold: Array, state: State) -> State:
    """One Newton step. Residuals and moves are in units of the threshold."""
    xp, coef, threshold = lp.xp, state.coef, state.threshold
    negligible = NEGLIGIBLE * largest(lp.w)
    resid = (lp.y - lp.fitted(coef)) / threshold
    score = resid.clip(lp.tau - 1, lp.tau)
    inside = lp.w * (score == resid)
    dual, held = lp.w * score, inside * score
    gradient, held_sums = lp.imbalance(dual), lp.column_sums(held)
    ridged = lp.ridged(inside)
    solve = ridged(xp.sqrt(total(gradient**2)) / LONGEST_STEP + negligible)
    newton, to_zero = solve(gradient), solve(held_sums)

    decrement, squares = total(gradient * newton), total(held * score) + negligible
    # With few more than p rows inside, shrinking early leaves steps that meet one row at a time.
    p = coef.shape[1]
    surplus = xp.maximum(1 - p / xp.maximum(total(inside > 0), 1), 0.1 / p)
    settled = decrement <= (SETTLED * surplus) ** 2 * squares
    stop = (threshold < least_threshold) | (state.steps >= MAX_STEPS)
    if tol is not None:
        loss = total(lp.losses(resid))
        stop |= settled & (loss - total(dual * resid) + decrement <= tol * loss)
    off_plane = squares - negligible - total(held_sums * to_zero)
    promising = off_plane + decrement <= NEARLY * squares

    def conclude() -> tuple[Guess, Array]:
        move, exact_dual, exact = _finite_stop(lp, resid, score, inside, ridged, negligible)
        found = xp.where(exact, coef + threshold * move, coef), xp.where(exact, exact_dual, dual)
        result = (xp.where(state.active, *pair) for pair in zip(found, state.result, strict=True))
        return Guess(*result), state.active & ~(exact | stop)

    ending = (state.active & (promising | stop)).any()
    result, active = only_if(xp, ending, conclude, (state.result, state.active))
    searching = active & ~settled
    length = only_if(
        xp,
        searching.any(),
        lambda: step_length(lp, resid, newton, searching),
        xp.ones_like(threshold),
    )
    shrink = xp.where(active & settled, SHRINK, 1)
    coef = coef + active * threshold * (length * newton + (1 - shrink) * to_zero)
    return State(coef, threshold * shrink, result, active, state.steps + 1)


def _finite_stop(
    lp: Programme, resid: Array, score: Array, inside: Array, ridged: Any, negligible: Array
) -> tuple[Array, Array, Array]:
    """The move that puts the rows inside on the plane, its dual, and whether that is optimal."""
    xp, solve = lp.xp, ridged(negligible / 1e3)
    move = solve(lp.column_sums(inside * score))
    resid = resid - lp.fitted(move)
    taken_up = -lp.fitted(solve(lp.imbalance((lp.w - inside) * score)))
    dual = lp.w * xp.where(inside > 0, taken_up.clip(lp.tau - 1, lp.tau), score)
    balanced = largest(abs(lp.imbalance(dual))) <= 10 * negligible
    # Row by row, since one outlier would swamp the sum.
    slack = lp.losses(resid) - dual * resid <= ON_PLANE * lp.w * (1 + abs(resid))
    return move, dual, balanced & slack.all(-1, keepdims=True)
