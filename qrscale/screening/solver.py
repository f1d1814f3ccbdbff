"""Feeding members of any sizes to the kernel, a slice at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.memory import require_memory
from qrscale.design.constraints import Inequalities
from qrscale.screening import direct
from qrscale.screening.direct import Solution, Task

SIMPLEX_ROWS = 1000  # up to which a line takes fewer pivots than the interior point takes steps
DESIGN_COPIES = 4  # that a solver holds
VECTORS = 24  # beside them

type TaskOf = Callable[[np.ndarray, int], Task]  # some members' task, padded to so many rows


def of_members(array: Array, members: np.ndarray) -> Array:
    """The members' part of an array, unless they all share it."""
    return array if len(array) == 1 else array[members]


@dataclass(frozen=True)
class Solver:
    """A method on a backend, for members of the given sizes."""

    backend: Backend
    method: str
    constraints: Inequalities | None = None

    def for_stragglers(self) -> Solver:
        return replace(self, backend=self.backend.for_stragglers())

    def method_for(self, rows: int, columns: int) -> str:
        if self.method != "auto":
            return self.method
        return "simplex" if columns <= 2 and rows <= SIMPLEX_ROWS else "ipm"

    def solve(self, task: TaskOf, sizes: np.ndarray, columns: int) -> Solution:
        method, rows = self.method_for(sizes.sum(), columns), int(sizes.max())

        def work(members: np.ndarray, rows: int) -> tuple[Array, ...]:
            own = task(members, rows)._replace(constraints=self.constraints)
            return self.backend.run_members(direct.solve, own, method=method)

        numbers = rows * (DESIGN_COPIES * columns + VECTORS)
        require_memory(8 * numbers, f"solving on {rows:,} rows of {columns:,} columns at once")
        return Solution(*self.backend.map_members(work, sizes, columns, "solving"))


def numpy_seconds(rows: float, columns: int) -> float:
    """About how long NumPy takes to solve so many rows in all, as fitted to the benchmarks."""
    return 1e-9 * rows * (400 + columns * (15 + columns / 4))
