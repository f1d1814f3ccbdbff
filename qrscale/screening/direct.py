"""The kernel that solves members on the rows they are given: a method, the finish, the proof."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from qrscale.backend.loops import only_if, only_where
from qrscale.backend.primitives import Array, apply, namespace
from qrscale.design.constraints import Hard, Inequalities, appended
from qrscale.design.programme import Guess, Programme, total
from qrscale.ipm import interior_point
from qrscale.irls import reweighted_least_squares
from qrscale.simplex.bound import proven_gap
from qrscale.simplex.finish import Frames, Proof, finish_dense
from qrscale.smoothing import finite_smoothing

# A method aims this far inside the tolerance, since the proof of its gap is not as tight as it is.
TOLERANCE_SHARE = 0.25


def no_guess(lp: Programme, tol: Array | None) -> Guess:
    """The simplex is the exact finish alone."""
    count, (_, p, m) = len(lp.tau), lp.columns.shape
    return Guess(lp.xp.zeros((count, p)), lp.xp.zeros((count, m)))


# Each takes a whitened programme whose y is the residual at a fair start, and a relative tolerance.
type Method = Callable[[Programme, Array | None], Guess]
METHODS: dict[str, Method] = {
    "ipm": interior_point,
    "smoothing": finite_smoothing,
    "irls": reweighted_least_squares,
    "simplex": no_guess,
}
WITH_DUALS = ("ipm", "smoothing")  # the methods whose duals are nearly feasible when they stop


class Task(NamedTuple):
    """A programme on raw rows. A leading axis of 1 is shared."""

    X: Array  # (1 or B, m, p)
    y: Array  # (1 or B, m)
    w: Array  # (1 or B, m)
    tau: Array  # (B,)
    whitener: Array  # (1 or B, p, rank)
    start: Array | None = None  # (B, p)
    tol: Array | None = None  # (B,) beside the loss on these rows
    # Where other rows are held outside:
    rhs: Array | None = None  # (B, rank) whitened
    rhs_terms: Array = 0.0  # (B, 1) the size of a sum that is rounded as much
    mean_row: Array | None = None  # (B, rank) whitened, of those rows and these
    constraints: Inequalities | None = None  # under which `tol` is not heeded

    def filled(self, size: int) -> Task:
        """With rows of weight 0, up to so many."""
        if (more := size - self.X.shape[1]) <= 0:
            return self

        def longer(part: Array) -> Array:
            xp = namespace(part)
            return xp.concatenate([part, xp.zeros((len(part), more, *part.shape[2:]))], axis=1)

        return self._replace(X=longer(self.X), y=longer(self.y), w=longer(self.w))


class Solution(NamedTuple):
    coef: Array  # (..., p)
    objective: Array
    gap: Array  # proven, relative to the objective
    exact: Array
    unique: Array


def unproven(coef: np.ndarray) -> Solution:
    zeros, flags = np.zeros(len(coef)), np.zeros((2, len(coef)), bool)
    return Solution(coef.copy(), zeros, zeros + np.inf, *flags)


def approximate(task: Task, *, method: str) -> Guess:
    """The method's own answer, neither finished nor proven."""
    frames, start = _frames(task)
    tol = None if task.tol is None or frames.hard else task.tol[:, None]
    guess = guess_of(frames.white, METHODS[method], tol, frames.hard)
    return guess._replace(coef=start + apply(task.whitener, guess.coef))


def solve(task: Task, *, method: str) -> Solution:
    return solve_with_dual(task, method=method)[0]


