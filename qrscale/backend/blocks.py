"""Passes over blocks of rows, and the masks that they leave, within a kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np
lazy import jax
lazy import jax.numpy as jnp

from qrscale.backend.loops import quiet, while_loop
from qrscale.backend.primitives import Array, namespace
from qrscale.backend.threads import map_threads

WORD = 32  # rows of a mask that are packed together
RUN = 512  # rows that are added up at a time: over more, the rounding of equal terms piles up
SHARES = 16  # enough to keep the threads level, and few enough that their sums stay small
LEAST_SHARE = 2  # blocks: fewer are done before another thread wakes

type Work = Callable[[Any], tuple[tuple[Array, ...], tuple[Array, ...]]]


def block_length(n: int, most: int) -> int:
    """Rows in each of the fewest even blocks."""
    count, unit = -(-n // max(most, WORD)), RUN if most > RUN else WORD
    return min(-(-n // (count * unit)) * unit, n)


def long_sums(parts: list[Array], X: Array) -> list[Array]:
    """Each part (G, s, m) times X (G, m, p), with no more rounding than a short sum has."""
    if (xp := namespace(parts[0])) is np:
        return [_in_runs(part, X) for part in parts]
    return xp.split(_in_runs(xp.concatenate(parts, 1), X), len(parts), 1)  # XLA then reads X once


def _in_runs(values: Array, X: Array) -> Array:
    (groups, count, m), even = values.shape, values.shape[-1] // RUN * RUN
    if not even:
        return values @ X
    runs = values[..., :even].reshape(groups, count, -1, RUN).swapaxes(1, 2)
    sums = (runs @ X[:, :even].reshape(groups, -1, RUN, X.shape[-1])).sum(1)
    return sums if even == m else sums + values[..., even:] @ X[:, even:]


def fold_blocks(xp: Any, n: int, length: int, work: Work) -> tuple[tuple[Array, ...], ...]:
    """Add up the sums that `work(first row)` gives for each block, and join its arrays.

    Under JAX the last block ends at row n, overlapping the one before, and so do the arrays.
    """
    if xp is not np:
        return _scan(n, length, work)
    starts = range(0, n, length)
    size = max(-(-len(starts) // SHARES), LEAST_SHARE)
    shares = [starts[at : at + size] for at in range(0, len(starts), size)]
    return _merged(map_threads(lambda share: _merged(map(work, share)), shares, quiet, iter))


def _merged(results: Any) -> tuple[tuple[Array, ...], ...]:
    sums, arrays = zip(*results, strict=True)
    if len(sums) == 1:
        return sums[0], arrays[0]
    joined = (np.concatenate(parts, -1) for parts in zip(*arrays, strict=True))
    return tuple(map(sum, zip(*sums, strict=True))), tuple(joined)


def _scan(n: int, length: int, work: Work) -> tuple[tuple[Array, ...], ...]:
    if n == length:
        return work(0)

    def step(total: Any, first: Array) -> Any:
        sums, arrays = work(first)
        return jax.tree.map(jnp.add, total, sums), arrays

    starts = jnp.arange(0, n, length)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(work, starts[0])[0])
    sums, stacked = jax.lax.scan(step, zeros, starts)
    return sums, tuple(jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1) for a in stacked)


def span(array: Array, first: Array, length: int, axis: int = -1) -> Array:
    """A block along an axis. One that would pass the end is cut short, or by JAX moved back."""
    if isinstance(array, np.ndarray):
        return array[first : first + length] if axis == 0 else array[..., first : first + length]
    if hasattr(array, "span"):
        return array.span(first, length)
    return jax.lax.dynamic_slice_in_dim(array, first, length, axis)


def packed(mask: Array) -> Array:
    """A mask (..., m) with one bit for each entry."""
    xp = namespace(mask)
    if xp is np:
        return np.packbits(mask, -1)
    mask = xp.pad(mask, [*[(0, 0)] * (mask.ndim - 1), (0, -mask.shape[-1] % WORD)])
    bits = mask.reshape(*mask.shape[:-1], -1, WORD).astype(xp.uint32)
    return (bits << xp.arange(WORD, dtype=xp.uint32)).sum(-1, dtype=xp.uint32)


def count_set(words: Array) -> Array:
    """(..., 1) how many entries of a packed mask are true."""
    return namespace(words).bitwise_count(words).sum(-1, keepdims=True, dtype=int)


def positions(words: Array, capacity: int) -> tuple[Array, Array]:
    """Where (..., capacity) the first true entries of a packed mask are, and which are no filling.

    NumPy returns no more of them than the fullest mask needs.
    """
    xp, flat = namespace(words), words.reshape(-1, words.shape[-1])
    counts = count_set(flat)
    if xp is np:
        wanted = np.arange(max(min(capacity, counts.max()), 1))
        found = np.append(np.unpackbits(flat).view(bool).nonzero()[0], 0)
        first = counts.cumsum(0) - counts
        index = found.take(first + wanted, mode="clip")
        index -= 8 * flat.shape[1] * np.arange(len(flat))[:, None]
    else:
        wanted = xp.arange(capacity, dtype=xp.int32)
        index = _select_bits(flat, wanted)
    real, shape = wanted < counts, (*words.shape[:-1], -1)
    return (index * real).reshape(shape), real.reshape(shape)


def least(values: Array, count: int) -> tuple[Array, Array]:
    """Where (..., count) the least values (..., m) are, and a mask of the others.

    Values may not be negative, and are told apart by their leading digits.
    """
    xp, m = namespace(values), values.shape[-1]
    mask = 2 ** m.bit_length() - 1
    marked = (values.view(xp.int64) & (2**63 - 1 - mask)) | xp.arange(m)  # so all differ
    if xp is np:
        first = np.partition(marked, count - 1)[..., :count]
        return first & mask, marked > first[..., -1:]

    # XLA sorts slowly, so bisect for a limit that so many lie within.
    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = low + (high - low) // 2
        held = (marked <= middle).sum(-1, keepdims=True, dtype=xp.int32)
        return xp.where(held > count, low, middle), xp.where(held < count, high, middle)

    ends = marked.min(-1, keepdims=True) - 1, marked.max(-1, keepdims=True)
    limit = while_loop(xp, lambda ends: (ends[1] - ends[0] > 1).any(), halve, ends)[1]
    return positions(packed(marked <= limit), count)[0], marked > limit


def _select_bits(words: Array, wanted: Array) -> Array:
    """Ten times as fast as `nonzero`, which takes a running sum over every entry."""
    xp, members = namespace(words), np.arange(len(words))[:, None]
    counts = xp.bitwise_count(words).astype(xp.int32)
    ends = counts.cumsum(-1, dtype=xp.int32)
    passed = xp.zeros((len(words), len(wanted)), xp.int32).at[members, ends].add(1, mode="drop")
    word = xp.minimum(passed.cumsum(-1, dtype=xp.int32), words.shape[1] - 1)
    bits, left, place = words[members, word], wanted - (ends - counts)[members, word], word * WORD
    for half in 16, 8, 4, 2, 1:
        lower = xp.bitwise_count(bits & (2**half - 1)).astype(xp.int32)
        upper = lower <= left
        bits, left = xp.where(upper, bits >> half, bits), left - upper * lower
        place = place + upper * half
    return place
