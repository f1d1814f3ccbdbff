"""Solve, certify and widen, on a design with sparse columns.

Pivots are dear on so many columns, so the interior point runs until the vertex stands out.
"""

from functools import partial

import numpy as np

from qrscale.backend.loops import joined
from qrscale.backend.primitives import EPS, GOLDEN, apply
from qrscale.design.absorption import Absorption
from qrscale.design.constraints import Hard
from qrscale.design.programme import Guess, Programme, total
from qrscale.design.sparse import SparseProgramme
from qrscale.ipm import interior_point
from qrscale.screening.direct import METHODS, Solution, guess_of, relative_gap, unproven
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver, of_members
from qrscale.screening.sparse_bands import Band, all_rows, bands
from qrscale.simplex.finish import TIE_ROUNDINGS, Frames, Proof, dual_bounds, finish
from qrscale.simplex.sparse_crossover import nearest_sparse_vertex

TIGHT = 1e-13  # mu beside a typical loss, at which a million rows leave hardly a pivot to take
HAIR = 0.3  # rows, by which the quantile is lowered, to end on the lowest optimal plane
FINER_HAIR = 0.01  # of that, for the criterion that breaks the remaining ties
SETTLED = 1e-4  # of the residuals: a greater gap shows that the band has no solution
BALANCING_STEPS = 2  # the second takes what the bounds kept the first from
AT_BOUND = 1e-9  # of a weight: less room is what the interior point left of none
LEAST_ROOM = 1e-12  # of a weight, so that every column has some
ROUNDS = 6  # in which strays join a band, before it is given up
FEW_STRAYS = 20  # pivots take in so many sooner than another interior point


def solve_absorbed(
    design: Absorption,
    y: np.ndarray,
    w: np.ndarray,
    members: Members,
    solver: Solver,
    preprocess: bool,
    limits: int = 0,
) -> Solution:
    """For responses (1 or R, n) and positive weights (1 or R, n). A dropped column gets NaN.

    The last so many rows are `limits`, which a plane must lie on or above.
    """

    def solve(member: int) -> Solution:
        own = members.take([member])
        rows = of_members(y, own.variant), of_members(w, own.variant)
        lp = SparseProgramme(design.white, *rows, own.tau[:, None])
        return solve_member(design, lp, solver, preprocess, limits)[0]

    return joined(solver.backend.map(solve, range(len(members.tau)), "solving"))


def solve_member(
    design: Absorption, lp: Programme, solver: Solver, preprocess: bool, limits: int = 0
) -> tuple[Solution, np.ndarray]:
    """With the dual (1, n), which proves it if it is exact."""
    proving = Proving(design, lp, solver.method, limits)
    soft = Hard.last(limits, lp).softened(lp) if limits else lp
    for band in bands(design, soft, solver.backend) if preprocess else [all_rows(design, lp)]:
        if found := proving.on(band):
            solution, dual = found
            break
    else:
        loss, dual = lp.losses(lp.y - lp.fitted(band.coef)).sum(-1), band.dual
        solution = unproven(apply(design.whitener, band.coef))._replace(objective=loss)
    if not design.sound:  # a column that was dropped might have lowered the loss
        solution = unproven(solution.coef)._replace(objective=solution.objective)
    return solution._replace(coef=design.as_given(solution.coef)), dual


