"""Batched factorisations under JAX that are quick on small matrices.

On a CPU the matrices go to LAPACK one at a time. A batched call is no quicker, and waits for
threads that other programs occupy.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# Up to this order, eliminating across the whole batch beats a library call for each matrix.
SMALL_ORDER = 12


def _each(function: Callable[[jax.Array], Any], matrices: jax.Array) -> Any:
    return jax.lax.platform_dependent(
        matrices, cpu=lambda stack: jax.lax.map(function, stack), default=jax.vmap(function)
    )


def invert(matrices: jax.Array) -> jax.Array:
    order = matrices.shape[-1]
    if order > SMALL_ORDER:
        return _each(jnp.linalg.inv, matrices)
    place = jnp.arange(order)[:, None]

    def eliminate(column: jax.Array, both: jax.Array) -> jax.Array:
        """Gauss-Jordan, with the largest entry that is left in the column as its pivot."""
        largest = jnp.where(place >= column, abs(both[..., column, None]), -1).argmax(1)[:, None]
        row = jnp.take_along_axis(both, largest, 1)
        both = jnp.where(place == largest, both[:, column, None], both)
        row /= row[..., column, None]
        return jnp.where(place == column, row, both - both[..., column, None] * row)

    both = jnp.concatenate([matrices, jnp.broadcast_to(jnp.eye(order), matrices.shape)], axis=2)
    return jax.lax.fori_loop(0, order, eliminate, both)[..., order:]


def cholesky(gram: jax.Array) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
    factor = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
    return lambda sides: jax.scipy.linalg.cho_solve((factor, True), sides), factor.diagonal() ** 2


def segment_sums(
    values: jax.Array | None, weights: jax.Array, index: jax.Array, count: int
) -> jax.Array:
    terms = weights if values is None else weights[:, None] * values
    return jax.ops.segment_sum(terms, index, count, mode="promise_in_bounds")


def pivot_rows(matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
    def of(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
        factors, _, order = jax.lax.linalg.lu(matrix)
        return order[: matrix.shape[1]].astype(int), abs(factors.diagonal())

    return _each(of, matrices)


def inverse_factor(grams: jax.Array) -> jax.Array:
    order = grams.shape[-1]
    identity = jnp.eye(order)
    if order > SMALL_ORDER:

        def by_cholesky(gram: jax.Array) -> jax.Array:
            lower = jax.lax.linalg.cholesky(gram, symmetrize_input=False)
            return jax.scipy.linalg.solve_triangular(lower, identity, lower=True).T

        return _each(by_cholesky, grams)

    def eliminate(column: jax.Array, both: jax.Array) -> jax.Array:
        """The column operations that make the Gram matrix triangular turn I into T."""
        row = both[:, column, None, :]
        scale = jax.lax.rsqrt(row[..., column, None])
        unit = both[..., column, None] * scale
        later = jnp.where(jnp.arange(order) > column, row * scale, 0)
        return jnp.where(jnp.arange(order) == column, unit, both - unit * later)

    both = jnp.concatenate([grams, jnp.broadcast_to(identity, grams.shape)], axis=1)
    return jax.lax.fori_loop(0, order, eliminate, both)[:, order:]


def solver(grams: jax.Array) -> Callable[[jax.Array], jax.Array]:
    factor = inverse_factor(grams)
    return lambda vectors: (factor @ (vectors[:, None] @ factor).mT)[..., 0]
