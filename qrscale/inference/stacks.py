"""Many short fits, whose sums are taken as one: each array of `Rows` leads with the members."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from qrscale.backend import Backend
from qrscale.inference import hessians
from qrscale.inference.covariance import Covariance
from qrscale.inference.density import bandwidth, edges_of, halved_to_fit, refit_together
from qrscale.inference.rows import Influence, Part, Rows
from qrscale.inference.sandwich import Sandwich, sandwich

STACKED = (None, "nid")  # the other methods take order statistics of each member
VECTORS_PER_QUANTILE = 3  # that the sums hold beside the design


class StackedRows(Rows):
    """Fits in memory with the same quantiles, columns and kind of weights. `n` is (B, 1)."""

    def __init__(self, members: list[Rows]) -> None:
        super().__init__(members[0].estimate)
        self.members, self.backend = members, Backend(progress=False)
        self.coef, self.zero = (
            np.array([getattr(own, name) for own in members]) for name in ("coef", "zero")
        )
        self.n = np.array([[own.n] for own in members], float)
        self.length = max(own.length for own in members)

    def each(self, marked: np.ndarray) -> Iterator[tuple[int, Rows]]:
        return ((at, self.members[at]) for at in np.flatnonzero(marked.any(axis=1)).tolist())

    @property
    def is_weighted(self) -> bool:
        return True

    @cached_property
    def whole(self) -> Part:
        """Shorter members are filled with copies of a row that have no weight."""
        shape = len(self.members), self.length
        whole = Part(np.zeros((*shape, self.p)), *np.zeros((4, *shape)))
        for at, own in enumerate(self.members):
            for field, values in zip(whole, own.whole, strict=True):
                field[at, : own.length] = values
            whole.X[at, own.length :] = own.whole.X[0]
        return whole

    def hand_out_influence(self) -> None:
        """So that each member works in the same basis, and need not sum it again."""
        self.influence, owner = self.influences()
        order = owner.argsort(kind="stable")
        ends = np.bincount(owner, minlength=len(self.members)).cumsum()[:-1]
        heavy = (np.split(part[order], ends) for part in self.influence[3:])
        found = zip(
            self.members, self.basis, self.meat_root, *self.influence[:3], *heavy, strict=True
        )
        for own, basis, meat_root, *influence in found:
            own.basis, own.meat_root, own.influence = basis, meat_root, Influence(*influence)

    def hand_out_sandwiches(self, se: str | None, rule: str) -> None:
        covariance, heaped = sandwich(self, se, rule, None)
        coupling = np.broadcast_to(covariance.coupling, (*heaped.shape, len(self.tau)))
        density_df = np.asarray(covariance.density_df)
        for at, own in enumerate(self.members):
            found = Covariance(covariance.factor[at], coupling[at], None, density_df[at])
            own.sandwiches[se, rule] = Sandwich(found, heaped[at])

    def edges(self, se: str | None, rule: str) -> np.ndarray:
        """(B, 2, k) the quantiles at which the sandwich refits."""
        h = bandwidth(self.tau, self.n, rule)
        if se is None:
            return hessians.guarded_edges(self, h).swapaxes(0, 1)
        return edges_of(self.tau, halved_to_fit(self.tau, h)).swapaxes(0, 1)


def stacked(members: list[Rows]) -> list[StackedRows]:
    """Members of like size, each of which is given its `influence`."""
    stacks, host = [], Backend(progress=False)
    for p in {rows.p for rows in members}:
        alike = [rows for rows in members if rows.p == p]
        breadth = p + VECTORS_PER_QUANTILE * len(alike[0].tau)
        for some, _ in host.slices(np.array([rows.length for rows in alike]), breadth):
            stacks.append(StackedRows([alike[at] for at in some]))
    with host.scope():
        host.map(StackedRows.hand_out_influence, stacks, "")
    return stacks


def prepare_sandwiches(members: list[Rows], se: str | None, rule: str, clustered: bool) -> None:
    """Find at once as much as can be of what `sandwich` will ask of each of these."""
    stacks, host = stacked(members), Backend(progress=False)
    if se is None and not all(rows.constant_share >= hessians.SPANNED for rows in members):
        stacks = stacked([rows for rows in members if rows.constant_share >= hessians.SPANNED])
    if se not in STACKED:
        return
    members = [rows for stack in stacks for rows in stack.members]
    refit_together(members, [own for stack in stacks for own in stack.edges(se, rule)])
    with host.scope():
        host.map(lambda stack: stack.hand_out_sandwiches(se, rule), [] if clustered else stacks, "")
