"""The rows in doubt where columns are sparse, and a sample would miss too many of those.

With such columns eliminated, a few steps of the interior point are cheap on all rows.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.primitives import EPS
from qrscale.design.absorption import Absorption
from qrscale.design.block import noise
from qrscale.design.columns import Slots
from qrscale.design.programme import Guess, Programme
from qrscale.design.sparse import SparseProgramme
from qrscale.ipm import interior_point
from qrscale.screening.direct import guess_of
from qrscale.screening.plan import WIDEST

LOOSE = 1e-3  # mu beside a typical loss, at which most rows have taken their sides
DOUBT = 30.0  # times mu: a row that is farther from the plane keeps its side
NOTABLE = 1e-3  # leverage: a row with more holds the plane, however far it is
LEVERAGE_DRAWS = 6  # with so many, a row that holds it is missed less than once in ten million
LEAST_SCREENED = 4000  # rows: on fewer, a step costs much the same as on none
NARROW_BAND = 3  # rows for each column: another round would leave hardly fewer
PILOT_ROWS_PER_COLUMN = 300  # so many leave about a quarter of the rows in doubt
PILOT_SHARE = 0.25  # of the rows: a larger sample saves less than its passes cost
PILOT_COVER = 4.5  # standard errors, with room for levels of unlike scales


class Band(NamedTuple):
    """Rows in doubt around a plane. The others are held to their sides of it."""

    rows: np.ndarray  # (m,)
    coef: np.ndarray  # (1, p) whitened
    dual: np.ndarray  # (1, n)

    def programme(self, lp: Programme) -> Programme:
        """Of these rows, whose y is the residual."""
        if len(rows := self.rows) < lp.y.size:
            held = self.dual[0].copy()
            held[rows] = 0
            rhs = (0 if lp.rhs is None else lp.rhs) - lp.columns.close_sums(held)[None]
            lp = SparseProgramme(lp.columns.take(rows), lp.y[:, rows], lp.w[:, rows], lp.tau, rhs)
        return lp._replace(y=lp.y - lp.fitted(self.coef))

    def moved(self, step: np.ndarray, dual: np.ndarray) -> Band:
        """With new duals for its own rows."""
        every = self.dual.copy()
        every[:, self.rows] = dual
        return Band(self.rows, self.coef + np.nan_to_num(step, posinf=0, neginf=0), every)


def all_rows(design: Absorption, lp: Programme) -> Band:
    """Around least squares, raised or lowered to where the quantile lies."""

    def least_squares(y: np.ndarray) -> np.ndarray:
        effects = design.projection.gram.solve(lp.columns.sparse.sums(y)[:, None])
        return np.append(effects, y @ lp.columns.dense / len(y))[None]

    coef = least_squares(lp.y[0])
    shift = np.quantile(lp.y - lp.fitted(coef), lp.tau.item())
    coef += shift * least_squares(np.ones(lp.y.size))
    return Band(np.arange(lp.y.size), coef, np.zeros(lp.y.shape))


def bands(design: Absorption, lp: Programme, backend: Backend) -> Iterator[Band]:
    """To be tried in turn, from the narrowest to all rows."""
    (_, p, n), whole = lp.columns.shape, all_rows(design, lp)
    if PILOT_ROWS_PER_COLUMN * p <= PILOT_SHARE * n:
        yield _ever_narrower(lp, _around_pilot(lp, whole, design.leverages), backend)[-1]
    yield from reversed(_ever_narrower(lp, whole, backend))


def _ever_narrower(lp: Programme, band: Band, backend: Backend) -> list[Band]:
    found, (_, p, n) = [band], lp.columns.shape
    while (m := len(found[-1].rows)) > max(LEAST_SCREENED, NARROW_BAND * p):
        # A band has another length each time, which would be compiled for.
        found.append(_narrowed(lp, found[-1], backend if m == n else Backend()))
        if len(found[-1].rows) > WIDEST * m:
            break
    return found


def _around_pilot(lp: Programme, whole: Band, leverages: np.ndarray) -> Band:
    """Where levels are long, from a sample that has about as many rows of each."""
    heaviness, tau = 0.5 + 0.5 * lp.w[0] / lp.w.mean(), lp.tau.item()
    chance = np.minimum(PILOT_ROWS_PER_COLUMN * leverages * heaviness, 1)
    (drawn,) = np.nonzero(noise(whole.rows) + 0.5 < chance)
    resid, columns = lp.y - lp.fitted(whole.coef), lp.columns.take(drawn).quickest()
    pilot = lp._replace(columns=columns, y=resid[:, drawn], w=lp.w[:, drawn] / chance[drawn])
    step = solve_loosely(pilot).coef
    resid -= lp.fitted(step)
    error = np.sqrt(tau * (1 - tau) / PILOT_ROWS_PER_COLUMN) + 1 / PILOT_ROWS_PER_COLUMN
    ends = np.mean(resid < 0) + np.array([-1, 1]) * PILOT_COVER * error
    low, high = np.quantile(resid, ends.clip(0, 1))
    doubt = ~((resid[0] < low) | (resid[0] > high)) | (chance == 1)
    return Band(np.flatnonzero(doubt), whole.coef + step, lp.w * (tau - (resid < 0)))


def _narrowed(whole: Programme, band: Band, backend: Backend) -> Band:
    lp = band.programme(whole)
    lp = lp._replace(columns=lp.columns.quickest())
    backend = backend if isinstance(lp.columns.sparse, Slots) else Backend()
    step, dual = backend.to_host(backend.run(solve_loosely, lp))
    resid, (low, high) = lp.y - lp.fitted(step), lp.dual_bounds()
    room = np.fmax(np.minimum(dual - low, high - dual), 0)
    mu = np.median(room * abs(resid))
    held = (abs(resid) * lp.typical(lp.w) > DOUBT * mu) & (_leverages(lp, room) < NOTABLE)
    return band.moved(step, np.where(resid > 0, high, low))._replace(rows=band.rows[~held[0]])


def solve_loosely(lp: Programme) -> Guess:
    return guess_of(lp, partial(interior_point, resolved=LOOSE), None)


def _leverages(lp: Programme, room: np.ndarray) -> np.ndarray:
    """(1, m) about those of the rows in a step of the interior point, from random responses."""
    room = room / lp.typical(lp.w) + EPS
    solve, random = lp.solver(room * room), np.random.default_rng(0)
    draws = (random.standard_normal(room.shape, np.float32) for _ in range(LEVERAGE_DRAWS))
    squares = sum(lp.fitted(solve(lp.column_sums(room * draw))) ** 2 for draw in draws)
    return squares * room * room / LEVERAGE_DRAWS
