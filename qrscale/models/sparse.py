"""Designs with factors or sparse columns."""

from typing import Any

import numpy as np
from scipy.sparse import csr_array

from qrscale.backend import Backend, choose_backend
from qrscale.design.absorption import column_units
from qrscale.design.constraints import Inequalities, appended
from qrscale.design.sparse import SparseProgramme
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Factors
from qrscale.inputs.sparsity import one_above_another
from qrscale.models.dummies import sparse_seconds
from qrscale.models.layouts import Layout
from qrscale.screening.absorbed import solve_absorbed, solve_member
from qrscale.screening.direct import Solution
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver
from qrscale.screening.sparse_bands import all_rows, solve_loosely

SAVED = 0.15  # of the time, by compiling the steps that take all rows


def solver_for_layout(options: Options, members: int, layout: Layout) -> Solver:
    (n, q), entries = layout.dense.shape, layout.sparse.nnz
    seconds = members * sparse_seconds(n, q + entries / n)
    shape = layout.sparse.shape, layout.levels, q
    return Solver(
        choose_backend(options.backend, shape, seconds, SAVED, options.progress), options.method
    )


def solve_sparse(
    X: Any,
    factors: Factors,
    y: np.ndarray,
    w: np.ndarray | None,
    members: Members,
    options: Options,
) -> Solution:
    """For y (1 or R, n), and w (1 or R, n) whose zeros are in the same rows.

    Constraints are on the columns of X, and join its rows.
    """
    w, limits = np.ones((1, y.shape[1])) if w is None else w, 0
    if (own := Inequalities.of(options.constraints)) is not None:
        matrix, bound = own.beside(_typical_row(X))
        X, limits = one_above_another(X, matrix[0]), bound.size
        y, w = appended(y, bound), appended(w, np.median(w[w > 0]) + 0 * bound)
    layout = Layout.of(X, factors)
    if not (live := w[0] > 0).all():
        layout, y, w = layout.rows(live), y[:, live], w[:, live]
    solver = solver_for_layout(options, len(members.tau), layout)
    with solver.backend.scope():
        design = layout.without_last_collinear()
        solution = solve_absorbed(design, y, w, members, solver, options.preprocess, limits)
    return solution._replace(coef=layout.restored(solution.coef))


def _typical_row(X: Any) -> np.ndarray:
    """(1, p) about the root mean square of each column."""
    X = csr_array(X)
    return column_units(X)[None] * (X.count_nonzero(axis=0) > 0)


class SparseProblem:
    """One member on sparse rows (m, p) of positive weight, for a caller that needs its dual."""

    def __init__(self, X: Any, y: np.ndarray, w: np.ndarray, tau: np.ndarray) -> None:
        self.layout = Layout.of(X)
        self.design = self.layout.without_last_collinear()
        self.lp = SparseProgramme(self.design.white, y[None], w[None], tau[:, None])

    def loose_dual(self) -> np.ndarray:
        lp = all_rows(self.design, self.lp).programme(self.lp)
        return solve_loosely(lp._replace(columns=lp.columns.quickest())).dual[0]

    def solve(self, method: str) -> tuple[Solution, np.ndarray]:
        solution, dual = solve_member(self.design, self.lp, Solver(Backend(), method), True)
        return solution._replace(coef=self.layout.restored(solution.coef)), dual[0]
