"""What holds for every quantile regression: equivariances, residual counts and robustness."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import qrscale
from tests.hard_problems import Problem
from tests.hunt import faults_on
from tests.solvers import METHODS, on_numpy, runs

TAU = np.array([0.13, 0.5, 0.91])
ROWS = (199, 9_001)  # one solved whole and one screened; n·τ is never a whole number


def simulate(n, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.chisquare(2, n), rng.standard_normal(n)])
    return X, X.sum(1) + (1 + X[:, 1]) * rng.standard_t(3, n)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-9 * abs(expected).max())


@pytest.mark.parametrize(("method", "backend", "n"), runs(on_numpy, ROWS, methods=METHODS))
class TestProperties:
    @pytest.fixture(autouse=True)
    def fitted(self, method, backend, n):
        self.X, self.y = simulate(n)
        self.solve = partial(qrscale.fit, tau=TAU, method=method, backend=backend)
        self.fit = self.solve(self.X, self.y)
        self.residuals = self.y[:, None] - self.X @ self.fit.coef.T
        self.rng = np.random.default_rng(1)
        assert self.fit.unique.all()

    def test_scaling_y_scales_the_fit(self):
        for scale in (1e-100, 3.7, 1e100):
            scaled = self.solve(self.X, scale * self.y)
            assert_same(scaled.coef, scale * self.fit.coef)
            assert_same(scaled.objective, scale * self.fit.objective)

    def test_negating_y_mirrors_the_quantiles(self):
        assert_same(self.solve(self.X, -2 * self.y, tau=1 - TAU).coef, -2 * self.fit.coef)

    def test_adding_a_plane_shifts_the_fit(self):
        shift = np.array([1e3, -20, 0.5])
        assert_same(self.solve(self.X, self.y + self.X @ shift).coef - shift, self.fit.coef)

    def test_a_change_of_basis_changes_the_coefficients_back(self):
        basis = self.rng.standard_normal((3, 3)) * [1e-6, 1, 1e6]
        assert_same(self.solve(self.X @ basis, self.y).coef @ basis.T, self.fit.coef)

    def test_residual_counts(self, n):
        zero = abs(self.residuals) < 1e-10
        assert np.all(zero.sum(0) == 3)
        assert np.all((~zero & (self.residuals < 0)).sum(0) <= n * TAU)
        assert np.all((~zero & (self.residuals > 0)).sum(0) <= n * (1 - TAU))

    def test_row_order_does_not_matter(self, n):
        for order in (self.rng.permutation(n), np.argsort(self.y)):
            assert_same(self.solve(self.X[order], self.y[order]).coef, self.fit.coef)

    def test_weights_are_repeated_rows(self, n):
        counts = self.rng.permutation(np.resize([1, 0, 2], n))
        weighted = self.solve(self.X, self.y, weights=counts)
        repeated = self.solve(self.X.repeat(counts, axis=0), self.y.repeat(counts))
        assert_same(weighted.coef, repeated.coef)
        assert_same(weighted.objective, repeated.objective)

    def test_moving_y_away_on_its_own_side_changes_nothing(self, n):
        outside = (self.residuals > 1e-6).all(1) | (self.residuals < -1e-6).all(1)
        push = outside * np.sign(self.residuals[:, 0]) * 10 ** self.rng.uniform(0, 9, n)
        assert_same(self.solve(self.X, self.y + push).coef, self.fit.coef)

    def test_quantiles_keep_their_order_and_repeats(self):
        assert_same(self.solve(self.X, self.y, tau=TAU[[2, 0, 2]]).coef, self.fit.coef[[2, 0, 2]])

    def test_screening_does_not_change_the_answer(self):
        assert_same(self.solve(self.X, self.y, preprocess=False).coef, self.fit.coef)


@st.composite
def tied_problems(draw):
    n, p = draw(st.integers(1, 12)), draw(st.integers(1, 4))
    X, y = (draw(arrays(int, shape, elements=st.integers(-2, 2))) for shape in ((n, p), n))
    weights = draw(st.none() | arrays(int, n, elements=st.integers(0, 3)).filter(np.any))
    return Problem(X, y, np.array([0.25, 0.5, draw(st.integers(1, 15)) / 16]), weights)


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(problem=tied_problems())
def test_tiny_problems_full_of_ties(method, problem):
    assert faults_on(problem, method=method, backend="numpy") == []


def test_a_dense_grid_agrees_with_single_fits_and_rises_at_the_mean_row():
    X, y = simulate(ROWS[1])
    grid = qrscale.fit(X, y, np.arange(1, 100) / 100, backend="numpy")
    assert grid.exact.all()
    assert np.all(np.diff(grid.coef @ X.mean(0)) > 0)
    for k in (0, 36, 98):
        assert_same(grid.coef[k], qrscale.fit(X, y, grid.tau[k], backend="numpy").coef)


def test_threads_get_the_answers_of_a_loop(backend):
    def solve(seed):
        return qrscale.fit(*simulate(200, seed), TAU, backend=backend).coef

    expected = list(map(solve, range(8)))
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(solve, range(8))), expected)


# Batched LAPACK calls can deadlock in JAX, but only on large batches: hence a process and a limit.
CONCURRENT_BATCHES = """
import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import qrscale

def solve(seed):
    rng = np.random.default_rng(seed)
    X, y = rng.standard_normal((512, 60, 20)), rng.standard_normal((512, 60))
    fits = qrscale.fit_batch(X, y, backend="jax")
    assert fits.exact.all()
    return fits.objective

if __name__ == "__main__":
    with ThreadPoolExecutor(4) as threads:
        expected = list(threads.map(solve, range(4)))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as processes:
        np.testing.assert_allclose(list(processes.map(solve, range(4))), expected, rtol=1e-12)
"""


@pytest.mark.exhaustive
def test_large_batches_from_threads_and_worker_processes(tmp_path):
    script = tmp_path / "batches.py"
    script.write_text(CONCURRENT_BATCHES)
    subprocess.run([sys.executable, script], check=True, timeout=300)
