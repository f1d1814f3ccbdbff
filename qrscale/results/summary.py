"""Standard errors, intervals and bands of a fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.backend.blas import serial_blas
from qrscale.inference.covariance import Covariance, bridge
from qrscale.inference.density import BANDWIDTHS
from qrscale.inference.rows import Rows, chunks
from qrscale.inference.support import Support, support_of
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.options import ON_HOST, require_choice
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.sizes import lengths
from qrscale.models import solve_sample
from qrscale.results import checks
from qrscale.results.fit import Fit
from qrscale.results.outline import Outline
from qrscale.results.result import sample_facts
from qrscale.results.sandwiches import errors_of
from qrscale.results.statistics import Interval, Tabulated, band_critical, critical
from qrscale.results.stored import Stored
lazy from qrscale.inference.rank import rank_intervals
lazy from qrscale.results.bootstrap import bootstrap_quietly
lazy from qrscale.results.plots import plot_summary

METHODS = (None, "nid", "iid", "ker", "rank", "boot")
DEFAULT = "guarded nid"
WITHIN = "within kernel"  # the default beside absorbed effects
KERNEL = "kernel"  # and for censoring and instruments
IMPOSED = 1e-12  # of a coefficient: draws that vary no more differ only by rounding
LOSS_ROUNDING = 1e-12  # by which two long sums of the same losses may differ


def as_coef(fit: Fit, values: np.ndarray) -> np.ndarray:
    """Values (..., k, rank) in the shape of `fit.coef`, with NaN in the dropped columns."""
    full = np.full((*values.shape[:-1], len(fit.names)), np.nan)
    full[..., fit.kept] = values
    return full if fit.tau.ndim else full.squeeze(-2)


@dataclass(frozen=True, eq=False, repr=False)
class Summary(Stored, Tabulated):
    """Inference on a fit. `coef`, `se`, `lower`, `upper` and `pvalue` are shaped as `fit.coef`."""

    fit: Fit
    method: str
    level: float
    covariance: Covariance  # of the columns that were kept
    support: Support
    residual_df: float
    notes: tuple[str, ...]
    inverted: Interval | None = None  # rank intervals, which come without a covariance
    shift: np.ndarray | None = None  # (k, rank) of the coefficients, by the jackknife

    _remembered = ("pseudo_r1",)

    @property
    def coef(self) -> np.ndarray:
        return (
            self.fit.coef if self.shift is None else self.fit.coef + as_coef(self.fit, self.shift)
        )

    @property
    def kept_coef(self) -> np.ndarray:
        """(k, rank)"""
        return self.coef.reshape(self.tau.size, -1)[:, self.fit.kept]

    @property
    def tau(self) -> np.ndarray:
        return self.fit.tau

    @property
    def names(self) -> tuple[str, ...]:
        return self.fit.names

    @property
    def df(self) -> float:
        """Degrees of freedom of t: n - p, or one less than the clusters or draws if fewer."""
        return min(self.residual_df, (self.covariance.replicates or np.inf) - 1)

    def df_of(self, contrasts: np.ndarray) -> np.ndarray:
        """(k, q) for contrasts (q, rank) of the kept columns; NaN for one that has no interval."""
        return np.minimum(self.support.df(contrasts), self.df)

    @cached_property
    def coef_df(self) -> np.ndarray:
        """Each coefficient's degrees of freedom: `df`, or fewer if few clusters or rows bear it."""
        return as_coef(self.fit, self._kept_df)

    @cached_property
    def _kept_df(self) -> np.ndarray:
        return self.df_of(np.eye(self.fit.rank))

    @cached_property
    def se(self) -> np.ndarray:
        return np.where(np.isnan(self.coef_df), np.nan, as_coef(self.fit, self.covariance.se))

    @property
    def statistic(self) -> np.ndarray:
        """NaN where constraints hold a coefficient in place, which is no evidence."""
        held = bool(self.fit.constraints) & (self.se <= IMPOSED * abs(self.coef))
        return np.where(held, np.nan, super().statistic)

    @property
    def cov(self) -> np.ndarray:
        """(k·p, k·p) covariance of `coef.ravel()`, joint over the quantiles."""
        kept = np.tile(self.fit.kept, self.tau.size)
        cov = np.full((len(kept), len(kept)), np.nan)
        cov[np.ix_(kept, kept)] = self.covariance.matrix().reshape(kept.sum(), -1)
        missing = np.isnan(self.se).ravel()
        return np.where(missing | missing[:, None], np.nan, cov)

    @cached_property
    def pseudo_r1(self) -> np.ndarray:
        """NaN if a stream's rows were left behind in pickling before it was asked for."""
        if isinstance(sample := self.fit.sample, Stream) and sample.pieces is None:
            return np.full(self.tau.shape, np.nan)
        return self.fit.pseudo_r1

    def band(self, level: float | None = None) -> Interval:
        """Limits that hold each coefficient at all the quantiles at once, from Gaussian draws."""
        covariance, level = (
            self.require_covariance("a band"),
            self.level if level is None else level,
        )
        reach = as_coef(self.fit, band_critical(covariance, self._kept_df, level)) * self.se
        return Interval(self.coef - reach, self.coef + reach)

    def require_covariance(self, purpose: str) -> Covariance:
        if self.inverted:
            raise ValueError(f"{purpose} needs a covariance, which se='rank' does not give")
        return self.covariance

    def to_frame(self) -> pd.DataFrame:
        """One row for each quantile and term, with the columns of R's broom."""
        return self.fit.tidy_inference(self)

    def plot(self, columns: Any = None, **options: Any) -> Any:
        """`Fit.plot`, with these errors."""
        return plot_summary(self, columns, **options)

    def _caption(self) -> tuple[str, list[str], list[str], dict[str, np.ndarray]]:
        fit = self.fit
        facts = [*facts_of(fit), f"inference: {self.method}"]
        return fit.titled(), facts, [*fit.caveats(), *self.notes], {"pseudo R1": self.pseudo_r1}


