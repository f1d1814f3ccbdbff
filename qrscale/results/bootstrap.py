"""The draws of a bootstrap, and the intervals and bands that they give."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend.memory import require_memory
from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import Covariance, of_draws
from qrscale.inference.estimate import Estimate
from qrscale.inference.hessians import heaped_quantiles
from qrscale.inference.resamples import Resamples, settled_seed
from qrscale.inference.rows import SCARCE_TAIL, Rows
from qrscale.inference.schemes import Seed
from qrscale.inference.support import Support, support_of
from qrscale.inputs.messages import listing
from qrscale.inputs.options import require_choice
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.inputs.sparsity import is_sparse, on_host
from qrscale.models.dummies import as_best_solved
from qrscale.results import checks
from qrscale.results.censored import CensoredFit
from qrscale.results.checks import at
from qrscale.results.fit import Fit
from qrscale.results.sandwiches import short_panel_caveats
from qrscale.results.statistics import Interval, critical
from qrscale.results.stored import Stored
from qrscale.results.summary import Summary, as_coef
lazy from qrscale.inference.mcmb import mcmb_draws
lazy from qrscale.inference.onestep import onestep_draws
lazy from qrscale.inference.resampling import resample
lazy from qrscale.inference.separate_draws import separate_draws
lazy from qrscale.inference.singular import with_estimable
lazy from qrscale.inference.sparse_draws import sparse_draws

SCHEMES = ("weighted", "xy", "pwy", "mcmb", "wild", "onestep")
APPROXIMATE = ("mcmb", "onestep")
REFITTED = ("weighted", "xy")  # on reweighted rows
WITH_ROW_WEIGHTS = (*REFITTED, "onestep")
# If more than this share of the draws repeat the estimate, the response has no density there.
STUCK_SHARE = 0.5
CHAIN_ROWS = 50  # per column: with 30, the chain's errors can be a fifth too large
FEW_DF = 3  # so few rows repeat the estimate without any heap
PERCENTILE_DF = 30  # with fewer degrees of freedom, percentiles of the draws are too close
RESULT_COPIES = 6  # arrays of the size of the draws that exist at once


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Stored):
    """Refits on resamples that all quantiles share. A draw that failed is NaN and is left out."""

    fit: Fit
    scheme: str
    deviations: np.ndarray  # (draws, k, rank) from the fit
    coef: np.ndarray  # (draws, *fit.coef.shape)
    n_clusters: int | None
    support: Support
    residual_df: float
    notes: tuple[str, ...]
    # From these, any draw's weights are found again.
    _clusters: np.ndarray | None  # the code of each fitted row
    _seed: int | Seed

    @property
    def draws(self) -> int:
        return len(self.coef)

    @property
    def exact(self) -> bool:
        """Whether each draw is the minimiser of its resample."""
        return self.scheme not in APPROXIMATE

    @property
    def n_failed(self) -> np.ndarray:
        """(k,) how many resamples were singular or unbounded."""
        return failures(self.deviations).reshape(self.fit.tau.shape)[()]

    @property
    def se(self) -> np.ndarray:
        """The standard deviation of the draws, shaped as `fit.coef`."""
        return self.summary().se

    def weights(self, i: int) -> np.ndarray:
        """(n,) the weights of the fitted rows in draw i, the fit's own weights included."""
        if self.scheme not in WITH_ROW_WEIGHTS:
            raise ValueError(f"scheme {self.scheme!r} does not reweight rows, so it has no weights")
        if not isinstance(i, Integral) or not -self.draws <= i < self.draws:
            raise IndexError(f"i must be the position of one of {self.draws} draws; got {i!r}")
        return self._resamples.weights(int(i) % self.draws)

    def summary(self, level: float = 0.95) -> Summary:
        """t intervals and p-values from the standard deviation of the draws."""
        checks.require_level(level)
        return Summary(
            self.fit,
            self._label,
            level,
            self._covariance,
            self.support,
            self.residual_df,
            self.notes,
        )

    def interval(self, level: float = 0.95) -> Interval:
        """Percentile intervals, shaped as `fit.coef`; t intervals for what few units bear."""
        summary, many = self.summary(level), as_coef(self.fit, self._df) >= PERCENTILE_DF
        ends = as_coef(self.fit, quantiles(self.deviations, [(1 - level) / 2, (1 + level) / 2]))
        return Interval(*np.where(many, self.fit.coef + ends, [summary.lower, summary.upper]))

    def band(self, level: float = 0.95) -> Interval:
        """Limits that hold each coefficient at all the quantiles at once."""
        checks.require_level(level)
        se = self._covariance.se
        largest = np.fmax.reduce(abs(self.deviations) / np.where(se > 0, se, np.nan), axis=1)
        stretch = critical(self._df, level) / critical(np.inf, level)
        reach = as_coef(self.fit, quantiles(largest, [level])[0] * stretch * se)
        return Interval(self.fit.coef - reach, self.fit.coef + reach)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    @property
    def _label(self) -> str:
        scheme = "onestep (a linear approximation)" if self.scheme == "onestep" else self.scheme
        clusters = f" of {self.n_clusters:,} clusters" if self.n_clusters else ""
        return f"bootstrap, {scheme}, {self.draws:,} draws{clusters}"

    @cached_property
    def _resamples(self) -> Resamples:
        scheme = "weighted" if self.scheme == "onestep" else self.scheme
        return Resamples(self.fit.estimate, scheme, self._clusters, self._seed)

    @cached_property
    def _df(self) -> np.ndarray:
        """(k, rank) the degrees of freedom that the data leave, however many draws there are."""
        return self.support.df(np.eye(self.fit.rank))

    @cached_property
    def _covariance(self) -> Covariance:
        return of_draws(self.deviations, self.n_clusters)


