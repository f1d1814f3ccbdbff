"""One design with its responses and weights, and the passes over its rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.primitives import GOLDEN, gather_rows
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
    blocks: list[passes.Block]
    nearness: np.ndarray  # (n,) 1 / reach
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

    def _whitening(self) -> Whitening:
        def gram(X: Array) -> np.ndarray:
            return self.backend.to_host(self.backend.run(passes.cross_products, X))

        grams = self.backend.map(gram, self._X_blocks, "surveying")
        whitener, trusted = whiten_gram(np.sum(grams, 0)[None] / self.n)
        if trusted[0]:
            return Whitening(np.ones(self.p, bool), whitener[0])
        return whiten_by_qr(np.asarray(self.X))

    @cached_property
    def _mean_weight(self) -> float | None:
        """That of the weights which all members share, if they do."""
        return self.w.mean() if self.w is not None and len(self.w) == 1 else None

    @cached_property
    def survey(self) -> Survey:
        backend, rows = self.backend, self.block_rows
        random = np.random.default_rng(0)  # fixed, so that the same input takes the same path
        directions = np.linalg.qr(random.normal(size=(self.rank, SKETCH_COLUMNS)))[0]
        sketch = self.whitener @ directions / np.sqrt(directions.shape[1])
        uniform = backend.place(random.random(rows, np.float32))
        y = backend.blocks(self.y, rows, axis=1)
        w = [None] * len(y) if self.w is None else backend.blocks(self.w, rows, axis=1)

        def work(number: int) -> tuple[passes.Block, np.ndarray, np.ndarray]:
            X, shift = self._X_blocks[number], number * GOLDEN % 1
            found = backend.run(
                passes.survey, X, w[number], self._mean_weight, sketch, uniform, shift
            )
            return passes.Block(X, y[number], w[number], *found[:2]), *backend.to_host(found[::2])

        blocks, nearness, totals = zip(*backend.map(work, range(len(y)), "surveying"), strict=True)
        return Survey(list(blocks), np.concatenate(nearness), np.sum(totals, 0))

    def sample(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        """About so many random rows, the important ones likelier, and how many each stands for."""
        rate, backend = size / self.n, self.backend
        parts = [backend.true_positions(block.priority < rate) for block in self.survey.blocks]
        index = np.concatenate([part + at * self.block_rows for at, part in enumerate(parts)])
        index = index[index < self.n]
        return index, self.stands_for(index, rate)

    def stands_for(self, index: np.ndarray, rate: Any) -> np.ndarray:
        w = None if self.w is None else self.w[0].take(index)
        importance = passes.importance(self.survey.nearness.take(index), w, self._mean_weight)
        return 1 / np.minimum(rate * importance, 1)

    def sweep(
        self, kernel: Callable[..., Any], members: Members, *arrays: np.ndarray, most: Any = np.inf
    ) -> tuple[np.ndarray, Ragged]:
        """One pass for all members: the kernel's sums, and the rows that it marks for each.

        Once a member has more than `most` marks, its further ones may be left out.
        """
        backend, blocks, count = self.backend, self.survey.blocks, len(members.tau)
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

    def score(self, members: Members, sides: np.ndarray) -> np.ndarray:
        """The loss's downhill gradient, from the sum of w x side."""
        totals = of_members(self.survey.totals, members.variant)
        score = (members.tau[:, None] - 0.5) * totals + sides / 2
        return score if members.pull is None else score + members.pull
