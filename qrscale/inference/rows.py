"""The rows that inference rests on, and sums over them.

Shapes are given for one fit. A stack of fits (`stacks.py`) puts an axis of members before each.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend, choose_backend, namespace
from qrscale.backend.loops import each, quiet
from qrscale.backend.primitives import TINY, apply, column_squares, powers_of_two, weighted_grams
from qrscale.backend.tally import Tally, merged
from qrscale.design.whitening import MAGNITUDE_LIMIT
from qrscale.inference.estimate import Estimate
from qrscale.inputs.sample import Chunk, Stream
from qrscale.inputs.sizes import directions
from qrscale.inputs.sparsity import as_dense, is_sparse, on_host

CHUNK_CELLS = 2**18  # temporaries of 2 MB stay in the cache
CHUNK_ROWS_AT_LEAST = 256  # shorter matrix products run far below full speed
CHUNKS_WORTH_A_THREAD = 4
COMPILED_NUMBERS = 2**20  # of a design: a smaller one is summed sooner than programs are called
PROBE_ROWS = 512  # enough to tell an order of magnitude
# A residual is zero if it is this small beside the spread of y, or beside the terms that cancel.
ZERO_BESIDE_SPREAD = 1e-10
ZERO_BESIDE_TERMS = 2.0**-46
# A Gram matrix whose eigenvalues span no more than this gives its inverse root to nine digits.
TRUSTED_CONDITION = 1e7
WHITENING_ROUNDS = 4  # each gains seven digits
SAFE_SQUARES = MAGNITUDE_LIMIT**-2, MAGNITUDE_LIMIT**2  # beyond them, columns are scaled first
FULL_LEVERAGE = 1 - 1e-6  # is 1 but for the rounding of the whitening
SCARCE_TAIL = 10  # with fewer rows of a group in the tail, its draws are far from normal


def probe(values: np.ndarray) -> np.ndarray:
    """A few evenly spaced rows."""
    return as_dense(values[:: max(1, values.shape[0] // PROBE_ROWS)])


def chunks(
    rows: int, cells_per_row: int, together: int = 1, cells: int = CHUNK_CELLS
) -> Iterator[slice]:
    size = together * max(CHUNK_ROWS_AT_LEAST, cells // cells_per_row)
    return (slice(start, start + size) for start in range(0, rows, size))


def gram_cells(k: int, p: int) -> int:
    """The numbers that `weighted_grams` holds for each row."""
    return k + (3 * p if 2 * k <= p else p * (p + 1) // 2)


def order_statistics(values: np.ndarray, count: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The indices of the rows at these places, from 0, among the sorted and repeated rows."""
    order = np.argsort(values)
    return order[np.searchsorted(np.cumsum(count[order]), places, side="right")]


class Part(NamedTuple):
    """Rows that each stand for `copies` rows of sampling weight `scale`."""

    X: Array
    y: Array
    copies: Array
    scale: Array
    weight: Array  # their product

    def take(self, index: slice | np.ndarray) -> Part:
        """These rows, dense."""
        X = as_dense(self.X[index]) if is_sparse(self.X) else self.X[..., index, :]
        return Part(X, *(+field[..., index] for field in self[1:]))  # products need real ones

    def fitted(self, coef: Array) -> Array:
        """(k, rows) for planes (k, p)."""
        return coef @ self.X.mT

    def residuals(self, coef: Array) -> Array:
        residuals = self.fitted(-coef)
        residuals += self.y[..., None, :]
        return residuals

    def sides(self, coef: Array, zero: Array) -> Array:
        """(k, rows): 1 above each plane; 0 within `zero` (k,) of it; -1 below it."""
        residuals, zero = self.residuals(coef), zero[..., None]
        return (residuals > zero).view(np.int8) - (residuals < -zero).view(np.int8)

    def whitened(self, basis: Array) -> Array:
        """Z (p, rows)"""
        return self.fitted(basis.mT)


# From a part, its Z and further arrays to a weight of 0 or more (k, rows).
type Weigh = Callable[..., Array]


