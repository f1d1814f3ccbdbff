"""Each member of a batch gets the answer of its own single fit."""

import warnings

import numpy as np
import pandas as pd
import pytest

import qrscale
from tests.hard_problems import generate
from tests.solvers import on_numpy, on_numpy_or, runs

TAU = [0.25, 0.5, 0.9]


def simulate(*shape, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((*shape, p))
    X[..., 0] = 1
    return X, X.sum(-1) + rng.standard_t(3, shape), rng.exponential(size=shape)


def assert_as_single_fits(fits, members):
    assert fits.exact.all()
    for coef, objective, (X, y, weights) in zip(fits.coef, fits.objective, members, strict=True):
        single = qrscale.fit(X, y, TAU, weights, backend="numpy")
        np.testing.assert_allclose(objective, single.objective, rtol=1e-11, atol=1e-12)
        np.testing.assert_allclose(coef, single.coef, rtol=1e-7, atol=1e-9)


def quietly(function, *arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        return function(*arguments, **options)


def faults_by_member(fits, problems):
    faults = {}
    for member, problem in enumerate(problems):
        parts = (fits.coef, fits.objective, fits.exact, fits.unique, fits.gap)
        if found := problem.exact.all_faults(TAU, *(part[member] for part in parts)):
            faults[member] = (str(problem), found)
    return faults


def row_weights(problem):
    return np.ones(len(problem.y)) if problem.weights is None else problem.weights


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy_or("auto")))
def test_many_designs(method, backend):
    X, y, weights = simulate(24, 64)
    fits = qrscale.fit_batch(X, y, TAU, weights, method=method, backend=backend)
    assert fits.coef.shape == (24, 3, 3)
    assert_as_single_fits(fits, zip(X, y, weights, strict=True))


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy))
def test_hard_problems_side_by_side(method, backend):
    problems = [generate(seed, rows=[64], columns=[3]) for seed in range(24)]
    X, y, weights = map(np.array, zip(*((p.X, p.y, row_weights(p)) for p in problems), strict=True))
    fits = quietly(qrscale.fit_batch, X, y, TAU, weights, method=method, backend=backend)
    assert faults_by_member(fits, problems) == {}


@pytest.mark.parametrize(("method", "backend", "n"), runs(on_numpy, (64, 7_001)))
def test_one_design_with_many_responses(method, backend, n):
    X, y, weights = simulate(4, n)
    for given in (None, weights[0], weights):
        fits = qrscale.fit_batch(X[0], y, TAU, given, method=method, backend=backend)
        each = [None] * 4 if given is None else np.broadcast_to(given, y.shape)
        singles = [
            qrscale.fit(X[0], response, TAU, w, backend="numpy").objective
            for response, w in zip(y, each, strict=True)
        ]
        assert fits.exact.all()
        np.testing.assert_allclose(fits.objective, singles, rtol=1e-11)


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy))
def test_groups_of_very_different_sizes_in_shuffled_rows(method, backend):
    sizes = [3, 20, 21, 150, 12_000, 4, 700]
    X, y, weights = simulate(sum(sizes))
    group = np.random.default_rng(1).permutation(np.repeat(np.arange(len(sizes)), sizes))
    frame = pd.DataFrame({"a": X[:, 1], "b": X[:, 2], "y": y, "w": weights, "group": group})
    fits = qrscale.rq("y ~ a + b", frame, TAU, "w", by="group", method=method, backend=backend)
    members = (group == key for key in range(len(sizes)))
    assert_as_single_fits(fits, ((X[rows], y[rows], weights[rows]) for rows in members))


@pytest.mark.parametrize(("method", "backend"), runs(on_numpy, methods=["auto"]))
def test_hard_problems_as_groups(method, backend):
    problems = [generate(seed, rows=(1, 3, 8, 30, 200), columns=[3]) for seed in range(100, 130)]
    frame = pd.concat(
        pd.DataFrame(problem.X, columns=list("abc")).assign(
            y=problem.y, w=row_weights(problem), group=key
        )
        for key, problem in enumerate(problems)
    )
    options = {"by": "group", "method": method, "backend": backend}
    fits = quietly(qrscale.rq, "y ~ 0 + a + b + c", frame, TAU, "w", **options)
    assert faults_by_member(fits, problems) == {}


def test_a_member_without_weight_spoils_no_other(backend):
    X, y, weights = simulate(24, 64)
    whole = qrscale.fit_batch(X, y, TAU, weights, backend=backend)
    weights[5] = 0
    with pytest.warns(UserWarning, match="5"):
        fits = qrscale.fit_batch(X, y, TAU, weights, backend=backend)
    others = np.arange(24) != 5
    assert np.isnan(fits.coef[5]).all()
    np.testing.assert_array_equal(fits.exact.all(1), others)
    np.testing.assert_allclose(fits.coef[others], whole.coef[others], rtol=1e-9)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_thousands_of_members_stay_in_order(backend):
    X, y, _ = simulate(2_500, 41, p=1)
    fits = qrscale.fit_batch(X, y, TAU, backend=backend)
    expected = np.quantile(y, TAU, axis=1, method="inverted_cdf").T
    np.testing.assert_allclose(fits.coef[..., 0], expected, rtol=1e-12, atol=1e-14)
