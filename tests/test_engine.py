"""What the engine promises of any fit: a sound proof, and one answer."""

import jax
import numpy as np
import pytest

import qrscale
from qrscale import traceable
from tests.hard_problems import Problem
from tests.long_hunt import faults_on
from tests.long_problems import faults
from tests.solvers import METHODS, on_numpy, runs

TAU = np.array([0.1, 0.5, 0.9])


@pytest.mark.parametrize("seed", range(20))
def test_long_generated_problems(seed):
    assert not faults_on(seed)[1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(0, 40, 4))
def test_long_generated_problems_compiled(seed):
    assert not faults_on(seed, "jax")[1]


@pytest.mark.parametrize("seed", range(3))
def test_a_raw_quartic_in_the_year(seed):
    random = np.random.default_rng(seed)
    year = random.integers(1970, 2025, 200_000)
    X, y = np.vander(year, 5, increasing=True).astype(float), random.normal(size=len(year))
    assert not faults(Problem(X, y, TAU, None), qrscale.fit(X, y, TAU))


@pytest.mark.parametrize("n", [100, 20_000])
@pytest.mark.parametrize("unit", [2.0**-600, 2.0**700])
def test_a_column_of_any_size(n, unit):
    random = np.random.default_rng(n)
    X, y = random.normal(size=(n, 3)), random.normal(size=n)
    fit = qrscale.fit(X * [1, unit, 1], y, TAU)
    assert fit.exact.all()
    np.testing.assert_allclose(fit.coef * [1, unit, 1], qrscale.fit(X, y, TAU).coef, rtol=1e-9)


@pytest.mark.parametrize(("method", "backend", "n"), runs(on_numpy, [120], methods=METHODS))
def test_the_lowest_plane_has_each_groups_usual_quantile(method, backend, n):
    assert_lowest(n, method=method, backend=backend)


def test_a_grid_finds_the_flat_edges_that_long_sums_of_equal_duals_round():
    rng, n = np.random.default_rng(1), 120_000
    group = rng.integers(4, size=n)
    X = np.column_stack([np.ones(n), rng.normal(size=n), rng.random(n), np.eye(4)[group, 1:]])
    rng.normal(size=n)
    y = rng.poisson(np.exp(0.3 * (X[:, 1] + group)))
    grid, whole = qrscale.fit(X, y, np.arange(1, 50) / 50), qrscale.fit(X, y, 0.6, preprocess=False)
    assert not whole.unique
    np.testing.assert_allclose(grid.coef[29], whole.coef, rtol=1e-9)


def test_the_lowest_plane_of_a_screened_fit():
    assert_lowest(30_000)


@pytest.mark.parametrize(
    ("n", "values", "weight", "preprocess"),
    [(30_000, 1000, 0.3, True), (120_000, 20, 0.3, True), (300_000, 4, 1, False)],
)
def test_the_lowest_plane_among_many_equal_rows(n, values, weight, preprocess):
    row = np.random.default_rng(0).permutation(n)
    X = np.column_stack([np.ones(n), row % 3 == 1, row % 3 == 2])
    y = row // 3 % values + row % 3
    fit = qrscale.fit(X, y, 0.5, np.full(n, weight), preprocess=preprocess)
    assert (fit.exact, fit.unique) == (True, False)
    np.testing.assert_allclose(fit.coef, [values / 2 - 1, 1, 2])


def assert_lowest(n, **options):
    random = np.random.default_rng(n)
    group, y = random.permutation(n) % 3, random.normal(size=n)
    X = np.column_stack([np.ones(n), group == 1, group == 2])
    fit = qrscale.fit(X, y, [0.25, 0.5], **options)
    assert not fit.unique.any()
    for g in range(3):
        usual = np.quantile(y[group == g], fit.tau, method="inverted_cdf")
        np.testing.assert_allclose(fit.predict(X[group == g][:1])[0], usual, rtol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rounded", [False, True])
def test_solve_screens_a_long_problem(monkeypatch, rounded):
    random = np.random.default_rng(0)
    X = np.column_stack([np.ones(20_000), random.normal(size=(20_000, 2))])
    y = X[:, 0] + random.standard_t(3, (2, len(X)))
    if rounded:
        y = y.round()
    else:
        monkeypatch.setattr(traceable, "_on_all_rows", lambda problem: np.full((1, 3), np.nan))
    with jax.enable_x64(True):
        coef = jax.jit(jax.vmap(lambda y: qrscale.solve(X, y, TAU)))(y)
    jax.clear_caches()
    np.testing.assert_allclose(coef, qrscale.fit_batch(X, y, TAU).coef, atol=1e-10)
