"""Clusters of rows: their leverages, and the sums of their scores."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csc_array

from qrscale.backend.primitives import TINY
from qrscale.inference.duals import duals, leanings
from qrscale.inference.rows import FULL_LEVERAGE, Part, Rows, chunks

LEAST_LEVERAGE = 0.01  # correcting for less would change an error by under half a percent
# Beyond so many, cluster sums are replaced by their root, so that memory does not grow with them.
SUMS_PER_COLUMN = 4
MOST_CORRELATION = 0.99  # at 1, what varies only within clusters would have no variance


class Leverages(NamedTuple):
    """The eigenvalues and eigenvectors of each cluster's Σ weight·zz', where they matter."""

    cluster: np.ndarray  # (r,) in order
    leverage: np.ndarray  # (r,)
    direction: np.ndarray  # (r, p)


@dataclass(frozen=True)
class Clusters:
    rows: Rows
    labels: np.ndarray  # (G,) in order
    fitted: np.ndarray  # the code of each fitted row, with 0 for a row without weight

    def __len__(self) -> int:
        return len(self.labels)

    @cached_property
    def codes(self) -> np.ndarray:
        """Of the rows that have weight."""
        return self.fitted[self.rows.used]

    def crossed(self, other: Clusters) -> Clusters:
        """The cells that these share with others."""
        fitted = np.zeros_like(self.fitted)
        cells, fitted[self.rows.used] = np.unique(
            self.codes * len(other) + other.codes, return_inverse=True
        )
        return Clusters(self.rows, cells, fitted)

    @cached_property
    def order(self) -> np.ndarray:
        """The rows, cluster by cluster."""
        small = self.codes.astype(np.min_scalar_type(len(self)))  # short integers sort by radix
        return np.argsort(small, kind="stable")

    @cached_property
    def leverages(self) -> Leverages:
        rows, edges = self.rows, np.append(0, np.bincount(self.codes).cumsum())
        X, weight = rows.whole.X, rows.whole.weight
        whitened = (X[some] @ rows.basis for some in chunks(rows.length, rows.p))
        lengths = np.concatenate([np.einsum("ij,ij->i", Z, Z) for Z in whitened])
        found = [(np.empty(0, int), np.empty(0), np.empty((0, rows.p)))]
        for g in np.flatnonzero(np.bincount(self.codes, weight * lengths) > LEAST_LEVERAGE):
            own = self.order[edges[g] : edges[g + 1]]
            Z = X[own] @ rows.basis * np.sqrt(weight[own, None])
            short = len(Z) < rows.p  # the smaller product has the same eigenvalues
            values, vectors = np.linalg.eigh(Z @ Z.T if short else Z.T @ Z)
            values, vectors = values[values > LEAST_LEVERAGE], vectors.T[values > LEAST_LEVERAGE]
            directions = vectors @ Z / np.sqrt(values[:, None]) if short else vectors
            found.append((np.full(len(values), g), values, directions))
        return Leverages(*map(np.concatenate, zip(*found, strict=True)))

    @cached_property
    def on_plane(self) -> np.ndarray:
        return duals(self.rows)

    @cached_property
    def totals(self) -> np.ndarray:
        """(G, p) the sums of weight·z."""
        whole = self.rows.whole
        members = csc_array((whole.weight.copy(), self.codes, np.arange(len(self.codes) + 1)))
        return members @ whole.X @ self.rows.basis

    @cached_property
    def together(self) -> np.ndarray:
        """(p, p) the meat over tau (1 - tau), if all rows of a cluster had the same score."""
        return self.totals.T @ self.totals

    @cached_property
    def correlation(self) -> np.ndarray:
        """(k,) of the sides of the fit on which two rows of a cluster lie; at least 0.

        Each cluster counts once, since a large one draws the fit to itself and hides its own.
        """
        rows, k = self.rows, len(self.rows.tau)
        sizes = np.bincount(self.codes, rows.whole.copies)
        if (several := np.count_nonzero(sizes > 1)) < 2:
            return np.zeros(k)

        def moments(part: Part) -> np.ndarray:
            sides = leanings(part, rows.coef, rows.zero, self.on_plane @ rows.basis.T)
            counted = sides * part.copies
            return np.stack([counted, counted * sides])

        means = np.zeros((3, k))
        for first, sums in self._sums(moments, 2 * k + rows.p):
            size = sizes[first : first + len(sums)]
            size, sums = size[size > 1, None], sums[size > 1]
            mean, square = sums.swapaxes(0, 1) / size
            means += np.sum([mean, square, (square - mean**2) / (1 - 1 / size)], axis=1) / several
        total, within = means[1] - means[0] ** 2, means[2]
        return (np.maximum(total - within, 0) / np.maximum(total, TINY)).clip(0, MOST_CORRELATION)

    def _sums(
        self, terms: Callable[[Part], np.ndarray], cells_per_row: int
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Runs of clusters: the first one's code, and the sums (clusters, ·, ·) of (·, ·, rows)."""
        unfinished = np.zeros(())
        for some in chunks(self.rows.length, cells_per_row):
            part, codes = self.rows.whole.take(self.order[some]), self.codes[self.order[some]]
            starts = np.flatnonzero(np.diff(codes, prepend=-1))
            sums = np.add.reduceat(terms(part), starts, 2).transpose(2, 0, 1)
            sums[0] += unfinished
            goes_on = (self.codes[self.order[some.stop : some.stop + 1]] == codes[-1]).any()
            sums, unfinished = (sums[:-1], sums[-1]) if goes_on else (sums, np.zeros(()))
            yield codes[0], sums

    def scores(self, on_plane: np.ndarray | None, corrected: bool) -> np.ndarray:
        """(k, p, m): the sums of weight·psi·z in each cluster, or a narrower root of their squares.

        Rows on the plane score as `duals` says, or without that as if they were below it.
        """
        rows = self.rows
        k, p = rows.coef.shape
        done, squares = np.empty((0, k * p)), np.zeros(k)

        def terms(part: Part) -> np.ndarray:
            Z, sides = part.whitened(rows.basis), part.sides(rows.coef, rows.zero)
            psi = rows.tau[:, None] - (sides <= 0)
            if on_plane is not None:
                t, i = np.divmod(np.flatnonzero(sides == 0), len(part.y))
                psi[t, i] += 0.5 + np.vecdot(on_plane[t], Z.T[i])
            squares[:] += psi**2 @ part.weight
            return (psi * part.weight)[:, None] * Z

        for first, sums in self._sums(terms, k * p):
            if corrected:
                self.correct(sums, first)
            done = np.concatenate([done, sums.reshape(-1, k * p)])
            if len(done) > SUMS_PER_COLUMN * k * p:
                done = np.linalg.qr(done, mode="r")
        if corrected:  # duals vary more or less than signs, in small groups by a factor of two
            expected = rows.tau * (1 - rows.tau) * (rows.n - p)
            done *= np.sqrt(expected / np.where(squares > 0, squares, np.nan)).repeat(p)
        return done.T.reshape(k, p, -1)

    def hidden(self) -> np.ndarray:
        """(k, p, r) a root of the variance that the corrected `scores` still miss.

        The correction is exact for independent rows. Where the rows of a cluster are correlated, a
        large cluster draws the fit further, and what it hides is told by the others' correlation.
        """
        cluster, leverage, direction = self.leverages
        tau, common = self.rows.tau, self.together
        if not (len(cluster) and self.correlation.any()):
            return np.empty((*self.rows.coef.shape, 0))
        heavy, starts = np.unique(cluster, return_index=True)
        left = np.sqrt(np.where(leverage > FULL_LEVERAGE, 0, 1 - leverage))
        pull = direction * (leverage / np.where(left > 0, left, np.inf))[:, None]
        loadings, totals = np.vecdot(direction, self.totals[cluster])[:, None], self.totals[heavy]
        # A corrected score is what is left of the cluster's own, less its pull times all others'.
        own = totals - np.add.reduceat(direction * loadings * (1 - left)[:, None], starts)
        pulled = np.add.reduceat(pull * loadings, starts)
        each = zip(
            *(np.split(a, starts[1:]) for a in (pull @ common, pull, direction)), strict=True
        )
        others = direction.T @ np.concatenate([a @ b.T @ c for a, b, c in each]) - pulled.T @ pulled
        values, vectors = np.linalg.eigh(totals.T @ totals - own.T @ own - others)
        root = vectors * np.sqrt(np.maximum(values, 0))
        return np.sqrt(self.correlation * tau * (1 - tau))[:, None, None] * root

    def correct(self, sums: np.ndarray, first: int) -> None:
        """Bell and McCaffrey: undo the fit's pull on the sums (clusters, k, p) from `first` on."""
        cluster, leverage, direction = self.leverages
        edges = np.searchsorted(cluster, first + np.arange(len(sums) + 1))
        gain = np.where(leverage > FULL_LEVERAGE, 1, 1 - leverage) ** -0.5 - 1
        for g in np.flatnonzero(np.diff(edges)):
            own = slice(edges[g], edges[g + 1])
            sums[g] += sums[g] @ direction[own].T * gain[own] @ direction[own]
