"""Members' problems as subsamples show them: where each plane is, and how well that is known.

A subsample's exact solution meets mass points, heavy rows and unlike scales as the whole design's
does, which no quadratic model can. Each of the B members is a group of its own.
"""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend.loops import each, store, taken, while_active
from qrscale.backend.primitives import TINY, column_squares, first_reaching, steadied
from qrscale.design.block import Block, noise
from qrscale.design.constraints import Inequalities
from qrscale.design.leverage import Errors
from qrscale.design.programme import Programme, total
from qrscale.screening import direct
from qrscale.screening.direct import Task
from qrscale.screening.plan import Members
from qrscale.screening.sides import Coordinates
from qrscale.screening.survey import Sample

DITHER = 1e-3  # of the nearest untied rows' distance, so that it changes none of their sides
MOST_DITHER = 0.05  # of that distance, up to which it changes few
LEAST_DITHER = 0.25  # least widths for each row, so that rounding leaves tied rows in order
NEAREST = 3  # rows for each column, that tell how far apart rows lie at the plane
BANDWIDTH = 1.75  # standard errors on either side of the plane, over which the density is taken
FINEST = 1e-9  # of a typical residual or the dither: a finer error would blur the Hessian
MAX_ROUNDS = 12  # each narrows a bandwidth that is too wide some tenfold
SETTLED = 1.5  # the most that a standard error changes by in the last round
FEW = 0.02  # of the rows: heavy ones pin the plane, so their errors shrink without end


class Plane(NamedTuple):
    coef: np.ndarray  # (B, 1, p)
    dither: np.ndarray  # (B, 1, 1) that gives the rows of a mass point their sides, or 0

    @classmethod
    def at(cls, coef: np.ndarray) -> Plane:
        return cls(coef, np.zeros((len(coef), 1, 1)))

    def dithering(self, rows: Any) -> Any:
        return rows._replace(dither=self.dither if self.dither.any() else None)


class SampleOptimum(NamedTuple):
    coef: np.ndarray  # (B, 1, p)
    dual: np.ndarray  # (B, 1, m)
    exact: np.ndarray  # (B,) false where there is none


class Estimate(NamedTuple):
    plane: Plane
    errors: Errors
    error: np.ndarray  # (B, 1, 1) where the reach is 1; 0 if the plane is known, infinite if lost


