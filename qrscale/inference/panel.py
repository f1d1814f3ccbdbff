"""The rows of a fit with absorbed effects, whose columns are taken within the levels."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from qrscale.design.absorption import Absorption, Projection
from qrscale.design.columns import Compressed
from qrscale.inference.estimate import Estimate
from qrscale.inference.rows import ZERO_BESIDE_TERMS, Rows
from qrscale.inputs.factors import dummies, largest, spans
from qrscale.inputs.sample import Sample
from qrscale.inputs.sparsity import as_dense, on_host

SOLE = 0.74  # of the leverage of a dummy for one row or cluster: its effects take the rest
SINGLETON_ROUNDS = 10  # each leaves far fewer rows alone than the last, but for a chain of levels


def within_levels(sample: Sample) -> tuple[np.ndarray, Compressed]:
    """What the factors leave of X, and their independent columns in the rows that have weight."""
    w = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    live = slice(None) if w.all() else w > 0
    X, left = as_dense(sample.X)[live], np.zeros(sample.X.shape)
    levels = len(largest(sample.factors).levels)
    columns = Absorption(dummies(sample.factors)[live], levels, X[:, :0]).white.sparse
    left[live] = Projection.onto(columns, w[live]).split(X, 1)[1]
    return left, columns


def _without_singletons(sample: Sample) -> Sample:
    """With no weight on rows that are alone in a level. They tell nothing, so no n counts them."""
    w = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    copies = w if sample.weight_type == "frequency" else 1.0 * (w > 0)
    left = copies.copy()
    for _ in range(SINGLETON_ROUNDS):
        alone = [np.bincount(own.codes, left)[own.codes] == 1 for own in sample.factors]
        if not left[lone := np.any(alone, axis=0)].any():
            break
        left[lone] = 0
    if (left == copies).all() or not left.any():
        return sample
    return replace(sample, weights=w * (left > 0))


class Panel:
    """Its `rows` are those of the same fit to what the factors leave of the columns."""

    def __init__(self, estimate: Estimate) -> None:
        sample, effects = estimate.sample, estimate.effects
        assert isinstance(sample, Sample)
        assert effects is not None
        self.estimate, self.effects, self.factors = estimate, np.nan_to_num(effects), sample.factors
        sample = _without_singletons(sample)
        left, self.columns = within_levels(sample)
        within = replace(sample, X=left, factors=())
        self.rows = Rows(Estimate(within, estimate.tau, estimate.coef, estimate.options), SOLE)
        self.used = self.rows.used
        self.X, self.dummies = on_host(sample.X)[self.used], dummies(self.factors)[self.used]
        self.level = largest(self.factors).codes[self.used].astype(np.intp)
        self.rank = self.rows.p + self.columns.width

    @cached_property
    def Z(self) -> np.ndarray:
        """(n, p) the whitened columns."""
        return self.rows.whole.X @ self.rows.basis

    def within(self, weights: np.ndarray) -> np.ndarray:
        """What the factors leave of `Z` under other weights."""
        return Projection.onto(self.columns, weights).split(self.Z)[1]

    def residuals(self, t: int) -> np.ndarray:
        """At the t-th quantile, exactly 0 on the plane."""
        fitted = self.X @ self.rows.coef[t] + self.dummies @ self.effects[t]
        residuals = self.rows.whole.y - fitted
        residuals[abs(residuals) <= self._zero[t] + ZERO_BESIDE_TERMS * abs(fitted)] = 0
        return residuals

    @cached_property
    def _zero(self) -> np.ndarray:
        return self.rows.zero + ZERO_BESIDE_TERMS * abs(self.rows.coef) @ abs(self.X).mean(0)

    def by_level(self, values: np.ndarray) -> np.ndarray:
        """(n,) the sum of the values over each row's level of the largest factor."""
        return np.bincount(self.level, values)[self.level]

    @cached_property
    def periods(self) -> float:
        """The rows in the level of a typical row."""
        copies = self.rows.whole.copies
        return float(np.average(self.by_level(copies), weights=copies))

    def left_of_rows(self, clusters: np.ndarray | None = None) -> np.ndarray:
        """(n,) about 1 - leverage, of the levels that do not lie within one cluster."""
        part, left = self.rows.whole, np.ones(self.rows.length)
        unclaimed = float(self.columns.width)  # nested factors have fewer effects than levels
        for factor, _ in spans(self.factors):
            codes = factor.codes[self.used].astype(np.intp)
            share = len(factor.names) * part.scale / np.bincount(codes, part.weight)[codes]
            share = np.minimum(share, 1)
            claimed = min(effects := share @ part.copies, unclaimed)
            own, unclaimed = 1 - share * (claimed / effects), unclaimed - claimed
            left *= own if clusters is None else np.where(_is_nested(codes, clusters), 1, own)
        return left

    @cached_property
    def left(self) -> np.ndarray:
        return self.left_of_rows()


def _is_nested(codes: np.ndarray, clusters: np.ndarray) -> np.ndarray:
    some = np.zeros(codes.max() + 1, clusters.dtype)
    some[codes] = clusters
    return np.bincount(codes, clusters != some[codes])[codes] == 0
