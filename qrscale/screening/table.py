"""One design with its responses and weights, and the passes over its rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.primitives import gather_rows
from qrscale.direct import Ragged, Task, of_members
from qrscale.problem.whitening import Whitening, whiten_by_qr, whiten_gram
from qrscale.screening import passes

# Leverage is estimated from this many random directions: enough to tell a rare row from the rest.
SKETCH_COLUMNS = 8


class Members(NamedTuple):
    """The problems to solve on a table."""

    tau: np.ndarray  # (B,)
    variant: np.ndarray  # (B,) which of the table's responses and weights each has
    pull: np.ndarray | None = None  # (B, p): pull'coef is subtracted from the loss

    def take(self, index: Any) -> "Members":
        pull = None if self.pull is None else self.pull[index]
        return Members(self.tau[index], self.variant[index], pull)


class Survey(NamedTuple):
    reach: np.ndarray  # (n,) how far a row's fitted value moves with the plane; about 1 on average
    priority: np.ndarray  # (n,) uniform on (0, 1 / importance)
    importance: np.ndarray  # (n,) how much likelier than average a row is to be sampled
    totals: np.ndarray  # (1 or R, p) the sum of w x


class Table:
    """Rows X (n, p) with R variants of the response and weights, each (1 or R, n)."""

    def __init__(
        self,
        X: Array,
        y: np.ndarray,
        w: np.ndarray | None,
        backend: Backend,
        members: int,
        whitening: Whitening | None = None,
    ) -> None:
        self.X, self.y, self.w, self.backend = backend.place(X), y, w, backend
        self.n, self.p = X.shape
        breadth = max(min(members, backend.members_at_once), self.p // 2, 8)
        most = 2 ** (backend.block_size // breadth).bit_length() // 2
        self.block_rows = min(max(most, 2**10), backend.padded(self.n))
        self.kept, self.whitener = whitening or self._whitening()
        self.rank = self.whitener.shape[1]

    @cached_property
    def _X_blocks(self) -> list[Array]:
        return self.backend.blocks(self.X, self.block_rows)

    @cached_property
    def _w_blocks(self) -> list[Any]:
        if self.w is None:
            return [None] * len(self._X_blocks)
        return self.backend.blocks(self.w, self.block_rows, axis=1)

    @cached_property
    def _blocks(self) -> list[passes.Block]:
        split, rows = self.backend.blocks, self.block_rows
        scales = split(1 / self.survey.reach, rows), split(self.survey.priority, rows)
        parts = zip(self._X_blocks, split(self.y, rows, 1), self._w_blocks, *scales, strict=True)
        return [passes.Block(*part) for part in parts]

    def _each(self, kernel: Callable[..., Any], *blocks: list[Any]) -> list[Any]:
        def work(arrays: tuple[Any, ...]) -> Any:
            return self.backend.to_host(self.backend.run(kernel, *arrays))

        return self.backend.map(work, list(zip(*blocks, strict=True)), "surveying")

    def _whitening(self) -> Whitening:
        gram = sum(self._each(passes.cross_products, self._X_blocks)) / self.n
        whitener, trusted = whiten_gram(np.asarray(gram)[None])
        if trusted[0]:
            return Whitening(np.ones(self.p, bool), whitener[0])
        return whiten_by_qr(np.asarray(self.X))

    @cached_property
    def survey(self) -> Survey:
        random = np.random.default_rng(0)  # fixed, so that the same input takes the same path
        directions = np.linalg.qr(random.normal(size=(self.rank, SKETCH_COLUMNS)))[0]
        sketch = self.whitener @ directions / np.sqrt(2 * directions.shape[1])
        sketches = [sketch] * len(self._X_blocks)
        parts = self._each(passes.leverages, self._X_blocks, self._w_blocks, sketches)
        # The plane's error at a row grows as the root of its leverage. The line above that root
        # also keeps a few rows of every rare category near the plane.
        reach = np.concatenate([part[0] for part in parts])[: self.n]
        reach += 0.5
        importance = reach
        if self.w is not None and len(self.w) == 1:
            importance = reach * (0.5 + self.w[0] * (0.5 / self.w.mean()))
        priority = random.random(self.n, np.float32)
        priority /= importance
        return Survey(reach, priority, importance, sum(part[1] for part in parts))

    def sweep(
        self, kernel: Callable[..., Any], members: Members, *arrays: np.ndarray, most: Any = np.inf
    ) -> tuple[np.ndarray, Ragged]:
        """One pass for all members: the kernel's sums, and the rows that it marks for each.

        Once a member has more than `most` marks, its further ones may be left out.
        """
        backend, blocks, count = self.backend, self._blocks, len(members.tau)
        filled = np.minimum(np.arange(backend.padded(count, steps=4)), count - 1)
        arguments = [array[filled] for array in (members.variant, *arrays)]
        room = np.full(len(filled), -1.0)
        room[:count] = most

        def work(number: int) -> tuple[np.ndarray, np.ndarray]:
            sums, mask = backend.run(kernel, blocks[number], *arguments)
            member, row = np.divmod(backend.true_positions(mask), mask.shape[1])
            row += number * self.block_rows
            wanted = (room[member] >= 0) & (row < self.n)
            room[:] -= np.bincount(member[wanted], minlength=len(room))
            return backend.to_host(sums), (member * self.n + row)[wanted]

        parts = backend.map(work, range(len(blocks)), "screening")
        marks = np.sort(np.concatenate([part[1] for part in parts]))
        bounds = np.searchsorted(marks, np.arange(count + 1) * self.n)
        return np.sum([part[0] for part in parts], 0)[:count], Ragged(marks % self.n, bounds)

    def take(self, variant: np.ndarray, index: np.ndarray) -> tuple[Array, np.ndarray, np.ndarray]:
        """X, y and w at the rows `index` (1 or B, m)."""

        def of(values: np.ndarray) -> np.ndarray:
            return values[0].take(index) if len(values) == 1 else values[variant[:, None], index]

        X = gather_rows(self.X, index)
        return X, of(self.y), np.ones(index.shape) if self.w is None else of(self.w)

    def task(self, members: Members, index: np.ndarray, scale: np.ndarray) -> Task:
        """The members' problems on the rows `index`, with their weights times `scale`."""
        X, y, w = self.take(members.variant, index)
        return Task(X, y, w * scale, members.tau, self.whitener[None], pull=members.pull)

    def score(self, members: Members, sides: np.ndarray, without: Any = 0.0) -> np.ndarray:
        """The loss's downhill gradient, from the sum of w x side and less some rows' sum of w x."""
        totals = of_members(self.survey.totals, members.variant) - without
        score = (members.tau[:, None] - 0.5) * totals + sides / 2
        return score if members.pull is None else score + members.pull
