"""One design, at many quantiles and perhaps with many responses."""

from dataclasses import replace

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.design.dense import Dense
from qrscale.design.streamed import Streamed
from qrscale.design.whitening import require_usable
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.sparsity import as_dense, is_sparse, on_host, side_by_side
from qrscale.models import lasso
from qrscale.models.dummies import SMALL_DESIGN, as_best_solved
from qrscale.models.plan import solver_for, solver_for_sample
from qrscale.models.working_set import LEAST_COLUMNS, is_wide, solve_wide
from qrscale.screening.direct import Solution
from qrscale.screening.driver import solve_rows
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver, of_members
lazy from qrscale.design.sharded import Sharded
lazy from qrscale.inputs.factors import dummies
lazy from qrscale.models.joint import solve_jointly
lazy from qrscale.models.sparse import solve_sparse

AMPLE = 100  # times a column's greatest score: constraints seldom pass on more from other columns


def solve_sample(
    sample: Sample | Stream, tau: np.ndarray, options: Options, penalty: np.ndarray | None = None
) -> Solution:
    """The coefficients of the sample's factors come before those of X."""
    if isinstance(sample, Stream):
        return _solve_stream(sample, tau, options)
    y, weights = sample.y, sample.weights
    if sample.factors and penalty is None and not options.joint:
        X, w = on_host(sample.X), None if weights is None else weights[None]
        solution = solve_sparse(X, sample.factors, y[None], w, Members.at(tau), options)
        if solution.exact.all() or options.is_free:
            return snapped(solution, options)  # else dense columns may yet prove it
    X, options = with_dummies(sample, options)
    if penalty is not None:
        penalty = _after(X.shape[1] - len(sample.names), penalty)
    return solve_quantiles(X, y, weights, tau, options, penalty)


def with_dummies(sample: Sample, options: Options) -> tuple[Array, Options]:
    """The design after the columns of any factors, and the options for it."""
    if not sample.factors:
        return sample.X, options
    X = side_by_side(dummies(sample.factors), on_host(sample.X))
    if (own := options.constraints) is not None:
        first = X.shape[1] - len(sample.names)
        own = own._replace(matrix=_after(first, own.matrix), sizes=_after(first, own.sizes, 1.0))
    return X, replace(options, constraints=own)


def _after(count: int, values: np.ndarray, filling: float = 0.0) -> np.ndarray:
    return np.concatenate([np.full((*values.shape[:-1], count), filling), values], axis=-1)


def snapped(solution: Solution, options: Options) -> Solution:
    if (own := options.constraints) is None:
        return solution
    effects, coef = np.split(solution.coef, [-len(own.sizes)], axis=-1)
    return solution._replace(coef=np.concatenate([effects, own.snapped(coef)], axis=-1))


def without_effects(solution: Solution, columns: int) -> tuple[Solution, np.ndarray]:
    """The solution in the columns of X, and the factors' coefficients."""
    effects, coef = np.split(solution.coef, [solution.coef.shape[1] - columns], axis=1)
    unique = solution.unique & ~np.isnan(coef).any(axis=1)
    return solution._replace(coef=coef.copy(), unique=unique), effects


def _solve_stream(stream: Stream, tau: np.ndarray, options: Options) -> Solution:
    solver = solver_for_sample(options, len(tau), stream)
    rows = Streamed(stream)
    if stream.sharded:
        rows = Sharded(stream)
    with solver.backend.scope():
        solution = solve_rows(rows, Members.at(tau), solver, options.tol, options.preprocess)
    return snapped(solution, options)