def facts_of(fit: Fit) -> list[str]:
    """For the heading of what follows from it."""
    return sample_facts(fit.sample) + ["not proven optimal"] * (not fit.solution.exact.all())


def why_no_errors(fit: Fit, options: dict[str, Any]) -> str | None:
    """If it is the kind of fit that has none with these options of `summary`."""
    if fit.penalty is not None:
        return "a penalty biases the estimates"
    if isinstance(fit.sample, Outline):
        return None if fit.sample.summary else "it was saved without a summary"
    if not fit.options.is_free and options.get("se") != "boot":
        return "a constrained or joint fit needs se='boot'"
    return None


def summarize(fit: Fit, se: str | None = None, **options: Any) -> Summary:
    """Standard errors and intervals. docs/inference.md describes the options."""
    with serial_blas():  # once, and not for each pass
        summary = summarize_quietly(fit, None, se, **options)
    checks.announce(summary.notes)
    return summary


def summarize_quietly(
    fit: Fit,
    rows: Rows | None,
    /,
    se: str | None = None,
    *,
    cluster: Any = None,
    level: float = 0.95,
    bandwidth: str = "hall-sheather",
    iid: bool | None = None,
    draws: int | None = None,
    scheme: str | None = None,
    seed: Any = None,
    jackknife: Any = None,
    lags: int | None = None,
    block: int | None = None,
    **unknown: Any,
) -> Summary:
    """`summarize`, for a caller that warns of the notes, and may have the fit's `rows`."""
    if unknown:
        raise TypeError(f"summary has no option {listing(list(unknown))}")
    require_choice("se", se, METHODS)
    require_choice("bandwidth", bandwidth, BANDWIDTHS)
    checks.require_level(level)
    if se != "rank":
        checks.refuse_unused("without se='rank'", iid=iid)
    if se != "boot":
        checks.refuse_unused(
            "without se='boot'", draws=draws, scheme=scheme, seed=seed, block=block
        )
    if se not in (None, "boot"):
        checks.require_plain(fit, f"se={se!r}")
    if se in ("rank", "boot") and bandwidth != BANDWIDTHS[0]:
        checks.refuse_unused(f"with se={se!r}", bandwidth=bandwidth)
    if se in ("rank", "iid"):
        checks.refuse_unused(
            f"with se={se!r}, which assumes independent rows", cluster=cluster, lags=lags
        )
    jackknife = None if jackknife is False else jackknife
    if fit.sample.factors:
        require_choice("se, with absorbed effects,", se, (None, "ker", "nid", "boot"))
    else:
        checks.refuse_unused("without absorbed effects, as in 'y ~ x | firm'", jackknife=jackknife)
    if se == "boot":
        checks.refuse_unused("with se='boot'", jackknife=jackknife)
        checks.refuse_unused("with se='boot', which takes block", lags=lags)
        options = {
            "draws": draws,
            "scheme": scheme,
            "cluster": cluster,
            "seed": seed,
            "block": block,
        }
        given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
        summary = bootstrap_quietly(fit, **given).summary(level)
        return replace(summary, method=summary.method + _by_columns(fit, cluster))
    checks.require_free(fit, f"se={se!r}")
    if se == "rank":
        return by_rank_inversion(
            fit, checks.rows_of(fit, dense=True), level, True if iid is None else iid
        )
    rows = rows or checks.rows_of(fit)
    ways = [checks.clusters_of(fit, rows, way) for way in checks.ways_of(fit, cluster)]
    periods = None if jackknife is None else _periods(fit, rows, jackknife)
    if lags is not None:
        checks.require_series(fit, "lags", lags, 0, cluster)
    covariance, support, notes, shift, _ = errors_of(fit, rows, se, bandwidth, ways, periods, lags)
    method = se or (WITHIN if fit.sample.factors else DEFAULT if fit.is_plain else KERNEL)
    method += "" if lags is None else f", {counted(lags, 'lag')}"
    method += ", " + " and ".join(f"{len(way):,}" for way in ways) + " clusters" if ways else ""
    method += _by_columns(fit, cluster)
    method += "" if shift is None else ", split-panel jackknife"
    df = checks.residual_df(fit, rows)
    return Summary(fit, method, level, covariance, support, df, notes, None, shift)


