"""Tests of linear restrictions, of equal slopes and of nested models."""

# ruff: noqa: PT028 (these are statistical tests, not pytest's)

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd
lazy from scipy.special import fdtrc

from qrscale.backend.primitives import powers_of_two
from qrscale.inference.contrasts import respelt, slopes_of
from qrscale.inference.covariance import chi_square
from qrscale.inference.estimate import Estimate
from qrscale.inputs.messages import listing
from qrscale.inputs.options import require_choice
from qrscale.inputs.relations import parse_relations
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.values import to_float
from qrscale.results import checks, tables
from qrscale.results.fit import Fit
from qrscale.results.stored import Stored
from qrscale.results.summary import Summary, summarize
lazy from qrscale.inference.rank import rank_test

SCORES = ("tau", "sign", "wilcoxon", "normal")
# A joint test holds its size on all the clusters' degrees of freedom, unless the design leaves it
# under this share of them. Allowing for milder unevenness would halve its size.
UNEVEN = 0.5


@dataclass(frozen=True, eq=False, repr=False)
class FTest(Stored):
    """One F test, or one for each quantile or term, on (df1, df2) degrees of freedom."""

    hypothesis: str
    method: str
    statistic: Any  # a number, or (tests,)
    df1: int
    df2: Any  # a number, or (tests,) if they differ
    labels: dict[str, list[Any]]  # what tells the tests apart: "tau", "term" or nothing
    notes: tuple[str, ...]

    @property
    def pvalue(self) -> Any:
        return fdtrc(self.df1, self.df2, self.statistic)

    def to_frame(self) -> pd.DataFrame:
        statistic, pvalue = np.atleast_1d(self.statistic, self.pvalue)
        columns = {"statistic": statistic, "df1": self.df1, "df2": self.df2, "p.value": pvalue}
        return pd.DataFrame(self.labels | columns)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> tables.Table:
        labels = tables.tau_labels(self.labels.get("tau", ()))
        columns = {f"F({self.df1}, df)": self.statistic, "df": self.df2, "p-value": self.pvalue}
        if not np.ndim(self.df2):
            df2 = f"{self.df2:.1f}".removesuffix(".0")
            columns = {f"F({self.df1}, {df2})": self.statistic, "p-value": self.pvalue}
        values = tables.numbers(np.column_stack(list(columns.values())), tables.DIGITS)
        body = np.column_stack([labels or self.labels.get("term", [""]), values]).tolist()
        header = ["", *columns]
        heading = [f"Null hypothesis: {self.hypothesis}", self.method]
        return tables.Table(heading, header, body, [], [f"Note: {note}" for note in self.notes])


def test_restriction(fit: Fit, restriction: Any, **options: Any) -> FTest:
    """Wald test of Rb = r at each quantile, or across them if R has a column for all of `coef`."""
    matrix, values = read_restriction(restriction, fit)
    hypothesis = restriction if isinstance(restriction, str) else "Rb = r"
    by_quantile = matrix.reshape(len(matrix), -1, len(fit.names))
    if (lost := by_quantile.any(axis=(0, 1)) & ~fit.kept).any():
        names = listing([fit.names[j] for j in np.flatnonzero(lost)])
        raise ValueError(f"restriction involves columns that were dropped as collinear: {names}")
    contrasts = by_quantile[..., fit.kept].reshape(len(matrix), -1)
    summary = summary_for_test(fit, options)
    if by_quantile.shape[1] == 1:
        return wald_at_each_quantile(summary, hypothesis, contrasts, values)
    involved = contrasts.any(axis=0)  # the others may be NaN
    root = summary.covariance.joint_root().reshape(len(involved), -1)
    distance = contrasts @ summary.kept_coef.ravel() - values
    square = chi_square(distance, contrasts[:, involved] @ root[involved])
    parts = contrasts.reshape(len(matrix), summary.tau.size, -1)
    df = summary.support.joint_df(np.concatenate(parts))[parts.any(axis=(0, 2))].min()
    return wald(summary, hypothesis, square, len(matrix), df, stacked_df(summary, len(matrix)), {})


