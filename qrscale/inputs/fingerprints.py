"""Checksums that tell when the caller's data, which a fit only refers to, have changed."""

import re
from collections.abc import Iterable
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
lazy import narwhals

from qrscale.backend import Backend
from qrscale.backend.loops import quiet
from qrscale.backend.tally import Tally
from qrscale.backend.threads import map_threads
from qrscale.inputs.frames import index_of
from qrscale.inputs.sample import Chunk, Sample, Stream
from qrscale.inputs.sparsity import is_sparse
from qrscale.inputs.values import is_jax

# Words are added up in so many lanes, at the speed of memory. It is prime, so that a column, or a
# block of a round number of rows, spreads over all lanes.
LANES = 4093
BLOCK_WORDS = 2**20  # that a thread takes at once, and copies if they have gaps in memory
SHORT_WORDS = 2**17  # of several problems at once, which stay in the cache
NUMPY_TYPE = re.compile(r"(U?Int|Float)(8|16|32|64)")
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio
POWERS = np.cumprod(np.full(LANES, MULTIPLIER))


def of_sample(sample: Sample | Stream) -> np.ndarray:
    """(B, 3) checksums of X, y and the weights of each problem; 0 for what cannot change."""
    if isinstance(sample, Sample):
        return _of_rows(Chunk(sample.X, sample.y, sample.weights))

    def work(first: int, rows: Chunk) -> Tally:
        return (_of_rows(rows) * np.uint64(2 * first + 1),)

    return sample.fold(work, Backend(progress=False), "")[0]


def of_columns(table: Any, names: Any = None) -> dict[Any, int]:
    """The checksums of a frame's columns that can still be written to from outside."""
    if index_of(table) is not None:  # pandas copies a column before it writes to it
        return {}
    frame = narwhals.from_native(table)  # its numbers may be a NumPy array's memory
    shared = [name for name, kind in frame.schema.items() if NUMPY_TYPE.fullmatch(str(kind))]
    columns = ((name, frame[name].to_numpy()) for name in shared if not names or name in names)
    return {name: _checksum(_as_words(values), 1).item() for name, values in columns}


def _as_words(values: np.ndarray) -> np.ndarray:
    return values if values.itemsize == 8 else values.astype(np.float64)


def _of_rows(rows: Chunk) -> np.ndarray:
    sums = [
        np.zeros(1, np.uint64)
        if array is None or is_jax(array) or is_sparse(array)
        else _checksum(array, axes)
        for array, axes in zip(rows, (2, 1, 1), strict=True)
    ]
    return np.column_stack(np.broadcast_arrays(*sums))


def _checksum(array: np.ndarray, axes: int) -> np.ndarray:
    """(B,) over the last axes of 8-byte values, where B is 1 if there are no others."""
    words = np.asarray(array).view(np.uint64)
    words = words if words.ndim > axes else words[None]
    if axes == 2 and words.strides[1] < words.strides[2]:
        words = words.mT  # so as to read in the order of memory
    step = max(1, BLOCK_WORDS * words.shape[1] // max(words[0].size, 1))
    together = max(1, SHORT_WORDS // max(words[0].size, 1))
    starts, firsts = range(0, max(words.shape[1], 1), step), range(0, len(words), together)

    def of_block(place: tuple[int, int]) -> np.ndarray:
        start, first = place
        block = words[first : first + together, start : start + step]
        block = block.reshape(len(block), -1)
        even = block.shape[1] // LANES * LANES
        sums = [block[:, :even].reshape(len(block), -1, LANES).sum(axis=1)] if even else []
        # The shift brings signs and exponents down, where the products do not lose them.
        parts = [*sums, block[:, even:]]
        return _in_order((lanes ^ (lanes >> 29)) @ POWERS[: lanes.shape[1]] for lanes in parts)

    found = map_threads(of_block, list(product(starts, firsts)), quiet, iter)
    return _in_order(np.concatenate(found).reshape(len(starts), -1))


def _in_order(checksums: Iterable[np.ndarray]) -> np.ndarray:
    return reduce(lambda total, next_: total * MULTIPLIER + next_, checksums)
