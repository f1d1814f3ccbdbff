"""Feeding members of any sizes to the kernel, a slice at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.direct import kernel
from qrscale.direct.kernel import Solution, Task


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

    def part(self, member: int) -> np.ndarray:
        return self.rows[self.bounds[member] : self.bounds[member + 1]]

    def padded(self, members: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
        """The members' rows as (B, size), each filled with its last, and which are no filling."""
        at, end = self.bounds[members, None] + np.arange(size), self.bounds[members + 1, None]
        rows = self.rows if len(self.rows) else np.zeros(1, int)
        return rows[np.minimum(at, end - 1)], at < end


@dataclass(frozen=True)
class Solver:
    """A method on a backend. `task(members, rows)` builds a slice's task, padded to `rows`."""

    backend: Backend
    method: str

    def solve(
        self, task: Callable[[np.ndarray, int], Task], sizes: np.ndarray, columns: int
    ) -> Solution:
        def work(members: np.ndarray, rows: int) -> Solution:
            return self.backend.run(
                kernel.solve, task(members, rows), method=self._method(rows, columns)
            )

        return Solution(*self.backend.map_members(work, sizes, columns, "solving"))

    def approximate(
        self, task: Callable[[np.ndarray, int], Task], sizes: np.ndarray, columns: int
    ) -> np.ndarray:
        def work(members: np.ndarray, rows: int) -> tuple[Array]:
            return self.backend.run(kernel.approximate, task(members, rows), method="ipm")

        return self.backend.map_members(work, sizes, columns, "pilot")[0]

    def _method(self, rows: int, columns: int) -> str:
        return "ipm" if self.method == "auto" else self.method
