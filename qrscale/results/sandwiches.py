"""A fit's sandwich covariances, each computed once, and what its caller must be told of them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from typing import NamedTuple

import numpy as np

from qrscale.inference.clusters import Clusters
from qrscale.inference.covariance import Covariance
from qrscale.inference.rows import Rows
from qrscale.inference.sandwich import sandwich
from qrscale.inference.support import Support, support_of
from qrscale.inference.two_way import two_way
from qrscale.results import checks
from qrscale.results.checks import at
from qrscale.results.fit import Fit
lazy from qrscale.inference.absorbed import absorbed_sandwich
lazy from qrscale.inference.jackknife import Halves

RIVAL_BIAS = 0.5  # standard errors: with so much, a 95% interval covers 92%


class Errors(NamedTuple):
    covariance: Covariance
    support: Support
    notes: tuple[str, ...]
    shift: np.ndarray | None = None  # (k, rank) of the coefficients, by the jackknife


def errors_of(
    fit: Fit,
    rows: Rows,
    se: str | None,
    rule: str,
    ways: list[Clusters],
    periods: np.ndarray | None,
) -> Errors:
    """For clusters in up to two `ways`, and with `periods` for the jackknife."""
    digests = [
        a if a is None else blake2b(a.tobytes()).digest()
        for a in (periods, *(way.codes for way in ways))
    ]
    if (key := (se, rule, *digests)) not in fit._sandwiches:
        halves = None if periods is None else Halves(fit.panel, periods)
        each: Sequence[Clusters | None] = ways or (None,)
        found = [_one_way(fit, rows, se, rule, way, halves) for way in each]
        if len(ways) == 2:
            cells = _one_way(fit, rows, se, rule, ways[0].crossed(ways[1]), halves)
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
) -> Errors:
    support = support_of(rows, clusters, se)
    notes = [
        *(checks.design_caveats(rows, clusters) if se else ()),
        *checks.support_caveats(rows, support),
        *(checks.iid_caveats(rows) if se == "iid" else ()),
    ]
    if not fit.sample.factors:
        covariance, heaped = sandwich(rows, se, rule, clusters)
        return Errors(
            covariance, support, (*notes, *_density_caveats(rows, se, covariance, heaped))
        )
    covariance, heaped, df, bias = absorbed_sandwich(fit.panel, se, rule, clusters, halves)
    notes += _density_caveats(rows, se, covariance, heaped)
    if halves is None and (biased := abs(bias) > RIVAL_BIAS * covariance.se).any():
        notes.append(
            f"with {rows.n / fit.panel.columns.width:,.0f} rows for each effect, and a spread that "
            f"depends on the columns, the bias of {checks.named(rows, biased.any(axis=0))} may "
            f"rival the standard error {at(rows.tau, biased.any(axis=1))}; "
            "the option jackknife corrects for it"
        )
    support = replace(support, most_df=np.minimum(support.most_df, df))
    return Errors(covariance, support, tuple(notes), None if halves is None else halves.shift)


def _density_caveats(
    rows: Rows, se: str | None, covariance: Covariance, heaped: np.ndarray
) -> Iterator[str]:
    missing = np.isnan(covariance.se).any(axis=1)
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