def bootstrap(fit: Fit, draws: int = 200, **options: Any) -> Bootstrap:
    result = bootstrap_quietly(fit, draws, **options)
    checks.announce(result.notes)
    return result


def require_request(draws: Any, scheme: Any, seed: Any) -> None:
    require_choice("scheme", scheme, SCHEMES)
    if not isinstance(draws, Integral) or draws < 2:
        raise ValueError(f"draws must be a whole number, at least 2; got {draws!r}")
    if seed is not None and not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ValueError(f"seed must be None or a whole number, at least 0; got {seed!r}")


def bootstrap_quietly(
    fit: Fit,
    draws: int = 200,
    *,
    scheme: str = "weighted",
    cluster: Any = None,
    block: Any = None,
    seed: Any = None,
) -> Bootstrap:
    """`bootstrap`, which leaves it to the caller to warn of the notes."""
    if block is not None:
        checks.require_series(fit, "block", block, 1, cluster)
        require_choice("scheme, with blocks,", scheme, (*WITH_ROW_WEIGHTS, "pwy"))
        cluster = np.zeros(fit.source.n_rows, int)
        rows = fit.source.fitted_rows(np.arange(len(cluster)))
        cluster[rows] = np.arange(len(rows)) * (len(rows) // block) // len(rows)
    return finished(requested(fit, None, draws, scheme, cluster, seed))


class Request(NamedTuple):
    """A bootstrap whose options have been checked."""

    fit: Fit
    rows: Rows
    draws: int
    scheme: str
    clusters: Clusters | None
    seed: int | Seed

    @property
    def codes(self) -> np.ndarray | None:
        return None if self.clusters is None else self.clusters.fitted


def requested(
    fit: Fit, rows: Rows | None, draws: int, scheme: str, cluster: Any, seed: Any
) -> Request:
    """The caller may have the fit's `rows`, if they are dense."""
    require_request(draws, scheme, seed)
    if scheme == "mcmb":
        checks.refuse_unused("with scheme='mcmb', which assumes independent rows", cluster=cluster)
    size = 8 * draws * fit.solution.coef.size * RESULT_COPIES
    require_memory(size, f"a bootstrap of {draws:,} draws")
    if scheme not in REFITTED:
        checks.require_free(fit, f"scheme {scheme!r}")
        checks.require_plain(fit, f"scheme {scheme!r}")
    if not isinstance(fit, CensoredFit):
        checks.require_plain(fit, "the bootstrap")
    if fit.sample.factors:
        require_choice("scheme, with absorbed effects,", scheme, REFITTED)
    if len(ways := checks.ways_of(fit, cluster)) > 1:
        raise ValueError("the bootstrap draws clusters in one way; summary(cluster=...) takes two")
    rows = rows or checks.rows_of(fit, dense=scheme not in REFITTED)
    clusters = checks.clusters_of(fit, rows, ways[0]) if ways else _short_levels(fit, rows)
    seed = settled_seed(fit.sample, seed)
    seed = seed if clusters is None else Seed.following(seed, clusters.labels)
    return Request(fit, rows, int(draws), scheme, clusters, seed)


def finished(request: Request, coef: np.ndarray | None = None) -> Bootstrap:
    """From its draws (draws, k, rank), which are found now unless they are given."""
    (fit, rows, draws, scheme, clusters, seed), codes = request, request.codes
    if isinstance(fit, CensoredFit):
        coef = np.full((draws, *rows.coef.shape), np.nan)
        for t, own in fit.uncensored_estimates():
            coef[:, [t]] = draw(own, Rows(own), draws, scheme, codes, seed)
    elif coef is None:
        estimate = fit.estimate if fit.sample.factors else rows.estimate
        coef = draw(estimate, rows, draws, scheme, codes, seed)
    if (constraints := fit.options.with_columns(fit.kept).constraints) is not None:
        coef = constraints.snapped(coef)
    deviations, support = coef - rows.coef, support_of(rows, clusters, "boot")
    notes = [
        *checks.support_caveats(rows, support),
        *draw_caveats(rows, deviations, support, fit.options.constraints is None),
        *(short_panel_caveats(fit, rows) if fit.options.is_free else _limit_caveats(fit)),
    ]
    if scheme == "mcmb" and (rows.n < CHAIN_ROWS * rows.p or support.has_scarce_rows):
        notes.append("scheme 'mcmb' overstates the errors of columns that few rows support")
    # These need a density, and their draws do not show a heap by repeating the estimate.
    if scheme in (*APPROXIMATE, "wild") and (heaped := heaped_quantiles(rows)).any():
        notes.append(checks.heap_caveat(rows, heaped, "cannot be trusted"))
    return Bootstrap(
        fit,
        scheme,
        deviations,
        as_coef(fit, coef),
        None if clusters is None else len(clusters),
        support,
        checks.residual_df(fit, rows),
        tuple(notes),
        codes,
        seed,
    )


def _limit_caveats(fit: Fit) -> Iterator[str]:
    if (own := fit.options.constraints) is None:
        return
    active = fit.active.reshape(-1, len(own.labels)).any(axis=0) & (own.lower < own.upper)
    if active.any():
        yield (
            f"the fit lies at {listing([own.labels[i] for i in np.flatnonzero(active)])}: "
            "its draws keep to that, but intervals there need not cover"
        )


def _short_levels(fit: Fit, rows: Rows) -> Clusters | None:
    """Those of the largest factor are drawn whole, since draws of their rows vary too little."""
    if not fit.sample.factors or fit.panel.periods * rows.tail.min() >= SCARCE_TAIL:
        return None
    labels, fitted = np.unique(fit.panel.level), np.zeros(fit.n_rows, np.intp)
    fitted[rows.used] = labels.searchsorted(fit.panel.level)
    return Clusters(rows, labels, fitted) if len(labels) > 1 else None


def draw(
    estimate: Estimate, rows: Rows, draws: int, scheme: str, codes: np.ndarray | None, seed: Any
) -> np.ndarray:
    if scheme == "mcmb":
        return mcmb_draws(rows, draws, seed)
    if scheme == "onestep":
        return onestep_draws(rows, draws, codes, seed)
    options, sample = estimate.options, estimate.sample
    if options.joint:
        return separate_draws(estimate, draws, scheme, codes, seed)
    if scheme in REFITTED and isinstance(sample, Sample):
        X = on_host(sample.X) if sample.factors else as_best_solved(sample.X)
        if sample.factors or is_sparse(X):
            if not options.is_free:
                return separate_draws(estimate, draws, scheme, codes, seed)
            return sparse_draws(estimate, X, draws, scheme, codes, seed)
        rows = Rows(estimate.dense()) if is_sparse(sample.X) else rows
    coef, weights = resample(rows, draws, scheme, codes, seed)
    if scheme == "xy":
        coef = with_estimable(rows, coef, weights)
    return coef


def failures(deviations: np.ndarray) -> np.ndarray:
    return np.isnan(deviations).any(axis=2).sum(axis=0)


def quantiles(values: np.ndarray, levels: list[float]) -> np.ndarray:
    """Quantiles over the draws that did not fail; NaN, with no further warning, if all did."""
    missing = np.isnan(values).all(axis=0)
    return np.where(missing, np.nan, np.nanquantile(np.where(missing, 0, values), levels, axis=0))


def draw_caveats(rows: Rows, deviations: np.ndarray, support: Support, free: bool) -> Iterator[str]:
    if (failed := failures(deviations) * ~np.isnan(rows.coef[:, 0])).any():
        yield (
            f"up to {failed.max():,} of {len(deviations):,} resamples were singular or unbounded "
            f"{at(rows.tau, failed > 0)}, and are left out where they are NaN; too few rows or "
            "clusters support some coefficient (scheme='weighted' never loses a row)"
        )
    rounding = np.outer(rows.zero, lengths(rows.basis)) * np.sqrt(rows.n)
    stuck = (abs(deviations) <= rounding).mean(axis=0) > STUCK_SHARE
    stuck &= support.df(np.eye(rows.p)) > FEW_DF  # few rows are allowed for already
    if stuck.any() and free:  # a constraint holds draws in place too
        yield (
            f"most draws of {checks.named(rows, stuck.any(axis=0))} equal the estimate "
            f"{at(rows.tau, stuck.any(axis=1))}: the response is heaped, so standard errors "
            "there cannot be trusted"
        )
