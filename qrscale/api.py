"""The public fitting functions."""

import warnings
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from qrscale.engine import Solution, solve_groups, solve_quantiles, solve_stack
from qrscale.problem import inputs
from qrscale.problem.options import Options
from qrscale.problem.sample import Sample
from qrscale.results.batch import Groups, LassoPath, Stack
from qrscale.results.fit import Fit, Result

R = TypeVar("R", bound=Result)


def fit(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    weight_type: str = "sampling",
    penalty: Any = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit:
    """Fit linear quantile regressions of y on the columns of X.

    Args:
        X: (n, p) design, as an array or a frame. No intercept is added.
        y: (n,) response.
        tau: a quantile strictly between 0 and 1, or a list of them.
        weights: (n,) row weights, none negative.
        weight_type: "sampling" or "frequency". It changes only the inference.
        penalty: adds the sum of penalty[j] * abs(coef[j]) to the summed check loss.
            A number applies to every column but the constant ones.
        method: "auto", "ipm", "smoothing", "simplex" or "irls".
        backend: "auto", "numpy" or "jax".
        preprocess: False runs the method on every row.
        tol: None is exact; a number stops once the relative gap is proven below it.
        progress: show a bar on long work; by default only in a terminal or a notebook.
    """
    options = inputs.read_options((X, y, weights), method, backend, preprocess, tol, progress)
    levels = inputs.read_tau(tau)
    sample = inputs.read_sample(X, y, weights, weight_type)
    source = inputs.source_of(sample, X, y, weights)
    return _announced(_fit_sample(sample, source, levels, penalty, options))


def rq(
    formula: str,
    data: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    by: Any = None,
    weight_type: str = "sampling",
    penalty: Any = None,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> Fit | Groups:
    """Fit a formula such as "log(wage) ~ age + C(region)", dropping rows with missing values.

    Args:
        formula: "response ~ terms", with an intercept unless it says "- 1". It runs as Python code.
        data: a pandas, polars or Arrow frame, or a dict of columns.
        weights: a column name, or one weight for each row.
        by: a column name, a list of them, or one label for each row. Gives a fit for each group.

    The other arguments are those of `fit`.
    """
    from qrscale.problem.formula import number_groups, read_formula, read_keys

    options = inputs.read_options((weights,), method, backend, preprocess, tol, progress)
    levels = inputs.read_tau(tau)
    table = inputs.as_table(data, "data")
    if by is None:
        sample, source = read_formula(formula, table, weights, weight_type)
        return _announced(_fit_sample(sample, source, levels, penalty, options))

    row_keys = read_keys(by, table)
    sample, source = read_formula(formula, table, weights, weight_type, row_keys)
    penalty = inputs.read_penalty(penalty, sample.X)
    codes, keys = number_groups(row_keys)
    fitted_codes = source.fitted_rows(codes)
    sizes = np.bincount(fitted_codes, minlength=len(keys))
    dropped = np.bincount(codes[codes >= 0], minlength=len(keys)) - sizes
    bounds = np.append(0, sizes.cumsum())
    order = np.argsort(fitted_codes, kind="stable")
    X, y = sample.X.take(order, axis=0), sample.y[order]
    weights = None if sample.weights is None else sample.weights[order]
    sample = replace(sample, X=X, y=y, weights=weights)
    source = replace(source, rows=order if source.rows is None else source.rows[order])
    solution = solve_groups(X, y, weights, bounds, levels.reshape(-1), options, penalty)
    return _announced(
        Groups(solution, levels[()], sample, source, options, penalty, keys, bounds, dropped)
    )


def fit_batch(
    X: Any,
    y: Any,
    tau: Any = 0.5,
    weights: Any = None,
    *,
    weight_type: str = "sampling",
    penalty: Any = None,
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
    options = inputs.read_options((X, y, weights), method, backend, preprocess, tol, progress)
    levels = inputs.read_tau(tau)
    stack = inputs.read_stack(X, y, weights, weight_type)
    source = inputs.source_of(stack, X)
    penalty = inputs.read_penalty(penalty, stack.X)
    with inputs.naming_non_finite(stack):
        solution = solve_stack(
            stack.X, stack.y, stack.weights, levels.reshape(-1), options, penalty
        )
    keys = range(len(stack.y))
    return _announced(Stack(solution, levels[()], stack, source, options, penalty, keys))


def lasso_path(
    X: Any,
    y: Any,
    tau: Any,
    penalties: Any,
    weights: Any = None,
    *,
    method: str = "auto",
    backend: str = "auto",
    preprocess: bool = True,
    tol: float | None = None,
    progress: bool | None = None,
) -> LassoPath:
    """Fit the lasso at m penalties, solved as one batch.

    Args:
        penalties: m numbers, which spare constant columns, or (m, p) penalties by column.

    The other arguments are those of `fit`.
    """
    options = inputs.read_options((X, y, weights), method, backend, preprocess, tol, progress)
    levels = inputs.read_tau(tau)
    sample = inputs.read_sample(X, y, weights)
    source = inputs.source_of(sample, X, y, weights)
    given, path = inputs.read_penalties(penalties, sample.X)
    m, k = len(path), levels.size
    with inputs.naming_non_finite(sample):
        flat = solve_quantiles(
            sample.X, sample.y, sample.weights, np.tile(levels, m), options, path.repeat(k, axis=0)
        )
    solution = Solution(*(part.reshape(m, k, *part.shape[1:]) for part in flat))
    return _announced(
        LassoPath(solution, levels[()], sample, source, options, path, range(m), given)
    )


def _fit_sample(
    sample: Sample, source: inputs.Source, tau: np.ndarray, penalty: Any, options: Options
) -> Fit:
    penalty = inputs.read_penalty(penalty, sample.X)
    with inputs.naming_non_finite(sample):
        solution = solve_quantiles(
            sample.X, sample.y, sample.weights, tau.reshape(-1), options, penalty
        )
    return Fit(solution, tau[()], sample, source, options, penalty)


def _announced(result: R) -> R:
    for caveat in result.caveats():
        warnings.warn(caveat, stacklevel=3)
    return result
