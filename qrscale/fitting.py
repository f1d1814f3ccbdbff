"""From a checked sample and what its call asks for, to a fit or the fits of its groups."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
lazy import pandas as pd

from qrscale.backend import Backend
from qrscale.design.whitening import whiten
from qrscale.inputs import arrays
from qrscale.inputs.constraints import Row, read_constraints
from qrscale.inputs.limits import named_limits, read_limits
from qrscale.inputs.options import Options
from qrscale.inputs.penalties import Penalty, read_request
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.source import Source
from qrscale.inputs.sparsity import as_dense, is_sparse, on_host
from qrscale.models import solve_each, solve_groups, solve_sample, without_effects
from qrscale.models.dummies import SMALL_DESIGN
from qrscale.results.batch import Groups
from qrscale.results.fit import Fit
lazy from qrscale.inputs.formula.read import read_formula
lazy from qrscale.inputs.formula.smooths import curves_of
lazy from qrscale.inputs.group_keys import number_groups, read_keys
lazy from qrscale.models.censoring import solve_censored
lazy from qrscale.models.feasibility import require_feasible
lazy from qrscale.models.selection import chosen_penalty
lazy from qrscale.results.absorbed import AbsorbedFit, AbsorbedGroups
lazy from qrscale.results.censored import CensoredFit

PROBED_PER_COLUMN = 20  # rows: far more than could be fitted by chance


class Asked(NamedTuple):
    """The arguments that can be read only once the design is known."""

    penalty: Any
    penalty_type: str
    folds: Any
    constraints: Any
    censored: Any = None

    @property
    def columns(self) -> list[str]:
        """Of the data, that these name."""
        return [own for own in (self.folds, *named_limits(self.censored)) if isinstance(own, str)]

    def read(self, sample: Sample, source: Source, options: Options) -> tuple[Penalty, Options]:
        curves, folds = [] if source.model is None else curves_of(source.model), self.folds
        if np.ndim(folds) or (isinstance(folds, str) and folds != "forward"):
            folds = pd.factorize(source.row_labels(folds, "folds"))[0]
        if curves and not (sample.factors or _spans_a_constant(sample.X)):
            raise ValueError("s() has no level of its own, so the formula must keep its intercept")
        shapes = [row for curve in curves for row in curve.shape]
        request = read_request(self.penalty, self.penalty_type, folds, sample, curves)
        return request, constrained(options, self.constraints, sample, shapes)


def _spans_a_constant(X: Any) -> bool:
    some = as_dense(X[:: X.shape[0] // (PROBED_PER_COLUMN * X.shape[1]) + 1])
    return not whiten(np.column_stack([some, np.ones(len(some))])).kept[-1]


def constrained(
    options: Options, given: Any, sample: Sample | Stream, implied: Sequence[Row] = ()
) -> Options:
    X = sample.probe.X if isinstance(sample, Stream) else sample.X
    if (constraints := read_constraints(given, sample.names, X, implied)) is None:
        return options
    require_feasible(constraints)
    return replace(options, constraints=constraints)


def fit_sample(
    sample: Sample | Stream, source: Source, tau: np.ndarray, asked: Asked, options: Options
) -> Fit:
    if isinstance(sample, Stream):
        options = constrained(options, asked.constraints, sample)
        solution = solve_sample(sample, tau.reshape(-1), options)
        result = Fit(solution, tau[()], sample, source, options, None)
        _ = result.dependence  # now, while the rows are there and all processes are in step
        return result
    if asked.censored is not None:
        return fit_censored(sample, source, tau, asked.censored, options)
    request, options = asked.read(sample, source, options)
    penalty = request.given
    if request.depends_on_data:
        arrays.require_finite_design(sample)
        penalty = chosen_penalty(sample, tau.reshape(-1), options, request).reshape(*tau.shape, -1)
    return solved(sample, source, tau, options, penalty if np.any(penalty) else None)


def solved(
    sample: Sample, source: Source, tau: np.ndarray, options: Options, penalty: np.ndarray | None
) -> Fit:
    with arrays.naming_non_finite(sample):
        solution = solve_sample(sample, tau.reshape(-1), options, penalty)
    if sample.factors:
        solution, effects = without_effects(solution, len(sample.names))
        return AbsorbedFit(solution, tau[()], sample, source, options, penalty, effects)
    return Fit(solution, tau[()], sample, source, options, penalty)


def fit_censored(
    sample: Sample, source: Source, tau: np.ndarray, censored: Any, options: Options
) -> Fit:
    if sample.factors:
        raise ValueError("censored cannot absorb effects; write them as terms, as in C(firm)")
    if source.model is not None and curves_of(source.model):
        raise ValueError("censored cannot choose the smoothness of s(); use bs() or cr()")
    limits = read_limits(censored, source, sample.n_rows)
    y = sample.y.clip(*limits)
    n_cut = np.count_nonzero(~np.isclose(y, sample.y, atol=0))
    sample = replace(sample, X=as_dense(on_host(sample.X)), y=y)
    if source.checksum is not None:
        source = source.watching(sample)
    with arrays.naming_non_finite(sample):
        solution, left_open = solve_censored(sample, limits, tau.reshape(-1), options)
    return CensoredFit(
        solution, tau[()], sample, source, options, None, limits, int(n_cut), left_open
    )


def fit_groups(
    formula: str,
    table: Any,
    weights: Any,
    weight_type: str,
    by: Any,
    tau: np.ndarray,
    asked: Asked,
    options: Options,
) -> Groups:
    codes, keys = groups = number_groups(read_keys(by, table))
    sample, source = read_formula(
        formula, table, weights, weight_type, groups, reserved=asked.columns
    )
    fitted_codes = source.fitted_rows(codes)
    sizes = np.bincount(fitted_codes, minlength=len(keys))
    dropped = np.bincount(codes[codes >= 0], minlength=len(keys)) - sizes
    bounds = np.append(0, sizes.cumsum())
    order = np.argsort(fitted_codes, kind="stable")
    sample = sample.take(order)
    if is_sparse(sample.X) and math.prod(sample.X.shape) <= SMALL_DESIGN:
        sample = sample.redesigned(as_dense, sample.names)  # so that groups are solved together
    source = replace(source, rows=order if source.rows is None else source.rows[order])
    request, options = asked.read(sample, source, options)
    levels, penalty = tau.reshape(-1), request.given
    if request.depends_on_data:
        penalty = _chosen_by_group(sample, bounds, levels, options, request)
    described = tau[()], sample, source, options, penalty, keys, bounds, dropped
    X, y, weights = sample.X, sample.y, sample.weights
    if sample.factors or is_sparse(X) or request.depends_on_data:
        solution, effects = solve_each(sample, bounds, levels, options, penalty)
        if sample.factors:
            return AbsorbedGroups(solution, *described, effects)
        return Groups(solution, *described)
    return Groups(solve_groups(X, y, weights, bounds, levels, options, penalty), *described)


def _chosen_by_group(
    sample: Sample, bounds: np.ndarray, tau: np.ndarray, options: Options, request: Penalty
) -> np.ndarray:
    """(B, k, p)"""
    quiet = replace(options, progress=False, backend="numpy")  # each would be compiled for

    def choose(group: int) -> np.ndarray:
        own = sample.take(rows := slice(*bounds[group : group + 2]))
        if not own.has_weight:
            return np.zeros((len(tau), len(sample.names)))
        return chosen_penalty(own, tau, quiet, request.of_rows(rows))

    return np.array(Backend(options.progress).map(choose, range(len(bounds) - 1), "choosing"))
