"""The linear approximation of the weighted bootstrap: one Newton step from the fit."""

from typing import Any

import numpy as np

from qrscale.backend.progress import with_progress
from qrscale.inference.density import bandwidth
from qrscale.inference.estimate import Estimate
from qrscale.inference.hessians import guarded
from qrscale.inference.resampling import CHUNK_BYTES, Draws, Resamples
from qrscale.inference.rows import Rows
from qrscale.inference.sandwich import inverse


def onestep_draws(estimate: Estimate, draws: int, clusters: np.ndarray | None, seed: Any) -> Draws:
    """b + H⁻¹ Σ (W - w)·psi·x, where W are the weights that the "weighted" scheme draws."""
    rows, resamples = Rows(estimate), Resamples(estimate, "weighted", clusters, seed)
    hessian = guarded(rows, bandwidth(rows.tau, rows.n)).hessian
    scheme, pulls = resamples.scheme, np.empty((draws, *rows.coef.shape))
    size = max(1, CHUNK_BYTES // (8 * scheme.units))
    chunks = np.array_split(np.arange(draws), -(-draws // size))
    for at in with_progress(
        range(len(chunks)), len(chunks), "resampling", estimate.options.progress
    ):
        chunk = chunks[at]
        codes = scheme.codes(chunk)
        for t, tau in enumerate(rows.tau):
            scores = rows.weight * (tau - (rows.residuals(t) < 0))
            pulls[chunk, t] = scheme.sums(codes, scores, rows.X) - scores @ rows.X
    steps = (pulls @ rows.basis).swapaxes(0, 1) @ inverse(hessian) @ rows.basis.T
    return Draws(rows.coef + steps.swapaxes(0, 1), resamples.weights)
