"""A bootstrap of every member of a batch."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from qrscale.backend.memory import require_memory
from qrscale.inference.joint_draws import is_drawn_whole, resample_together
from qrscale.inference.resamples import Resamples
from qrscale.inference.stacks import stacked
from qrscale.results.batch import Batch
from qrscale.results.batch_summary import BatchSummary, ByMember, Member, of_each_member
from qrscale.results.bootstrap import (
    REFITTED,
    Bootstrap,
    Request,
    finished,
    requested,
    require_request,
)
from qrscale.results.statistics import Interval

HELD_COPIES = 3  # of all the draws: each member's two arrays, and their stack


def bootstrap_batch(batch: Batch, draws: int, seed: Any, **options: Any) -> BatchBootstrap:
    require_request(draws, options["scheme"], seed)
    size = 8 * HELD_COPIES * int(draws) * batch.solution.coef.size
    require_memory(size, f"a bootstrap of {draws:,} draws for each of {len(batch):,} fits")
    seeds = np.random.SeedSequence(seed).generate_state(len(batch), np.uint64).tolist()

    def resample(share: list[Member], scheme: str, cluster: Any) -> list[Callable[[], Bootstrap]]:
        def request(own: Member) -> Request:
            rows = own.rows if own.is_short else None
            return requested(own.fit, rows, draws, scheme, cluster, seeds[own.position])

        stacked([own.rows for own in share if own.is_short])
        joint = {}
        for own in share:
            if scheme in REFITTED and own.is_short and is_drawn_whole(own.rows):
                with suppress(ValueError):  # which is raised again below
                    joint[own.position] = request(own)
        schemes = [Resamples(r.rows.estimate, scheme, r.codes, r.seed) for r in joint.values()]
        found = dict(zip(joint, resample_together(schemes, int(draws)), strict=True))

        def finish(own: Member) -> Bootstrap:
            return finished(joint.get(own.position) or request(own), found.get(own.position))

        return [partial(finish, own) for own in share]

    return BatchBootstrap(batch, of_each_member(batch, resample, "bootstraps", **options))


class BatchBootstrap(ByMember):
    """The bootstraps of a batch's members, as arrays that are NaN where a member has none."""

    noun = "bootstrap"

    def __init__(self, batch: Batch, bootstraps: dict[int, Bootstrap]) -> None:
        super().__init__(batch, bootstraps)
        first = next(iter(bootstraps.values()))
        self.draws, self.scheme, self.exact = first.draws, first.scheme, first.exact

    @property
    def coef(self) -> np.ndarray:
        """(B, draws, k, p)"""
        return self._stacked(lambda own: own.coef)

    @property
    def se(self) -> np.ndarray:
        """The standard deviation of the draws, shaped as the batch's `coef`."""
        return self._stacked(lambda own: own.se)

    @property
    def n_failed(self) -> np.ndarray:
        """(B, k) how many resamples were singular or unbounded."""
        return self._stacked(lambda own: own.n_failed)

    def summary(self, level: float = 0.95) -> BatchSummary:
        """`Bootstrap.summary` of each member."""
        return BatchSummary(self._batch, {i: own.summary(level) for i, own in self._own.items()})

    def interval(self, level: float = 0.95) -> Interval:
        """`Bootstrap.interval` of each member."""
        return self._limits(lambda own: own.interval(level))

    def band(self, level: float = 0.95) -> Interval:
        """`Bootstrap.band` of each member."""
        return self._limits(lambda own: own.band(level))

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def _state(self) -> dict[str, Any]:
        return {"batch": self._batch, "bootstraps": self._own}

    def _limits(self, of: Callable[[Bootstrap], Interval]) -> Interval:
        return Interval(*self._stacked(of).swapaxes(0, 1))
