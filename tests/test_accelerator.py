"""The GPU's way of running, on whichever device there is, with each program lowered for CUDA."""

from dataclasses import dataclass, field, replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.backend import jax_runner
from qrscale.backend.borrowed import ALIGNED, Borrowed
from qrscale.inference import density, resampling, rows
from tests.test_resampling import assert_draws_are_optimal, make_data

COMPILED = "/jax/core/compile/backend_compile_duration"


@dataclass
class Counts:
    lowered: set = field(default_factory=set)
    compilations: int = 0
    reads: int = 0


@pytest.fixture
def counts(monkeypatch):
    counts, JaxBackend = Counts(), jax_runner.JaxBackend

    def lowering(run):
        def lower_and_run(backend, kernel, *arrays, **settings):
            if kernel.__name__ not in counts.lowered:
                counts.lowered.add(kernel.__name__)
                leaves, structure = jax.tree.flatten(arrays)
                flat = jax.jit(
                    lambda ls: jax.tree.leaves(kernel(*structure.unflatten(ls), **settings))
                )
                assert (
                    "callback"
                    not in jax.export.export(flat, platforms=["cuda"])(leaves).mlir_module()
                )
            return run(backend, kernel, *arrays, **settings)

        return lower_and_run

    def read(_, result):
        counts.reads += 1
        return jax.device_get(result)

    def listen(event, _seconds, **_):
        counts.compilations += event == COMPILED

    for name in "run", "run_members":
        monkeypatch.setattr(JaxBackend, name, lowering(getattr(JaxBackend, name)))
    monkeypatch.setattr(JaxBackend, "to_host", read)
    if jax.default_backend() == "cpu":
        large = jax_runner.on_gpu(80 * 2**30)
        monkeypatch.setattr(jax_runner, "jax_backend", lambda progress: large)
    jax.monitoring.register_event_duration_secs_listener(listen)
    yield counts
    jax.monitoring.unregister_event_duration_listener(listen)


def on_device(*arrays):
    with jax.enable_x64(True):
        return jax.device_put(arrays)


def assert_as_on_numpy(call, X, y, tau, **options):
    fit = call(*on_device(X, y), tau, **options)
    assert fit.exact.all()
    np.testing.assert_allclose(fit.objective, call(X, y, tau).objective, rtol=1e-11)
    return fit


@pytest.mark.parametrize(
    "tau", [0.5, pytest.param(np.arange(1, 100) / 100, marks=pytest.mark.exhaustive)]
)
def test_a_fit_is_one_program_and_new_values_compile_nothing(counts, tau):
    X, y = make_data("smooth", 100_000)
    assert_as_on_numpy(qrscale.fit, X, y, tau)
    assert 1 <= counts.compilations <= 3
    assert 1 <= counts.reads <= 3
    counts.compilations = counts.reads = 0
    assert_as_on_numpy(qrscale.fit, X[::-1], 2 * y[::-1] + X[:, 1], 1 - 0.9 * tau)
    assert counts.compilations == 0
    assert counts.reads <= 3


@pytest.mark.exhaustive
def test_a_mass_point_beside_a_rare_column(counts):
    X, y = make_data("smooth", 40_000)
    X[:, 3] = np.arange(len(y)) % 1000 == 1
    assert_as_on_numpy(qrscale.fit, X, y * (np.arange(len(y)) % 3 > 0), [0.15, 0.8])
    assert "screened_fit" in counts.lowered


@pytest.mark.exhaustive
def test_a_bootstrap(counts):
    X, y = make_data("smooth", 40_000)
    fit = qrscale.fit(*on_device(X, y), [0.5])
    draws = fit.bootstrap(8, seed=1)
    assert_draws_are_optimal(fit, draws, X, y)
    np.testing.assert_allclose(draws.coef, qrscale.fit(X, y, [0.5]).bootstrap(8, seed=1).coef)
    assert counts.lowered >= {"exponential_weights", "_terms", "_solve_variants"}


@pytest.mark.exhaustive
def test_a_bootstrap_reads_as_often_for_more_draws_and_quantiles(counts, monkeypatch):
    monkeypatch.setattr(resampling, "SHARED_DISPLACEMENTS", 20)  # so that no draw strays
    (X, y), reads = make_data("smooth", 40_000), []
    for tau, draws in ([0.5], 8), ([0.1, 0.3, 0.5, 0.7, 0.9], 40):
        fit, counts.reads = qrscale.fit(X, y, tau, backend="numpy"), 0
        fit = replace(fit, options=replace(fit.options, backend="jax"))
        assert np.isfinite(fit.bootstrap(draws, seed=1).coef).all()
        reads.append(counts.reads)
    assert 0 < reads[0] == reads[1] <= 6
    counts.compilations = 0
    fit.bootstrap(draws, seed=2)
    assert counts.compilations == 0


