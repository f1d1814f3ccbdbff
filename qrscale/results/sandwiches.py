"""A fit's sandwich covariances, each computed once, and what its caller must be told of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import Covariance
from qrscale.inference.density import BANDWIDTHS, bandwidth
from qrscale.inference.rows import Rows
from qrscale.inference.sandwich import sandwich
from qrscale.inference.support import Support, support_of
from qrscale.inference.two_way import two_way
from qrscale.results import checks
from qrscale.results.checks import at
from qrscale.results.fit import Fit, MomentFit
lazy from qrscale.inference.absorbed import absorbed_sandwich
lazy from qrscale.inference.jackknife import Halves
lazy from qrscale.inference.moments import moment_sandwich
lazy from qrscale.inference.panel import Panel

RIVAL_BIAS = 0.5  # standard errors: with so much, a 95% interval covers 92%
WINDOW_ROWS = 5  # of a level, with which the named sandwiches cover


class Errors(NamedTuple):
    covariance: Covariance
    support: Support
    notes: tuple[str, ...]
    shift: np.ndarray | None = None  # (k, rank) of the coefficients, by the jackknife
    bias: np.ndarray | None = None  # (k, rank) about, from absorbing short levels


def errors_of(
    fit: Fit,
    rows: Rows,
    se: str | None,
    rule: str,
    ways: list[Clusters],
    periods: np.ndarray | None,
    lags: int | None = None,
) -> Errors:
    """For clusters in up to two `ways`, and with `periods` for the jackknife."""
    digests = [
        a if a is None else blake2b(a.tobytes()).digest()
        for a in (periods, *(way.codes for way in ways))
    ]
    if (key := (se, rule, lags, *digests)) not in fit._sandwiches:
        halves = None if periods is None else Halves(fit.panel, periods)
        crossed = ways[0].crossed(ways[1]) if len(ways) == 2 else None
        if crossed is not None and len(crossed) == max(map(len, ways)):
            ways = [min(ways, key=len)]  # which holds the clusters of the other whole
        each: Sequence[Clusters | None] = ways or (None,)
        found = [_one_way(fit, rows, se, rule, way, halves, lags) for way in each]
        if len(ways) == 2:
            cells = _one_way(fit, rows, se, rule, crossed, halves)
            fewer, more = found if len(ways[0]) <= len(ways[1]) else found[::-1]
            covariance = two_way(fewer.covariance, more.covariance, cells.covariance)
            lone = np.vstack([fewer.support.lone, more.support.lone])
            notes = tuple(dict.fromkeys(fewer.notes + more.notes))
            found = [Errors(covariance, replace(fewer.support, lone=lone), notes, fewer.shift)]
        fit._sandwiches[key] = found[0]
    return fit._sandwiches[key]


def _one_way(
    fit: Fit,
    rows: Rows,
    se: str | None,
    rule: str,
    clusters: Clusters | None,
    halves: Halves | None,
    lags: int | None = None,
) -> Errors:
    support = support_of(rows, clusters, se)
    notes = [
        *(checks.design_caveats(rows, clusters) if se else ()),
        *checks.support_caveats(rows, support),
        *(checks.iid_caveats(rows) if se == "iid" else ()),
    ]
    if isinstance(fit, MomentFit):
        covariance, heaped, df = moment_sandwich(rows, fit.moments, rule, clusters, lags)
        notes += _density_caveats(rows, "ker", covariance, heaped)
        return Errors(
            covariance, replace(support, most_df=np.minimum(support.most_df, df)), tuple(notes)
        )
    if not fit.sample.factors:
        covariance, heaped = sandwich(rows, se, rule, clusters, lags)
        return Errors(
            covariance, support, (*notes, *_density_caveats(rows, se, covariance, heaped))
        )
    covariance, heaped, df, bias = absorbed_sandwich(fit.panel, se, rule, clusters, halves)
    notes += _density_caveats(rows, se, covariance, heaped)
    if se and 2 * (bandwidth(rows.tau, rows.n, rule) * fit.panel.periods).min() < WINDOW_ROWS:
        notes.append(f"the levels are too short for se={se!r}, whose errors may be far too small")
    notes += _bias_caveats(fit.panel, bias, covariance.se, halves is not None)
    support = replace(support, most_df=np.minimum(support.most_df, df))
    return Errors(covariance, support, tuple(notes), halves.shift if halves else None, bias)


def short_panel_caveats(fit: Fit, rows: Rows) -> Iterator[str]:
    """For errors that are no sandwich's."""
    if fit.sample.factors:
        covariance, _, _, _, bias = errors_of(fit, rows, None, BANDWIDTHS[0], [], None)
        yield from _bias_caveats(fit.panel, bias, covariance.se, False)


def _bias_caveats(panel: Panel, bias: Any, se: np.ndarray, halved: bool) -> Iterator[str]:
    rows, periods = panel.rows, panel.periods / (1 + halved)
    if (beyond := np.round(periods * rows.tail, 9) < 1).any():
        yield (
            f"{'half of ' * halved}a level has about {periods:.3g} rows, and less than one in the "
            f"tail {at(rows.tau, beyond)}: the coefficients there are biased if the spread depends "
            "on the columns, and the jackknife does not mend that"
        )
    if not halved and (biased := (abs(bias) > RIVAL_BIAS * se) & ~beyond[:, None]).any():
        yield (
            f"with about {periods:.3g} rows in a level, and a spread that depends on the columns, "
            f"the bias of {checks.named(rows, biased.any(axis=0))} may rival the standard error "
            f"{at(rows.tau, biased.any(axis=1))}; see the option jackknife"
        )


def _density_caveats(
    rows: Rows, se: str | None, covariance: Covariance, heaped: np.ndarray
) -> Iterator[str]:
    missing = np.isnan(covariance.se).any(axis=1) & ~np.isnan(rows.coef[:, 0])
    if missing.any():
        yield (
            f"standard errors are NaN {at(rows.tau, missing)}: the response shows too little "
            "spread there to estimate its density, a column has too few rows, "
            "or the fits at neighbouring quantiles could not be proven"
        )
    if (heaped := heaped & ~missing).any():
        advice = (
            "cannot be trusted"
            if se
            else "come from a wide kernel, and can fail near the edge of the heap"
        )
        yield checks.heap_caveat(rows, heaped, advice)
