"""Sorting many designs by their rank, with the whitener of each."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import store
from qrscale.design.constraints import Inequalities
from qrscale.design.whitening import require_usable, whiten_by_qr, whiten_stack
from qrscale.models.designs import Designs, Given, Pinned
from qrscale.screening.direct import Solution


class Alike(NamedTuple):
    """Some designs that one solver can take together."""

    designs: Designs
    groups: np.ndarray  # (G,) which of them
    kept: np.ndarray  # (G, p) false for a column that earlier ones determine
    whiteners: np.ndarray  # (G, p, rank)

    def store(self, solution: Solution, place: np.ndarray, quantile: Array, part: Solution) -> None:
        """Put members, given by their place among these designs, into the solution of all."""
        kept = self.kept[place]
        coef, unique = np.where(kept, part.coef, np.nan), part.unique & kept.all(-1)
        store(solution, (self.groups[place], quantile), part._replace(coef=coef, unique=unique))


def by_rank(
    designs: Given, groups: np.ndarray, backend: Backend, constraints: Inequalities | None
) -> Iterator[Alike]:
    """All the groups but those whose columns are all 0."""
    if not len(groups):
        return
    p, (kept, whiteners) = designs.p, _whiten(designs, groups, backend, constraints)
    ranks = kept.sum(-1)
    groups, kept, whiteners, ranks = (a[ranks > 0] for a in (groups, kept, whiteners, ranks))
    widths = np.array([backend.capacity(max(rank, 1), p) for rank in range(p + 1)])[ranks]
    if constraints:  # which could pull a pinned coefficient from 0
        widths = ranks
    padded: Designs = designs
    if (pins := ~kept & (widths > ranks)[:, None]).any():
        place, column = pins.nonzero()
        slot = (ranks[:, None] + pins.cumsum(1) - 1)[pins]
        whiteners[place, column, slot] = np.sqrt(designs.sizes[groups[place]])
        pinned = np.zeros((len(designs.sizes), p), bool)
        pinned[groups] = pins
        padded = Pinned(designs, pinned)
    for width in np.unique(widths).tolist():
        some = widths == width
        yield Alike(padded, groups[some], kept[some], whiteners[some, :, :width])


def _whiten(
    designs: Given, groups: np.ndarray, backend: Backend, constraints: Inequalities | None
) -> list[np.ndarray]:
    """The kept columns (G, p), and whiteners (G, p, p) that are 0 beyond each one's rank."""

    def work(some: np.ndarray, size: int) -> tuple[Array, Array]:
        X, _, w = designs.gather(groups[some], size)
        return backend.run(whiten_stack, X, w)

    whiteners, trusted = backend.map_members(work, designs.sizes[groups], designs.p, "surveying")
    kept = np.ones((len(groups), designs.p), bool)
    whiteners[~trusted] = 0
    for place in np.flatnonzero(~trusted):
        X, _, w = designs.one(groups[place])
        require_usable(X)
        kept[place], whitener = whiten_by_qr(X if w is None else X[w > 0], constraints)
        whiteners[place, :, : whitener.shape[1]] = whitener
    return [kept, whiteners]
