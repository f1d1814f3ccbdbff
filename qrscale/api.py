"""The public fitting functions."""

import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qrscale.backend.hosts import together
from qrscale.fitting import Asked, constrained, fit_groups, fit_sample
from qrscale.inputs import array_stream, arrays
from qrscale.inputs.frames import as_table
from qrscale.inputs.limits import named_limits
from qrscale.inputs.options import require_choice
from qrscale.inputs.penalties import check_choices, read_penalties, read_penalty
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.source import Source, source_of
from qrscale.inputs.values import require_finite
from qrscale.inputs.windows import read_windows
from qrscale.models import (
    Solution,
    solve_quantiles,
    solve_stack,
    solve_windows,
)
from qrscale.results.batch import Groups, LassoPath, Stack
from qrscale.results.fit import Fit
from qrscale.results.result import Result
lazy from qrscale.inputs import files, parquet
lazy from qrscale.inputs.factors import Factor, read_absorb
lazy from qrscale.inputs.formula.instruments import read_instrumented, split_at_bracket
lazy from qrscale.inputs.formula.model import ReadsOtherRows
lazy from qrscale.inputs.formula.read import read_formula
lazy from qrscale.inputs.formula.stream import is_best_streamed, stream_formula
lazy from qrscale.models.paths import default_path
lazy from qrscale.results.checks import refuse_unused
lazy from qrscale.results.counterfactuals import decomposition, read_levels
lazy from qrscale.results.estimates import Estimates
lazy from qrscale.results.instrumented import InstrumentedFit, fit_instrumented
lazy from qrscale.results.rolling import Rolling


def fit(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    absorb: Any = None,
    weight_type: str = "sampling",
    penalty: Any = None,
    penalty_type: str = "lasso",
    folds: Any = None,
    constraints: Any = None,
    joint: str | None = None,
    censored: Any = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
    stream: bool | None = None,
    distributed: bool = False,
) -> Fit:
    """Fit linear quantile regressions of y on the columns of X.

    Args:
        X: (n, p) design, as an array, a frame or a SciPy sparse matrix. No intercept is added.
        y: (n,) response.
        tau: a quantile strictly between 0 and 1, or a list of them.
        weights: (n,) row weights, none negative.
        absorb: a factor's n labels, or a list, dict or frame of them. Each level gets an effect.
        weight_type: "sampling" or "frequency". It changes only the inference.
        penalty: adds the sum of penalty[j] * abs(coef[j]) to the summed check loss.
            A number applies to every column but the constant ones.
            "auto", "cv" or "bic" chooses one.
        penalty_type: "lasso", or "scad", which does not shrink large coefficients.
        folds: for "cv": their number, "forward" in the rows' order, or labels that stay together.
        constraints: text such as "a >= 0, a + b = 1", or SciPy's Bounds or LinearConstraint.
        joint: "noncrossing" keeps the quantiles in order; "composite" shares their slopes.
        censored: (lower, upper) at which the response was cut off: each None, a number or a column.
        method: "auto", "ipm", "smoothing", "simplex" or "irls".
        backend: "auto", "numpy" or "jax".
        preprocess: False runs the method on every row.
        tol: None is exact; a number stops once the relative gap is proven below it.
        progress: show a bar on long work; by default only in a terminal or a notebook.
        stream: read the rows anew in each pass, and never hold them all. By default, that is done
            for a sharded JAX array, and for a memory-mapped array or Parquet of over 512 MB.
        distributed: fit the rows of all processes together, each passing its own.
    """
    distributed = distributed or array_stream.spans_processes(X)
    with together(distributed):
        options = arrays.read_options(
            (X, y, weights), method, backend, preprocess, tol, progress, joint
        )
        levels = arrays.read_tau(tau)
        check_choices(penalty, penalty_type, folds)
        asked = Asked(penalty, penalty_type, folds, constraints, censored)
        _check_censored(censored, penalty=penalty, constraints=constraints, joint=joint, tol=tol)
        if _streams(
            stream,
            distributed,
            lambda: array_stream.is_best_streamed(X),
            penalty=penalty,
            absorb=absorb,
            joint=joint,
            censored=censored,
        ):
            sample: Sample | Stream = array_stream.stream_arrays(
                X, y, weights, weight_type, distributed, progress
            )
        else:
            sample = arrays.read_sample(X, y, weights, weight_type, sparse=True)
            if absorb is not None:
                given = read_absorb(absorb, sample.n_rows, X=X, y=y, weights=weights)
                sample = replace(sample, factors=tuple(map(Factor.of, given)))
        source = source_of(sample, X, y, weights).watching(sample)
        result = fit_sample(sample, source, levels, asked, options)
    return _announced(result)


