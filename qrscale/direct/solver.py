"""Feeding members of any sizes to the kernel, a slice at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.memory import require_memory
from qrscale.direct import kernel
from qrscale.direct.kernel import Solution, Task

SIMPLEX_ROWS = 1000  # up to which a line takes fewer pivots than the interior point takes steps
DESIGN_COPIES = 4  # that a solver holds
VECTORS = 24  # beside them

TaskOf = Callable[[np.ndarray, int], Task]  # some members' task, padded to so many rows


def of_members(array: Array, members: np.ndarray) -> Array:
    """The members' part of an array, unless they all share it."""
    return array if len(array) == 1 else array[members]


class Ragged(NamedTuple):
    """Row numbers for each member: member b has rows[bounds[b] : bounds[b + 1]]."""

    rows: np.ndarray
    bounds: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[np.ndarray]) -> "Ragged":
        return cls(np.concatenate(parts), np.cumsum([0, *map(len, parts)]))

    @property
    def sizes(self) -> np.ndarray:
        return np.diff(self.bounds)

    def part(self, member: int | np.integer) -> np.ndarray:
        return self.rows[self.bounds[member] : self.bounds[member + 1]]

    def without(self, other: "Ragged") -> "Ragged":
        """Each member's rows that `other`, whose rows are sorted, does not give it."""
        span = max(self.rows.max(initial=0), other.rows.max(initial=0)) + 1
        mine, theirs = (
            r.rows + span * np.arange(len(r.sizes)).repeat(r.sizes) for r in (self, other)
        )
        new = np.append(theirs, -1)[np.searchsorted(theirs, mine)] != mine
        return Ragged(self.rows[new], np.append(0, np.cumsum(new))[self.bounds])

    def padded(self, members: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The members' rows as (B, size), each filled with its last, and which are no filling."""
        at, end = self.bounds[members, None] + np.arange(size), self.bounds[members + 1, None]
        rows = self.rows if len(self.rows) else np.zeros(1, int)
        return rows[np.minimum(at, end - 1)], at < end


@dataclass(frozen=True)
class Solver:
    """A method on a backend, for members of the given sizes."""

    backend: Backend
    method: str

    def solve(self, task: TaskOf, sizes: np.ndarray, columns: int) -> Solution:
        method = self.method
        if method == "auto":
            method = "simplex" if columns <= 2 and sizes.sum() <= SIMPLEX_ROWS else "ipm"
        return Solution(*self._map(kernel.solve, method, task, sizes, columns))

    def approximate(self, task: TaskOf, sizes: np.ndarray, columns: int) -> np.ndarray:
        return self._map(kernel.approximate, "ipm", task, sizes, columns)[0]

    def for_stragglers(self, sizes: np.ndarray, columns: int) -> "Solver":
        """A few members that need another round are not worth compiling their shape for."""
        if numpy_seconds(float(sizes.sum()), columns) > self.backend.straggler_seconds:
            return self
        return Solver(Backend(self.backend.progress), self.method)

    def _map(
        self, solve: Callable[..., Any], method: str, task: TaskOf, sizes: np.ndarray, columns: int
    ) -> list[np.ndarray]:
        def work(members: np.ndarray, rows: int) -> tuple[Array, ...]:
            return self.backend.run_members(solve, task(members, rows), method=method)

        rows = int(sizes.max())
        numbers = rows * (DESIGN_COPIES * columns + VECTORS)
        require_memory(8 * numbers, f"solving on {rows:,} rows of {columns:,} columns at once")
        return self.backend.map_members(work, sizes, columns, "solving")


def numpy_seconds(rows: float, columns: int) -> float:
    """About how long NumPy takes to solve so many rows in all, as fitted to the benchmarks."""
    return 1e-9 * rows * (400 + columns * (15 + columns / 4))