class Proving:
    """One member, whose programme is whitened and has all rows."""

    def __init__(self, design: Absorption, lp: Programme, method: str, limits: int) -> None:
        self.design, self.lp, self.method = design, lp, method
        self.limits, w = np.arange(lp.y.size - limits, lp.y.size), lp.w[0].copy()
        w[self.limits] = 0
        self.mean_row = lp.columns.close_sums(w)[None]
        # Any fixed direction breaks the last ties, and this one moves each level by like amounts.
        spread = 1 + np.arange(lp.columns.shape[1]) * GOLDEN % 1
        self.criterion = spread * abs(lp.columns).sums(lp.w[0])[None]

    def on(self, band: Band) -> tuple[Solution, np.ndarray] | None:
        afresh, fitted = True, band.rows[band.rows < self.lp.y.size - len(self.limits)]
        band = band._replace(rows=np.append(fitted, self.limits))
        for _ in range(ROUNDS):
            if not (solved := self._solved(band) if afresh else band):
                return None
            if not (proof := self._finish(solved)).exact.item():
                return None
            solution, dual, strays = self._certified(solved, proof)
            if not len(strays):
                return solution, dual
            band = solved._replace(rows=np.union1d(band.rows, strays))
            afresh = len(strays) > FEW_STRAYS
        return None

    def _solved(self, band: Band) -> Band | None:
        """With the method's plane and duals, unless it shows that more rows are needed."""
        lp, interior = band.programme(self.lp), self.method in ("auto", "ipm")
        lp = lp._replace(columns=lp.columns.quickest())
        lowered = min(HAIR / self.lp.y.size, lp.tau.item() / 2)
        hair = lowered * (self.mean_row + FINER_HAIR * self.criterion)
        method = partial(interior_point, resolved=TIGHT) if interior else METHODS[self.method]
        if (whole := lp.rhs is None) and not len(self.limits):
            return band.moved(*method(lp._replace(rhs=hair), None))
        lowest = lp._replace(rhs=hair if whole else lp.rhs + hair)
        step, dual = guess_of(lowest, method, None, hard := self._hard(lp))
        resid = lp.y - lp.fitted(step)
        gaps = lp.losses(resid) * (~hard.rows if hard else 1) - dual * resid
        settled = abs(total(gaps)) <= SETTLED * total(lp.w * abs(lp.y))
        return band.moved(step, dual) if settled or whole or not interior else None

    def _hard(self, lp: Programme) -> Hard | None:
        return Hard.last(len(self.limits), lp) if len(self.limits) else None

    def _finish(self, band: Band) -> Proof:
        rows, design, white = band.rows, self.design, band.programme(self.lp)
        raw = white._replace(columns=design.raw.take(rows), y=self.lp.y[:, rows], rhs=None)
        terms = total(abs(band.dual)) * (white.rhs is not None)
        hard, criteria = self._hard(white), self.criterion[None]
        frames = Frames(raw, white, design.whitener, self.mean_row, terms, criteria, hard)
        guess = Guess(0 * band.coef, balanced(white, band.dual[:, rows], hard))
        return finish(frames, guess, None, nearest_sparse_vertex)

    def _certified(self, band: Band, proof: Proof) -> tuple[Solution, np.ndarray, np.ndarray]:
        """On all rows, with its dual, and the rows outside the band that have left their sides."""
        lp, raw, coef = self.lp, self.design.raw, proof.coef[0]
        dual, resid = band.dual.copy(), lp.y - raw.times(coef)
        dual[:, band.rows], resid[:, band.rows] = proof.dual, proof.resid
        crossed = (np.sign(dual) * resid < 0)[0]
        crossed[band.rows] = False
        (strays,) = crossed.nonzero()
        terms = abs(lp.y[0, strays]) + abs(raw.take(strays)).times(abs(coef))
        losses = lp.losses(resid)
        gap = relative_gap(total(losses - dual * resid), total(losses), proof.exact)
        solution = Solution(proof.coef, losses.sum(-1), gap[0], proof.exact[0], proof.unique[0])
        return solution, dual, strays[abs(resid[0, strays]) > TIE_ROUNDINGS * EPS * terms]


def balanced(lp: Programme, dual: np.ndarray, hard: Hard | None) -> np.ndarray:
    """Duals that share out the imbalance by their room, or it would all fall on the basis."""
    lp, (low, high) = lp._replace(columns=lp.columns.quickest()), dual_bounds(lp, hard)

    def snapped(dual: np.ndarray) -> np.ndarray:
        dual = np.where(dual > low + AT_BOUND * lp.w, dual, low)
        return np.where(dual < high - AT_BOUND * lp.w, dual, high)

    for _ in range(BALANCING_STEPS):
        dual = snapped(dual)
        room = np.minimum(dual - low, high - dual) + LEAST_ROOM * lp.w
        dual -= room * np.nan_to_num(lp.fitted(lp.solver(room)(lp.imbalance(dual)))).clip(-1, 1)
    return snapped(dual)
