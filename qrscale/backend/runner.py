"""Running kernels over blocks of rows and slices of members, on NumPy unless JAX is chosen."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from qrscale.backend.loops import each, quiet
from qrscale.backend.memory import reuse_freed_memory
from qrscale.backend.primitives import Array
from qrscale.backend.progress import with_progress
from qrscale.backend.tally import Combine, Tally, merged
from qrscale.backend.threads import map_threads, serial_blas

FOLD_SHARES = 64  # enough to keep the threads level, and few enough that their sums stay small
ALIKE = 2  # members within this factor of each other's size are padded to one


@dataclass(frozen=True)
class Backend:
    """Runs kernels uncompiled, on NumPy."""

    progress: bool | None = None
    # Sizes, in numbers, that keep a kernel's arrays in cache.
    block_size: int = 2**18
    slice_size: int = 3 * 2**19
    window_size: int = 2**22
    members_at_once: int = 128  # that share a pass over the rows

    @contextmanager
    def scope(self) -> Iterator[None]:
        """The settings that kernels need, for as long as the calling thread runs them."""
        reuse_freed_memory()
        with serial_blas(), quiet():
            yield

    def run[Result](self, kernel: Callable[..., Result], *arrays: Any, **settings: Any) -> Result:
        """Call a kernel. Arrays go by position and hashable settings by keyword."""
        return kernel(*each(_on_host, arrays), **settings)

    def run_members[Result](
        self, kernel: Callable[..., Result], task: Any, **settings: Any
    ) -> Result:
        """`run` on a record of arrays that lead with the members, or with 1 if all share them."""
        return self.run(kernel, task, **settings)

    def place(self, array: Array) -> Array:
        """The array where rows are best gathered from."""
        return np.asarray(array)

    def place_rows(self, array: Array) -> Array:
        """`place` for gathering between programs, where JAX would compile for every shape."""
        return self.for_stragglers().place(array)

    def lend(self, X: Array, block: int) -> Array:
        """A design for programs that read it in blocks of so many rows, uncopied if possible."""
        return self.place(X)

    def for_stragglers(self) -> Backend:
        """For the few members that need programs of other shapes."""
        return self

    def padded(self, size: int, steps: int = 2) -> int:
        """The size to pad to, so that few shapes occur: `steps` for each doubling."""
        return size

    def to_host[Result](self, result: Result) -> Result:
        return result

    def capacity(self, count: int, usual: int) -> int:
        """The room to give so many rows, where the `usual` room has been compiled for."""
        return count

    def programs(self) -> int:
        """How many to run at once, each for a share of the members. NumPy's have threads within."""
        return 1

    def in_step(self, rows: int, columns: int) -> int:
        """How many members of this size to refine together, though they finish one by one."""
        return self.slice_members(rows, columns)

    def equal_shares(self, items: np.ndarray, most: int) -> list[np.ndarray]:
        """`shares`, of few lengths where each must be compiled for."""
        return self.shares(items, most)

    def shares(self, items: np.ndarray, most: int) -> list[np.ndarray]:
        """Even shares of at most so many items: an even number of them, for the threads."""
        full = len(items) / max(most, 1)
        return np.array_split(items, min(1 if full <= 1 else 2 * math.ceil(full / 2), len(items)))

    def map[Item, Result](
        self, work: Callable[[Item], Result], items: Sequence[Item], label: str
    ) -> list[Result]:
        """`work` on each item, in threads. The caller is within `scope` already."""
        watch = partial(with_progress, total=len(items), label=label, show=self.progress)
        return map_threads(work, items, self.scope, watch)

    def fold[Item](
        self,
        work: Callable[[Item], Tally],
        items: Sequence[Item],
        label: str,
        combine: Combine = np.add,
    ) -> Tally:
        """Merge the items' tallies, in an order that does not depend on the threads."""
        size = len(items) // FOLD_SHARES + 1
        shares = [items[at : at + size] for at in range(0, len(items), size)]
        tallies = self.map(lambda share: merged(map(work, share), combine), shares, label)
        return merged(tallies, combine)

    def slices(self, sizes: np.ndarray, columns: int) -> Iterator[tuple[np.ndarray, int]]:
        """Members of like size, a cache's worth at a time, with the rows to pad them to."""
        waiting = np.argsort(-sizes, kind="stable")
        while len(waiting):
            alike = int((ALIKE * sizes[waiting] >= sizes[waiting[0]]).sum())
            most = self.slice_members(int(sizes[waiting[0]]), columns)
            for members in self.shares(waiting[:alike], most):
                yield members, int(sizes[members[0]])
            waiting = waiting[alike:]

    def slice_members(self, rows: int, columns: int) -> int:
        vectors = 12  # that a solver holds beside the design
        return max(1, self.slice_size // ((rows + columns) * (columns + vectors)))

    def map_members(
        self,
        work: Callable[[np.ndarray, int], tuple[Array, ...]],
        sizes: np.ndarray,
        columns: int,
        label: str,
    ) -> list[np.ndarray]:
        """Call `work(members, rows)` on slices, and put its arrays in the members' order."""
        slices = list(self.slices(sizes, columns))
        parts = self.map(lambda part: self.to_host(work(*part)), slices, label)
        place = np.empty(len(sizes), int)
        order = np.concatenate([members for members, _ in slices])
        place[order] = np.arange(len(order))
        return [np.concatenate(field)[place] for field in zip(*parts, strict=True)]


def _on_host(value: Any) -> Any:
    return np.asarray(value) if hasattr(value, "devices") else value