class Influence(NamedTuple):
    """How the rows bear on the coefficients, under a common density."""

    mean: np.ndarray  # (p,) of the rows
    constant: np.ndarray  # (p,) the coefficients on z that come nearest to a column of ones
    kurtosis: np.ndarray  # (p,) of the rows' influence on each coefficient
    heavy: np.ndarray  # (r, p) √scale·z of the rows with leverage enough to be in a scarce tail
    copies: np.ndarray  # (r,) of those rows


class Rows:
    """A fit's rows of positive weight.

    Sums are taken over z = basis'x, so that an ill-conditioned design costs no accuracy.
    """

    def __init__(self, estimate: Estimate, sole: float = FULL_LEVERAGE) -> None:
        """Rows or a cluster with this `sole` share of a direction's leverage decide it."""
        sample = estimate.sample
        if sample.factors:
            raise ValueError(
                "this is not offered with absorbed effects; write them as terms, as in C(firm)"
            )
        self.estimate, self.tau, self.coef = estimate, estimate.tau, estimate.coef
        self.sole = sole
        self.tail = np.minimum(self.tau, 1 - self.tau)
        self.repeated = sample.weighted and sample.weight_type == "frequency"
        self.sampled = sample.weighted and not self.repeated
        self.used: slice | np.ndarray = slice(None)
        if isinstance(sample, Stream):
            self.length, mean_weight = sample.n_rows, sample.mean_weight or 1.0
        else:
            w = sample.weights
            self.used = slice(None) if w is None or w.all() else w > 0
            self.length = len(sample.y) if w is None else int(np.count_nonzero(w))
            mean_weight = 1.0 if w is None else w.sum() / self.length
        self.unit = mean_weight if self.sampled else 1.0  # of the weights
        # The n of the formulas, in which a frequency weight counts as so many rows.
        self.n: Any = round(self.length * mean_weight) if self.repeated else self.length
        self.tail_rows = np.round(self.n * self.tail, 9)  # 1 - 0.9 is below 0.1
        self.p = self.coef.shape[1]
        self.refitted: dict[bytes, np.ndarray] = {}  # planes at other quantiles, by those
        self.sandwiches: dict[tuple[str | None, str], Any] = {}  # that a stack found, by method

    def each(self, marked: np.ndarray) -> Iterator[tuple[Any, Rows]]:
        """The fits that have a marked quantile (k,), after their index into any array."""
        if marked.any():
            yield (), self

    @cached_property
    def backend(self) -> Backend:
        """That of the sums: a GPU's for a long dense design, if the fit asked for JAX."""
        sample, options = self.estimate.sample, self.estimate.options
        dense = not (isinstance(sample, Stream) or is_sparse(sample.X))
        compiled = options.backend == "jax" and dense and self.length * self.p >= COMPILED_NUMBERS
        backend = choose_backend("jax" if compiled else "numpy", None, 0, 0, options.progress)
        return backend.for_stragglers()  # on a CPU, BLAS sums several times as fast as XLA

    @cached_property
    def whole(self) -> Part:
        """Every row at once, which a stream refuses. Its X may be sparse."""
        sample, used = self.estimate.sample, self.used
        w = None if sample.weights is None else sample.weights[used]
        return self._part(Chunk(on_host(sample.X)[used], sample.y[used], w))

    @cached_property
    def at_hand(self) -> Part:
        """Every row, or of a stream enough to measure a spread by."""
        sample = self.estimate.sample
        return self._part(_on_host(sample.probe)) if isinstance(sample, Stream) else self.whole

    @cached_property
    def placed(self) -> Part:
        """`at_hand`, where the backend sums."""
        if type(backend := self.backend) is Backend:
            return self.at_hand
        sample, used = self.estimate.sample, self.used
        with backend.scope():
            parts = sample.X, sample.y, sample.weights
            return self._part(Chunk(*each(lambda part: backend.place(part[used]), parts)))

    def _part(self, chunk: Chunk) -> Part:
        ones = namespace(chunk.y).broadcast_to(1.0, chunk.y.shape)
        weight = ones if chunk.w is None else chunk.w / self.unit
        copies, scale = (weight, ones) if self.repeated else (ones, weight)
        return Part(chunk.X, chunk.y, copies, scale, weight)

    @cached_property
    def basis(self) -> np.ndarray:
        """(p, p), such that the sum of weight·zz' is the identity."""
        basis, gram = np.eye(self.p), self.sum(_gram, self.p, weighted=self.is_weighted)
        squares = np.linalg.diagonal(gram)
        if not (np.clip(squares, *SAFE_SQUARES) == squares).all():
            largest = self.fold(lambda part: (np.zeros(0), abs(part.X).max(-2)[None]), self.p)[1]
            basis = basis / powers_of_two(np.moveaxis(largest, 0, -2))[..., None, :]
            gram = self.grams(_evenly, 1, basis=basis)[..., 0, :, :]
        for _ in range(WHITENING_ROUNDS):
            norms = np.sqrt(np.linalg.diagonal(gram))[..., None, :]
            norms[norms == 0] = 1  # a constraint can keep a column that the effects absorb
            values, vectors = np.linalg.eigh(gram / norms / norms.mT)
            floor = np.maximum(values[..., -1:], 1) * np.finfo(float).eps
            basis = basis / norms @ vectors / np.sqrt(np.maximum(values, floor))[..., None, :]
            if (values[..., 0] * TRUSTED_CONDITION > values[..., -1]).all():
                break
            gram = self.grams(_evenly, 1, basis=basis)[..., 0, :, :]
        return basis

    @property
    def is_weighted(self) -> bool:
        return self.sampled or self.repeated

    @cached_property
    def meat_root(self) -> np.ndarray:
        """(p, p) Cholesky root of the sum of copies·scale²·zz'."""
        if not self.sampled:
            return np.broadcast_to(np.eye(self.p), self.basis.shape)
        return np.linalg.cholesky(self.grams(_by_scale, 1)[..., 0, :, :])

    @cached_property
    def influence(self) -> Influence:
        return self.influences()[0]

    def influences(self) -> tuple[Influence, np.ndarray]:
        """With the member of a stack that each heavy row belongs to."""
        basis, backend = self.basis, self.backend
        arrays = basis, directions(basis), self.n, self.tail.min() / SCARCE_TAIL

        def terms(part: Part) -> Tally:
            sums, heavy = backend.to_host(backend.run(_influence, part, *arrays))
            owner, _ = np.divmod(np.flatnonzero(heavy), heavy.shape[-1])
            X, _, copies, scale, _ = backend.to_host(each(lambda field: field[heavy], part))
            return sums, X * np.sqrt(scale[:, None]), copies, owner

        sums, X, copies, owner = self.fold(terms, 3 * self.p, backend)
        mean, constant, second, fourth = sums
        heavy = X @ basis if basis.ndim == 2 else apply(basis[owner].mT, X)
        return Influence(mean, constant, self.n * fourth / (second**2 + TINY), heavy, copies), owner

    @property
    def constant_share(self) -> np.ndarray:
        """How much of a column of ones the design spans: 1 with an intercept, however spelt."""
        return np.vecdot(self.influence.constant, self.influence.constant / self.n)

    def at_constant(self, grams: np.ndarray) -> np.ndarray:
        """(k,) from sums of f·zz' (k, p, p), about the sums of f."""
        constant = self.influence.constant
        return apply(apply(grams, constant[..., None, :]), constant)

    @cached_property
    def zero(self) -> np.ndarray:
        """(k,) the size below which a residual is rounding, in the units of y."""
        with self.backend.scope() if type(self.backend) is not Backend else quiet():
            X, y = probe(self.placed.X), np.sort(probe(self.placed.y))
        distances = np.sort(abs(y - y[len(y) // 2]))
        spread = distances[-1 - np.count_nonzero(distances) // 2]  # the median of those not 0
        terms = (abs(self.coef) @ abs(X).T).mean(axis=1)
        return ZERO_BESIDE_SPREAD * spread + ZERO_BESIDE_TERMS * terms

    def residuals(self, t: int, part: Part) -> np.ndarray:
        """The residuals at the t-th quantile, exactly 0 on the plane."""
        residuals = part.y - part.X @ self.coef[t]
        residuals[abs(residuals) <= self.zero[t]] = 0
        return residuals

    def fold(
        self, terms: Callable[[Part], Tally], cells_per_row: int, backend: Backend | None = None
    ) -> Tally:
        """terms(part), merged over parts that make up all rows: on the host, unless told."""
        sample, own = self.estimate.sample, backend is not None
        backend = backend or Backend(self.estimate.options.progress)
        cells_per_row *= self.coef[..., 0, 0].size

        def tally(part: Part) -> Tally:
            shares = chunks(part.y.shape[-1], cells_per_row, cells=backend.block_size)
            return merged(terms(part.take(at)) for at in shares)

        if isinstance(sample, Stream):
            with backend.scope():
                return sample.fold(
                    lambda _, chunk: tally(self._part(_on_host(chunk))), backend, "summing"
                )
        whole = self.placed if own else self.whole
        if self.length * cells_per_row <= CHUNK_CELLS and type(backend) is Backend:
            with quiet():  # sharing out so few rows would take longer than their sums
                return tally(whole)
        shares = chunks(self.length, cells_per_row, CHUNKS_WORTH_A_THREAD, backend.block_size)
        with backend.scope():
            return backend.fold(lambda at: tally(whole.take(at)), list(shares), "summing")

    def sum(
        self,
        kernel: Callable[..., Array],
        cells_per_row: int,
        *arrays: Any,
        on_host: bool = False,
        **settings: Any,
    ) -> np.ndarray:
        """Of kernel(part, *arrays), over parts that make up all rows."""
        backend = None if on_host else self.backend
        run = (backend or Backend()).run

        def term(part: Part) -> Tally:
            return (np.array(run(kernel, part, *arrays, **settings)),)

        return self.fold(term, cells_per_row, backend)[0]

    def grams(
        self,
        weigh: Weigh,
        k: int,
        *arrays: Any,
        traced: int = 0,
        basis: Array = None,
        on_host: bool = False,
    ) -> np.ndarray:
        """(k + traced, p, p) sums of weight·f·zz', where f is weigh(part, Z, *arrays).

        Of the last so many only the trace is summed, which is much quicker.
        """
        basis, cells = self.basis if basis is None else basis, gram_cells(k, self.p) + traced
        settings = {"weigh": weigh, "k": k, "weighted": self.is_weighted}
        return self.sum(_grams, cells, basis, *arrays, on_host=on_host, **settings)

    def quantiles(self, values: np.ndarray, levels: list[float]) -> np.ndarray:
        """Linearly interpolated quantiles of a value for each of the rows at hand."""
        if not self.repeated:
            return np.quantile(values, levels)
        count = self.at_hand.copies
        share, place = np.modf(np.multiply(levels, count.sum() - 1))
        below, above = values[
            order_statistics(values, count, np.stack([place, place + (share > 0)]))
        ]
        return below + share * (above - below)


def _on_host(chunk: Chunk) -> Chunk:
    return Chunk(*each(on_host, tuple(chunk)))


def _gram(part: Part, *, weighted: bool) -> Array:
    return (part.X.mT * part.weight[..., None, :] if weighted else part.X.mT) @ part.X


def _grams(part: Part, basis: Array, *arrays: Any, weigh: Weigh, k: int, weighted: bool) -> Array:
    xp, Z = namespace(part.y), part.whitened(basis)
    weights = weigh(part, Z, *arrays)
    weights = weights * part.weight[..., None, :] if weighted else weights
    grams, p = weighted_grams(Z, weights[..., :k, :]), Z.shape[-2]
    if weights.shape[-2] == k:
        return grams
    traces = apply(weights[..., k:, :], column_squares(Z))
    return xp.concatenate([grams, traces[..., None, None] * xp.eye(p) / p], axis=-3)


def _evenly(part: Part, Z: Array) -> Array:
    return namespace(Z).ones_like(Z[..., :1, :])


def _by_scale(part: Part, Z: Array) -> Array:
    return part.scale[..., None, :]


def _influence(part: Part, basis: Array, columns: Array, n: Array, limit: Array) -> Any:
    """The sums of `Influence`, and which rows have more leverage than the limit."""
    Z = part.whitened(basis)
    squares = columns @ Z * part.scale[..., None, :]
    squares *= squares
    moments = apply(squares, part.copies), apply(squares * squares, part.copies)
    sums = apply(part.X.mT, part.weight / n), apply(Z, part.weight), *moments
    return namespace(Z).stack(sums), (column_squares(Z) * part.scale > limit) & (part.weight > 0)
