"""What a request for inference must satisfy, and what its caller must be told."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral, Real
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inference.clusters import Clusters
from qrscale.inference.rows import Rows
from qrscale.inference.support import THIN_TAIL, Support
from qrscale.inputs.frames import column_names, is_frame, select
from qrscale.inputs.messages import listing
lazy from qrscale.results.fit import Fit
lazy from qrscale.results.result import Result

FEW_CLUSTERS = 10


def require_level(level: Any) -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        raise ValueError(f"level must be a number between 0 and 1, such as 0.95; got {level!r}")


def refuse_unused(where: str, **options: Any) -> None:
    """Raise for the options that were given, as they would have no effect."""
    if given := [name for name, value in options.items() if value is not None]:
        raise ValueError(f"{' and '.join(given)} cannot be used {where}")


def require_free(fit: Result, what: str) -> None:
    if not fit.options.is_free:
        raise ValueError(
            f"{what} does not hold under constraints or for a joint fit; "
            "use se='boot', with the scheme 'weighted' or 'xy'"
        )


def require_plain(fit: Result, what: str) -> None:
    if not fit.is_plain:
        raise ValueError(f"{what} does not hold for {fit.title.lower()}")


def require_series(fit: Fit, name: str, value: Any, least: int, cluster: Any) -> None:
    """For an option that takes the rows as one series in time."""
    most = fit.n_rows // 2
    if isinstance(value, bool) or not (isinstance(value, Integral) and least <= int(value) <= most):
        raise ValueError(
            f"{name} must be a whole number from {least} to {most}, half the rows; got {value!r}"
        )
    refuse_unused(f"with {name}", cluster=cluster)
    if fit.sample.factors:
        raise ValueError(f"{name} is for one series; with absorbed effects, use cluster")
    if fit.sample.weights is not None and fit.sample.weight_type == "frequency":
        raise ValueError(f"{name} takes each row as one period, so not with frequency weights")


def rows_of(fit: Fit, dense: bool = False) -> Rows:
    """The fit's rows, within the levels of any factors, if there are enough for inference."""
    if fit.sample.factors and not dense:
        fit.require_unchanged()
        rows, rank = fit.panel.rows, fit.panel.rank
    else:
        rows, rank = Rows(fit.estimate.dense() if dense else fit.estimate), fit.rank
    if rows.length <= rank:
        raise ValueError(
            f"inference needs more rows than coefficients; got {rows.length} rows for {rank}"
        )
    if (empty := rows.tail_rows < 1).any():
        raise ValueError(
            f"too few rows in the tail for inference {at(rows.tau, empty)}: "
            f"of {rows.n:,.0f} rows, less than one is expected beyond it"
        )
    return rows


def residual_df(fit: Fit, rows: Rows) -> float:
    return rows.n - (fit.panel.rank if fit.sample.factors else rows.p)


def ways_of(fit: Result, cluster: Any) -> list[Any]:
    """What `cluster` gives for each of up to two ways: a column's name, or labels."""
    if is_frame(cluster):
        cluster = [
            column for _, column in select(cluster, column_names(cluster), "cluster").items()
        ]
    listed = isinstance(cluster, list | tuple) and len(cluster) != fit.source.n_rows
    if not (listed and all(isinstance(way, str) or np.ndim(way) for way in cluster[:1])):
        return [] if cluster is None else [cluster]
    if len(cluster) not in (1, 2):
        raise ValueError(
            f"cluster takes one or two columns, or {fit.source.n_rows} labels; got {len(cluster)}"
        )
    return list(cluster)


def ranks_of(fit: Fit, rows: Rows, value: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The codes of the labels of the rows that have weight, and those labels in order."""
    labels = fit.row_labels(value, name)[rows.used]
    try:
        return pd.factorize(labels, sort=True)
    except TypeError:  # labels of kinds that have no order among them
        return pd.factorize(labels.astype(str), sort=True)


def clusters_of(fit: Fit, rows: Rows, cluster: Any) -> Clusters:
    """The clusters that have weight, in the order of their labels and not of the rows."""
    codes = np.zeros(len(fit.sample.y), np.intp)
    codes[rows.used], distinct = ranks_of(fit, rows, cluster, "cluster")
    if len(distinct) < 2:
        raise ValueError("cluster must give at least two clusters; all rows are in one cluster")
    return Clusters(rows, distinct, codes)


def design_caveats(rows: Rows, clusters: Clusters | None) -> Iterator[str]:
    """What weakens the named methods. The default and the bootstrap allow for it."""
    if (thin := rows.tail_rows < THIN_TAIL).any():
        yield f"under {THIN_TAIL} rows lie in the tail {at(rows.tau, thin)}; intervals are rough"
    if clusters is not None and len(clusters) < FEW_CLUSTERS:
        yield f"there are only {len(clusters)} clusters; intervals are rough"


def support_caveats(rows: Rows, support: Support) -> Iterator[str]:
    """Why some coefficients have no interval."""
    if support.is_even:
        return
    columns = np.eye(rows.p)
    lone = support.on_one_cluster(columns)
    if lone.any():
        yield (
            "standard errors are NaN for what a single cluster decides, such as a column that is "
            f"zero outside one cluster: {named(rows, lone)}"
        )
    if (thin := support.on_thin_tail(columns) & ~lone).any():
        yield (
            f"standard errors of {named(rows, thin.any(axis=0))} are NaN "
            f"{at(rows.tau, thin.any(axis=1))}: they rest on so few rows that less than one is "
            "expected in the tail"
        )


def iid_caveats(rows: Rows) -> Iterator[str]:
    if rows.sampled and not is_constant(rows.whole.scale):
        yield "iid inference holds only if the weights are inverse scales, not for survey weights"


def heap_caveat(rows: Rows, heaped: np.ndarray, consequence: str) -> str:
    return (
        f"the response is heaped {at(rows.tau, heaped)}: many rows lie exactly on the fit, "
        f"so standard errors there {consequence}"
    )


def is_constant(values: np.ndarray) -> bool:
    return bool((values == values[:1]).all())


def named(rows: Rows, where: np.ndarray) -> str:
    return listing([rows.estimate.sample.names[j] for j in np.flatnonzero(where)])


def at(tau: np.ndarray, where: np.ndarray) -> str:
    return f"at tau = {listing(tau[where].tolist(), '{:.10g}'.format)}"


def announce(caveats: Iterable[str]) -> tuple[str, ...]:
    """Warn of each caveat, in the name of the first caller outside this package."""
    caveats, frame, level = tuple(caveats), sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("qrscale."):
        frame, level = frame.f_back, level + 1
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=level)
    return caveats
