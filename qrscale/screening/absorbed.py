"""Screening a design with sparse columns, of which a sample would miss too many.

With those eliminated, a few steps of the interior point are cheap on all rows, and show which rows
are in doubt. On the last band it runs until the vertex stands out, since pivots are dear.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import joined
from qrscale.backend.primitives import EPS, GOLDEN, apply
from qrscale.design.absorption import Absorption
from qrscale.design.columns import Slots
from qrscale.design.programme import Guess, Programme, total
from qrscale.design.sparse import SparseProgramme
from qrscale.ipm import interior_point
from qrscale.screening.direct import METHODS, Solution, guess_of, relative_gap, unproven
from qrscale.screening.plan import WIDEST, Members
from qrscale.screening.solver import Solver, of_members
from qrscale.simplex.finish import TIE_ROUNDINGS, Frames, Proof, finish
from qrscale.simplex.sparse_crossover import nearest_sparse_vertex

LOOSE = 3e-3  # mu beside a typical loss, at which some nine rows in ten have taken their sides
TIGHT = 1e-13  # and at which a million rows leave hardly a pivot to take
DOUBT = 30.0  # times mu: a row that is farther from the plane keeps its side
NOTABLE = 1e-3  # leverage: a row with more holds the plane, however far it is
LEVERAGE_DRAWS = 6  # with so many, a row that holds it is missed less than once in ten million
HAIR = 0.3  # rows, by which the quantile is lowered, to end on the lowest optimal plane
FINER_HAIR = 0.01  # of that, for the criterion that breaks the remaining ties
LEAST_SCREENED = 4000  # rows: on fewer, a step costs much the same as on none
NARROW_BAND = 3  # rows for each column: another round would leave hardly fewer
SETTLED = 1e-4  # of the loss: a greater gap shows that the band has no solution
BALANCING_STEPS = 2  # the second takes what the bounds kept the first from
AT_BOUND = 1e-9  # of a weight: less room is what the interior point left of none
LEAST_ROOM = 1e-12  # of a weight, so that every column has some
ROUNDS = 6  # in which strays join a band, before it is given up
FEW_STRAYS = 20  # pivots take in so many sooner than another interior point


class Band(NamedTuple):
    """Rows in doubt around a plane. The others are held to their sides of it."""

    rows: np.ndarray  # (m,)
    coef: np.ndarray  # (1, p) whitened
    dual: np.ndarray  # (1, n)


def solve_absorbed(
    design: Absorption,
    y: np.ndarray,
    w: np.ndarray,
    members: Members,
    solver: Solver,
    preprocess: bool,
) -> Solution:
    """For responses (1 or R, n) and positive weights (1 or R, n)."""
    def solve(member: int) -> Solution:
        own = members.take([member])
        lp = SparseProgramme(
            design.white, *(of_members(a, own.variant) for a in (y, w)), own.tau[:, None]
        )
        return Member(design, lp, solver).solve(preprocess)

    solution = joined(solver.backend.map(solve, range(len(members.tau)), "solving"))
    if not design.sound:  # a column that was dropped might have lowered the loss
        solution = unproven(solution.coef)._replace(objective=solution.objective)
    return solution._replace(coef=design.as_given(solution.coef))


class Member:
    def __init__(self, design: Absorption, lp: Programme, solver: Solver) -> None:
        self.design, self.lp, self.solver = design, lp, solver
        self.mean_row = lp.columns.close_sums(lp.w[0])[None]
        # Any fixed direction breaks the last ties, and this one moves each level by like amounts.
        spread = 1 + np.arange(lp.columns.shape[1]) * GOLDEN % 1
        self.criterion = spread * abs(lp.columns).sums(lp.w[0])[None]

    def solve(self, preprocess: bool) -> Solution:
        """On the narrowest band that proves it."""
        bands, (_, p, n) = [self._all_rows()], self.lp.columns.shape
        while preprocess and (m := len(bands[-1].rows)) > max(LEAST_SCREENED, NARROW_BAND * p):
            bands.append(self._narrowed(bands[-1], self.solver.backend if m == n else Backend()))
            if len(bands[-1].rows) > WIDEST * m:
                break
        for band in reversed(bands):
            if solution := self._proven(band):
                return solution
        coef = bands[-1].coef
        loss = self.lp.losses(self.lp.y - self.lp.fitted(coef)).sum(-1)
        return unproven(apply(self.design.whitener, coef))._replace(objective=loss)

    def _all_rows(self) -> Band:
        """Around least squares, raised or lowered to where the quantile lies."""
        lp, columns = self.lp, self.lp.columns

        def least_squares(y: np.ndarray) -> np.ndarray:
            effects = self.design.projection.gram.solve(columns.sparse.sums(y)[:, None])
            return np.append(effects, y @ columns.dense / len(y))[None]

        coef = least_squares(lp.y[0])
        shift = np.quantile(lp.y - lp.fitted(coef), lp.tau.item())
        coef += shift * least_squares(np.ones(lp.y.size))
        return Band(np.arange(lp.y.size), coef, np.zeros(lp.y.shape))

    def _programme(self, band: Band) -> Programme:
        """Of the band, whose y is the residual."""
        lp, rhs = self.lp, None
        if len(band.rows) < lp.y.size:
            held = band.dual[0].copy()
            held[band.rows] = 0
            rhs, columns = -lp.columns.close_sums(held)[None], lp.columns.take(band.rows)
            lp = SparseProgramme(columns, lp.y[:, band.rows], lp.w[:, band.rows], lp.tau, rhs)
        return lp._replace(y=lp.y - lp.fitted(band.coef))

    def _narrowed(self, band: Band, backend: Backend) -> Band:
        lp = self._programme(band)
        lp = lp._replace(columns=lp.columns.quickest())
        if not isinstance(lp.columns.sparse, Slots):
            backend = Backend()
        step, dual = backend.to_host(backend.run(_loosely, lp))
        resid, (low, high) = lp.y - lp.fitted(step), lp.dual_bounds()
        room = np.fmax(np.minimum(dual - low, high - dual), 0)
        mu = np.median(room * abs(resid))
        doubt = ~(abs(resid) * lp.typical(lp.w) > DOUBT * mu) | ~(_leverages(lp, room) < NOTABLE)
        held = band.dual.copy()
        held[:, band.rows] = np.where(resid > 0, high, low)
        return Band(band.rows[doubt[0]], band.coef + step, held)

    def _proven(self, band: Band) -> Solution | None:
        afresh = True
        for _ in range(ROUNDS):
            if not (solved := self._solved(band) if afresh else band):
                return None
            band = solved
            if not (proof := self._finish(band)).exact.item():
                return None
            solution, strays = self._certified(band, proof)
            if not len(strays):
                return solution
            band = band._replace(rows=np.union1d(band.rows, strays))
            afresh = len(strays) > FEW_STRAYS
        return None

    def _solved(self, band: Band) -> Band | None:
        """With the method's plane and duals, unless it shows that more rows are needed."""
        lp, tau, method = self._programme(band), self.lp.tau.item(), self.solver.method
        hair = min(HAIR / self.lp.y.size, tau / 2) * (self.mean_row + FINER_HAIR * self.criterion)
        lp = lp._replace(columns=lp.columns.quickest())
        interior = method in ("auto", "ipm")
        solve = partial(interior_point, resolved=TIGHT) if interior else METHODS[method]
        if lp.rhs is None:
            step, dual = solve(lp._replace(rhs=hair), None)
        else:
            step, dual = guess_of(lp._replace(rhs=lp.rhs + hair), solve, None)
            resid = lp.y - lp.fitted(step)
            if interior and not total(lp.losses(resid) - dual * resid) <= SETTLED * total(lp.w * abs(lp.y)):
                return None
        duals = band.dual.copy()
        duals[:, band.rows] = dual
        return Band(band.rows, band.coef + np.nan_to_num(step, posinf=0, neginf=0), duals)

    def _certified(self, band: Band, proof: Proof) -> tuple[Solution, np.ndarray]:
        """On all rows, and the rows outside the band that have left their sides."""
        lp, raw, coef = self.lp, self.design.raw, proof.coef[0]
        dual, resid = band.dual.copy(), lp.y - raw.times(coef)
        dual[:, band.rows], resid[:, band.rows] = proof.dual, proof.resid
        crossed = (dual * resid < 0)[0]
        crossed[band.rows] = False
        (strays,) = crossed.nonzero()
        terms = abs(lp.y[0, strays]) + abs(raw.take(strays)).times(abs(coef))
        losses = lp.losses(resid)
        gap = relative_gap(total(losses - dual * resid), total(losses), proof.exact)
        solution = Solution(proof.coef, losses.sum(-1), gap[0], proof.exact[0], proof.unique[0])
        return solution, strays[abs(resid[0, strays]) > TIE_ROUNDINGS * EPS * terms]

    def _finish(self, band: Band) -> Proof:
        rows, design, white = band.rows, self.design, self._programme(band)
        raw = white._replace(columns=design.raw.take(rows), y=self.lp.y[:, rows], rhs=None)
        terms = total(abs(band.dual)) * (white.rhs is not None)
        frames = Frames(raw, white, design.whitener, self.mean_row, terms, self.criterion[None])
        guess = Guess(0 * band.coef, _balanced(white, band.dual[:, rows]))
        return finish(frames, guess, None, nearest_sparse_vertex)