def _by_columns(fit: Fit, cluster: Any) -> str:
    names = [way for way in checks.ways_of(fit, cluster) if isinstance(way, str)]
    return f" by {' and '.join(names)}" if names else ""


def _periods(fit: Fit, rows: Rows, jackknife: Any) -> np.ndarray:
    if rows.repeated:
        raise ValueError("the jackknife splits rows, so it cannot take frequency weights")
    if jackknife is True:
        return np.arange(rows.length)
    periods, distinct = checks.ranks_of(fit, rows, jackknife, "jackknife")
    if isinstance(distinct[0], str):
        raise ValueError(f"jackknife must give numbers or dates; got the text {distinct[0]!r}")
    if (fit.panel.by_level(periods) == periods * fit.panel.by_level(np.ones(len(periods)))).all():
        raise ValueError(
            "jackknife must give the time, but it is constant within each level of the largest "
            "factor. That factor's levels are the shortest, so they are halved: give what orders "
            "their rows, such as the firms within a year"
        )
    return periods


def by_rank_inversion(fit: Fit, rows: Rows, level: float, iid: bool) -> Summary:
    require_choice("iid", iid, (True, False))
    limits = Interval(*(as_coef(fit, end) for end in rank_intervals(rows.estimate, level, iid)))
    notes = (*checks.design_caveats(rows, None), *(checks.iid_caveats(rows) if iid else ()))
    missing = Covariance(np.full((*rows.coef.shape, 1), np.nan), bridge(rows.tau))
    method = "rank inversion" + ("" if iid else ", not iid")
    support = support_of(rows, None, "rank")
    return Summary(fit, method, level, missing, support, rows.n - rows.p, notes, limits)


def predict_interval(fit: Fit, X: np.ndarray, *, level: float = 0.95, **options: Any) -> Interval:
    """Confidence limits, shaped as `fit.predict`, for the quantiles at X (rows, rank)."""
    summary = summarize(fit, level=level, **options)
    roots = summary.require_covariance("an interval for a prediction").roots()
    reach = np.empty((len(X), len(roots)))
    for some in chunks(len(X), roots.shape[-1]):
        errors = [lengths(X[some] @ root) for root in roots]
        reach[some] = (critical(summary.df_of(X[some]), level) * errors).T
    centre = X @ fit.solution.coef[:, fit.kept].T
    shape = (len(X), *fit.tau.shape)
    return Interval((centre - reach).reshape(shape), (centre + reach).reshape(shape))


def pseudo_r1(fit: Fit) -> np.ndarray:
    """1 - check loss / that of an intercept alone; NaN if the response is constant."""
    null, loss = _loss_of_a_constant(fit.sample, fit.tau.reshape(-1)), fit.solution.objective
    if fit.penalty is not None:
        loss = loss - np.nansum(fit.penalty * abs(fit.solution.coef), axis=1)
    share = 1 - loss / np.where(null > 0, null, np.nan)
    return np.where(abs(share) < LOSS_ROUNDING, 0, share).reshape(fit.tau.shape)[()]


def _loss_of_a_constant(sample: Sample | Stream, tau: np.ndarray) -> np.ndarray:
    if isinstance(sample, Stream):
        intercept = sample.redesigned(lambda X: np.ones((len(X), 1)), ("Intercept",))
        return solve_sample(intercept, tau, ON_HOST).objective
    if sample.weights is None:
        y, w = np.sort(sample.y), np.ones(sample.n_rows)
    else:
        order = np.argsort(sample.y)
        y, w = sample.y[order], sample.weights[order]
    # Each gap between neighbours is crossed by the residuals of all the rows beyond it.
    gaps, below, above = np.diff(y), w[:-1].cumsum(), w[:0:-1].cumsum()[::-1]
    places = np.searchsorted(below, tau * w.sum())
    under = np.append(0, (gaps * below).cumsum())[places]
    over = np.append((gaps * above)[::-1].cumsum()[::-1], 0)[places]
    return (1 - tau) * under + tau * over