def test_equal_slopes(fit: Fit, *, joint: bool = True, **options: Any) -> FTest:
    """Wald test that the coefficients of all columns but constant ones do not vary with tau."""
    require_choice("joint", joint, (True, False))
    if not 2 <= len(np.unique(fit.tau)) == fit.tau.size:
        raise ValueError(
            "a test of equal slopes needs a fit at two or more quantiles, all distinct"
        )
    slopes, names = slopes_of(checks.rows_of(fit))
    if not names:
        raise ValueError("a test of equal slopes needs a column that is not constant")
    summary = summary_for_test(fit, options)

    def square(contrasts: np.ndarray) -> float:
        steps = np.diff(summary.kept_coef @ contrasts.T, axis=0).ravel()
        root = summary.covariance.of(contrasts).joint_root()
        return chi_square(steps, np.diff(root, axis=0).reshape(len(steps), -1))

    q = (fit.tau.size - 1) * (len(slopes) if joint else 1)
    df2 = stacked_df(summary, q)
    if joint:
        df, advice = summary.support.joint_df(slopes).min(), "; use joint=False or fewer quantiles"
        hypothesis = "all slopes are equal across quantiles"
        return wald(summary, hypothesis, square(slopes), q, df, df2, {}, advice)
    squares = np.array([square(slope) for slope in slopes[:, None]])
    dfs = np.array([summary.support.joint_df(slope).min() for slope in slopes[:, None]])
    hypothesis = "the slope is equal across quantiles"
    return wald(summary, hypothesis, squares, q, dfs, df2, {"term": names})


def test_nested(
    fit: Fit, smaller: Fit, *, method: str = "wald", score: str | None = None, **options: Any
) -> FTest:
    """Test that the columns which `smaller` lacks have zero coefficients."""
    require_choice("method", method, ("wald", "rank"))
    require_same_data(fit, smaller)
    estimate, dropped, contrasts = respelt(fit.estimate, smaller.estimate.sample)
    if not dropped.any():
        raise ValueError("smaller has every column of the larger fit, so there is nothing to test")
    names = [fit.names[j] for j in np.flatnonzero(fit.kept)[dropped]]
    hypothesis = f"no effect of {listing(names, str)}"
    if method == "rank":
        score = "tau" if score is None else score
        return by_rank_scores(fit, estimate, hypothesis, dropped, score, options)
    checks.refuse_unused("without method='rank'", score=score)
    summary = summary_for_test(fit, options)
    return wald_at_each_quantile(summary, hypothesis, contrasts, np.zeros(len(contrasts)))


def by_rank_scores(
    fit: Fit,
    estimate: Estimate,
    hypothesis: str,
    dropped: np.ndarray,
    score: str,
    options: dict[str, Any],
) -> FTest:
    checks.require_free(fit, "a rank test")
    checks.require_plain(fit, "a rank test")
    iid = options.pop("iid", True)
    checks.refuse_unused("with method='rank'", **options)
    require_choice("score", score, SCORES)
    require_choice("iid", iid, (True, False))
    rows = checks.rows_of(fit, dense=True)
    statistic, df1, df2 = rank_test(estimate, dropped, score, iid)
    notes = [*checks.design_caveats(rows, None), *(checks.iid_caveats(rows) if iid else ())]
    shape, labels = (fit.tau.shape, {"tau": rows.tau.tolist()}) if score == "tau" else ((), {})
    method = f"Rank test, {score} scores" + ("" if iid else ", not iid")
    statistic = np.reshape(statistic, shape)[()]
    return FTest(hypothesis, method, statistic, df1, df2, labels, checks.announce(notes))


def summary_for_test(fit: Fit, options: dict[str, Any]) -> Summary:
    checks.refuse_unused("in a test, which gives a p-value", level=options.get("level"))
    if options.get("se") == "rank":
        raise ValueError("a Wald test needs a covariance, which se='rank' does not give")
    return summarize(fit, **options)


def stacked_df(summary: Summary, q: int) -> float:
    """quantreg's denominator for a test across quantiles: n·k - q."""
    stacked = (summary.residual_df + summary.fit.rank) * summary.tau.size - q
    return min(stacked, summary.support.most_df.min())


def wald_at_each_quantile(
    summary: Summary, hypothesis: str, contrasts: np.ndarray, values: np.ndarray
) -> FTest:
    distances = summary.kept_coef @ contrasts.T - values
    squares = list(
        map(chi_square, distances, summary.covariance.of(contrasts).roots(), strict=True)
    )
    labels = {"tau": summary.tau.reshape(-1).tolist()}
    df = summary.support.joint_df(contrasts).reshape(summary.tau.shape)
    shaped = np.reshape(squares, df.shape)
    df2 = np.minimum(summary.residual_df, summary.support.most_df).reshape(df.shape)
    return wald(summary, hypothesis, shaped, len(contrasts), df, df2, labels)


