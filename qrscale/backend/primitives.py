"""Small solves and selection for kernels, on NumPy or JAX arrays alike."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from qrscale.backend import numpy_linalg
from qrscale.backend.loops import while_loop
lazy from qrscale.backend import jax_linalg

type Array = Any  # a NumPy or JAX array

EPS = float(np.finfo(float).eps)
FEW_WEIGHTED = 0.25  # of the rows: so few are picked out sooner than all are multiplied
GOLDEN = 0.6180339887498949  # its multiples spread evenly over (0, 1), modulo 1
LEAST_RIDGE = 1e-14  # above the rounding of a long float64 sum
TINY = 1e-280  # keeps a divisor from 0, with room left to multiply the quotient


def namespace(array: Array) -> Any:
    return np if isinstance(array, np.ndarray | np.generic) else array.__array_namespace__()


def pick(values: Array, index: Array) -> Array:
    """values[b, index[b, j]] for each member b, where `values` may have one shared member."""
    members = namespace(values).arange(values.shape[0])
    return values[members[:, None], index]


def added(values: Array, index: Array, more: Array) -> Array:
    """The values (B, m), with `more` added to those that `pick` takes at distinct places."""
    at = namespace(values).arange(len(values))[:, None], index
    if not isinstance(values, np.ndarray):
        return values.at[at].add(more)
    values = values.copy()
    values[at] += more
    return values


def gather_rows(X: Array, index: np.ndarray) -> Array:
    if isinstance(X, np.ndarray) and not X.flags.c_contiguous:
        return X[index]  # `take` is quicker, but would first copy all of this X
    return X.take(index, axis=0, mode="clip")


def apply(matrix: Array, vector: Array) -> Array:
    """Each member's matrix (B, p, q) times its vector (B, q)."""
    return (matrix @ vector[..., None])[..., 0]


def inner(left: Array, right: Array) -> Array:
    """left @ right.mT, in the way that each backend is quick at."""
    if not isinstance(right, np.ndarray):
        return namespace(right).einsum("...sp,...mp->...sm", left, right)  # or XLA copies right.mT
    return left * right.mT if right.shape[-1] == 1 else left @ right.mT


def weighted_gram(X: Array, weights: Array) -> Array:
    """X' diag(weights) X for X (m, p)."""
    if isinstance(X, np.ndarray):  # which would otherwise loop along the short rows
        return np.multiply(X.T, weights, order="C") @ X
    return X.T * weights @ X


def weighted_grams(columns: Array, weights: Array) -> Array:
    """(..., k, p, p) of columns (..., p, m), under each of the weights (..., k, m) of 0 or more."""
    xp, p = namespace(columns), columns.shape[-2]
    if xp is np and columns.ndim == 2 and (used := weights.any(0)).mean() < FEW_WEIGHTED:
        columns, weights = columns[:, used], weights[:, used]
    if 2 * weights.shape[-2] <= p:  # k·p products for each row, against p² / 2 for the pairs
        scaled = (root[..., None, :] * columns for root in xp.unstack(xp.sqrt(weights), axis=-2))
        return xp.stack([each @ each.mT for each in scaled], axis=-3)
    left, right, place = _pairs(p)
    if xp is not np:
        return inner(weights, columns[..., left, :] * columns[..., right, :])[..., place]
    pairs = np.empty((*columns.shape[:-2], len(left), columns.shape[-1]))
    for c, first in enumerate(place.diagonal().tolist()):
        np.multiply(columns[..., [c], :], columns[..., c:, :], pairs[..., first : first + p - c, :])
    return (weights @ pairs.mT)[..., place]