def solve_with_dual(task: Task, *, method: str) -> tuple[Solution, Array]:
    frames, start = _frames(task)
    white, xp = frames.white, frames.white.xp
    if task.tol is None or frames.hard:
        proof = finish_dense(frames, guess_of(white, METHODS[method], None, frames.hard), None)
    else:
        tol = task.tol[:, None]
        guess = guess_of(white, METHODS[method], TOLERANCE_SHARE * tol)
        proof = _finish_within(frames, start, guess, tol, method in WITH_DUALS)
    loss, exact = total(white.losses(proof.resid)), proof.exact
    gap = relative_gap(proof.gap, loss, exact)
    valid = exact if task.tol is None or frames.hard else exact | (gap <= tol)
    flags = xp.where(valid, gap, xp.inf), exact, proof.unique
    coef = xp.where(xp.isfinite(total(proof.coef)), proof.coef, start)  # NaN is for collinearity
    return Solution(coef, *(field[:, 0] for field in (loss, *flags))), proof.dual[
        :, : task.X.shape[1]
    ]


def guess_of(
    white: Programme, method: Method, tol: Array | None, hard: Hard | None = None
) -> Guess:
    """A band has rows on both sides of its plane, whatever its quantile, as a median has."""
    if hard:
        soft = hard.softened(white)
        guess = method(soft, tol) if white.rhs is None else guess_of(soft, method, tol)
        return hard.guess(guess, white.tau)
    if white.rhs is None:
        return method(white, tol)
    centred, middle = white.at_the_median()
    coef, dual = method(centred, tol)
    return Guess(coef, dual + middle)


def relative_gap(gap: Array, loss: Array, exact: Array) -> Array:
    """A perfect fit has only rounding left in its loss and its gap."""
    return namespace(gap).where((gap <= 0) | (exact & (2 * gap >= loss)), 0, gap / loss)


def _finish_within(frames: Frames, start: Array, guess: Guess, tol: Array, has_dual: bool) -> Proof:
    """Keep each guess whose gap is proven small enough, and pivot the others until theirs is."""
    white, xp = frames.white, frames.white.xp

    def pivot_on(task: tuple[Frames, Guess, Array]) -> Proof:
        frames, _, tol = task
        proof = finish_dense(*task)
        gap = proven_gap(frames.white, proof.resid, tol)[0]
        return proof._replace(gap=xp.where(proof.exact, proof.gap, gap))

    coef = start + apply(frames.whitener, guess.coef)
    resid = frames.raw.y - frames.raw.fitted(coef)
    gap, enough = proven_gap(white, resid, tol, guess.dual if has_dual else None)
    no = xp.zeros(white.tau.shape, bool)
    early = Proof(coef, resid, guess.dual, gap, no, no)
    later = partial(only_where, xp, ~enough[:, 0], pivot_on, (frames, guess, tol), early)
    return only_if(xp, ~enough.all(), later, early)


def _frames(task: Task) -> tuple[Frames, Array]:
    """The raw and the whitened programme, and the start that the whitened y is the residual of."""
    raw = Programme(task.X.mT, task.y, task.w, task.tau[:, None])
    white = raw._replace(columns=task.whitener.mT @ raw.columns, rhs=task.rhs)
    start, mean_row = task.start, task.mean_row
    if start is None:
        start = apply(task.whitener, _shifted_least_squares(white))
    if mean_row is None:
        mean_row = white.column_sums(white.w)
    hard = None
    if task.constraints:
        columns, bound = task.constraints.scaled(task.whitener)
        w = appended(raw.w, raw.typical(raw.w) + 0 * bound)
        raw = Programme(appended(raw.columns, columns), appended(raw.y, bound), w, raw.tau)
        white = white._replace(columns=appended(white.columns, task.whitener.mT @ columns), w=w)
        hard = Hard.last(bound.shape[-1], white)
    white = white._replace(y=raw.y - raw.fitted(start))
    return Frames(raw, white, task.whitener, mean_row, task.rhs_terms, task.whitener, hard), start


def _shifted_least_squares(white: Programme) -> Array:
    """Least squares, raised or lowered to about where the quantile lies."""
    xp, live = white.xp, white.w > 0
    share = live / total(live)
    coef = white.column_sums(white.y * share)
    spread = white.typical(white.y - white.fitted(coef))
    return coef + 0.8 * xp.log(white.tau / (1 - white.tau)) * spread * white.column_sums(share)
