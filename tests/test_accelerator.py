"""The GPU's way of running, on whichever device there is, with each kernel lowered for CUDA."""

import jax
import numpy as np
import pytest

import qrscale
from qrscale.backend import jax_runner
from tests.test_resampling import assert_draws_are_optimal, make_data

PASSES = {"survey", "census", "smoothed_sums", "_newton_direction", "outer_sums", "certificate"}


@pytest.fixture
def lowered(monkeypatch):
    """The names of the kernels that have run, each of which was also lowered for CUDA."""
    names = set()

    def lowering(run):
        def lower_and_run(backend, kernel, *arrays, **settings):
            if kernel.__name__ not in names:
                names.add(kernel.__name__)
                leaves, structure = jax.tree.flatten(arrays)
                flat = jax.jit(
                    lambda ls: jax.tree.leaves(kernel(*structure.unflatten(ls), **settings))
                )
                assert jax.export.export(flat, platforms=["cuda"])(leaves).platforms == ("cuda",)
            return run(backend, kernel, *arrays, **settings)

        return lower_and_run

    for name in "run", "run_members":
        monkeypatch.setattr(
            jax_runner.JaxBackend, name, lowering(getattr(jax_runner.JaxBackend, name))
        )
    if jax.default_backend() == "cpu":
        accelerator = jax_runner.AcceleratorBackend(block_size=2**16)
        monkeypatch.setattr(jax_runner, "jax_backend", lambda progress: accelerator)
    return names


def on_device(*arrays):
    with jax.enable_x64(True):
        return jax.device_put(arrays)


def assert_as_on_numpy(call, X, y, tau, **options):
    fit = call(*on_device(X, y), tau, **options)
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, call(X, y, tau).objective, rtol=1e-11)
    return fit


def test_a_grid_with_a_heap(lowered):
    X, y = make_data("smooth", 40_000)
    X[:, 3] = np.arange(len(y)) % 1000 == 1  # too rare for a probe to whiten
    assert_as_on_numpy(qrscale.fit, X, y * (np.arange(len(y)) % 3 > 0), [0.15, 0.8])
    assert lowered >= PASSES | {"gram", "heap_sums", "approximate", "solve", "_first_true"}


def test_a_bootstrap(lowered):
    X, y = make_data("smooth", 40_000)
    fit = qrscale.fit(*on_device(X, y), [0.5])
    draws = fit.bootstrap(8, seed=1)
    assert_draws_are_optimal(fit, draws, X, y)
    np.testing.assert_allclose(draws.coef, qrscale.fit(X, y, [0.5]).bootstrap(8, seed=1).coef)
    assert lowered >= {"exponential_weights", "_terms", "_outer_rows"}


@pytest.mark.parametrize(
    ("method", "columns", "tol"),
    [
        ("ipm", 3, None),
        *(
            pytest.param(*case, marks=pytest.mark.exhaustive)
            for case in [
                ("smoothing", 3, None),
                ("simplex", 20, None),
                ("irls", 3, 1e-13),
                ("ipm", 100, None),
            ]
        ),
    ],
)
def test_a_batch(lowered, method, columns, tol):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(4, 200, columns)), random.normal(size=(4, 200))
    assert_as_on_numpy(qrscale.fit_batch, X, y, [0.3, 0.6], method=method, tol=tol)
    assert lowered >= {"whiten_stack", "solve"}