def _loosely(lp: Programme) -> Guess:
    return guess_of(lp, partial(interior_point, resolved=LOOSE), None)


def _balanced(lp: Programme, dual: np.ndarray) -> np.ndarray:
    """Duals that share out the imbalance by their room, or it would all fall on the basis."""
    lp, (low, high) = lp._replace(columns=lp.columns.quickest()), lp.dual_bounds()

    def snapped(dual: np.ndarray) -> np.ndarray:
        dual = np.where(dual > low + AT_BOUND * lp.w, dual, low)
        return np.where(dual < high - AT_BOUND * lp.w, dual, high)

    for _ in range(BALANCING_STEPS):
        dual = snapped(dual)
        room = np.minimum(dual - low, high - dual) + LEAST_ROOM * lp.w
        dual -= room * np.nan_to_num(lp.fitted(lp.solver(room)(lp.imbalance(dual)))).clip(-1, 1)
    return snapped(dual)


def _leverages(lp: Programme, room: np.ndarray) -> Array:
    """(1, m) about those of the rows in a step of the interior point, from random responses."""
    room = room / lp.typical(lp.w) + EPS
    solve, random = lp.solver(room * room), np.random.default_rng(0)
    noises = (random.standard_normal(room.shape, np.float32) for _ in range(LEVERAGE_DRAWS))
    squares = sum(lp.fitted(solve(lp.column_sums(room * noise))) ** 2 for noise in noises)
    return squares * room * room / LEVERAGE_DRAWS
