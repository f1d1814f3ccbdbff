"""Solving members of many designs from starts: on a band, on a wider one, and at last afresh."""

from collections.abc import Iterator

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.runner import ALIKE
from qrscale.models.answers import Answers
from qrscale.models.bands import Started, band_task, certified
from qrscale.models.ranks import Alike, by_rank
from qrscale.screening import direct

WIDENINGS = (1, 4)  # of the band: powers of two, as are the capacities that are compiled for
PIVOTED_COLUMNS = 24  # with more, the interior point's few steps beat the pivots from a start
DESIGN_COPIES = 3  # that choosing a band holds: as given, whitened and in absolute values
ROW_VECTORS = 4  # beside them, for each member
LEAST_SLICES = 2  # of all the designs, so that a few members are not padded to all of them

# Places (G, 1), quantiles (G, s), and rows to pad to.
type Slice = tuple[np.ndarray, np.ndarray, int]


def solve_from_starts(answers: Answers, wanted: np.ndarray, band: int, backend: Backend) -> None:
    """Solve the members of a mask (B, k), whose coefficients so far are their starts."""
    later = backend.for_stragglers()
    if not answers.options.preprocess:
        band = int(answers.designs.sizes.max()) + answers.designs.p
    for alike in by_rank(
        answers.designs, np.flatnonzero(wanted.any(1)), backend, answers.solver.constraints
    ):
        for widening, runner in zip(WIDENINGS, (backend, later), strict=True):
            _solve_bands(answers, alike, wanted & answers.waiting, widening * band, runner)
    answers.solve_afresh(wanted & answers.waiting, later)


def _solve_bands(
    answers: Answers, alike: Alike, wanted: np.ndarray, band: int, backend: Backend
) -> None:
    method = answers.solver.method
    if method == "auto":
        method = "simplex" if alike.designs.p <= PIVOTED_COLUMNS else "ipm"

    def work(part: Slice) -> None:
        place, quantile, size = part
        groups = alike.groups[place]
        members = Started(
            *alike.designs.gather(groups[:, 0], size),
            alike.whiteners[place[:, 0]],
            answers.tau[groups, quantile],
            np.nan_to_num(answers.solution.coef[groups, quantile]),
        )
        task, sides = backend.run(band_task, members, band=min(band, size))
        task = task._replace(constraints=answers.solver.constraints)
        banded = backend.run_members(direct.solve, task, method=method)
        found = backend.to_host(backend.run(certified, members, sides, banded))
        alike.store(answers.solution, place, quantile, found)

    backend.map(work, list(_slices(alike, wanted[alike.groups], band, backend)), "solving")


def _slices(alike: Alike, wanted: np.ndarray, band: int, backend: Backend) -> Iterator[Slice]:
    """Designs with about as many members each, filled up by repeats to the backend's capacities."""
    p, every, counts = alike.designs.p, alike.designs.sizes, wanted.sum(1)
    first = np.argsort(~wanted, axis=1, kind="stable")
    sizes, longest = every[alike.groups], backend.padded(int(every.max()))
    order = np.lexsort((-sizes, -counts))[: np.count_nonzero(counts)]
    room = np.array([backend.capacity(count, wanted.shape[1]) for count in counts[order].tolist()])
    by_share = backend.padded(-(-len(every) // LEAST_SLICES))
    while len(order):
        s, size = int(room[0]), backend.capacity(int(sizes[order].max()), longest)
        by_band = backend.slice_members(min(band, size), p) // s
        by_rows = backend.window_size // (size * (DESIGN_COPIES * p + ROW_VECTORS * s))
        most = max(min(by_band, by_rows, by_share), 1)
        count = int((ALIKE * room[:most] > s).sum())
        place = np.resize(order[:count], backend.capacity(count, most))
        own = np.minimum(np.arange(s), counts[place, None] - 1)
        yield place[:, None], np.take_along_axis(first[place], own, 1), size
        order, room = order[count:], room[count:]
