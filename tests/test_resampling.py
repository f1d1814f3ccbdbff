"""Each bootstrap draw is the exact minimiser of its own resample."""

from dataclasses import replace

import numpy as np
import pytest

import qrscale
from qrscale.inference import resampling
from qrscale.inference.schemes import EXPONENTIAL
from tests.hard_problems import generate
from tests.hunt import faults_in_draws


def make_data(kind, n=12_000):
    random = np.random.default_rng(7)
    X = np.column_stack([np.ones(n), random.chisquare(2, n), random.normal(size=(n, 2))])
    y = X.sum(1) + (1 + X[:, 1] / 2) * random.standard_t(3, n)
    if kind == "ties":
        X, y = X.round(), (y / 2).round()
    if kind == "rare dummy":
        X[:, 3] = np.arange(n) % (n // 2) == 5
    return X, y


def loss(X, y, w, tau, coef):
    resid = y - X @ coef
    return w @ (resid * (tau - (resid < 0)))


def assert_draws_are_optimal(fit, boot, X, y):
    for i in range(boot.draws):
        w = boot.weights(i)
        if np.linalg.matrix_rank(X[w > 0]) < X.shape[1]:
            assert np.isnan(boot.coef[i]).all()
            continue
        refit = qrscale.fit(X, y, fit.tau, weights=w)
        reached = [loss(X, y, w, *pair) for pair in zip(fit.tau, boot.coef[i], strict=True)]
        np.testing.assert_allclose(reached, refit.objective, rtol=1e-11)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["smooth", "ties", "rare dummy"])
@pytest.mark.parametrize("scheme", ["weighted", "xy"])
@pytest.mark.parametrize("clustered", [False, True])
def test_refitting_with_a_draws_weights_reaches_its_objective(kind, scheme, clustered):
    X, y = make_data(kind)
    fit = qrscale.fit(X, y, [0.01, 0.5])
    cluster = (y + np.arange(len(y)) % 7).argsort().argsort() // 300 if clustered else None
    assert_draws_are_optimal(fit, fit.bootstrap(8, scheme=scheme, cluster=cluster, seed=1), X, y)


@pytest.mark.parametrize("method", ["ipm", "smoothing", "simplex"])
def test_every_solver_resamples_with_zero_and_frequency_weights(method):
    X, y = make_data("smooth")
    counts = np.arange(len(y)) % 4
    fit = qrscale.fit(X, y, [0.3], weights=counts, weight_type="frequency", method=method)
    assert_draws_are_optimal(fit, fit.bootstrap(4, seed=2), X, y)


def test_draws_are_optimal_on_both_backends(backend):
    X, y = make_data("smooth")
    fit = qrscale.fit(X, y, [0.5], backend=backend)
    boot = fit.bootstrap(4, seed=3)
    assert_draws_are_optimal(fit, boot, X, y)


@pytest.mark.parametrize("scheme", ["weighted", "xy", "pwy", "wild"])
def test_a_seed_gives_the_same_draws_whatever_the_chunks_and_bands(scheme, monkeypatch):
    fit = qrscale.fit(*make_data("smooth"), [0.25, 0.5])
    first = fit.bootstrap(9, scheme=scheme, seed=4).coef
    monkeypatch.setattr(resampling, "CHUNK_BYTES", 2**16)
    monkeypatch.setattr(resampling, "SHARED_DISPLACEMENTS", 1)
    np.testing.assert_allclose(fit.bootstrap(6, scheme=scheme, seed=4).coef, first[:6], rtol=1e-10)


def test_the_weights_have_mean_and_variance_one():
    assert EXPONENTIAL.min() > 0
    np.testing.assert_allclose([EXPONENTIAL.mean(), EXPONENTIAL.var()], 1, rtol=1e-6)


def test_draws_in_the_tail_of_nearly_collinear_columns_are_optimal():
    problem = generate(3, rows=(8_000,), columns=(5,))
    assert faults_in_draws(replace(problem, tau=np.array([0.002, 0.5]))) == []
