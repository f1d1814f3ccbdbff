import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import qrscale
from tests.test_hard_cases import CASES, load

N, P = 101, 3
TAU = np.array([0.7, 0.3])
ACCURACY = {np.float32: 2e-5, np.float64: 1e-11}


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


def problems(count, n=N):
    """Numbers that float32 holds exactly, so that both precisions see the same data."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(count, n, P))
    X[..., 0] = 1
    y = X.sum(-1) + rng.standard_t(3, (count, n))
    w = rng.exponential(size=(count, n)) * (rng.random((count, n)) > 0.1)
    return [part.astype(np.float32).astype(float) for part in (X, y, w)]


def exact(X, y, tau, w=None):
    return qrscale.fit(X, y, tau, w).coef


def test_gradient_matches_finite_differences(dtype):
    (X,), (y,), (w,) = problems(1)
    rng = np.random.default_rng(1)

    def loss(X, y, tau, w, solver=qrscale.solve):
        return (solver(X, y, tau, w) ** 2).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(X, y, TAU, w)
    assert value.dtype == gradient[0].dtype == dtype
    assert value == pytest.approx(loss(X, y, TAU, w, exact), rel=ACCURACY[dtype])
    for _ in range(4):
        d_X, d_y = 1e-7 * rng.normal(size=X.shape), 1e-7 * rng.normal(size=N)
        change = loss(X + d_X, y + d_y, TAU, w, exact) - loss(X - d_X, y - d_y, TAU, w, exact)
        predicted = np.vdot(gradient[0], d_X) + np.vdot(gradient[1], d_y)
        assert predicted == pytest.approx(change / 2, rel=max(1e-6, ACCURACY[dtype]))
    assert not gradient[2].any()
    assert not gradient[3].any()


@pytest.mark.exhaustive
def test_a_bad_member_is_nan_and_spares_the_others(dtype):
    X, y, w = problems(9)
    tau = np.tile(TAU, (9, 1))
    X[0, 5, 1], y[1, 7], w[2, 0], w[3], tau[4] = np.nan, np.inf, -1, 0, [0, 1.5]
    X[5, :, 2], X[6, :, 1] = 3, 0
    X[7, :, 1] = np.round(8 * X[7, :, 1]) + 2**22  # nearly collinear with the intercept, but not
    coef = jax.jit(jax.vmap(qrscale.solve))(X, y, tau, w)
    assert (coef.shape, coef.dtype) == ((9, 2, P), dtype)
    assert np.isnan(coef[:7]).all()
    for i in (7, 8):
        np.testing.assert_allclose(coef[i], exact(X[i], y[i], TAU, w[i]), 10 * ACCURACY[dtype])


def test_float32_gives_the_float64_answer_rounded():
    (X,), (y,), _ = problems(1, 20_000)
    coef = qrscale.solve(X, y, 0.25)
    assert isinstance(coef, jax.Array)
    np.testing.assert_array_equal(coef, exact(X, y, 0.25).astype(np.float32))
    assert not jax.config.jax_enable_x64


def test_nested_vmaps_share_the_design():
    (X, *_), y, _ = problems(3)
    over_tau = jax.vmap(partial(qrscale.solve, X), (None, 0))
    coef = jax.vmap(over_tau, (1, None))(y.T, TAU)
    np.testing.assert_allclose(coef, qrscale.fit_batch(X, y, TAU).coef, 1e-6)


def test_gradient_and_vmap_commute():
    X, y, _ = problems(3)
    y[2, 0] = np.nan

    def slope(X, y):
        return qrscale.solve(X, y)[1]

    inside = jax.vmap(jax.grad(slope, 1))(X, y)
    outside = jax.grad(lambda y: jax.vmap(slope)(X, y).sum())(y)
    np.testing.assert_array_equal(inside, outside)
    assert np.isnan(inside[2]).all()
    # Adding X g to y adds g to the coefficients.
    np.testing.assert_allclose(np.vecmat(inside[:2], X[:2]), [[0, 1, 0]] * 2, atol=1e-5)


def test_second_derivative():
    (X,), (y,), _ = problems(1)

    def slope(scale):
        return qrscale.solve(X * scale, y)[1]  # b / scale

    assert jax.hessian(slope)(2.0) == pytest.approx(2 * exact(X, y, 0.5)[1] / 8, rel=1e-4)


def test_repeated_rows_have_a_gradient():
    (X,), (y,), _ = problems(1)

    def coef(y, copies):
        return qrscale.solve(np.tile(X, (copies, 1)), jnp.tile(y, copies))

    np.testing.assert_allclose(jax.jacrev(coef)(y, 3), jax.jacfwd(coef)(y, 1), atol=1e-5)


def test_derivatives_ask_a_gpu_for_all_digits_of_float32():
    (X,), (y,), _ = problems(1)
    program = jax.jit(jax.jacrev(qrscale.solve, (0, 1))).lower(X, y).as_text()
    products = [line for line in program.splitlines() if "dot_general" in line]
    assert {"HIGHEST" in line for line in products} == {True}


def test_integers_and_too_few_rows():
    assert qrscale.solve(np.ones((3, 1), int), [1, 2, 9]).tolist() == [2.0]
    assert np.isnan(qrscale.solve([[1.0, 2.0]], [3.0])).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": np.ones(4)}, "X must have shape"),
        ({"X": np.ones((4, 1), complex)}, "X must hold real"),
        ({"y": np.ones(5)}, "y must have shape"),
        ({"weights": np.ones((4, 1))}, "weights must have shape"),
        ({"tau": 50}, "tau must lie"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        qrscale.solve(**{"X": np.ones((4, 1)), "y": np.ones(4), **arguments})


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", CASES)
def test_hard_cases_are_solved_unless_collinear(shared, name):
    case, problem = load(shared, name)
    with jax.enable_x64(True):
        coef = np.asarray(qrscale.solve(case["X"], case["y"], case["tau"], case.get("weights")))
    jax.clear_caches()  # or so many programs use up the memory mappings that a process may have
    if case["rank"] < case["X"].shape[1]:
        assert np.isnan(coef).all()
    else:
        assert np.isfinite(coef).all()
        excess = np.array([*map(problem.loss, coef, case["tau"], strict=True)]) - case["minimum"]
        assert (excess <= case["tolerance"]).all()


# Both hang only at sizes like these, so they run apart, under a time limit.
SETUP = """
import jax, numpy as np, qrscale
from concurrent.futures import ThreadPoolExecutor
rng = np.random.default_rng(0)
"""
BATCHES = """
jax.config.update("jax_enable_x64", True)
X, y = rng.normal(size=(512, 45, 20)), rng.normal(size=(512, 45))
total = lambda X, y: sum(jax.vmap(qrscale.solve)(X + shift, y).sum() for shift in range(4))
assert np.isfinite(jax.jit(jax.grad(total, 1))(X, y)).all()
"""
THREADS = """
X, y = jax.device_put((rng.normal(size=(200_000, 5)), rng.normal(size=200_000)))
total = jax.jit(lambda X, y: sum(qrscale.solve(X + shift, y).sum() for shift in range(4)))
with ThreadPoolExecutor(4) as pool:
    assert np.isfinite(list(pool.map(lambda shift: float(total(X, y + shift)), range(8)))).all()
"""


@pytest.mark.exhaustive
@pytest.mark.parametrize("work", [BATCHES, THREADS], ids=["batches", "threads"])
def test_concurrent_solves_do_not_deadlock(work):
    subprocess.run([sys.executable, "-c", SETUP + work], check=True, timeout=300)


@pytest.mark.exhaustive
def test_float64_lowers_for_cuda():
    (X,), (y,), _ = problems(1)
    with jax.enable_x64(True):
        exported = jax.export.export(jax.jit(jax.jacrev(qrscale.solve)), platforms=["cuda"])(X, y)
    assert "callback" not in exported.mlir_module()


@pytest.mark.exhaustive
def test_an_array_traced_in_float32_is_not_rounded_in_float64():
    random = np.random.default_rng(0)
    design, response = random.normal(size=(40, 2)), random.normal(size=40)
    with jax.enable_x64(False):
        scaled = jax.jit(lambda factor: design * factor)
        scaled(1.0)
    with jax.enable_x64(True):
        coef = np.asarray(qrscale.solve(design, response))
    np.testing.assert_allclose(coef, qrscale.fit(design, response).coef, rtol=1e-12)
