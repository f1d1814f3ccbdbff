"""Running kernels compiled, on this process's JAX devices."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from qrscale.backend.primitives import Array, gather_rows
from qrscale.backend.runner import Backend, Result

LEAST_ROWS = 32
USUAL_SHARE = 0.9  # of the members, that are padded to one size if they are near it
RUN_LENGTH = 128  # entries of a mask that are counted together
# A compiled solver takes hundreds of memory mappings, and a process that has 65,530 crashes.
KEPT_SOLVERS = 24
KEPT_PASSES = 256


def _signature(arrays: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(arrays)
    return structure, *map(np.shape, leaves)


@lru_cache(KEPT_PASSES)
def _compiled(kernel: Callable[..., Any], _signature: Any, **settings: Any) -> Callable[..., Any]:
    return jax.jit(partial(kernel, **settings))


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

    return jax.jit(solve)


class JaxBackend(Backend):
    @contextmanager
    def scope(self) -> Iterator[None]:
        with (
            super().scope(),
            jax.enable_x64(True),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
            jax.default_matmul_precision("highest"),  # a GPU's default float32 has three digits
        ):
            yield

    def run(self, kernel: Callable[..., Result], *arrays: Any, **settings: Any) -> Result:
        return _compiled(kernel, _signature(arrays), **settings)(*arrays)

    def run_members(self, kernel: Callable[..., Result], task: Any, **settings: Any) -> Result:
        return _compiled_solver(kernel, _signature(task), **settings)(task)

    def blocks(self, array: Array, rows: int, axis: int = 0) -> list[Array]:
        *whole, last = super().blocks(array, rows, axis)
        padding = [(0, 0)] * array.ndim
        padding[axis] = (0, rows - last.shape[axis])
        return jax.device_put([*whole, last.__array_namespace__().pad(last, padding)])

    def padded(self, size: int, steps: int = 2) -> int:
        unit = max(1, 2 ** (int(size).bit_length() - 1) // steps)
        return -(-int(size) // unit) * unit

    def to_host(self, result: Result) -> Result:
        return jax.tree.map(np.asarray, result)

    def slices(self, sizes: np.ndarray, columns: int) -> Iterator[tuple[np.ndarray, int]]:
        """Slices of few shapes. The last of each shape is filled by repeating its members."""
        devices = jax.local_device_count() if len(sizes) > 1 else 1
        usual = max(int(np.sort(sizes)[int(USUAL_SHARE * len(sizes))]), LEAST_ROWS)
        usual = self.padded(usual, steps=2 if np.ptp(sizes) else 4)
        padded = 2 ** np.frexp(np.maximum(sizes, LEAST_ROWS) - 1)[1]
        padded[(sizes <= usual) & (3 * sizes > usual)] = usual
        for rows in np.unique(padded).tolist():
            members = np.flatnonzero(padded == rows)
            most = 2 ** (self.slice_members(rows, columns).bit_length() - 1)
            count = devices * min(most, self.padded(-(-len(sizes) // devices), steps=1))
            for at in range(0, len(members), count):
                yield np.resize(members[at : at + count], count), rows


class AcceleratorBackend(JaxBackend):
    """Keeps the design on the device, and brings back only what is small."""

    def place(self, array: Array) -> Array:
        return jnp.asarray(array)

    def fetch(self, array: Array, rows: np.ndarray) -> np.ndarray:
        filled = np.pad(rows, (0, self.padded(max(len(rows), 2**10), steps=1) - len(rows)))
        return np.asarray(self.run(gather_rows, array, filled))[: len(rows)]

    def true_positions(self, mask: Array) -> np.ndarray:
        runs, ends = self.run(_count_in_runs, mask)
        count = int(ends[-1])
        size = self.padded(max(count, 2**16), steps=1)
        return np.asarray(self.run(_first_true, runs, ends, size=size))[:count]


def _count_in_runs(mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    runs = jnp.pad(mask.ravel(), (0, -mask.size % RUN_LENGTH)).reshape(-1, RUN_LENGTH)
    return runs, runs.sum(-1, dtype=jnp.int32).cumsum()


def _first_true(runs: jax.Array, ends: jax.Array, *, size: int) -> jax.Array:
    """`flatnonzero` without its running sum over the whole of a sparse mask."""
    wanted = jnp.arange(size)
    run = jnp.searchsorted(ends, wanted, side="right", method="scan_unrolled")
    within = wanted - jnp.where(run > 0, ends[run - 1], 0)
    return run.astype(int) * RUN_LENGTH + (
        runs[run].cumsum(-1, dtype=jnp.int16) <= within[:, None]
    ).sum(-1)


def has_one_cpu() -> bool:
    return [device.platform for device in jax.local_devices()] == ["cpu"]


def jax_backend(progress: bool | None) -> Backend:
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return JaxBackend(progress, block_size=2**19, slice_size=2**18)
    # Several threads each hold a few arrays of this many 8-byte numbers.
    size = 2 ** (device.memory_stats()["bytes_limit"] // 256).bit_length() // 2
    return AcceleratorBackend(
        progress,
        block_size=size,
        slice_size=size,
        band_size=size,
        members_at_once=1024,
        swept_per_solved=2500,
    )
