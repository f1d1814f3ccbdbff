"""Planes through more rows than any band could hold."""

import numpy as np
import pytest

import qrscale
from qrscale.screening import rounds

ROWS = 120_000


def heaped(kind):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=ROWS), rng.random(ROWS) < 0.5])
    if kind == "counts":
        return X, rng.poisson(1 + 2 * X[:, 2]), [1, 0, 2]
    coef = np.array([0.1, 0.7, -3])
    return X, X @ coef + rng.standard_t(3, ROWS) * (rng.random(ROWS) < 0.4), coef


@pytest.mark.parametrize("kind", ["counts", "sloped"])
def test_a_heap_on_any_plane_is_proven_without_a_band(kind, monkeypatch):
    X, y, expected = heaped(kind)
    whole = qrscale.fit(X, y, preprocess=False)
    monkeypatch.delattr(rounds, "gather_band")
    monkeypatch.delattr(rounds, "solve_whole")
    fit = qrscale.fit(X, y)
    assert (fit.exact, fit.unique, whole.unique) == (True, True, True)
    np.testing.assert_allclose(fit.coef, expected, atol=1e-14)
    assert fit.objective == pytest.approx(whole.objective, rel=1e-13)


def test_a_heap_that_is_slightly_blurred_is_not_taken_for_one():
    X, y, _ = heaped("sloped")
    y += 1e-9 * np.random.default_rng(1).normal(size=ROWS)
    fit, whole = qrscale.fit(X, y), qrscale.fit(X, y, preprocess=False)
    assert fit.exact
    np.testing.assert_allclose(fit.coef, whole.coef, rtol=0, atol=1e-14)
