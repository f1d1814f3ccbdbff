"""With `tol`, a fit may stop early, and its `gap` is a true bound."""

import numpy as np
import pytest

import qrscale
from tests.hard_problems import generate
from tests.hunt import faults_on
from tests.solvers import METHODS, on_numpy, runs

TAU = [0.05, 0.5, 0.8]


def simulate(*shape):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((*shape, 5))
    X[..., 0] = 1
    return X, X.sum(-1) + (1 + abs(X[..., 1])) * rng.standard_t(3, shape)


def assert_within_gap(early, least, X, y, tol):
    residuals = y[..., None, :] - early.coef @ X.mT
    loss = (residuals * (early.tau[:, None] - (residuals < 0))).sum(-1)
    np.testing.assert_allclose(early.objective, loss, rtol=1e-11)
    assert np.all((early.gap >= 0) & (early.gap <= tol))
    assert np.all(loss - least <= (np.where(early.exact, 0, early.gap) + 1e-12) * loss)


@pytest.mark.parametrize(("method", "backend", "n"), runs(on_numpy, (300, 20_000)))
def test_the_true_gap_is_never_above_the_reported_one(method, backend, n):
    X, y = simulate(n)
    least = qrscale.fit(X, y, TAU, backend="numpy").objective
    for tol in (0.1, 1e-4, 1e-8):
        early = qrscale.fit(X, y, TAU, tol=tol, method=method, backend=backend)
        assert_within_gap(early, least, X, y, tol)


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=METHODS))
def test_the_gap_holds_for_each_member_of_a_batch(method, backend):
    X, y = simulate(30, 100)
    least = qrscale.fit_batch(X, y, TAU, backend="numpy").objective
    early = qrscale.fit_batch(X, y, TAU, tol=1e-3, method=method, backend=backend)
    assert_within_gap(early, least, X, y, 1e-3)


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=METHODS))
def test_the_gap_holds_on_generated_problems(method, backend):
    for seed in range(30):
        problem = generate(seed, rows=[200], columns=[3])
        assert faults_on(problem, tol=1e-4, method=method, backend=backend) == [], (seed, problem)


@pytest.mark.parametrize("method", METHODS)
def test_a_loose_tolerance_really_stops_early(method):
    X, y = simulate(20_000)
    least = qrscale.fit(X, y, TAU, backend="numpy").objective
    early = qrscale.fit(X, y, TAU, tol=0.1, method=method, backend="numpy")
    assert not early.exact.all()
    assert np.any(early.objective > least * (1 + 1e-12))


def test_an_exact_fit_reports_no_gap():
    fit = qrscale.fit(*simulate(300), TAU)
    assert fit.exact.all()
    assert np.all((fit.gap >= 0) & (fit.gap < 1e-12))
