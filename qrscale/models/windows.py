"""Windows of one series, from coarse to fine: each starts between neighbours that are solved.

A few windows are solved afresh at a few quantiles. Stages then fill in the other quantiles, and
the other windows. The members of a stage are independent, so they are solved together.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.inputs.options import Options
from qrscale.models.answers import Answers, solve_designs
from qrscale.models.designs import Ranges
from qrscale.models.plan import solver_for
from qrscale.models.warm import solve_from_starts
from qrscale.screening.direct import Solution
from qrscale.screening.plan import WIDEST, band_rows

REFINEMENT = 4  # of the spacing by a stage: with less there are more stages, with more, more pivots
ROWS_PER_COLUMN = 3.5  # of a band, however close its start is: a vertex is that rough
SPREADS = 3  # of the rows that a plane passes on its way from the start: a band then seldom fails
WIDEST_BANDS = 2  # of those of a fit: from further off, a start is no better than a fit's own
# A start spares pivots, but its window is copied, whitened, and passed over for each quantile.
# Screening does less for each row, and catches up at so many rows times the sum of the quantiles
# and of the passes over the columns.
LARGEST_STARTED = 2**20
COLUMN_PASSES = 4
MAIN_SHARE = 1 / 8  # of the members: a stage with fewer does not repay compiling on a CPU


class Stage(NamedTuple):
    """Along one axis, the windows or the quantiles."""

    known: np.ndarray
    new: np.ndarray
    band: int


def solve_windows(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    starts: np.ndarray,
    stops: np.ndarray,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit the rows starts[g] : stops[g] for each g, where both rise evenly or stay."""
    sizes, p = stops - starts, X.shape[1]
    solver = solver_for(options, len(sizes) * len(tau), sizes.mean(), p, regular=False)
    changed = int(np.diff(starts + stops).max(initial=0))
    with solver.backend.scope():
        designs = Ranges(solver.backend.place_rows(X), y, weights, starts, stops)
        fill = Answers.solve_all if options.joint else partial(_coarse_to_fine, changed=changed)
        return solve_designs(designs, X, tau, solver, options, penalty, fill)


def _coarse_to_fine(answers: Answers, changed: int) -> None:
    """From one window to the next, so many rows have come or gone."""
    tau, coef, afresh = answers.tau[0], answers.solution.coef, answers.waiting
    p, sizes, levels = answers.designs.p, answers.designs.sizes, tau.argsort()
    small = sizes * (len(tau) + COLUMN_PASSES * p) <= LARGEST_STARTED
    windows = np.flatnonzero(afresh.any(1) & small)
    rows = int(sizes[windows].max(initial=0))
    # A changed row tilts the plane at random, most of all at the median; tau moves it bodily.
    in_time = list(_stages(windows, changed / 4, p, rows))
    in_tau = list(_stages(levels, rows * np.ptp(tau) / len(tau), p, rows))
    for stage in in_time:
        afresh[stage.new] = False
    anchors = in_time[0].known if in_time else windows
    anchors = anchors[~answers.long[anchors]]  # screening shares more among their quantiles
    for stage in in_tau:
        afresh[np.ix_(anchors, stage.new)] = False

    def backend_for(members: int) -> Backend:
        backend = answers.solver.backend
        return backend if members >= MAIN_SHARE * afresh.size else backend.for_stragglers()

    def solve(windows: np.ndarray, levels: np.ndarray, start: np.ndarray, band: int) -> None:
        wanted, at = np.zeros(afresh.shape, bool), np.ix_(windows, levels)
        wanted[at], coef[at] = True, start
        backend = backend_for(int(wanted.sum()))
        # The last two stages have nearly all the members, and share one compiled band.
        band = backend.capacity(band, (in_time or in_tau)[-2:][0].band)
        solve_from_starts(answers, wanted, band, backend)

    answers.solve_afresh(afresh, backend_for(afresh.sum()))
    for stage in in_tau:
        start = _between(stage, tau, coef[anchors].swapaxes(0, 1)).swapaxes(0, 1)
        solve(anchors, stage.new, start, stage.band)
    for stage in in_time:
        start = _between(stage, np.arange(len(coef)), coef)
        solve(stage.new, np.arange(len(tau)), start, stage.band)


def _stages(items: np.ndarray, variance: float, p: int, rows: int) -> Iterator[Stage]:
    """From one item to the next, each whitened column's sum of duals gains so much variance."""

    def band(spacing: int) -> int:
        return int(ROWS_PER_COLUMN * p + SPREADS * np.sqrt(p * variance * spacing))

    place, spacing = np.arange(len(items)), 1
    widest = min(WIDEST * rows, WIDEST_BANDS * band_rows(p))
    while spacing < len(items) - 1 and band(spacing * REFINEMENT) <= widest:
        spacing *= REFINEMENT
    while spacing > 1:
        known, finer = (place % spacing == 0) | (place == place[-1]), spacing // REFINEMENT
        yield Stage(items[known], items[(place % finer == 0) & ~known], band(spacing))
        spacing = finer


def _between(stage: Stage, position: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """The new items' planes, on the line between the known ones on either side."""
    at = np.interp(position[stage.new], position[stage.known], np.arange(len(stage.known)))
    left = np.minimum(at.astype(int), len(stage.known) - 2)
    before, after = (np.nan_to_num(coef[stage.known[side]]) for side in (left, left + 1))
    return before + (at - left)[:, None, None] * (after - before)
