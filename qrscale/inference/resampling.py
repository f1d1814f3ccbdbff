"""Exact refits on many resamples.

All draws of a quantile share one window of rows around the fit. The other rows keep their sides
and enter each draw as its right-hand side. A last pass checks that they do keep them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import joined
from qrscale.design.block import Block
from qrscale.inference.resamples import CHUNK_BYTES, Planes, Resamples, chunked
from qrscale.inference.rows import Rows
from qrscale.inference.schemes import wild_sizes
from qrscale.inference.strays import Held, have_strayed
from qrscale.models.plan import solver_for_sample
from qrscale.screening.centre import Centre
from qrscale.screening.neighbours import Neighbourhood, Neighbours, Variants, VariantsOf
from qrscale.screening.plan import ROOM, WIDENING, in_runs, least_band
from qrscale.screening.repeats import without_repeats
from qrscale.screening.solver import Solver

# A draw moves the plane across about as many rows as the length of its whitened score.
SHARED_DISPLACEMENTS = 13  # in the window that all draws share, for a typical one
FIRST_DISPLACEMENTS = 6  # in each draw's own first zone
SURE = 32  # a least width is so many times the rounding of a residual
NUDGE = 1e-4  # of the dither: the rows that place a centre are well clear of it


class Draws(NamedTuple):
    coef: np.ndarray  # (draws, k, rank); NaN where the resample was singular or unbounded
    weights: Callable[[int], np.ndarray]  # of every fitted row in a draw


def resample(rows: Rows, draws: int, scheme: str, clusters: np.ndarray | None, seed: Any) -> Draws:
    if scheme == "wild" and clusters is not None:
        raise ValueError("scheme 'wild' cannot take clusters; use 'weighted', 'xy' or 'pwy'")
    options, planes = rows.estimate.options, Planes(rows.tau, rows.coef, rows.zero)
    resamples = Resamples(rows.estimate, scheme, clusters, seed)
    solver = solver_for_sample(options, draws * len(rows.tau), resamples.sample)
    with solver.backend.scope():
        refits = Refits(resamples, planes, solver, options.preprocess)
        solve = refits.solve_wild if scheme == "wild" else refits.solve
        shares = chunked(np.arange(draws), resamples.scheme.stored_bytes, CHUNK_BYTES)
        return Draws(np.concatenate([solve(share) for share in shares]), resamples.weights)


class Refits:
    def __init__(
        self, resamples: Resamples, planes: Planes, solver: Solver, preprocess: bool
    ) -> None:
        self.resamples, self.scheme, self.fitted = resamples, resamples.scheme, planes
        self.design, self.backend = resamples.design, solver.backend
        quiet = replace(solver, backend=replace(solver.backend, progress=False))
        self.near = Neighbourhood(self.design, planes.tau, planes.coef, quiet, preprocess)

    @cached_property
    def centres(self) -> list[Centre]:
        return [self.near.centre(t) for t in range(len(self.fitted.tau))]

    @cached_property
    def planes(self) -> Planes:
        plane = joined(centre.plane for centre in self.centres)
        coef, dither = plane.coef[:, 0], plane.dither.ravel()
        zero = np.where(dither > 0, NUDGE * dither, self.fitted.zero)
        return Planes(self.fitted.tau, coef, zero, dither if dither.any() else None)

    def solve(self, draws: np.ndarray) -> np.ndarray:
        """Solve all draws on a window, and those that it cannot prove on ever wider ones."""
        (n, p), planes, coordinates = self.design.shape, self.planes, self.near.coordinates
        sums = self.resamples.scores(self.backend, planes, draws)
        scores = sums[1:]
        moves = np.linalg.norm((scores - sums[0]) @ coordinates.whitener, axis=-1)
        moves /= coordinates.mean_weight
        rows = _shared_rows(np.sqrt((moves**2).mean(0)), p)
        # The median's, from the shape alone, so that no seed or quantile compiles anew.
        usual = in_runs(ROOM * _shared_rows(np.sqrt(n * p) / 2, p), n)
        coef, waiting = np.full(scores.shape, np.nan), np.ones(moves.shape, bool)
        centres, backend = self.centres, self.backend
        while waiting.any():
            (open_,) = waiting.any(0).nonzero()
            windows = self.near.windows([centres[t] for t in open_], rows[open_])
            if any(map(self._is_unsure, open_.tolist(), windows, strict=True)):
                self.planes = planes._replace(zero=2 * planes.zero)
                return self.solve(draws)
            groups = [
                Neighbours(
                    centres[t],
                    window,
                    self._variants(t, len(window.X) == n, draws[some], scores[some, t]),
                    self._first_zones(moves[some, t]),
                )
                for t, window, some in zip(open_, windows, waiting.T[open_], strict=True)
            ]
            groups = [own if len(own.window.X) == n else without_repeats(own) for own in groups]
            for t, found in zip(open_, self.near.solve(groups, backend, usual), strict=True):
                coef[waiting[:, t], t] = found
            strayed, some = waiting[:, open_], waiting.any(1)
            strayed[some] &= self._strayed(open_, windows, coef[some][:, open_])
            coef[:, open_] = np.where(strayed[..., None], np.nan, coef[:, open_])
            sizes = np.array([len(window.X) for window in windows])
            waiting[:, open_] &= np.isnan(coef[:, open_, 0]) & (sizes < n)
            for draw in np.flatnonzero(waiting.any(1)):
                waiting[draw] &= self._has_full_rank(draws[draw])
            rows[open_] = WIDENING * np.maximum(sizes, rows[open_])
            backend = Backend(backend.progress)  # the few that are left would not repay compiling
            # A draw that leaves a mass point goes far beyond the errors that held on it.
            centres = list(map(self.near.as_fitted, range(len(centres))))
        return coef

    def _is_unsure(self, t: int, window: Block) -> bool:
        """Whether rounding could give a row one side in the scores, and the other in the window."""
        plane = self.planes.take([t])
        if not np.any(plane.dither):
            return False
        heights = plane.heights(window.X, window.y[0, 0], window.number[0, 0])
        return bool((abs(heights) < self.near.coordinates.least_width(plane.coef) / SURE).any())

    def _variants(self, t: Any, whole: bool, draws: np.ndarray, scores: np.ndarray) -> VariantsOf:
        """The draws' problems on a window, if the rows outside it keep their sides."""
        scheme, plane, reweighted = self.scheme, self.planes.take([t]), self.scheme.name != "pwy"

        def variants(backend: Backend, rows: Block, some: np.ndarray) -> Variants:
            units = scheme.units_of(rows.number[0, 0])
            multipliers = scheme.multipliers(draws[some], backend)(units) if reweighted else None
            own = None if whole and reweighted else scores[some]
            return backend.run(_reweighted, rows, plane, multipliers, own)

        return variants

    def _first_zones(self, moves: np.ndarray) -> np.ndarray:
        return FIRST_DISPLACEMENTS * moves + least_band(self.design.shape[1]) / 2

    def _strayed(self, quantiles: np.ndarray, windows: list[Block], coef: np.ndarray) -> np.ndarray:
        """(draws, k) whether a solution has reached a row outside its window."""
        fitted, strayed = self.fitted.coef[quantiles], np.zeros(coef.shape[:2], bool)
        coef = np.where(np.isnan(coef), fitted, coef)
        narrow = [t for t, window in enumerate(windows) if len(window.X) < self.design.shape[0]]
        held = [
            Held(windows[t].number[0, 0], self.planes.take(quantiles[[t]]), fitted[t], coef[:, t])
            for t in narrow
        ]
        if held:
            backend, sizes = self.backend.for_stragglers(), self.near.coordinates.sizes
            strayed[:, narrow] = have_strayed(self.design, held, sizes, backend).T
        return strayed

    def _has_full_rank(self, draw: int) -> bool:
        if self.scheme.name != "xy":
            return True
        n = self.design.shape[0]
        units = self.scheme.units_of(np.arange(n))
        drawn = self.scheme.multipliers(np.array([draw]), self.backend)(units)[:, 0] > 0
        kept = np.asarray(self.resamples.sample.X)[drawn] @ self.near.coordinates.whitener
        return np.linalg.eigvalsh(kept.T @ kept / n)[0] > 1e-9

    def solve_wild(self, draws: np.ndarray) -> np.ndarray:
        """New responses move every row, so the window is all of them."""
        window = self.near.everything()
        X, y = window.X, window.y[0, 0]
        leverage = (np.linalg.qr(X @ self.near.coordinates.whitener)[0] ** 2).sum(-1)
        uniform = np.stack([random.random(len(X)) for random in self.scheme.streams(draws)])

        def around(t: int) -> Neighbours:
            tau, fitted = self.fitted.tau[t], X @ self.fitted.coef[t]
            resid = y - fitted
            sizes = 2 * wild_sizes(resid * (abs(resid) > self.fitted.zero[t]), leverage, tau)
            drawn = partial(_responses, fitted, sizes, tau, uniform)
            zones = self._first_zones(np.full(len(draws), np.sqrt(X.size * tau * (1 - tau))))
            return Neighbours(self.near.as_fitted(t), window, drawn, zones)

        coef = []
        for quantiles in chunked(np.arange(len(self.fitted.tau)), 2 * y.nbytes, CHUNK_BYTES):
            coef += self.near.solve(list(map(around, quantiles.tolist())), self.backend, len(X))
        return np.stack(coef, axis=1)


def _shared_rows(move: Array, p: int) -> Array:
    return SHARED_DISPLACEMENTS * move + least_band(p)


def _reweighted(
    rows: Block, plane: Planes, multipliers: Array | None, scores: Array | None
) -> Variants:
    """Draws on these rows. Their `scores` on all rows give what the others leave to them."""
    X, y, w = rows.X, rows.y[0], rows.w[0]
    if multipliers is not None:
        w = multipliers.T.copy()  # so that each draw's weights are contiguous
        w *= rows.w[0]
    if scores is None:
        return Variants(y, w, None)
    return Variants(y, w, w @ (plane.psi(X, y[0], rows.number[0, 0]).T * X) - scores)


def _responses(
    fitted: np.ndarray,
    sizes: np.ndarray,
    tau: float,
    uniform: np.ndarray,
    _: Backend,
    rows: Block,
    some: np.ndarray,
) -> Variants:
    y = fitted + ((uniform[some] >= tau) - tau) * sizes
    return Variants(y.take(rows.number[0, 0], axis=1), rows.w[0], None)