@cache
def _pairs(p: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pairs of so many columns, and the place (p, p) of each among them."""
    (left, right), place = np.triu_indices(p), np.empty((p, p), int)
    place[left, right] = place[right, left] = np.arange(len(left))
    return left, right, place


def powers_of_two(X: Array) -> Array:
    """(..., p) a unit for each column, in which its squares neither overflow nor underflow."""
    xp = namespace(X)
    return xp.ldexp(1.0, xp.frexp(xp.maximum(X.max(-2), -X.min(-2)))[1] - 1)


def column_squares(matrix: Array) -> Array:
    """The squared length of each column of (..., p, q)."""
    if isinstance(matrix, np.ndarray):  # whose `sum` is slow down short columns
        return np.einsum("...ij,...ij->...j", matrix, matrix)
    if hasattr(matrix, "column_squares"):  # it is not stored dense
        return matrix.column_squares()
    return (matrix * matrix).sum(-2)


def argmax(values: Array) -> Array:
    """Where (B, 1) each member has its largest value, to nine digits. None may be negative."""
    if isinstance(values, np.ndarray):
        return values.argmax(-1)[:, None]
    # XLA's argmax is fifteen times slower than its max, so the last bits carry the position.
    xp, count = namespace(values), values.shape[-1]
    mask = 2 ** count.bit_length() - 1
    marked = ((values + TINY).view(xp.int64) & ~mask) | xp.arange(count)
    return marked.view(xp.float64).max(-1, keepdims=True).view(xp.int64) & mask


def _linalg(matrices: Array) -> Any:
    if isinstance(matrices, np.ndarray):
        return numpy_linalg
    return jax_linalg


def invert(matrices: Array) -> Array:
    """Inverses, not finite where there is none."""
    return _linalg(matrices).invert(matrices)


def inverse_factor(gram: Array) -> Array:
    """The upper triangular T with T' gram T = I."""
    return _linalg(gram).inverse_factor(gram)


def cholesky(gram: Array) -> tuple[Callable[[Array], Array], Array]:
    """A solver for one matrix (p, p) and right-hand sides (p, k), and the pivots (p,)."""
    return _linalg(gram).cholesky(gram)


def segment_sums(weights: Array, index: Array, count: int, rows: Array = None) -> Array:
    """(count,) sums of the weights (m,) that share an index, or (count, k) of weighted rows."""
    return _linalg(weights).segment_sums(rows, weights, index, count)


def pivot_rows(matrices: Array) -> tuple[Array, Array]:
    """The rows (B, p) that LU with partial pivoting takes from (B, m, p), and the pivots' sizes."""
    return _linalg(matrices).pivot_rows(matrices)


def steadied(gram: Array, ridge: Array = 0.0) -> Array:
    """gram + ridge I in float64, with enough more on the diagonal to outweigh its rounding."""
    xp = namespace(gram)
    eps, gram = max(float(xp.finfo(gram.dtype).eps), LEAST_RIDGE), gram.astype(xp.float64)
    diagonal = gram.diagonal(axis1=1, axis2=2)
    rounding = eps * (4 * diagonal + diagonal.mean(-1, keepdims=True)) + TINY
    return gram + (ridge + rounding)[..., None] * xp.eye(gram.shape[-1])


def gram_solver(gram: Array, ridge: Array = 0.0) -> Callable[[Array], Array]:
    """A solver for (gram + ridge I) x = v that stays finite where `gram` is singular."""
    solve = _linalg(gram).solver(steadied(gram, ridge))
    return lambda vector: solve(vector).astype(gram.dtype)


def first_reaching(position: Array, mass: Array, needed: Array) -> Array:
    """A weighted quantile: the least position (B, 1) up to which `mass` sums to `needed`.

    Where the mass falls short, the last position that has any.
    """
    xp = namespace(position)
    if xp is np:
        order = position.argsort()
        total = pick(mass, order).cumsum(-1)
        reached = total >= np.minimum(needed, total[:, -1:])
        return pick(position, pick(order, reached.argmax(-1)[:, None]))

    # XLA sorts slowly, so bisect between the positions that are still in question.
    def extremes(low: Array, high: Array) -> tuple[Array, Array]:
        live = (position >= low) & (position <= high) & (mass > 0)
        first = xp.where(live, position, xp.inf).min(-1, keepdims=True)
        return first, xp.where(live, position, 0).max(-1, keepdims=True)

    def halve(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = xp.sqrt(xp.maximum(low, 1e-6 * high)) * xp.sqrt(high)
        middle = xp.where((middle < high) & (middle > low), middle, low)
        enough = xp.where(position <= middle, mass, 0).sum(-1, keepdims=True) >= needed
        beyond = xp.minimum(xp.maximum(xp.nextafter(middle, xp.inf), TINY), high)
        return extremes(xp.where(enough, low, beyond), xp.where(enough, middle, high))

    return while_loop(xp, lambda ends: (ends[0] < ends[1]).any(), halve, extremes(0.0, xp.inf))[1]
