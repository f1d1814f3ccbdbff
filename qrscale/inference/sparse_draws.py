"""Exact refits of a design with factors or sparse columns, on reweighted rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrscale.backend import Backend
from qrscale.inference.estimate import Estimate
from qrscale.inference.resamples import Resamples
from qrscale.inference.singular import MOST_LOST
from qrscale.models.layouts import NEGLIGIBLE, Layout
from qrscale.models.sparse import solver_for_layout
from qrscale.screening.absorbed import solve_absorbed
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver


def sparse_draws(
    estimate: Estimate, X: Any, draws: int, scheme: str, clusters: np.ndarray | None, seed: Any
) -> np.ndarray:
    """(draws, k, p) for the estimate's design X; NaN for what a resample leaves undetermined."""
    sample, options, p = estimate.sample, estimate.options, X.shape[1]
    resamples, members = Resamples(estimate, scheme, clusters, seed), Members.at(estimate.tau)
    usual = np.ones(sample.n_rows, bool) if sample.weights is None else sample.weights > 0
    layout = Layout.of(X, sample.factors)
    solver, sizes = solver_for_layout(options, draws * len(members.tau), layout), layout.sizes
    quiet = replace(solver, backend=replace(solver.backend, progress=False))

    def refit(draw: int) -> np.ndarray:
        w, design, own = resamples.weights(draw), shared, quiet
        if ((live := w > 0) != usual).any():  # its shape would be compiled for
            design, own = layout.rows(live).absorbed(), Solver(Backend(False), solver.method)
        solution = solve_absorbed(
            design, sample.y[None, live], w[None, live], members, own, options.preprocess
        )
        free = abs(layout.restored(design.random_free) * sizes).max(axis=0) > NEGLIGIBLE
        known = solution.exact[:, None] & ~free
        return np.where(known, layout.restored(solution.coef), np.nan)[:, -p:]

    with solver.backend.scope():
        shared = layout.rows(usual).absorbed()
        coef = np.array(solver.backend.map(refit, range(draws), "resampling"))
    lost = np.isnan(coef).any(axis=2).all(axis=1)
    if lost.mean() <= MOST_LOST:
        coef[lost] = np.nan
    return coef
