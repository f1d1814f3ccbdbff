"""Draws that are each fitted afresh, for the models whose members share no window."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrscale.backend import Backend
from qrscale.inference.estimate import Estimate
from qrscale.inference.resamples import Resamples
from qrscale.inputs.sample import Sample
from qrscale.models import solve_sample, without_effects


def separate_draws(
    estimate: Estimate, draws: int, scheme: str, clusters: np.ndarray | None, seed: Any
) -> np.ndarray:
    """(draws, k, rank); NaN for a resample that is singular."""
    resamples, sample = Resamples(estimate, scheme, clusters, seed), estimate.sample
    options = replace(estimate.options, backend="numpy", progress=False, tol=None)
    assert isinstance(sample, Sample)

    def solve(draw: int) -> np.ndarray:
        found = solve_sample(
            replace(sample, weights=resamples.weights(draw)), estimate.tau, options
        )
        coef = without_effects(found, len(sample.names))[0].coef
        return np.where(found.exact[:, None] & np.isfinite(coef).all(), coef, np.nan)

    return np.array(Backend(estimate.options.progress).map(solve, range(draws), "resampling"))