def wald(
    summary: Summary,
    hypothesis: str,
    square: Any,
    q: int,
    df: Any,
    most_df2: Any,
    labels: dict[str, list[Any]],
    advice: str = "",
) -> FTest:
    """Hotelling's T², for a covariance that the design gives `df` degrees of freedom."""
    replicates, notes = summary.covariance.replicates or np.inf, summary.notes
    if replicates <= q:
        raise ValueError(
            f"a test of {q} restrictions needs more than {q} clusters or draws, "
            f"and there are {replicates}{advice}"
        )
    if q > 1:
        df = np.where(df > UNEVEN * (replicates - 1), np.inf, df)
    df = np.minimum(df, replicates - 1)
    if np.all(df <= q - 1):
        raise ValueError(
            "the test has no degrees of freedom: what it restricts rests on too few clusters or "
            f"rows, as a cluster's own dummy does{advice}"
        )
    df = np.where(df > q - 1, df, np.nan)
    statistic, df2 = square / q * (1 - (q - 1) / df), np.minimum(most_df2, df - q + 1)
    if np.isnan(statistic).any():
        reason = "its covariance is missing or singular, or rests on too few rows or clusters"
        notes += checks.announce([f"a test is NaN because {reason}"])
    if len(distinct := np.unique(df2)) == 1:
        df2 = int(distinct[0]) if distinct[0].is_integer() else distinct[0]
    return FTest(hypothesis, f"Wald test, {summary.method}", statistic, q, df2, labels, notes)


def require_same_data(fit: Fit, smaller: Fit) -> None:
    if not isinstance(smaller, Fit):
        raise TypeError(f"smaller must be a Fit; got {type(smaller).__name__}")
    large, small = fit.estimate.sample, smaller.estimate.sample
    same = {
        "quantiles": np.array_equal(fit.tau.reshape(-1), smaller.tau.reshape(-1)),
        "rows and response": np.array_equal(large.y, small.y),
        "absorbed effects": _effects_of(large) == _effects_of(small),
        "weights": np.array_equal(large.weights, small.weights)  # type: ignore[arg-type]
        and large.weight_type == small.weight_type,
    }
    if different := [what for what, equal in same.items() if not equal]:
        raise ValueError(f"smaller must be fitted with the same {different[0]} as the larger fit")


def _effects_of(sample: Sample | Stream) -> set[tuple[bytes, bytes]]:
    return {(factor.codes.tobytes(), factor.slopes.tobytes()) for factor in sample.factors}


def read_restriction(restriction: Any, fit: Fit) -> tuple[np.ndarray, np.ndarray]:
    """R and r from equations, from the pair (R, r), or from R alone with r = 0."""
    if isinstance(restriction, list) and all(isinstance(part, str) for part in restriction):
        restriction = ", ".join(restriction)
    if isinstance(restriction, str):
        expected = "linear equations such as 'a = b, c = 0'"
        rows, sides, signs, _ = parse_relations(restriction, fit.names, "restriction", expected)
        if not set(signs) <= {"=", ""}:
            raise ValueError(f"restriction must be {expected}; got {restriction!r}")
        restriction = rows, sides
    matrix, values = restriction if is_pair(restriction) else (restriction, 0)
    matrix, values = np.atleast_2d(to_float(matrix, "restriction")), to_float(values, "restriction")
    widths = sorted({len(fit.names), fit.coef.size})
    if matrix.ndim != 2 or matrix.shape[1] not in widths or not len(matrix):
        expected = " or ".join(map(str, widths))
        raise ValueError(f"restriction must have {expected} columns; got shape {matrix.shape}")
    if values.shape not in ((), (len(matrix),)):
        raise ValueError(f"restriction needs {len(matrix)} values; got shape {values.shape}")
    if not (np.isfinite(matrix).all() and np.isfinite(values).all()):
        raise ValueError("restriction must hold finite numbers")
    if np.isnan(chi_square(np.zeros(len(matrix)), matrix / powers_of_two(matrix))):
        raise ValueError("restriction has equations that are empty or follow from the others")
    return matrix, values


def is_pair(restriction: Any) -> bool:
    return isinstance(restriction, tuple) and len(restriction) == 2 and np.ndim(restriction[0]) > 0
