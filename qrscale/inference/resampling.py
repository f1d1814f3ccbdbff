"""Exact refits on many resamples, shared by all the quantiles of a fit."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend.progress import with_progress
from qrscale.direct import Solver
from qrscale.engine.plan import solver_for
from qrscale.inference.estimate import Estimate
from qrscale.inference.schemes import Scheme, wild_sizes
from qrscale.inference.shared_band import Plane, squared_lengths
from qrscale.problem.whitening import Whitening
from qrscale.screening import Members, Start, Table, solve_table
from qrscale.screening.newton import least_band

# A resample moves the plane across about sqrt(n p tau (1 - tau)) rows: one displacement.
SHARED_DISPLACEMENTS = 13  # in the band that all draws share
FIRST_DISPLACEMENTS = 6  # in each draw's own first zone
WIDENING = 3
WIDEST_BAND = 0.5
CHUNK_BYTES = 2**26  # of random weights held at once
MAX_COPIES = 20_000_000  # that frequency weights may be expanded to


class Draws(NamedTuple):
    coef: np.ndarray  # (draws, k, rank); NaN where the resample was singular or unbounded
    weights: Callable[[int], np.ndarray]  # of every fitted row in a draw


def resample(
    estimate: Estimate, draws: int, scheme: str, clusters: np.ndarray | None, seed: Any
) -> Draws:
    if scheme == "wild" and clusters is not None:
        raise ValueError("scheme 'wild' cannot take clusters; use 'weighted', 'xy' or 'pwy'")
    resamples = Resamples(estimate, scheme, clusters, seed)
    n, p = resamples.X.shape
    solver = solver_for(estimate.options, draws * len(estimate.tau), n, p)
    with solver.backend.scope():
        return Draws(_Refits(estimate, resamples, solver).solve(draws), resamples.weights)


class Resamples:
    """The rows of positive weight, and the scheme that draws on them."""

    def __init__(self, estimate: Estimate, scheme: str, clusters: Any, seed: Any) -> None:
        sample = estimate.sample
        self.n_fitted = len(sample.y)
        w = np.ones(self.n_fitted) if sample.weights is None else sample.weights
        self.live: Any = slice(None) if w.all() else np.flatnonzero(w)
        counted = sample.weight_type == "frequency"
        if counted and scheme in ("pwy", "wild"):  # each copy of a row gets a sign of its own
            if w.sum() > MAX_COPIES:
                raise ValueError(
                    f"scheme {scheme!r} takes frequency weights that sum to at most {MAX_COPIES:,}"
                )
            self.live, w, counted = np.arange(len(w)).repeat(w.astype(int)), np.ones(len(w)), False
        self.X, self.y, self.w = np.asarray(sample.X)[self.live], sample.y[self.live], w[self.live]
        if clusters is not None:
            clusters = np.unique(clusters[self.live], return_inverse=True)[1]
        self.scheme = Scheme(scheme, len(self.y), self.w if counted else None, clusters, seed)

    def weights(self, draw: int) -> np.ndarray:
        weights, codes = np.zeros(self.n_fitted), self.scheme.codes(np.array([draw]))
        weights[self.live] = self.w * self.scheme.multipliers(codes, slice(None))[0]
        return weights


class _Refits:
    def __init__(self, estimate: Estimate, resamples: Resamples, solver: Solver) -> None:
        self.X, self.y, self.w = resamples.X, resamples.y, resamples.w
        self.scheme, self.estimate, self.solver = resamples.scheme, estimate, solver
        self.n, self.p = self.X.shape
        self.whitener = Table(self.X, self.y[None], None, solver.backend, 1).whitener
        self.squares = squared_lengths(self.X, self.whitener)

    def solve(self, draws: int) -> np.ndarray:
        tau, coef = self.estimate.tau, self.estimate.coef
        refits = [
            self._solve_plane(Plane(self.X, self.y, *fit, self.squares), draws)
            for fit in zip(tau, coef, strict=True)
        ]
        return np.stack(refits, axis=1)

    def _solve_plane(self, plane: Plane, draws: int) -> np.ndarray:
        """Solve all draws on a band, and those that it cannot prove on ever wider ones."""
        coef, waiting = np.full((draws, self.p), np.nan), np.arange(draws)
        displacement = np.sqrt(self.n * self.p * plane.tau * (1 - plane.tau))
        rows = SHARED_DISPLACEMENTS * displacement + least_band(self.p)
        while len(waiting):
            whole = rows > WIDEST_BAND * self.n or self.scheme.name == "wild"
            near = np.ones(self.n, bool) if whole else plane.nearest(int(rows))
            per_draw = (
                8 * self.n if self.scheme.name == "pwy" else max(self.scheme.units, 8 * near.sum())
            )
            chunks = np.array_split(
                waiting, min(-(-len(waiting) * per_draw // CHUNK_BYTES), len(waiting))
            )
            label = f"resampling at tau {plane.tau:g}"
            for at in with_progress(
                range(len(chunks)), len(chunks), label, self.solver.backend.progress
            ):
                chunk = chunks[at]
                coef[chunk] = self._solve_chunk(
                    plane, near, chunk, FIRST_DISPLACEMENTS * displacement
                )
            if whole:
                break
            waiting = waiting[np.isnan(coef[waiting, 0])]
            waiting = np.array([draw for draw in waiting if self._has_full_rank(draw)], int)
            rows = WIDENING * near.sum()
        return coef

    def _solve_chunk(
        self, plane: Plane, near: np.ndarray, draws: np.ndarray, first_rows: float
    ) -> np.ndarray:
        rows, count, options = np.flatnonzero(near), len(draws), self.estimate.options
        y, w, pull = self._problems(plane, near, draws)
        whitening = Whitening(np.ones(self.p, bool), self.whitener)
        backend = replace(self.solver.backend, progress=False)
        table = Table(self.X[rows], y, w, backend, count, whitening)
        members = Members(np.full(count, plane.tau), np.arange(count), pull)
        start = Start(np.tile(plane.coef, (count, 1)), first_rows)
        solver = replace(self.solver, backend=backend)
        solution = solve_table(table, members, solver, None, options.preprocess, start)
        proven = solution.exact
        proven[proven] = plane.keeps_sides(near, solution.coef[proven], self.whitener)
        return np.where(proven[:, None], solution.coef, np.nan)

    def _problems(
        self, plane: Plane, near: np.ndarray, draws: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The draws' responses and weights on the band, and the pull of all else."""
        scheme, y, w = self.scheme, self.y[near][None], self.w[near][None]
        if scheme.name == "wild":
            sizes = 2 * wild_sizes(plane.resid, self.squares / self.n, plane.tau)
            above = np.stack(
                [random.random(self.n) >= plane.tau for random in scheme.streams(draws)]
            )
            return y - plane.resid + (above - plane.tau) * sizes, w, None
        psi = plane.psi
        outer = self.w * psi * ~near
        if scheme.name == "pwy":
            scores = np.stack(
                [scheme.scores(random, plane.tau, psi) for random in scheme.streams(draws)]
            )
            return y, w, (scores * self.w + outer) @ self.X
        codes = scheme.codes(draws)
        w = w * scheme.multipliers(codes, np.flatnonzero(near))
        return y, w, None if near.all() else scheme.sums(codes, outer, self.X)

    def _has_full_rank(self, draw: int) -> bool:
        if self.scheme.name != "xy":
            return True
        drawn = self.scheme.multipliers(self.scheme.codes(np.array([draw])), slice(None))[0] > 0
        lost = self.X[~drawn] @ self.whitener
        return np.linalg.eigvalsh(lost.T @ lost / self.n)[-1] < 1 - 1e-9
