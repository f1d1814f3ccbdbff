"""Screening a design with a large category, of which a sample would miss too many levels.

With the category absorbed, the interior point is cheap on all rows. It ends so near the solution
that the band needs little more than the rows which hold the plane.
"""

from dataclasses import replace

import numpy as np

from qrscale.backend.primitives import EPS, TINY
from qrscale.direct import Ragged, Solution, Solver
from qrscale.direct.kernel import joined
from qrscale.direct.solver import numpy_seconds
from qrscale.ipm import interior_point
from qrscale.problem.levels import Category, LevelBatch, Levels
from qrscale.problem.whitening import whiten_triangle
from qrscale.screening.band import Band, solve_inside
from qrscale.screening.table import Members, Table
from qrscale.simplex.finish import TIE_ROUNDINGS

# A row's grip is its dual's room over its residual: huge on the plane, and tiny off it.
ON_PLANE = 1e3
IN_DOUBT = 10.0
# The rows' leverages under their grips sum to the rank. The band has a row for each such share.
FIRST_SHARE = 1 / 4
NOTABLE = 0.15  # of that share: a row with so much is in the band in any case
WIDENING = 3
LOOSENING = 30  # of the greatest grip, so that a wider band reaches rows that are farther off
ATTEMPTS = 8
PIVOTED_ROWS = 3  # per column: a band with no more holds no heap, and a few pivots finish it
# Fitted to timings with 20 to 400 levels.
FIXED_SECONDS = 3e-3
SECONDS_PER_NUMBER = 1.5e-7  # of the other columns
DENSE_ROWS = 200  # per column: screening dummies takes as long as solving so many


def absorbing_pays(rows: int, columns: int, dummies: int) -> bool:
    """Whether it is quicker than screening the dense design."""
    absorbed = FIXED_SECONDS + SECONDS_PER_NUMBER * rows * (columns - dummies + 1)
    dense = numpy_seconds(min(rows, DENSE_ROWS * columns), columns)
    return absorbed + numpy_seconds(PIVOTED_ROWS * columns, columns) < dense


def solve_absorbed(table: Table, category: Category, members: Members, solver: Solver) -> Solution:
    """A member that is not proven on all rows comes back with an infinite gap."""
    design = Absorbed(category, table.kept)

    def solve(member: int) -> Solution:
        return _solve_member(table, design, members.take([member]), solver)

    return joined(table.backend.map(solve, range(len(members.tau)), "solving"))


def _solve_member(table: Table, design: "Absorbed", member: Members, solver: Solver) -> Solution:
    rows = design.category.rows
    y, w = table.responses(member.variant, rows[None])
    batch = LevelBatch(design.white, y, w, member.tau[:, None])
    (low, high), (centre, dual, grip) = batch.dual_bounds(), _interior_solution(design, batch)
    inside, share, greatest = (grip > IN_DOUBT) & (grip < ON_PLANE), FIRST_SHARE, ON_PLANE
    for _ in range(ATTEMPTS):
        leverages = design.white.leverages(np.minimum(grip, greatest))
        inside |= (leverages > NOTABLE * share) | (
            np.diff(leverages.cumsum() // share, prepend=0) > 0
        )
        pull = design.column_sums(np.where(inside, (low + high) / 2, dual))
        band = Band(member, centre, Ragged.of([np.sort(rows[inside])]), pull)
        pivots = solver.method == "auto" and inside.sum() <= PIVOTED_ROWS * table.rank
        inner = solve_inside(table, band, replace(solver, method="simplex") if pivots else solver)
        resid = y - design.fitted(inner.coef)
        at_its_side = dual == np.where(resid > 0, high, low)
        strays = ~(inside | at_its_side | (abs(resid) <= design.rounding(y, inner.coef)))[0]
        if proven := inner.exact[0] and not strays.any():
            break
        if 0 < strays.sum() <= inside.sum():
            inside |= strays
        else:
            share, greatest = share / WIDENING, min(greatest, IN_DOUBT) / LOOSENING
    losses = batch.losses(resid)
    objective, slack = losses.sum(-1), ((losses - dual * resid) * ~inside).sum(-1)
    gap = inner.gap * inner.objective + slack
    gap = np.where(
        proven, np.where((gap <= 0) | (2 * gap >= objective), 0, gap / objective), np.inf
    )
    return Solution(inner.coef, objective, gap, inner.exact & proven, inner.unique & proven)


def _interior_solution(design: "Absorbed", batch: LevelBatch) -> tuple[np.ndarray, ...]:
    """The plane, the duals and the rows' grips (n,).

    Rows on the plane keep duals between their bounds, so that a band needs only a few of a heap.
    """
    ones = np.ones_like(batch.y)
    least_squares = batch.solver(ones)
    start = least_squares(batch.column_sums(batch.y))
    shift = np.quantile(batch.y - batch.fitted(start), batch.tau[0])
    start += shift * least_squares(batch.column_sums(ones))
    batch = batch._replace(y=batch.y - batch.fitted(start))
    step, dual = interior_point(batch, None)
    low, high = batch.dual_bounds()
    resid = (batch.y - batch.fitted(step)) / batch.typical(batch.y)
    room = np.fmax(np.minimum(dual - low, high - dual), 0) / (batch.w + TINY)
    grip = (room + EPS) / (abs(resid) + EPS**0.5) * (batch.w > 0)
    dual = np.where(grip >= ON_PLANE, dual.clip(low, high), np.where(resid > 0, high, low))
    return design.raw_coef(start + step), dual, grip[0]


class Absorbed:
    """The kept columns made orthonormal in a way that leaves the dummies sparse."""

    def __init__(self, category: Category, kept: np.ndarray) -> None:
        self.category, self.p = category, len(kept)
        self._raw = LevelBatch(category.levels, None, None, None)
        (others, value, sizes), kept = category.levels, kept[category.columns]
        q, n = others.shape
        levels = Levels(others * kept[:q, None], value * kept[q:].repeat(sizes), sizes)
        squares, self.means, left = levels.within(1.0)
        whitener = whiten_triangle(np.linalg.qr(left.T, "r"), n).whitener
        self.whitener = np.pad(whitener, [(0, 0), (0, q - whitener.shape[1])])
        self.scales = np.sqrt(n / squares)
        self.white = Levels(self.whitener.T @ left, levels.spread(self.scales), sizes)

    def raw_coef(self, white: np.ndarray) -> np.ndarray:
        q = len(self.whitener)
        slopes = white[:, :q] @ self.whitener.T
        return self._placed(np.hstack([slopes, white[:, q:] * self.scales - slopes @ self.means]))

    def fitted(self, coef: np.ndarray) -> np.ndarray:
        return self._raw.fitted(coef[:, self.category.columns])

    def column_sums(self, values: np.ndarray) -> np.ndarray:
        return self._placed(self._raw.column_sums(values))

    def rounding(self, y: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """The residuals that count as 0: a row's own terms round, and others' tilt the plane."""
        others, value, sizes = self.category.levels
        absolute = self._raw._replace(columns=Levels(abs(others), abs(value), sizes))
        terms = absolute.fitted(abs(coef[:, self.category.columns]))
        return TIE_ROUNDINGS * EPS * (abs(y) + terms + terms.mean())

    def _placed(self, values: np.ndarray) -> np.ndarray:
        placed = np.zeros((1, self.p))
        placed[:, self.category.columns] = values
        return placed
