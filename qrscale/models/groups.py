"""Many designs at once: a stack of one size, or the groups of a table."""

from dataclasses import replace
from math import prod

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import each
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample
from qrscale.models.answers import solve_designs
from qrscale.models.designs import Ranges, Stack
from qrscale.models.plan import solver_for
from qrscale.models.single import solve_design, solve_sample, without_effects
from qrscale.screening.direct import Solution
from qrscale.screening.plan import Members


def solve_stack(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit y (B, n) on X (B, n, p) or a shared (n, p), with weights (n,) or (B, n)."""
    (count, n), k = y.shape, len(tau)
    solver = solver_for(options, count * k, n, X.shape[-1])
    if X.ndim == 2 and (weights is None or weights.ndim == 1) and not options.joint:
        members = Members(np.tile(tau, count), np.arange(count).repeat(k))
        flat = solve_design(X, y, weights, members, solver, options, penalty)
        return Solution(*(field.reshape(count, k, *field.shape[1:]) for field in flat))
    w = np.atleast_2d(np.ones(n) if weights is None else weights)
    with solver.backend.scope():
        place = solver.backend.place_rows
        designs = Stack(place(X if X.ndim == 3 else X[None]), place(y), w)
        return solve_designs(designs, X, tau, solver, options, penalty)


def solve_groups(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    bounds: np.ndarray,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit groups of rows, where group g is bounds[g] : bounds[g + 1], at tau (k,) or (B, k)."""
    count = len(bounds) - 1
    solver = solver_for(
        options, count * tau.shape[-1], len(X) / max(count, 1), X.shape[1], regular=False
    )
    with solver.backend.scope():
        designs = Ranges(solver.backend.place_rows(X), y, weights, bounds[:-1], bounds[1:])
        return solve_designs(designs, X, tau, solver, options, penalty)


def solve_reweighted(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray,
    bounds: np.ndarray,
    tau: np.ndarray,
    options: Options,
) -> Solution:
    """`solve_groups` under each of the weights (R, n). The solution leads with (R, B)."""
    shape = len(weights), len(bounds) - 1
    solver = solver_for(options, prod(shape) * len(tau), len(X) / shape[1], X.shape[1], False)
    starts, stops = (np.tile(ends, len(weights)) for ends in (bounds[:-1], bounds[1:]))
    shifts = len(X) * np.arange(len(weights)).repeat(shape[1])
    with solver.backend.scope():
        designs = Ranges(solver.backend.place_rows(X), y, weights.ravel(), starts, stops, shifts)
        solution = solve_designs(designs, X, tau, solver, options, None)
    return each(lambda part: part.reshape(*shape, *part.shape[1:]), solution)


def solve_each(
    sample: Sample,
    bounds: np.ndarray,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None,
) -> tuple[Solution, tuple[np.ndarray, ...]]:
    """`solve_groups` for sparse columns, factors, or a penalty (B, k, p) of each group's own.

    Also each group's effects.
    """
    k, p, quiet = len(tau), len(sample.names), replace(options, progress=False)
    if len(bounds) > 2 and options.backend == "jax":  # each group would be compiled for
        quiet = replace(quiet, backend="auto")

    def solve(group: int) -> tuple[Solution, np.ndarray]:
        own = sample.take(slice(*bounds[group : group + 2]))
        if own.has_weight:
            theirs = penalty[group] if penalty is not None and penalty.ndim == 3 else penalty
            return without_effects(solve_sample(own, tau, quiet, theirs), p)
        nothing = np.full((k, p), np.nan), *np.full((2, k), np.nan), *np.zeros((2, k), bool)
        return Solution(*nothing), np.zeros((k, 0))

    found = Backend(options.progress).map(solve, range(len(bounds) - 1), "solving")
    solutions, effects = zip(*found, strict=True)
    return each(lambda *parts: np.stack(parts), *solutions), effects