def rq(
    formula: str,
    data: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    by: Any = None,
    weight_type: str = "sampling",
    penalty: Any = None,
    penalty_type: str = "lasso",
    folds: Any = None,
    constraints: Any = None,
    joint: str | None = None,
    censored: Any = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
    stream: bool | None = None,
    distributed: bool = False,
) -> Fit | Groups:
    """Fit a formula such as "log(wage) ~ age + C(region)", dropping rows with missing values.

    Args:
        formula: "response ~ terms", with an intercept unless it says "- 1". It runs as Python code.
            After a bar, as in "y ~ x | firm + year", come factors whose effects are absorbed.
        data: a pandas, polars or Arrow frame, a dict of columns, or the path of a CSV file, a
            Parquet file or a folder of Parquet files. Processes share out Parquet's rows.
        weights: a column name, or one weight for each row.
        by: a column name, a list of them, or one label for each row. Gives a fit for each group.

    The other arguments are those of `fit`.
    """
    _check_formula(formula)
    with together(distributed):
        options = arrays.read_options((weights,), method, backend, preprocess, tol, progress, joint)
        levels = arrays.read_tau(tau)
        check_choices(penalty, penalty_type, folds)
        asked = Asked(penalty, penalty_type, folds, constraints, censored)
        _check_censored(
            censored, penalty=penalty, constraints=constraints, joint=joint, tol=tol, by=by
        )
        data = _table_or_path(data)
        named = isinstance(weights, str | None)  # a stream takes its weights from a column
        streamed = _streams(
            stream,
            distributed,
            lambda: named and _is_large_parquet(data),
            penalty=penalty,
            by=by,
            joint=joint,
            censored=censored,
        )
        found: tuple[Sample | Stream, Source] | None = None
        if streamed:
            rows = _loaded(data, formula, [weights], True, distributed)
            try:
                found = stream_formula(formula, rows, weights, weight_type, distributed, progress)
            except ReadsOtherRows:
                if stream or distributed:  # else streaming was only our choice
                    raise
        result: Fit | Groups
        columns = [weights, *asked.columns, *(by if isinstance(by, list) else [by])]
        if by is None:
            table = None if found else _loaded(data, formula, columns)
            found = found or read_formula(
                formula, table, weights, weight_type, reserved=asked.columns
            )
            result = fit_sample(*found, levels, asked, options)
        else:
            table = _loaded(data, formula, columns)
            result = fit_groups(formula, table, weights, weight_type, by, levels, asked, options)
    return _announced(result)


def iv(
    formula: str,
    data: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    weight_type: str = "sampling",
    method: str = "auto",
    backend: str = "auto",
) -> InstrumentedFit:
    """Fit a formula such as "y ~ x + [d ~ z]", in which z is an instrument for d.

    It may have one or two endogenous columns. The other arguments are those of `rq`.
    """
    _check_formula(formula)
    options, levels = arrays.read_options((weights,), method, backend), arrays.read_tau(tau)
    model, reduced = split_at_bracket(formula)
    table = _loaded(_table_or_path(data), f"{model} + {reduced.partition('~')[2]}", [weights])
    given = read_instrumented(formula, table, weights, weight_type)
    return _announced(fit_instrumented(given, levels, options))


def decompose(
    formula: str,
    data: Any,
    by: Any,
    tau: Any = None,
    weights: Any = None,
    *,
    reference: Any = None,
    grid: Any = None,
    draws: int = 200,
    cluster: Any = None,
    seed: Any = None,
    level: float = 0.95,
    weight_type: str = "sampling",
    backend: str = "auto",
    progress: bool | None = None,
) -> Estimates:
    """Split the gap between two groups' quantiles into composition and structure.

    Args:
        by: what tells the groups apart. The gap is the later in sorted order, less the earlier.
        tau: the unconditional quantiles to report; by default the deciles.
        reference: the group whose coefficients value the composition; by default the earlier.
        grid: the quantiles that each group is fitted at; by default 0.01, 0.02, ..., 0.99.
        draws: of one bootstrap for both groups; 0 gives no errors.
        cluster: a column name or labels. A cluster has one weight in both groups.

    The other arguments are those of `rq`.
    """
    _check_formula(formula)
    grid = arrays.read_tau(np.arange(1, 100) / 100 if grid is None else grid)
    levels = read_levels(tau, grid, level)
    table = _loaded(_table_or_path(data), formula, [weights, by, cluster])
    options = arrays.read_options((), "auto", backend, True, None, progress)
    asked = Asked(None, "lasso", None, None)
    groups = _announced(fit_groups(formula, table, weights, weight_type, by, grid, asked, options))
    return decomposition(groups, levels, reference, draws, cluster, seed, level)


