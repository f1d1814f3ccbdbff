"""The rows that inference rests on, and sums over them."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np

from qrscale.backend.runner import Backend
from qrscale.backend.threads import MAX_THREADS
from qrscale.inference.estimate import Estimate
from qrscale.problem.sample import Sample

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


def sample_size(sample: Sample) -> float:
    """The n of the formulas: rows of positive weight, a frequency weight counting as so many."""
    if sample.weights is None:
        return len(sample.y)
    if sample.weight_type == "frequency":
        return float(sample.weights.sum())
    return int(np.count_nonzero(sample.weights))


def probe(values: np.ndarray) -> np.ndarray:
    """A few evenly spaced rows."""
    return values[:: max(1, len(values) // PROBE_ROWS)]


class Rows:
    """The rows of positive weight. Each stands for `count` rows of sampling weight `scale`.

    Sums are taken over z = basis'x, so that an ill-conditioned design costs no accuracy.
    """

    def __init__(self, estimate: Estimate) -> None:
        sample = estimate.sample
        self.estimate, self.tau, self.coef = estimate, estimate.tau, estimate.coef
        self.n, self.p = sample_size(sample), self.coef.shape[1]
        weights = sample.weights
        self.used = slice(None) if weights is None or weights.all() else weights > 0
        self.X, self.y = np.asarray(sample.X)[self.used], sample.y[self.used]
        self.count = self.scale = self.weight = np.broadcast_to(1.0, len(self.y))
        self.repeated = weights is not None and sample.weight_type == "frequency"
        self.sampled = weights is not None and not self.repeated
        if weights is not None:
            weights = weights[self.used]
            if self.repeated:
                self.count = self.weight = weights
            else:
                self.scale = self.weight = weights / weights.mean()

    @cached_property
    def basis(self) -> np.ndarray:
        """(p, p), such that the sum of weight·zz' is the identity."""

        def first_gram(part: slice) -> np.ndarray:
            X = self.X[part]
            return (X.T * self.weight[part] if self.sampled or self.repeated else X.T) @ X

        basis, gram = np.eye(self.p), self.total(first_gram, self.p)
        for _ in range(WHITENING_ROUNDS):
            norms = np.sqrt(gram.diagonal())
            values, vectors = np.linalg.eigh(gram / norms / norms[:, None])
            floor = values[-1] * np.finfo(float).eps
            basis = basis / norms @ vectors / np.sqrt(np.maximum(values, floor))
            if values[0] * TRUSTED_CONDITION > values[-1]:
                break
            gram = self.grams(lambda part, Z: self.weight[None, part], 1, basis)[0]
        return basis

    @cached_property
    def meat_root(self) -> np.ndarray:
        """(p, p) Cholesky root of the sum of count·scale²·zz'."""
        if not self.sampled:
            return np.eye(self.p)
        return np.linalg.cholesky(self.grams(lambda part, Z: self.scale[None, part] ** 2, 1)[0])

    @cached_property
    def zero(self) -> np.ndarray:
        """(k,) the size below which a residual is rounding, in the units of y."""
        y = np.sort(probe(self.y))
        distances = np.sort(abs(y - y[len(y) // 2]))
        spread = distances[-1 - np.count_nonzero(distances) // 2]  # the median of those not 0
        terms = abs(self.coef) @ abs(probe(self.X)).mean(axis=0)
        return ZERO_BESIDE_SPREAD * spread + ZERO_BESIDE_TERMS * terms

    def residuals(self, t: int) -> np.ndarray:
        """(n,) residuals at the t-th quantile, exactly 0 on the plane."""
        residuals = self.y - self.X @ self.coef[t]
        residuals[abs(residuals) <= self.zero[t]] = 0
        return residuals

    def chunks(self, cells_per_row: int) -> Iterator[slice]:
        size = max(CHUNK_ROWS_AT_LEAST, CHUNK_CELLS // cells_per_row)
        return (slice(start, start + size) for start in range(0, len(self.y), size))

    def total(self, term: Callable[[slice], np.ndarray], cells_per_row: int) -> np.ndarray:
        """The sum of term(chunk) over all chunks."""
        parts = list(self.chunks(cells_per_row))
        count = min(MAX_THREADS, -(-len(parts) // CHUNKS_WORTH_A_THREAD))
        shares = [parts[start::count] for start in range(count)]
        return np.sum(Backend(False).map(lambda some: sum(map(term, some)), shares, ""), axis=0)

    def grams(
        self,
        weigh: Callable[[slice, np.ndarray], np.ndarray],
        k: int,
        basis: np.ndarray | None = None,
    ) -> np.ndarray:
        """(k, p, p) sums of f·zz', where weigh(chunk, Z) gives f (k, rows) for Z (p, rows)."""
        p, basis = self.p, self.basis if basis is None else basis

        def one_by_one(part: slice) -> np.ndarray:
            Z = basis.T @ self.X[part].T
            return (weigh(part, Z)[:, None] * Z).reshape(k * p, -1) @ Z.T

        def by_pairs_of_columns(part: slice) -> np.ndarray:
            Z = basis.T @ self.X[part].T
            return weigh(part, Z) @ np.concatenate([Z[c] * Z[c:] for c in range(p)]).T

        if 2 * k <= p:
            return self.total(one_by_one, (k + 2) * p).reshape(k, p, p)
        (i, j), total = np.triu_indices(p), np.empty((k, p, p))
        upper = self.total(by_pairs_of_columns, len(i) + k)  # which many quantiles share
        total[:, i, j] = total[:, j, i] = upper
        return total

    def order_statistics(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        """The indices of the rows at these places, from 0, among the sorted and repeated rows."""
        order = np.argsort(values)
        return order[np.searchsorted(np.cumsum(self.count[order]), places, side="right")]

    def quantiles(self, values: np.ndarray, levels: list[float]) -> np.ndarray:
        """Linearly interpolated quantiles of the repeated rows."""
        if not self.repeated:
            return np.quantile(values, levels)
        share, place = np.modf(np.multiply(levels, self.n - 1))
        below, above = values[self.order_statistics(values, np.stack([place, place + (share > 0)]))]
        return below + share * (above - below)