@pytest.mark.exhaustive
def test_programs_are_dropped_before_memory_mappings_run_out(monkeypatch):
    backend, ones = jax_runner.ON_CPU, np.ones(3, np.float32)
    backend.run(jax.numpy.sin, ones)
    monkeypatch.setattr(jax_runner, "MOST_MAPPINGS", -1)
    np.testing.assert_array_equal(backend.run(jax.numpy.negative, ones), -ones)
    assert jax_runner._compiled.cache_info().currsize == 0


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("columns", [1, 3, 9])
def test_a_borrowed_matrix_reads_alike_at_every_alignment(order, columns):
    n, block = 200, 32
    index = np.array([[0, 1, 5, 7, 8, 100, 191, 192, 198, 199], [3, 150, 199, 0, 0, 0, 0, 0, 0, 0]])
    span, take = (
        jax.jit(lambda X, at: X.span(at, block)),
        jax.jit(lambda X, index: X.take(index, 0, "clip")),
    )
    numbers = np.arange(n * columns + ALIGNED, dtype=float)
    for skipped in range(ALIGNED):
        X = numbers[skipped : skipped + n * columns].reshape(n, columns, order=order)
        with jax.enable_x64(True):
            lent = Borrowed.of(X, block)
            for at in 0, block, n - block - 3, n - block:
                np.testing.assert_array_equal(span(lent, at), X[at : at + block])
            rows = np.asarray(take(lent, index))
        np.testing.assert_array_equal(rows[0], X[index[0]])
        np.testing.assert_array_equal(rows[1, :3], X[index[1, :3]])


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
def test_a_batch(counts, method, columns, tol):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(4, 200, columns)), random.normal(size=(4, 200))
    assert_as_on_numpy(qrscale.fit_batch, X, y, [0.3, 0.6], method=method, tol=tol)
    assert counts.lowered >= {"whiten_stack", "solve"}


@pytest.mark.parametrize("backend", [jax_runner.ON_CPU, jax_runner.on_gpu(80 * 2**30)])
def test_members_of_any_sizes_take_a_few_shapes_and_little_padding(backend):
    sizes = np.random.default_rng(0).lognormal(4.8, 1.3, 4_000).astype(int) + 1
    slices = list(backend.slices(sizes, 10))
    assert len({(len(members), length) for members, length in slices}) <= 4
    assert sum(len(members) * length for members, length in slices) < 3.5 * sizes.sum()
    assert all((sizes[members] <= length).all() for members, length in slices)
    assert len(np.unique(np.concatenate([members for members, _ in slices]))) == len(sizes)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:too few rows")
def test_groups_of_every_rank_share_one_solver(counts):
    random = np.random.default_rng(0)
    group = np.arange(40).repeat(random.integers(1, 20, 40))
    x, y = random.normal(size=(2, len(group)))
    data = pd.DataFrame({"x": x, "y": y, "kind": random.choice(list("abcd"), len(group))})
    solvers = jax_runner._compiled_solver.cache_info().misses
    fits, plain = (
        qrscale.rq("y ~ x + kind", data, [0.3, 0.5], by=group, backend=backend)
        for backend in ("jax", "numpy")
    )
    assert fits.exact.all()
    assert set(fits.rank) == {1, 2, 3, 4, 5}
    np.testing.assert_allclose(fits.coef, plain.coef, atol=1e-10)
    assert jax_runner._compiled_solver.cache_info().misses == solvers + 1
    assert counts.reads == 2


@pytest.mark.exhaustive
def test_rolling_windows(counts):
    X, y = make_data("smooth", 230)
    assert_as_on_numpy(partial(qrscale.rolling, window=200), X, y, [0.3, 0.6])
    assert counts.lowered >= {"band_task", "solve", "certified"}


@pytest.mark.parametrize("weights", [None, "sampling", "frequency"])
def test_a_summary_sums_where_the_design_is(counts, monkeypatch, weights):
    X, y = make_data("smooth", 3_000)
    options = {"weights": np.arange(len(y)) % 3, "weight_type": weights} if weights else {}
    fit, plain = (qrscale.fit(X, y, [0.2, 0.5], backend="numpy", **options) for _ in range(2))
    fit = replace(fit, options=replace(fit.options, backend="jax"))
    monkeypatch.setattr(rows, "COMPILED_NUMBERS", 0)
    monkeypatch.setattr(density, "_exactly", lambda _: plain.options)  # other tests compile refits
    np.testing.assert_allclose(fit.summary().cov, plain.summary().cov, rtol=1e-8)
    assert counts.lowered >= {"_influence", "_grams", "_histogram"}
