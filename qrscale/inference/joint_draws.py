"""The draws of many short fits, as one batch of weighted designs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from qrscale.inference.resamples import Resamples, chunked
from qrscale.inference.rows import Rows
from qrscale.models import solve_reweighted
from qrscale.screening.neighbours import LEAST_BANDS
from qrscale.screening.plan import band_rows

HELD_WEIGHTS = 2**23  # of all the draws that are solved at once


def is_drawn_whole(rows: Rows) -> bool:
    """Whether its draws are solved on all its rows, so that they gain nothing from its fit."""
    return rows.estimate.options.is_free and rows.length < LEAST_BANDS * band_rows(rows.p)


def resample_together(members: list[Resamples], draws: int) -> list[np.ndarray | None]:
    """Each member's coefficients (draws, k, rank), or None if a draw was singular or unproven."""
    found: dict[int, np.ndarray] = {}
    for share, some in _shares(members, draws):
        alike = [members[at] for at in share]
        X, y = (np.concatenate([getattr(own.sample, name) for own in alike]) for name in "Xy")
        bounds = np.cumsum([0, *(own.sample.n_rows for own in alike)])
        weights = np.hstack([own.drawn(some) for own in alike])
        estimate = alike[0].estimate
        solution = solve_reweighted(
            X, y, weights, bounds, estimate.tau, replace(estimate.options, tol=None)
        )
        coef = np.where(solution.exact[..., None], solution.coef, np.nan)
        for at, own in zip(share, coef.swapaxes(0, 1), strict=True):
            found[at] = np.concatenate([found[at], own]) if at in found else own
    return [None if np.isnan(found[at]).any() else found[at] for at in range(len(members))]


def _shares(members: list[Resamples], draws: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The members of each rank, with as many of their draws as can be held."""
    ranks = np.array([len(own.sample.names) for own in members])
    for rank in np.unique(ranks):
        (share,) = np.nonzero(ranks == rank)
        rows = sum(members[at].sample.n_rows for at in share)
        yield from ((share, some) for some in chunked(np.arange(draws), rows, HELD_WEIGHTS))
