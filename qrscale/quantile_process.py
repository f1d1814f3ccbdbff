"""The whole quantile process: the exact solution at every tau."""

import os
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrscale.backend.primitives import powers_of_two
from qrscale.design.whitening import Whitening, require_usable, whiten_by_qr
from qrscale.inference.rank_scores import Path, require_traceable
from qrscale.inputs import arrays
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.sample import Sample
from qrscale.inputs.source import Source, source_of
from qrscale.inputs.values import to_float
from qrscale.results.dependence import Dependence, breaks, dependence_of, determined
from qrscale.results.outline import without_rows
from qrscale.results.stored import Stored
from qrscale.simplex.parametric import Design
lazy from qrscale.results.model_file import save


@dataclass(frozen=True, eq=False, repr=False)
class Process(Stored):
    """A step function of tau: `coef[j]` is optimal from `tau[j]` to `tau[j + 1]`."""

    tau: np.ndarray  # (K + 1,) rising from 0 to 1
    coef: np.ndarray  # (K, p); NaN in a column dropped as collinear
    names: tuple[str, ...]
    _source: Source
    _path: Path | None  # a model file has neither this nor the next
    _live: np.ndarray | None  # (n,) the rows of positive weight
    _dependence: Dependence | None = None

    def __call__(self, tau: Any) -> np.ndarray:
        """The coefficients (k, p) at any quantiles. A breakpoint takes those below it."""
        return self.coef[np.searchsorted(self.tau[1:-1], _read_closed(tau))].copy()

    def predict(self, new: Any, tau: Any) -> np.ndarray:
        """The (rows, k) quantiles of new data."""
        X = self._source.design(new, self.names)
        return determined(X, breaks(X, self._dependence)) @ np.nan_to_num(self(tau)).T

    def rank_scores(self, tau: Any) -> np.ndarray:
        """(n, k) dual solutions: 1 above the plane and 0 below it; NaN in a row of weight 0."""
        if self._path is None or self._live is None:
            raise without_rows()
        levels = _read_closed(tau)
        scores = np.full((levels.size, len(self._live)), np.nan)
        for row, level in zip(scores, levels.flat, strict=True):
            row[self._live] = self._path.scores_at(level)
        return scores.T if levels.ndim else scores[0]

    def save(self, path: str | os.PathLike) -> None:
        """Write a model file for `qrscale.load`."""
        save(replace(self, _source=self._source.without_rows(), _path=None, _live=None), path)

    def __repr__(self) -> str:
        sizes = {"row": self._source.n_rows, "coefficient": len(self.names), "step": len(self.coef)}
        return "Quantile process: " + ", ".join(counted(n, noun) for noun, n in sizes.items())


def process(X: Any, y: Any, weights: Any = None) -> Process:
    """Find every tau at which the quantile regression of y on X changes, and each solution.

    Args:
        X: (n, p) design, with n·p at most 2,000,000. No intercept is added.
        y: (n,) response.
        weights: (n,) row weights, none negative.
    """
    sample = arrays.read_sample(X, y, weights)
    source = source_of(sample, X, y, weights)
    require_traceable(
        sample.n_rows, len(sample.names), "process", "Use fit on a grid of quantiles."
    )
    X, y, w, (kept, whitener) = weighted_rows(sample)
    units = powers_of_two(X)[kept]
    design = Design.of(X[:, kept] / units, y, w, whitener[kept] * units[:, None])
    with np.errstate(all="ignore"):
        path = Path.trace(design)
    tau, steps = path.steps()
    coef = np.full((len(steps), len(kept)), np.nan)
    coef[:, kept] = steps / units
    live = np.ones(len(y), bool) if sample.weights is None else sample.weights > 0
    return Process(tau, coef, sample.names, source, path, live, dependence_of(sample, kept))


def weighted_rows(sample: Sample) -> tuple[np.ndarray, np.ndarray, np.ndarray, Whitening]:
    """X, y and w of the rows of positive weight, and their whitening. Warns of collinearity."""
    X, y, w = np.asarray(sample.X), sample.y, sample.weights
    with arrays.naming_non_finite(sample):
        if w is not None and not w.all():
            require_usable(X[w == 0])
            X, y, w = X[w > 0], y[w > 0], w[w > 0]
        whitening = whiten_by_qr(X)
    if not whitening.kept.any():
        raise ValueError("X is 0 in every row of positive weight")
    if names := [sample.names[j] for j in np.flatnonzero(~whitening.kept)]:
        message = f"dropped as collinear, with NaN coefficients: {listing(names)}"
        warnings.warn(message, stacklevel=3)
    return X, y, np.ones(len(y)) if w is None else w / w.max(), whitening


def _read_closed(tau: Any) -> np.ndarray:
    """Like any tau, but the process reaches to 0 and 1."""
    levels = to_float(tau, "tau")
    arrays.read_tau(np.where((levels == 0) | (levels == 1), 0.5, levels))
    return levels
