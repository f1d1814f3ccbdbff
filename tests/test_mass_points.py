"""Planes through more rows than any band could hold, and other data on which leverage misleads."""

import numpy as np
import pytest

import qrscale
from qrscale.screening import driver, neighbours, refine
from tests.hard_problems import Problem
from tests.long_problems import faults, faults_of_draw

ROWS = 120_000


def heaped(kind):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=ROWS), rng.random(ROWS) < 0.5])
    if kind == "counts":
        return X, rng.poisson(1 + 2 * X[:, 2])
    if kind == "zeros in one group":
        return X, rng.lognormal(size=ROWS) * (rng.random(ROWS) < 0.3 + 0.6 * X[:, 2])
    if kind == "unlike scales":
        return X, rng.lognormal(size=ROWS) * 1e5 ** X[:, 2]
    return X, X @ [0.1, 0.7, -3] + rng.standard_t(3, ROWS) * (rng.random(ROWS) < 0.4)


@pytest.mark.parametrize("kind", ["counts", "sloped", "zeros in one group", "unlike scales"])
def test_it_is_proven_without_solving_on_all_rows(kind, monkeypatch):
    X, y = heaped(kind)
    whole = qrscale.fit(X, y, preprocess=False)
    monkeypatch.delattr(driver, "solve_whole")
    fit = qrscale.fit(X, y)
    assert (fit.exact, fit.unique) == (True, whole.unique)
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=1e-12, atol=1e-14)
    assert fit.objective == pytest.approx(whole.objective, rel=1e-13)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["counts", "zeros in one group", "unlike scales"])
def test_quantiles_that_are_refined_in_step_are_each_optimal(kind, stream, monkeypatch):
    (X, y), tau = heaped(kind), np.array([0.05, 0.3, 0.37, 0.65, 0.7, 0.95])
    w = np.random.default_rng(1).uniform(1, 3, ROWS)
    monkeypatch.delattr(driver, "solve_whole")
    fit = qrscale.fit(X, y, tau, w, stream=stream)
    assert faults(Problem(X, y * 1.0, tau, w), fit) == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", ["counts", "sloped"])
def test_a_plane_well_within_a_mass_point_needs_no_band(kind, stream, monkeypatch):
    (X, y), w = heaped(kind), np.random.default_rng(1).uniform(1, 3, ROWS)
    whole = qrscale.fit(X, y, 0.55, w, preprocess=False)
    monkeypatch.delattr(refine.Refinement, "_doubt")
    fit = qrscale.fit(X, y, 0.55, w, stream=stream)
    assert (fit.exact, fit.unique) == (True, whole.unique)
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=1e-12, atol=1e-14)
    assert fit.objective == pytest.approx(whole.objective, rel=1e-12)


@pytest.mark.parametrize("weighted", [False, True])
def test_equal_rows_are_solved_as_one(weighted, monkeypatch):
    (X, y), tau = heaped("counts"), np.array([0.05, 0.3, 0.37, 0.65, 0.95])
    X, w = (2 * X).round(), np.random.default_rng(1).uniform(1, 3, ROWS) if weighted else None
    whole = qrscale.fit(X, y, tau, w, preprocess=False)
    monkeypatch.delattr(driver, "Refinement")
    fit = qrscale.fit(X, y, tau, w)
    assert faults(Problem(X, y * 1.0, tau, w), fit) == []
    np.testing.assert_array_equal(fit.unique, whole.unique)
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=1e-12, atol=1e-14)


def test_quantiles_at_the_edge_of_a_mass_point_fall_on_the_right_side():
    X, y = heaped("zeros in one group")
    X, y = X[X[:, 2] == 0, :2], y[X[:, 2] == 0]
    tau = np.mean(y == 0) + np.array([-0.05, -0.01, -1e-3, -1e-4, 1e-4, 1e-3, 0.01])
    fit, whole = qrscale.fit(X, y, tau), qrscale.fit(X, y, tau, preprocess=False)
    assert fit.exact.all()
    assert list(fit.coef[[0, -1], 0] > 0) == [False, True]
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=1e-10, atol=1e-14)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["counts", "sloped", "zeros in one group", "unlike scales"])
def test_draws_are_optimal_without_solving_on_all_rows(kind, monkeypatch):
    X, y = heaped(kind)
    fit = qrscale.fit(X, y, [0.5])
    monkeypatch.delattr(neighbours, "solve_rows")
    boot = fit.bootstrap(8, seed=0)
    assert np.isfinite(boot.coef).all()
    assert faults_of_draw(Problem(X, y * 1.0, fit.tau, None), fit, boot, 3) == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_draws_that_leave_a_mass_point_are_optimal():
    X, y = heaped("zeros in one group")
    fit = qrscale.fit(X, y, [np.mean(y[X[:, 2] == 0] == 0) - 1e-3])
    boot = fit.bootstrap(8, seed=0)
    assert 0 < (boot.coef[:, 0, 0] > 1e-9).sum() < 8
    problem = Problem(X, y, fit.tau, None)
    assert not any(faults_of_draw(problem, fit, boot, draw) for draw in range(8))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("unit", [2.0**-830, 2.0**830])
def test_fits_and_draws_follow_the_units_of_y(unit):
    X, y = (part[:30_000] for part in heaped("unlike scales"))
    fit, scaled = qrscale.fit(X, y), qrscale.fit(X, y * unit)
    assert scaled.exact
    np.testing.assert_allclose(scaled.coef / unit, fit.coef, rtol=1e-9)
    draws = [each.bootstrap(4, seed=0).coef for each in (fit, scaled)]
    np.testing.assert_allclose(draws[1] / unit, draws[0], rtol=1e-9)


def test_a_mass_point_that_is_slightly_blurred_is_not_taken_for_one():
    X, y = heaped("sloped")
    y += 1e-9 * np.random.default_rng(1).normal(size=ROWS)
    fit, whole = qrscale.fit(X, y), qrscale.fit(X, y, preprocess=False)
    assert fit.exact
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=0, atol=1e-14)
