"""Designs with factors or sparse columns."""

import numpy as np

from qrscale.backend import choose_backend
from qrscale.inputs.options import Options
from qrscale.models.dummies import sparse_seconds
from qrscale.models.layouts import Layout
from qrscale.screening.absorbed import solve_absorbed
from qrscale.screening.direct import Solution
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver

SAVED = 0.15  # of the time, by compiling the steps that take all rows


def solver_for_layout(options: Options, members: int, layout: Layout) -> Solver:
    (n, q), entries = layout.dense.shape, layout.sparse.nnz
    seconds = members * sparse_seconds(n, q + entries / n)
    shape = layout.sparse.shape, layout.levels, q
    return Solver(
        choose_backend(options.backend, shape, seconds, SAVED, options.progress), options.method
    )


def solve_layout(
    layout: Layout, y: np.ndarray, w: np.ndarray | None, members: Members, options: Options
) -> Solution:
    """For y (1 or R, n), and w (1 or R, n) whose zeros are in the same rows."""
    w = np.ones((1, y.shape[1])) if w is None else w
    if not (live := w[0] > 0).all():
        layout, y, w = layout.rows(live), y[:, live], w[:, live]
    solver = solver_for_layout(options, len(members.tau), layout)
    with solver.backend.scope():
        design = layout.without_last_collinear()
        solution = solve_absorbed(design, y, w, members, solver, options.preprocess)
    return solution._replace(coef=layout.restored(solution.coef))
