"""The fit of a model whose endogenous columns have instruments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from qrscale.backend.blas import serial_blas
from qrscale.inference.hessians import heaped_quantiles
from qrscale.inference.inverse import STRAYED, Inverse
from qrscale.inference.moments import Moments
from qrscale.inference.robust_sets import accepted_pieces, score_tests
from qrscale.inference.rows import Rows
from qrscale.inputs.formula.instruments import Instrumented
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample
from qrscale.inputs.values import to_float
from qrscale.results import checks
from qrscale.results.fit import MomentFit
from qrscale.results.hypotheses import FTest
from qrscale.results.summary import summarize_quietly
from qrscale.screening.direct import unproven

# Staiger and Stock's 10, for a median. A tail has less to go by, in proportion to its rows.
WEAK = 10


@dataclass(frozen=True, eq=False, repr=False)
class InstrumentedFit(MomentFit):
    """Its planes are the quantiles that would hold if the endogenous columns were set at will."""

    sample: Sample
    endogenous: np.ndarray  # (p,) a mask
    instruments: np.ndarray  # (n, q)
    strength: float  # the first stage's F; of two endogenous columns, Cragg and Donald's
    wald: np.ndarray  # (k,) of the projected instruments at the estimate, which should be about 0

    title = "Instrumented quantile regression"
    _by_row = ("instruments",)

    @property
    def moments(self) -> Moments:
        instruments, weights = self.sample.X.copy(), self.sample.weights
        live = np.ones(self.n_rows, bool) if weights is None else weights > 0
        instruments[np.ix_(live, self.endogenous)] = self._inverse.projected
        return Moments(instruments[:, self.kept], np.outer([-np.inf, np.inf], np.ones(self.n_rows)))

    @cached_property
    def heaped(self) -> np.ndarray:
        """(k,) where many rows lie exactly on the plane."""
        return heaped_quantiles(Rows(self.estimate))

    def test_endogenous(self, values: Any = 0, *, cluster: Any = None, lags: Any = None) -> FTest:
        """Test these values of the endogenous coefficients, however weak the instruments."""
        given, shape = to_float(values, "values"), (self.tau.size, int(self.endogenous.sum()))
        given = given[:, None] if given.shape == shape[:1] and shape[1] == 1 else given
        if given.shape not in ((), shape[1:], shape) or not np.isfinite(given).all():
            raise ValueError(f"values must be finite, with shape (), {shape[1:]} or {shape}")
        tau = self.tau.reshape(-1)
        with serial_blas():
            statistics, df = self._tests(cluster, lags)(np.broadcast_to(given, shape), tau)
        names = ", ".join(np.array(self.names)[self.endogenous])
        described = f"{names} = {given.tolist()}", "score test, robust to weak instruments"
        labels = {"tau": tau.tolist()} if self.tau.ndim else {}
        return FTest(
            *described, self._as_asked(statistics), self._inverse.Z.shape[1], df, labels, ()
        )

    def confidence_set(
        self, level: float = 0.95, *, cluster: Any = None, lags: Any = None
    ) -> pd.DataFrame:
        """The values that `test_endogenous` leaves, with a row for each piece; NaN if none."""
        checks.require_level(level)
        tests, inverse, found = self._tests(cluster, lags), self._inverse, []
        roots = summarize_quietly(self, None).covariance.roots()[:, self.endogenous[self.kept]]
        for tau, coef, root in zip(self.tau.flat, self.solution.coef, roots, strict=True):
            own = (
                np.linalg.qr(root.T, mode="r").T
                if np.isfinite(root).all()
                else np.diag(inverse.units)
            )
            at = partial(_at_quantile, tests, tau)
            with serial_blas():
                sets = accepted_pieces(
                    at, inverse.Z.shape[1], level, coef[self.endogenous], own, inverse.units
                )
            for j, pieces in zip(np.flatnonzero(self.endogenous), sets, strict=True):
                found += [
                    (self.names[j], tau, coef[j], *ends) for ends in pieces or [(np.nan, np.nan)]
                ]
        return pd.DataFrame(found, columns=["term", "tau", "estimate", "conf.low", "conf.high"])

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        tau = self.tau.reshape(-1)
        if (weak := self.strength * 2 * np.minimum(tau, 1 - tau) < WEAK).any():
            yield (
                f"the instruments are weak {checks.at(tau, weak)}, with a first-stage F of "
                f"{self.strength:.3g}: standard errors may mislead, but `confidence_set` holds"
            )
        if (strayed := self.wald > STRAYED).any():
            yield (
                f"no coefficient was found to balance the instruments {checks.at(tau, strayed)}: "
                "the estimate is the nearest, and `confidence_set` says what the data allow"
            )

    def _row_caveats(self) -> Iterator[str]:
        yield from super()._row_caveats()
        yield from self._heap_caveats()

    def _heap_caveats(self) -> Iterator[str]:
        if self.heaped.any():
            yield (
                f"many rows lie on the fit {checks.at(self.tau.reshape(-1), self.heaped)}, but "
                "the model needs a continuous response: estimates and sets there may be wrong"
            )

    @cached_property
    def _inverse(self) -> Inverse:
        return Inverse(self.sample, self.endogenous, self.instruments, self.options)

    def _tests(self, cluster: Any, lags: Any) -> Callable[..., tuple[np.ndarray, float]]:
        rows = checks.rows_of(self)
        checks.announce(self._heap_caveats())
        if lags is not None:
            checks.require_series(self, "lags", lags, 0, cluster)
        if len(ways := checks.ways_of(self, cluster)) > 1:
            raise ValueError("cluster takes one column here; summary(cluster=...) takes two")
        clusters = checks.clusters_of(self, rows, ways[0]) if ways else None
        if clusters is not None and len(clusters) <= self._inverse.Z.shape[1]:
            raise ValueError(
                f"cluster must give more clusters than instruments; got {len(clusters)}"
            )
        return partial(score_tests, self._inverse, rows, clusters=clusters, lags=lags)


def _at_quantile(tests: Callable[..., Any], tau: float, values: np.ndarray) -> Any:
    return tests(values, np.full(len(values), tau))


def fit_instrumented(given: Instrumented, tau: np.ndarray, options: Options) -> InstrumentedFit:
    sample, source, endogenous, instruments = given
    inverse, levels = Inverse(sample, endogenous, instruments, options), tau.reshape(-1)
    coef, losses = np.full((tau.size, len(endogenous)), np.nan), []
    with serial_blas():
        coef[:, endogenous], wald = inverse.estimates(levels)
        for t, (own, resid) in enumerate(inverse.fits(inverse.X, coef[:, endogenous], levels)):
            coef[t, np.flatnonzero(~endogenous)[inverse.kept]] = own
            losses.append(
                np.sum(
                    resid
                    * (levels[t] - (resid < 0))
                    * (1 if inverse.weights is None else inverse.weights)
                )
            )
    solution = unproven(coef)._replace(objective=np.array(losses))
    described = solution, tau[()], sample, source, options, None
    return InstrumentedFit(*described, endogenous, instruments, inverse.strength, wald)
