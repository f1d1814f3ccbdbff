"""Quantile regression as a JAX function, for use under the caller's jit, vmap and grad.

Below `solve`, arrays lead with a batch axis, which has length 1 where all members share them.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from qrscale.backend import Array, Backend, namespace
from qrscale.backend.jax_runner import ON_CPU
from qrscale.backend.loops import repeat
from qrscale.backend.primitives import EPS, apply, invert, pick, powers_of_two
from qrscale.design.dense import Blocking, Dense
from qrscale.design.programme import Programme
from qrscale.design.whitening import COLLINEAR_ROUNDINGS, whiten_stack
from qrscale.inputs.arrays import read_tau
from qrscale.inputs.options import ON_HOST
from qrscale.models import solve_stack
from qrscale.screening import direct
from qrscale.screening.plan import Members, Plan, worth_screening
from qrscale.screening.program import screened_fit
from qrscale.simplex.crossover import nearest_vertex

# Each pass removes up to six digits of collinearity, so three reach all that float64 can hold.
WHITENING_PASSES = 3


class Problem(NamedTuple):
    X: Array  # (1 or B, n, p)
    y: Array  # (1 or B, n)
    w: Array  # (1 or B, n)
    tau: Array  # (B,)


class Vertex(NamedTuple):
    coef: Array  # (B, p); NaN unless proven optimal
    basis: Array  # (B, p) rows that the plane passes through
    inverse: Array  # (B, p, p) of those rows


def solve(X: Any, y: Any, tau: Any = 0.5, weights: Any = None) -> jax.Array:
    """Exact coefficients as a JAX array: (p,), or (k, p) for k quantiles.

    Works under `jax.jit`, `jax.vmap` and `jax.grad`. A fit that cannot be proven optimal is all
    NaN, as for collinear columns, values that are not finite, or negative weights.

    Args:
        X: (n, p) design. No intercept is added.
        y: (n,) response.
        tau: a quantile strictly between 0 and 1, or k of them.
        weights: (n,) row weights.
    """
    if not any(isinstance(level, jax.core.Tracer) for level in jax.tree.leaves(tau)):
        read_tau(tau)
    X, y, tau = _as_jax(X), _as_jax(y), _as_jax(tau)
    w = None if weights is None else _as_jax(weights)
    if X.ndim != 2 or not X.size:
        raise ValueError(f"X must have shape (n, p), with jax.vmap for a batch; got {X.shape}")
    if tau.ndim > 1 or not tau.size:
        raise ValueError(f"tau must be a number or a list of numbers; got shape {tau.shape}")
    for name, values in (("X", X), ("y", y), ("weights", w), ("tau", tau)):
        if jnp.iscomplexobj(values):
            raise ValueError(f"{name} must hold real numbers; got {jnp.result_type(values)}")
    for name, values in (("y", y), ("weights", w)):
        if values is not None and values.shape != X.shape[:1]:
            raise ValueError(f"{name} must have shape ({len(X)},) to match X; got {values.shape}")
    return _solve(X, y, w, tau)


def _as_jax(value: Any) -> jax.Array:
    # JAX remembers a traced NumPy array's copy by identity, and serves it under either setting of
    # float64: rounded, or under the wrong dtype. A fresh view neither finds nor leaves such a copy.
    return jnp.asarray(value.view() if isinstance(value, np.ndarray) else value)


@jax.jit
def _solve(X: Array, y: Array, w: Array | None, tau: Array) -> Array:
    w = jnp.ones(y.shape) if w is None else w
    parts = X[None], y[None], w[None], tau.reshape(-1)
    coef = _coefficients(Problem(*(part.astype(float) for part in parts)))
    return coef.reshape(*tau.shape, -1).astype(jnp.result_type(X, y, 0.0))


# Derivatives. Between breakpoints the plane keeps to its basis: X[basis] coef = y[basis].


@jax.custom_jvp
def _coefficients(problem: Problem) -> Array:
    return _batched(partial(_in_float64, _optimum))(problem)[0]


@_coefficients.defjvp
def _coefficients_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Array, Array]:
    return jax.jvp(lambda problem: _vertex(problem).coef, primals, tangents)


@jax.custom_jvp
def _vertex(problem: Problem) -> Vertex:
    return Vertex(*_batched(partial(_in_float64, _optimal_vertex))(problem))


@_vertex.defjvp
def _vertex_jvp(primals: tuple[Problem], tangents: tuple[Problem]) -> tuple[Vertex, Vertex]:
    coef, basis, inverse = vertex = _vertex(*primals)
    d_X, d_y = tangents[0][:2]
    d_rows = pick(d_X, basis)
    with jax.default_matmul_precision("highest"):  # a GPU's default float32 has three digits
        d_coef = apply(inverse, pick(d_y, basis) - apply(d_rows, coef))
        d_inverse = -inverse @ d_rows @ inverse
    # Without a solution, no row's derivative is known to be 0.
    d_coef += jnp.where(jnp.isnan(coef), jnp.nan, 0) * (d_X.sum() + d_y.sum())
    return vertex, Vertex(d_coef, np.zeros(basis.shape, jax.dtypes.float0), d_inverse)


# Batching and precision


def _batched(function: Callable[[Problem], tuple[Array, ...]]) -> Callable[..., Any]:
    """Make the caller's vmap lengthen the batch axis.

    A plain vmap would run the kernel's rare branches always.
    """
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def rule(size: int, mapped: list[Problem], problem: Problem) -> tuple[Any, Any]:
        count = problem.tau.shape[-1]

        def merged(part: Array, is_mapped: bool) -> Array:
            if not is_mapped and len(part) == 1:
                return part
            rest = part.shape[1 + is_mapped :]
            return jnp.broadcast_to(part, (size, count, *rest)).reshape(-1, *rest)

        X, y, w, tau = map(merged, problem, mapped[0], strict=True)
        flat = batched(Problem(X, y, w, jnp.broadcast_to(tau, size * count)))
        parts = tuple(part.reshape(size, count, *part.shape[1:]) for part in flat)
        return parts, (True,) * len(parts)

    return batched


def _in_float64(function: Callable[[Problem], tuple[Array, ...]], problem: Problem) -> Any:
    """Trace the function if the caller allows float64, else call it on the host.

    Turning float64 on just here would be silently undone by the caller's jit or grad.
    """
    if problem.X.dtype == np.float64:
        with jax.numpy_rank_promotion("allow"):
            return function(problem)
    shape = len(problem.tau), problem.X.shape[-1]
    coef = jax.ShapeDtypeStruct(shape, np.float32)
    vertex = coef, coef.update(dtype=np.int32), coef.update(shape=(*shape, shape[-1]))
    shapes = (coef,) if function is _optimum else vertex

    def on_host(problem: Problem) -> tuple[np.ndarray, ...]:
        with Backend().scope():
            parts = function(Problem(*(np.asarray(part).astype(float) for part in problem)))
            return tuple(part.astype(like.dtype) for part, like in zip(parts, shapes, strict=True))

    def in_place(_: Any, outputs: tuple[Any, ...], problem: Problem) -> None:
        for output, part in zip(outputs, on_host(problem), strict=True):
            np.asarray(output)[...] = part

    # On a CPU, pure_callback queues a copy of its inputs for the very threads that callbacks
    # occupy, so concurrent calls can deadlock.
    return jax.lax.platform_dependent(
        problem,
        cpu=buffer_callback(in_place, shapes),
        default=partial(jax.pure_callback, on_host, shapes),
    )


# The float64 work, on JAX or NumPy arrays


def _optimum(problem: Problem) -> tuple[Array]:
    xp, (_, n, p) = namespace(problem.X), problem.X.shape
    if xp is not np and worth_screening(n, p, 1):
        return (_screened(problem),)
    return (_on_all_rows(problem),)


def _screened(problem: Problem) -> Array:
    """The program that `fit` runs, and all rows for a member that it could not prove."""

    def of_one(member: Array) -> Problem:
        return Problem(*(part if len(part) == 1 else part[member][None] for part in problem))

    def attempt(some: Problem) -> tuple[Array, Array]:
        (n, p), count = some.X.shape[1:], len(some.tau)
        rows = Dense(some.X[0], some.y, some.w, Blocking.of(n, max(count, p), ON_CPU.block_size))
        plan = Plan.of("ipm", n, p, count).sliced(ON_CPU, 1, p)
        members = Members(some.tau[:, None], jnp.arange(count)[:, None])
        solution = screened_fit(rows, members, None, None, plan=plan)[0].solution
        return solution.coef, solution.exact & _usable(some.y, some.w, some.tau)

    def settle(member: Array) -> Array:
        return jax.lax.cond(
            exact[member], lambda: coef[member], lambda: _on_all_rows(of_one(member))[0]
        )

    members = jnp.arange(len(problem.tau))
    if len(problem.X) == 1:
        coef, exact = attempt(problem)
    else:
        coef, exact = (part[:, 0] for part in jax.lax.map(lambda b: attempt(of_one(b)), members))
    return jax.lax.map(settle, members)


def _on_all_rows(problem: Problem) -> Array:
    problem, valid = _cleaned(problem)
    xp = namespace(problem.X)
    coef, exact = _by_engine(problem) if xp is np else _by_kernel(problem)
    proven = valid & exact & xp.isfinite(coef).all(-1)
    return xp.where(proven[:, None], coef, xp.nan)


def _optimal_vertex(problem: Problem) -> tuple[Array, Array, Array]:
    (coef,) = _optimum(problem)
    X, y, w, tau = _cleaned(problem)[0]
    xp, whitener = namespace(X), _whitener(X, w)[0]
    resid = y - Programme(X.mT, y, w, tau[:, None]).fitted(xp.nan_to_num(coef))
    white = Programme(whitener.mT @ X.mT, y, w, tau[:, None])
    basis, found = nearest_vertex(white, resid, xp.sqrt((white.columns**2).sum(-2)))
    found = found[..., None]
    inverse = whitener @ invert(xp.where(found, white.rows(basis), xp.eye(X.shape[-1])))
    return coef, basis, xp.where(found, inverse, xp.nan)


def _cleaned(problem: Problem) -> tuple[Problem, Array]:
    """Harmless numbers in place of bad ones, and which members (B,) had none."""
    xp, (X, y, w, tau) = namespace(problem.X), problem
    valid = xp.isfinite(X).all((1, 2)) & _usable(y, w, tau)
    weighted = (w > 0).any(1, keepdims=True)
    good = (
        xp.isfinite(X),
        xp.isfinite(y),
        xp.isfinite(w) & (w >= 0) & weighted,
        (tau > 0) & (tau < 1),
    )
    parts = (xp.where(ok, part, 0.5) for ok, part in zip(good, problem, strict=True))
    return Problem(*parts), valid


def _usable(y: Array, w: Array, tau: Array) -> Array:
    xp = namespace(y)
    weights = (xp.isfinite(w) & (w >= 0)).all(1) & (w > 0).any(1)
    return xp.isfinite(y).all(1) & weights & (tau > 0) & (tau < 1)


def _whitener(X: Array, w: Array) -> tuple[Array, Array]:
    """Whiteners (1 or B, p, p) without a pivoted QR, and whether each design has full rank."""
    xp, p = namespace(X), X.shape[-1]
    X = X * (w > 0)[..., None]
    units = powers_of_two(X)
    X = X / units[:, None]

    def refine(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        further, trusted = whiten_stack(X @ state[0], w)
        return state[0] @ further, trusted

    start = xp.broadcast_to(xp.eye(p), (len(X), p, p)), xp.zeros(len(X), bool)
    whitener, trusted = repeat(xp, WHITENING_PASSES, refine, start)
    sizes = xp.sqrt((X * X).sum(1) / (w > 0).sum(1, keepdims=True))
    inflation = apply(abs(whitener).mT, sizes).max(-1)
    return whitener / units[..., None], trusted & (inflation * COLLINEAR_ROUNDINGS * EPS < 1)


def _by_kernel(problem: Problem) -> tuple[Array, Array]:
    whitener, full_rank = _whitener(problem.X, problem.w)
    # A member without weights needs no pivots, so a hopeless one does not hold up the batch.
    w = problem.w * full_rank[:, None]
    solution = direct.solve(direct.Task(*problem._replace(w=w), whitener), method="ipm")
    return solution.coef, solution.exact & full_rank


def _by_engine(problem: Problem) -> tuple[np.ndarray, np.ndarray]:
    """The engine screens long problems, but takes one list of quantiles for all its members."""
    X, y, w, tau = problem
    if len(X) == len(y) == len(w) == 1:
        solution = solve_stack(X, y, w, tau, ON_HOST)
        return solution.coef[0], solution.exact[0]
    coef, exact = np.empty((len(tau), X.shape[-1])), np.empty(len(tau), bool)
    y = np.broadcast_to(y, (len(tau), y.shape[-1]))
    for level in np.unique(tau):
        at = np.flatnonzero(tau == level)
        design, weights = (part[0] if len(part) == 1 else part[at] for part in (X, w))
        solution = solve_stack(design, y[at], weights, level[None], ON_HOST)
        coef[at], exact[at] = solution.coef[:, 0], solution.exact[:, 0]
    return coef, exact