def solve_quantiles(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit X (n, p) at each tau (k,), with no penalty, one (p,), or one for each tau (k, p)."""
    X, (rows, columns) = as_dense(X) if options.joint and is_sparse(X) else X, X.shape
    if is_wide(rows, penalty, options):  # no more coefficients leave 0 than there are rows
        columns = min(columns, rows + LEAST_COLUMNS)
    solver = None if is_sparse(X) else solver_for(options, len(tau), rows, columns)
    if penalty is None or penalty.ndim == 1:
        members = Members.at(tau)
        return solve_design(X, y[None], weights, members, solver, options, penalty)
    # Penalties that spare the same columns have the same rank, and are solved together.
    pattern = np.unique(penalty > 0, axis=0, return_inverse=True)[1].ravel()
    pattern *= options.joint is None
    parts = []
    for number in range(pattern.max() + 1):
        some = pattern == number
        distinct, variant = np.unique(penalty[some], axis=0, return_inverse=True)
        members = Members(tau[some], variant.ravel())
        parts.append(solve_design(X, y[None], weights, members, solver, options, distinct))
    place = np.argsort(np.argsort(pattern, kind="stable"))
    return Solution(*(np.concatenate(field)[place] for field in zip(*parts, strict=True)))


def solve_design(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    members: Members,
    solver: Solver | None,
    options: Options,
    penalty: np.ndarray | None,
) -> Solution:
    """Fit members whose variants are the responses y (R, n) or else the penalties (R, p)."""
    if weights is not None and not weights.all():
        X, live = on_host(X), weights > 0
        if not is_sparse(X):
            require_usable(X[~live])
        X, y, weights = X[live], y[:, live], weights[live]
    w = None if weights is None else weights[None]
    if penalty is None or not penalty.any():
        return snapped(_solve_rows(X, y, w, members, solver, options, X.shape[0]), options)
    X, penalty = on_host(X), np.atleast_2d(penalty)
    if not options.is_free:
        # If a lower penalty holds a coefficient at 0, so does this, whose rounding drowns the rows.
        ample = AMPLE * (abs(X).sum(0) if weights is None else weights @ abs(X))
        if (lowered := (penalty > ample) & (ample > 0)).any():
            lower = np.where(lowered, ample, penalty)
            solution = _solve_lasso(X, y, weights, members, solver, options, lower)
            if not ((solution.coef != 0) & of_members(lowered, members.variant)).any():
                return solution
    return _solve_lasso(X, y, weights, members, solver, options, penalty)


def _solve_lasso(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    members: Members,
    solver: Solver | None,
    options: Options,
    penalty: np.ndarray,
) -> Solution:
    n, p = X.shape
    every = np.ones(n) if weights is None else weights
    if is_wide(n, penalty, options):
        if is_sparse(X) and n * p <= SMALL_DESIGN:
            X = as_dense(X)
        solver = solver or Solver(Backend(options.progress), options.method)
        with solver.backend.scope():
            return solve_wide(X, y, every, penalty, members, solver)
    with np.errstate(all="ignore"):  # the table will name what is wrong with X
        scales = lasso.column_scales(X)
        row_weights = lasso.penalty_weights(scales, penalty, X, every, options)
        X = lasso.with_penalty_rows(X, every, scales, penalty, options)
    w = np.hstack([np.broadcast_to(every, (len(penalty), n)), row_weights])
    y = np.pad(y, [(0, 0), (0, X.shape[0] - n)])
    solution = snapped(_solve_rows(X, y, w, members, solver, options, n), options)
    penalties = of_members(penalty, members.variant)
    coef = lasso.with_true_zeros(solution.coef, scales, penalties)
    if options.joint == "composite":  # a slope that is rounding at one quantile is so at all
        coef[:, (coef == 0).any(0) & (np.ptp(solution.coef, axis=0) == 0)] = 0
    return solution._replace(coef=coef)


def _solve_rows(
    X: Array,
    y: np.ndarray,
    w: np.ndarray | None,
    members: Members,
    solver: Solver | None,
    options: Options,
    fitted: int,
) -> Solution:
    """The rows after the first so many stand for a penalty."""

    def solve_dense(X: Array) -> Solution:
        own = solver or solver_for(options, len(members.tau), *X.shape)
        with own.backend.scope():
            if options.joint:
                return solve_jointly(Dense(np.asarray(X), y, w), fitted, members, own, options)
            return solve_rows(Dense(X, y, w), members, own, options.tol, options.preprocess)

    if options.joint:
        return solve_dense(X)
    best = as_best_solved(X) if options.preprocess or is_sparse(X) else X
    if not is_sparse(best):
        return solve_dense(best)
    if not best.nnz and options.is_free:  # one column of zeros stands for all
        solution = solve_dense(np.zeros((X.shape[0], 1)))
        return solution._replace(coef=solution.coef.repeat(X.shape[1], axis=1))
    solution = solve_sparse(best, (), y, w, members, options)
    solution = solution._replace(unique=solution.unique & ~np.isnan(solution.coef).any(axis=1))
    # Only dense columns can be told from collinear ones down to rounding.
    if solution.exact.all() or (is_sparse(X) and X.shape[0] * X.shape[1] > SMALL_DESIGN):
        return solution
    return solve_dense(as_dense(X))
