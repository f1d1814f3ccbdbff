"""A fit's rows with the scheme that draws on them, and each draw's score at the fit."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend, namespace
from qrscale.backend.hosts import gathered, require_same
from qrscale.backend.tally import Tally
from qrscale.design.block import Block, noise
from qrscale.design.dense import Dense
from qrscale.design.streamed import Streamed
from qrscale.inference.duals import duals
from qrscale.inference.estimate import Estimate
from qrscale.inference.rows import Rows
from qrscale.inference.schemes import DRAWS_PER_WORD, Scheme
from qrscale.inputs.sample import Sample, Stream

CHUNK_BYTES = 2**26  # of random numbers held at once
MAX_COPIES = 20_000_000  # that frequency weights may be expanded to


class Planes(NamedTuple):
    """The planes that hold rows to their sides, one for each quantile."""

    tau: Array  # (k,)
    coef: Array  # (k, p)
    zero: Array  # (k,) rows so little below a plane count as above it
    dither: Array | None = None  # (k,)

    def take(self, index: Any) -> Planes:
        return Planes(*(field if field is None else field[index] for field in self))

    def heights(self, X: Array, y: Array, number: Array) -> Array:
        """(k, rows) negative for the rows below."""
        heights = y + self.zero[:, None] - self.coef @ X.T
        return heights if self.dither is None else heights + self.dither[:, None] * noise(number)

    def psi(self, X: Array, y: Array, number: Array) -> Array:
        return self.tau[:, None] - (self.heights(X, y, number) < 0)


class Duals(NamedTuple):
    """`Planes` that score the rows on them by the optimal dual, which -y at 1 - tau shares."""

    tau: Array
    coef: Array
    zero: Array
    tilt: Array  # (k, p) a row on the plane scores tau - 1/2 + x'tilt

    @classmethod
    def of(cls, rows: Rows) -> Duals:
        return cls(rows.tau, rows.coef, rows.zero, duals(rows) @ rows.basis.T)

    def take(self, index: Any) -> Duals:
        return Duals(*(field[index] for field in self))

    def psi(self, X: Array, y: Array, number: Array) -> Array:
        """(k, rows)"""
        xp, residuals = namespace(X), y - self.coef @ X.T
        on_plane = abs(residuals) <= self.zero[:, None]
        return self.tau[:, None] - 0.5 + xp.where(on_plane, self.tilt @ X.T, xp.sign(residuals) / 2)


def settled_seed(sample: Sample | Stream, seed: int | None) -> int:
    """The seed or else a fresh one, the same in all processes."""
    distributed = isinstance(sample, Stream) and sample.distributed
    require_same("seed", seed, distributed)
    if seed is not None:
        return seed
    fresh = np.random.SeedSequence().generate_state(4)
    return int.from_bytes(gathered(lambda: (fresh,), distributed)[0][0].astype("u4").tobytes())


def chunked(draws: np.ndarray, bytes_each: float, most: int = CHUNK_BYTES) -> Iterator[np.ndarray]:
    size = max(int(most / max(bytes_each, 1)), 1)
    size -= size % DRAWS_PER_WORD * (size > DRAWS_PER_WORD)
    return (draws[at : at + size] for at in range(0, len(draws), size))


class Resamples:
    """The rows of positive weight, and the scheme that draws on them."""

    def __init__(self, estimate: Estimate, scheme: str, clusters: Any, seed: Any) -> None:
        sample, counts = estimate.sample, None
        self.estimate, self.n_fitted = estimate, sample.n_rows
        self.live: Any = slice(None)
        counted = sample.weight_type == "frequency"
        if isinstance(sample, Stream) and (counted or scheme != "weighted"):
            kind = "frequency weights" if counted else f"scheme {scheme!r}"
            raise ValueError(f"a bootstrap with {kind} needs all rows in memory; use stream=False")
        if isinstance(sample, Sample) and (w := sample.weights) is not None:
            self.live = slice(None) if w.all() else np.flatnonzero(w)
            if counted and scheme in ("pwy", "wild"):  # each copy of a row gets a sign of its own
                if w.sum() > MAX_COPIES:
                    raise ValueError(
                        f"scheme {scheme!r} takes frequency weights that sum to at most "
                        f"{MAX_COPIES:,}"
                    )
                self.live, w, counted = np.arange(len(w)).repeat(w.astype(int)), w**0, False
            sample = Sample(sample.X[self.live], sample.y[self.live], w[self.live], sample.names)
            counts = sample.weights if counted else None
        if clusters is not None:
            clusters = np.unique(clusters[self.live], return_inverse=True)[1]
        self.sample, self.scheme = sample, Scheme(scheme, sample.n_rows, counts, clusters, seed)

    @property
    def design(self) -> Dense | Streamed:
        sample = self.sample
        if isinstance(sample, Stream):
            return Streamed(sample)
        return Dense(
            sample.X, sample.y[None], None if sample.weights is None else sample.weights[None]
        )

    @cached_property
    def duals(self) -> Duals:
        return Duals.of(Rows(self.estimate))

    def weights(self, draw: int) -> np.ndarray:
        """(n,) of every fitted row."""
        weights = np.zeros(self.n_fitted)
        weights[self.live] = self.drawn(np.array([draw]))[0]
        return weights

    def drawn(self, draws: np.ndarray) -> np.ndarray:
        """(draws, rows) the weights of the rows that have any."""
        sample = self.sample
        w: Any
        if isinstance(sample, Stream) and sample.weighted:
            w = sample.fold(
                lambda _, rows: (np.zeros(0), np.asarray(rows.w)), Backend(), "reading"
            )[1]
        else:
            w = sample.weights if sample.weighted else 1
        units = self.scheme.units_of(np.arange(sample.n_rows))
        return w * self.scheme.multipliers(draws, Backend())(units).T

    def scores(self, backend: Backend, planes: Planes | Duals, draws: np.ndarray) -> np.ndarray:
        """(1 + draws, k, p) sums of weight x psi over all rows: the fit's own, then each draw's."""
        scheme = self.scheme
        if scheme.name == "pwy" or scheme.clusters is not None:
            quantiles = range(len(planes.tau))
            return np.stack([self._by_unit(planes, t, draws) for t in quantiles], axis=1)
        shares = chunked(draws, 1, backend.members_at_once)
        multipliers = [scheme.multipliers(share, backend) for share in shares]

        def work(block: Block) -> Tally:
            terms, units = backend.run(_terms, block, planes), block.number[0, 0]
            sums = [terms.sum(-1, keepdims=True), *(terms @ of(units) for of in multipliers)]
            return (np.hstack(backend.to_host(sums)),)

        return self.design.fold(work, backend, "resampling")[0].T.reshape(-1, *planes.coef.shape)

    def _by_unit(self, planes: Planes | Duals, t: int, draws: np.ndarray) -> np.ndarray:
        """(1 + draws, p) scores at the t-th quantile."""
        scheme, X, weights = self.scheme, np.asarray(self.sample.X), self.sample.weights
        rows = X, self.sample.y, np.arange(len(X))
        psi, w = planes.take([t]).psi(*rows)[0], 1 if weights is None else weights
        own = (w * psi) @ X
        if scheme.name == "pwy":
            if scheme.clusters is not None:
                psi = self.duals.take([t]).psi(*rows)[0]
            added = (scheme.scores(random, planes.tau[t], psi) for random in scheme.streams(draws))
            return np.vstack([own, *(own + (w * scores) @ X for scores in added)])
        assert scheme.clusters is not None
        by_cluster = np.array([np.bincount(scheme.clusters, w * psi * column) for column in X.T])
        units = np.arange(scheme.units)
        shares = (scheme.multipliers(some, Backend()) for some in chunked(draws, 8 * len(units)))
        return np.vstack([own, *((by_cluster @ of(units)).T for of in shares)])


def _terms(block: Block, planes: Planes | Duals) -> Array:
    """(k p, rows): each row's weight x psi."""
    terms = (
        block.weighted(planes.psi(block.X, block.y[0], block.number[0])[None])[0, :, None]
        * block.X.T
    )
    return terms.reshape(-1, len(block.X))