class Subsample(NamedTuple):
    rows: Block  # with X (1 or B, m, p), and vectors (B, 1, m)
    stands_for: np.ndarray  # (B, 1, m) so many rows; 0 for filling
    members: Members  # (B, 1)
    coordinates: Coordinates

    @classmethod
    def of(cls, sample: Sample, members: Members, coordinates: Coordinates) -> Subsample:
        X, y, w, _, number, _ = sample.rows.of(members.variant[:, 0])
        y, w, number = (np.broadcast_to(a, (len(members.tau), 1, len(X))) for a in (y, w, number))
        rows = Block(X[None], y, w, None, number)
        return cls(rows, sample.stands_for * (w > 0), members, coordinates)

    def take(self, some: np.ndarray) -> Subsample:
        return Subsample._make([*taken(self[:3], some), self.coordinates])

    @property
    def tau(self) -> np.ndarray:
        return self.members.tau[..., None]

    @property
    def mass(self) -> np.ndarray:
        return self.rows.w * self.stands_for

    @property
    def whitener(self) -> np.ndarray:
        return self.coordinates.whitener

    @property
    def rhs(self) -> np.ndarray | None:
        """(B, 1, rank) whitened: what rows held outside the design leave to it."""
        return None if self.members.rhs is None else self.members.rhs @ self.whitener

    def whitened(self) -> Programme:
        rows, rhs = self.rows, None if self.rhs is None else self.rhs[:, 0]
        columns = self.whitener.T @ rows.X.mT
        return Programme(columns, rows.y[:, 0], self.mass[:, 0], self.members.tau, rhs)

    def residuals(self, plane: Plane) -> np.ndarray:
        return plane.dithering(self.rows).dithered(plane.coef)

    def slopes(self, plane: Plane) -> np.ndarray:
        return self.tau - (self.residuals(plane) < 0)

    def tied(self, coef: np.ndarray) -> np.ndarray:
        return self.rows.live(abs(self.rows.residuals(coef)) <= self.coordinates.least_width(coef))

    def optimum(
        self, start: np.ndarray | None = None, rhs: np.ndarray | None = None
    ) -> SampleOptimum:
        """Of these rows alone, unless an `rhs` stands in for their own."""
        rows = self.rows._replace(w=self.mass)
        return self._solved(
            rows, self.rhs if rhs is None else rhs, start, self.coordinates.constraints
        )

    def estimate(self, optimum: SampleOptimum, before: Any = 0.0) -> Estimate:
        """Only the slopes that differ from those `before` add noise."""
        plane = self._dithered(optimum)
        estimate = self._with_errors(plane, self.slopes(plane) - before)
        estimate.error[~optimum.exact] = np.inf
        return estimate

    def about(self, coef: np.ndarray) -> Estimate:
        """For planes that are known more closely than these rows could tell."""
        plane = Plane.at(coef)
        return self._with_errors(plane, self.slopes(plane))._replace(error=0 * plane.dither)

    def step(self, plane: Plane, imbalance: np.ndarray) -> Estimate:
        """From the whole design's `imbalance` at each plane."""
        before = self.slopes(plane)
        rhs = self.rows.column_sums(self.mass * before) @ self.whitener - imbalance
        optimum = self.optimum(plane.coef, rhs)
        if (lost := ~optimum.exact).any():
            store(optimum, lost, self.take(lost).optimum(plane.coef[lost]))
            before[lost] = 0
        return self.estimate(optimum, before)

    def joined(self, drawn: Block, within: np.ndarray, rate: np.ndarray) -> Subsample:
        """With rows `drawn` at this rate from zones, which hold those of these `within`.

        All draws go by the same priorities, so a row is in one of them by its greatest chance.
        """
        count, mean_weight = len(self.tau), self.coordinates.mean_weight
        member = np.arange(count)[:, None, None]
        known = (self.rows.number * count + member)[self.rows.w > 0]
        more = drawn.among(drawn.live(~np.isin(drawn.number * count + member, known)))
        own, theirs = (
            part._replace(nearness=1).chance(rate, mean_weight) for part in (self.rows, more)
        )
        stands_for = np.minimum(1 / (own * within), self.stands_for), (more.w > 0) / theirs
        X = np.broadcast_to(self.rows.X, (count, *self.rows.X.shape[1:]))
        vectors = ((part.y, part.w, None, part.number) for part in (self.rows, more))
        rows = Block._make([np.hstack([X, more.X]), *each(_side_by_side, *vectors), None])
        return self._replace(rows=rows, stands_for=_side_by_side(*stands_for))

    def _solved(
        self,
        rows: Block,
        rhs: np.ndarray | None,
        start: np.ndarray | None = None,
        constraints: Inequalities | None = None,
    ) -> SampleOptimum:
        y, w, tau, start, rhs = each(
            lambda part: part[:, 0], (rows.y, rows.w, self.members.tau, start, rhs)
        )
        task = Task(rows.X, y, w, tau, self.whitener[None], start, rhs=rhs, constraints=constraints)
        solution, dual = direct.solve_with_dual(task, method="ipm")
        return SampleOptimum(solution.coef[:, None], dual[:, None], solution.exact)

    def _dithered(self, optimum: SampleOptimum) -> Plane:
        """With a dither where more rows lie on it than it takes to place it."""
        plane, tied = Plane.at(optimum.coef.copy()), self.tied(optimum.coef)
        if not (crowded := optimum.exact & (total(tied).ravel() > self.whitener.shape[1])).any():
            return plane
        own, (coef, dual, _), tied = self.take(crowded), taken(optimum, crowded), tied[crowded]
        dither = own._dither(coef, tied)
        # The dither is too small to move any other row, so the tied ones alone place it.
        rows = own.rows._replace(y=noise(own.rows.number).astype(float), w=own.mass).among(tied)
        within = own._solved(rows, own.rows.column_sums(dual * tied) @ self.whitener)
        coef = coef + dither * within.coef * within.exact[:, None, None]
        store(plane, crowded, Plane(coef, dither))
        return plane

    def _dither(self, coef: np.ndarray, tied: np.ndarray) -> np.ndarray:
        """0 where rounding is too coarse to leave room for one."""
        untied = self.rows.live(~tied)
        nearest = reached(abs(self.rows.residuals(coef)), untied, NEAREST * coef.shape[-1])
        least = LEAST_DITHER * total(self.stands_for) * self.coordinates.least_width(coef)
        nearest = np.where(total(untied), nearest, least / DITHER)
        return np.maximum(DITHER * nearest, least) * (least < MOST_DITHER * nearest)

    def _with_errors(self, plane: Plane, changes: np.ndarray) -> Estimate:
        """For planes that were found from such `changes` of the rows' slopes.

        The density is taken over bandwidths that shrink until they fit the errors, as in Brown and
        Wang's induced smoothing.
        """
        w, live = self.rows.w / self.coordinates.mean_weight, self.rows.w > 0
        mass, resid = w * self.stands_for, abs(self.residuals(plane))
        typical = (total(np.sqrt(resid) * live) / total(live)) ** 2
        unit = FINEST * np.where(plane.dither > 0, plane.dither, typical)
        unit = np.maximum(unit, self.coordinates.least_width(plane.coef)) + TINY
        sampling = mass * (mass - w) * changes**2
        # The rows at the plane place it no more finely than they lie, unless they are heavy.
        grain = mass * (mass - w + np.minimum(w, 1)) / 4
        white = self.whitened()._replace(y=(resid / unit)[:, 0], w=mass[:, 0])
        errors, rank = (
            typical[:, 0] / unit[:, 0] / BANDWIDTH + np.ones(w.shape[-1]),
            self.whitener.shape[1],
        )
        first = Smoothing(errors, np.zeros((len(w), rank, rank)), self.members.tau > 0)
        data = white, sampling[:, 0], grain[:, 0]
        errors, root, _ = while_active(np, MAX_ROUNDS, _narrower, data, first)
        finest = reached(errors[:, None], live, FEW * total(live))
        return Estimate(plane, Errors(root @ self.whitener.T / finest), unit * finest)


