"""Running kernels compiled, on this process's JAX devices."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from threading import Lock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from qrscale.backend.borrowed import Borrowed
from qrscale.backend.memory import count_mappings, release_freed_memory
from qrscale.backend.primitives import Array
from qrscale.backend.runner import Backend
from qrscale.backend.threads import thread_count

LEAST_ROWS = 32
MOST_SIZES = 4  # that members are padded to: each takes seconds to compile for
FREE_PADDING = 0.25  # of all rows: a size that spares fewer is not worth its compilation
LEAST_LENT_BLOCKS = 4  # a shorter design is copied as quickly as its ends are
SMALL_GPU_BYTES = 2**32  # assumed where a device does not tell
KEPT_SOLVERS = 24
KEPT_PASSES = 256
MOST_MAPPINGS = 50_000  # of memory: a fit's program takes a thousand, and Linux allows 65,530

_looking_up = Lock()  # or threads that both miss a cache would each compile


def _signature(arrays: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, *map(np.shape, leaves)


class _Program:
    """A function that is compiled at its first call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.fresh = jax.jit(function), True

    def __call__(self, *arrays: Any) -> Any:
        if not self.fresh:
            return self.function(*arrays)
        if count_mappings() > MOST_MAPPINGS:
            _compiled.cache_clear()
            _compiled_solver.cache_clear()
            gc.collect()
        result, self.fresh = self.function(*arrays), False
        release_freed_memory()
        return result


@lru_cache(KEPT_PASSES)
def _compiled(kernel: Callable[..., Any], _signature: Any, **settings: Any) -> Callable[..., Any]:
    return _Program(partial(kernel, **settings))


@lru_cache(KEPT_SOLVERS)
def _compiled_solver(
    kernel: Callable[..., Any], _signature: Any, **settings: Any
) -> Callable[..., Any]:
    """The kernel with its members dealt out among this process's devices, each on its own."""
    devices, by_member = jax.local_devices(), PartitionSpec("members")

    def solve(task: Any) -> Any:
        on_one = partial(kernel, **settings)
        if len(devices) == 1 or len(task.tau) % len(devices):
            return on_one(task)
        specs = jax.tree.map(lambda a: by_member if a.shape[:1] > (1,) else PartitionSpec(), task)
        mesh = Mesh(devices, "members")
        return jax.shard_map(
            on_one, mesh=mesh, in_specs=(specs,), out_specs=by_member, check_vma=False
        )(task)

    return _Program(solve)


@dataclass(frozen=True)
class JaxBackend(Backend):
    shares_memory: bool = True  # with the host

    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            super().scope(),
            jax.enable_x64(True),
            jax.set_mesh(None),  # the caller's would clash with ours
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            # A GPU's default float32 has three digits, and a CPU's quick products need the default.
            jax.default_matmul_precision("default" if self.shares_memory else "highest"),
        ):
            yield

    def run[Result](self, kernel: Callable[..., Result], *arrays: Any, **settings: Any) -> Result:
        with _looking_up:
            program = _compiled(kernel, _signature(arrays), **settings)
        return program(*arrays)

    def run_members[Result](
        self, kernel: Callable[..., Result], task: Any, **settings: Any
    ) -> Result:
        if any(getattr(part, "committed", False) for part in task):  # it may not leave its device
            return self.run(kernel, task, **settings)
        with _looking_up:
            program = _compiled_solver(kernel, _signature(task), **settings)
        return program(task)

    def place(self, array: Array) -> Array:
        return jnp.asarray(array)

    def lend(self, X: Array, block: int) -> Array:
        in_one_piece = isinstance(X, np.ndarray) and X.flags.forc and X.flags.aligned
        if in_one_piece and len(X) > LEAST_LENT_BLOCKS * block and self.shares_memory:
            return Borrowed.of(X, block)
        return self.place(X)

    def capacity(self, count: int, usual: int) -> int:
        return usual * 2 ** ((count - 1) // usual).bit_length()

    def programs(self) -> int:
        """XLA runs a loop of small operations on one core."""
        return thread_count() if self.shares_memory else 1

    def for_stragglers(self) -> Backend:
        """A CPU solves them on NumPy in less time than it would compile for."""
        return Backend(self.progress) if self.shares_memory else self

    def in_step(self, rows: int, columns: int) -> int:
        """Each number of them would be compiled for."""
        return 1

    def equal_shares(self, items: np.ndarray, most: int) -> list[np.ndarray]:
        """The last is filled by repeating its items."""
        size = min(2 ** (most.bit_length() - 1), self.padded(len(items), steps=1))
        return [np.resize(items[at : at + size], size) for at in range(0, len(items), size)]

    def padded(self, size: int, steps: int = 2) -> int:
        unit = max(1, 2 ** (int(size).bit_length() - 1) // steps)
        return -(-int(size) // unit) * unit

    def to_host[Result](self, result: Result) -> Result:
        return jax.device_get(result)

    def slices(self, sizes: np.ndarray, columns: int) -> Iterator[tuple[np.ndarray, int]]:
        """Slices of few shapes. The last of each shape is filled by repeating its members."""
        devices = jax.local_device_count() if len(sizes) > 1 else 1
        steps = 2 if np.ptp(sizes) else 4
        distinct, back = np.unique(np.maximum(sizes, LEAST_ROWS), return_inverse=True)
        padded = _few_sizes(np.array([self.padded(size, steps) for size in distinct])[back])
        for rows in np.unique(padded).tolist():
            members = np.flatnonzero(padded == rows)
            most = 2 ** (self.slice_members(rows, columns).bit_length() - 1)
            share = -(-len(members) // devices)
            count = devices * min(most, self.padded(share, 1 if len(members) == len(sizes) else 4))
            for at in range(0, len(members), count):
                yield np.resize(members[at : at + count], count), rows


def _few_sizes(sizes: np.ndarray) -> np.ndarray:
    """Each raised to one of a few, by merging a size into the next wherever that pads least."""
    kept, counts = np.unique(sizes, return_counts=True)
    while len(kept) > 1:
        padding = np.diff(kept) * counts[:-1]
        at = padding.argmin()
        if len(kept) <= MOST_SIZES and padding[at] > FREE_PADDING * sizes.sum():
            break
        counts[at + 1] += counts[at]
        kept, counts = np.delete(kept, at), np.delete(counts, at)
    return kept[np.searchsorted(kept, sizes)]


ON_CPU = JaxBackend(block_size=2**18, slice_size=2**18, window_size=2**20)


def jax_backend(progress: bool | None) -> Backend:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return replace(ON_CPU, progress=progress)
    if device.platform != "gpu":
        raise ValueError(
            f"backend='jax' needs float64, which JAX's {device.platform} device lacks; "
            "pass backend='numpy', or set JAX_PLATFORMS=cpu"
        )
    memory = (device.memory_stats() or {}).get("bytes_limit", SMALL_GPU_BYTES)
    return replace(on_gpu(memory), progress=progress)


def on_gpu(memory: int) -> JaxBackend:
    size = 2 ** (memory // 512).bit_length() // 2  # eight threads each hold up to eight such arrays
    return JaxBackend(
        block_size=size,
        slice_size=size,
        window_size=4 * size,  # this counts all of a program's long arrays
        members_at_once=1024,
        shares_memory=False,
    )