def fit_batch(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    weight_type: str = "sampling",
    penalty: Any = None,
    constraints: Any = None,
    joint: str | None = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> Stack:
    """Fit B regressions of one size at once.

    Args:
        X: (B, n, p) designs, or one (n, p) design that all share.
        y: (B, n) responses.
        weights: (B, n), or (n,) for all.

    The other arguments are those of `fit`.
    """
    options = arrays.read_options(
        (X, y, weights), method, backend, preprocess, tol, progress, joint
    )
    levels = arrays.read_tau(tau)
    stack = arrays.read_stack(X, y, weights, weight_type)
    source = source_of(stack, X).watching(stack)
    penalty, options = read_penalty(penalty, stack), constrained(options, constraints, stack)
    with arrays.naming_non_finite(stack):
        solution = solve_stack(
            stack.X, stack.y, stack.weights, levels.reshape(-1), options, penalty
        )
    keys = range(len(stack.y))
    return _announced(Stack(solution, levels[()], stack, source, options, penalty, keys))


def rolling(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    window: int | None = 364,
    step: int = 1,
    *,
    min_rows: int | None = None,
    weights: Any = None,
    weight_type: str = "sampling",
    penalty: Any = None,
    constraints: Any = None,
    joint: str | None = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> Rolling:
    """Fit moving or expanding windows of rows in time order, and forecast the rows after each.

    Args:
        window: the rows in each window. None keeps all earlier rows.
        step: the rows from the end of one window to the end of the next.
        min_rows: those of the first window. By default `window`, or else ten for each column.

    The other arguments are those of `fit`.
    """
    options = arrays.read_options(
        (X, y, weights), method, backend, preprocess, tol, progress, joint
    )
    levels = arrays.read_tau(tau)
    sample = arrays.read_sample(X, y, weights, weight_type)
    ends = read_windows(sample.X.shape, window, step, min_rows)
    require_finite(sample.X, "X", columns=sample.names)  # also the rows that are only forecast
    source = source_of(sample, X, y, weights).watching(sample)
    penalty, options = read_penalty(penalty, sample), constrained(options, constraints, sample)
    solution = solve_windows(
        sample.X, sample.y, sample.weights, *ends, levels.reshape(-1), options, penalty
    )
    keys = range(len(solution.coef))
    return _announced(Rolling(solution, levels[()], sample, source, options, penalty, keys, *ends))


def lasso_path(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    penalties: Any = None,
    weights: Any = None,
    *,
    constraints: Any = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> LassoPath:
    """Fit the lasso at m penalties, solved as one batch.

    Args:
        penalties: m numbers, which spare constant columns, or (m, p) penalties by column.
            By default, multiples of each column's spread, at which ever more columns enter.

    The other arguments are those of `fit`.
    """
    options = arrays.read_options((X, y, weights), method, backend, preprocess, tol, progress)
    levels = arrays.read_tau(tau)
    sample = arrays.read_sample(X, y, weights, sparse=True)
    source = source_of(sample, X, y, weights).watching(sample)
    options = constrained(options, constraints, sample)
    if penalties is None:
        arrays.require_finite_design(sample)
        given, path = default_path(sample, levels.reshape(-1), options)
    else:
        given, path = read_penalties(penalties, sample.X)
    m, k = len(path), levels.size
    with arrays.naming_non_finite(sample):
        flat = solve_quantiles(
            sample.X, sample.y, sample.weights, np.tile(levels, m), options, path.repeat(k, axis=0)
        )
    solution = Solution(*(part.reshape(m, k, *part.shape[1:]) for part in flat))
    return _announced(
        LassoPath(solution, levels[()], sample, source, options, path, range(m), given)
    )


def _check_formula(formula: Any) -> None:
    if not isinstance(formula, str):
        raise TypeError(f"formula must be a string such as 'y ~ x'; got {type(formula).__name__}")


def _check_censored(censored: Any, **others: Any) -> None:
    if named_limits(censored):
        refuse_unused("with censored", **others)


def _table_or_path(data: Any) -> Any:
    return Path(data) if isinstance(data, str | os.PathLike) else as_table(data, "data")


def _streams(stream: Any, distributed: Any, is_best: Callable[[], bool], **in_memory: Any) -> bool:
    """Whether to stream the rows, given the options that need them `in_memory`."""
    require_choice("stream", stream, (None, True, False))
    require_choice("distributed", distributed, (True, False))
    if distributed and stream is False:
        raise ValueError("distributed=True streams the rows, so it cannot have stream=False")
    given = [name for name, value in in_memory.items() if value is not None]
    if given and (stream or distributed):
        raise ValueError(f"{given[0]} needs all rows in memory, so they cannot be streamed")
    return bool(stream or distributed or (stream is None and not given and is_best()))


def _is_large_parquet(data: Any) -> bool:
    if not isinstance(data, Path):
        return False
    return parquet.is_parquet(data) and is_best_streamed(data)


def _loaded(
    data: Any, formula: str, named: list[Any], streamed: bool = False, distributed: bool = False
) -> Any:
    """A frame in place of a path, except that of Parquet which is to be streamed.

    What is text among the `named` arguments names more columns to read.
    """
    if not isinstance(data, Path):
        return data
    if streamed and parquet.is_parquet(data):
        return data
    if distributed:
        raise ValueError("distributed=True takes Parquet, or each process's own frame")
    return files.read_table(data, formula, [name for name in named if isinstance(name, str)])


def _announced[R: Result](result: R) -> R:
    for caveat in result.caveats():
        warnings.warn(caveat, stacklevel=3)
    return result