class Smoothing(NamedTuple):
    errors: np.ndarray  # (B, m) at each row
    root: np.ndarray  # (B, rank, rank) of the plane's covariance
    active: np.ndarray  # (B, 1)


def _narrower(
    white: Programme, sampling: np.ndarray, grain: np.ndarray, before: Smoothing
) -> Smoothing:
    """The errors that follow from bandwidths that suit those `before`. y is abs(residual)."""
    widths = BANDWIDTH * before.errors
    closeness = 1 / (1 + np.minimum(white.y / widths, 1e50) ** 2)
    closeness *= np.sqrt(closeness)
    hessian = steadied(white.gram(white.w * closeness / (2 * widths)))
    meat = steadied(white.gram(sampling + grain * closeness))
    root = np.linalg.solve(hessian, np.linalg.cholesky(meat)).mT
    errors = np.sqrt(column_squares(root @ white.columns) + 1)
    moved = (errors > SETTLED * before.errors) | (before.errors > SETTLED * errors)
    return Smoothing(errors, root, total(moved & (white.w > 0)) >= FEW * total(white.w > 0))


def reached(values: np.ndarray, counts: np.ndarray, rows: Any) -> np.ndarray:
    """(B, 1, 1) the least of the values (B, 1, m) up to which the `counts` add up to `rows`."""
    return first_reaching(values[:, 0], counts[:, 0], np.reshape(rows, (-1, 1)))[:, None]


def _side_by_side(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis=-1)
