"""The rows that inference rests on, and sums over them."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrscale.backend.loops import quiet
from qrscale.backend.primitives import TINY, powers_of_two
from qrscale.backend.runner import Backend
from qrscale.backend.tally import Tally, merged
from qrscale.design.whitening import MAGNITUDE_LIMIT
from qrscale.inference.estimate import Estimate
from qrscale.inputs.sample import Chunk, Stream
from qrscale.inputs.sizes import directions
from qrscale.inputs.sparsity import as_dense, on_host

CHUNK_CELLS = 2**18  # temporaries of 2 MB stay in the cache
CHUNK_ROWS_AT_LEAST = 256  # shorter matrix products run far below full speed
CHUNKS_WORTH_A_THREAD = 4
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


def chunks(rows: int, cells_per_row: int, together: int = 1) -> Iterator[slice]:
    size = together * max(CHUNK_ROWS_AT_LEAST, CHUNK_CELLS // cells_per_row)
    return (slice(start, start + size) for start in range(0, rows, size))


def order_statistics(values: np.ndarray, count: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The indices of the rows at these places, from 0, among the sorted and repeated rows."""
    order = np.argsort(values)
    return order[np.searchsorted(np.cumsum(count[order]), places, side="right")]


class Part(NamedTuple):
    """Rows that each stand for `copies` rows of sampling weight `scale`."""

    X: np.ndarray
    y: np.ndarray
    copies: np.ndarray
    scale: np.ndarray
    weight: np.ndarray  # their product

    def take(self, index: slice | np.ndarray) -> Part:
        """These rows, dense."""
        return Part(as_dense(self.X[index]), *(field[index] for field in self[1:]))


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
        self.n: float = round(self.length * mean_weight) if self.repeated else self.length
        self.tail_rows = np.round(self.n * self.tail, 9)  # 1 - 0.9 is below 0.1
        self.p = self.coef.shape[1]
        self.refitted: dict[bytes, np.ndarray] = {}  # planes at other quantiles, by those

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
        return self._part(sample.probe) if isinstance(sample, Stream) else self.whole

    def _part(self, chunk: Chunk) -> Part:
        ones = np.broadcast_to(1.0, len(chunk.y))
        weight = ones if chunk.w is None else chunk.w / self.unit
        copies, scale = (weight, ones) if self.repeated else (ones, weight)
        return Part(on_host(chunk.X), chunk.y, copies, scale, weight)

    @cached_property
    def basis(self) -> np.ndarray:
        """(p, p), such that the sum of weight·zz' is the identity."""

        def first_gram(part: Part) -> np.ndarray:
            X = part.X
            return (X.T * part.weight if self.sampled or self.repeated else X.T) @ X

        basis, gram = np.eye(self.p), self.total(first_gram, self.p)
        if not (np.clip(squares := gram.diagonal(), *SAFE_SQUARES) == squares).all():
            largest = self.fold(lambda part: (np.zeros(0), abs(part.X).max(0)[None]), self.p)[1]
            basis = basis / powers_of_two(largest)
            gram = self.grams(lambda part, Z: part.weight[None], 1, basis)[0]
        for _ in range(WHITENING_ROUNDS):
            norms = np.sqrt(gram.diagonal())
            values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
            floor = values[-1] * np.finfo(float).eps
            basis = basis / norms @ vectors / np.sqrt(np.maximum(values, floor))
            if values[0] * TRUSTED_CONDITION > values[-1]:
                break
            gram = self.grams(lambda part, Z: part.weight[None], 1, basis)[0]
        return basis

    @cached_property
    def meat_root(self) -> np.ndarray:
        """(p, p) Cholesky root of the sum of copies·scale²·zz'."""
        if not self.sampled:
            return np.eye(self.p)
        return np.linalg.cholesky(self.grams(lambda part, Z: part.scale[None] ** 2, 1)[0])

    @cached_property
    def influence(self) -> Influence:
        basis, columns = self.basis, directions(self.basis)

        def terms(part: Part) -> Tally:
            Z, copies = basis.T @ part.X.T, np.ascontiguousarray(part.copies)
            weight, squares = np.ascontiguousarray(part.weight), (columns @ Z * part.scale) ** 2
            sums = weight / self.n @ part.X, Z @ weight, squares @ copies, squares**2 @ copies
            heavy = np.einsum("ji,ji->i", Z, Z) * part.scale > self.tail.min() / SCARCE_TAIL
            return np.stack(sums), (Z[:, heavy] * np.sqrt(part.scale[heavy])).T, copies[heavy]

        (mean, constant, second, fourth), heavy, copies = self.fold(terms, 3 * self.p)
        return Influence(mean, constant, self.n * fourth / (second**2 + TINY), heavy, copies)

    @property
    def constant_share(self) -> float:
        """How much of a column of ones the design spans: 1 with an intercept, however spelt."""
        return self.influence.constant @ self.influence.constant / self.n

    @cached_property
    def zero(self) -> np.ndarray:
        """(k,) the size below which a residual is rounding, in the units of y."""
        y = np.sort(probe(self.at_hand.y))
        distances = np.sort(abs(y - y[len(y) // 2]))
        spread = distances[-1 - np.count_nonzero(distances) // 2]  # the median of those not 0
        terms = (abs(self.coef) @ abs(probe(self.at_hand.X)).T).mean(axis=1)
        return ZERO_BESIDE_SPREAD * spread + ZERO_BESIDE_TERMS * terms

    def residuals(self, t: int, part: Part) -> np.ndarray:
        """The residuals at the t-th quantile, exactly 0 on the plane."""
        residuals = part.y - part.X @ self.coef[t]
        residuals[abs(residuals) <= self.zero[t]] = 0
        return residuals

    def sides(
        self, part: Part, coef: np.ndarray | None = None, at: slice | np.ndarray = slice(None)
    ) -> np.ndarray:
        """(k, rows): 1 above each plane of `coef`, or of the fit; 0 on it; -1 below it.

        `at` says which quantiles the planes of `coef` are for.
        """
        residuals = (self.coef if coef is None else coef) @ part.X.T
        np.subtract(part.y, residuals, out=residuals)
        zero = self.zero[at, None]
        return (residuals > zero).view(np.int8) - (residuals < -zero).view(np.int8)

    def fold(self, terms: Callable[[Part], Tally], cells_per_row: int) -> Tally:
        """terms(part), merged over parts that make up all rows."""
        sample, backend = self.estimate.sample, Backend(self.estimate.options.progress)

        def tally(part: Part) -> Tally:
            return merged(terms(part.take(at)) for at in chunks(len(part.y), cells_per_row))

        if not isinstance(sample, Stream) and self.length * cells_per_row <= CHUNK_CELLS:
            with quiet():  # sharing out so few rows would take longer than their sums
                return terms(self.whole.take(slice(None)))
        with backend.scope():
            if isinstance(sample, Stream):
                return sample.fold(lambda _, chunk: tally(self._part(chunk)), backend, "summing")
            shares = list(chunks(self.length, cells_per_row, CHUNKS_WORTH_A_THREAD))
            return backend.fold(lambda at: tally(self.whole.take(at)), shares, "summing")

    def total(self, term: Callable[[Part], np.ndarray], cells_per_row: int) -> np.ndarray:
        """The sum of term(part) over parts that make up all rows."""
        return self.fold(lambda part: (term(part),), cells_per_row)[0]

    def grams(
        self,
        weigh: Callable[[Part, np.ndarray], np.ndarray],
        k: int,
        basis: np.ndarray | None = None,
    ) -> np.ndarray:
        """(k, p, p) sums of f·zz', where weigh(part, Z) gives f ≥ 0 (k, rows) for Z (p, rows)."""
        p, basis = self.p, self.basis if basis is None else basis

        def one_by_one(part: Part) -> np.ndarray:
            Z = basis.T @ part.X.T
            scaled = (root * Z for root in np.sqrt(weigh(part, Z)))
            return np.array([each @ each.T for each in scaled])  # symmetric, so half the work

        def by_pairs_of_columns(part: Part) -> np.ndarray:
            Z = basis.T @ part.X.T
            pairs = np.empty((len(i), Z.shape[1]))
            for c, first in enumerate(np.flatnonzero(i == j).tolist()):
                np.multiply(Z[c], Z[c:], out=pairs[first : first + p - c])
            return weigh(part, Z) @ pairs.T

        if 2 * k <= p:  # k·p products for each row, against about p² / 2 for the pairs
            return self.total(one_by_one, k + 3 * p)
        (i, j), total = np.triu_indices(p), np.empty((k, p, p))
        upper = self.total(by_pairs_of_columns, len(i) + k)  # which many quantiles share
        total[:, i, j] = total[:, j, i] = upper
        return total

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
