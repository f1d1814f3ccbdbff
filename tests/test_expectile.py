import numpy as np
import pandas as pd
import pytest

import qrscale


def simulated(n=500):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(n), rng.standard_t(2, (n, 3))])
    return X, X.sum(1) + rng.standard_cauchy(n), rng.integers(0, 4, n)


def test_one_half_is_weighted_least_squares():
    X, y, w = simulated()
    fit = qrscale.expectile(X, y, weights=w)
    expected = np.linalg.lstsq(X.repeat(w, 0), y.repeat(w))[0]
    np.testing.assert_allclose(fit.coef, expected, rtol=1e-11)
    np.testing.assert_allclose(fit.predict(X[:3]), X[:3] @ expected)


@pytest.mark.parametrize("n", [8, 500])
def test_the_gradient_vanishes_at_every_level(n):
    X, y, _ = simulated(n)
    tau = np.array([0.9, 1e-6, 0.3, 0.9999])
    resid = y[:, None] - qrscale.expectile(X, y, tau).predict(X)
    score = resid * np.where(resid > 0, tau, 1 - tau)
    assert (abs(X.T @ score) <= 1e-8 * (abs(X.T) @ abs(score))).all()


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_units_do_not_matter(unit):
    X, y, _ = simulated()
    scales = np.array([1, 1e9, 1e-9, 1])
    coef = qrscale.expectile(X * scales, y * unit, 0.8).coef
    np.testing.assert_allclose(coef * scales / unit, qrscale.expectile(X, y, 0.8).coef, rtol=1e-10)


@pytest.mark.parametrize("coef", [[0, 0, 0, 0], [0.1, 0, 3, -7]])
def test_a_perfect_fit_is_found(coef):
    X = simulated()[0]
    np.testing.assert_allclose(qrscale.expectile(X, X @ coef, 0.01).coef, coef, atol=1e-11)


def test_a_collinear_column_is_dropped_by_name():
    X, y, _ = simulated()
    frame = pd.DataFrame(X, columns=list("abcd")).assign(e=2 * X[:, 1])
    with pytest.warns(UserWarning, match="collinear.*'e'"):
        fit = qrscale.expectile(frame, y, [0.2, 0.7])
    plain = qrscale.expectile(X, y, [0.2, 0.7])
    assert np.isnan(fit.coef[:, 4]).all()
    np.testing.assert_allclose(fit.predict(frame[list("edcba")]), plain.predict(X))
    assert "tau=0.7" in repr(fit)


def test_bad_input_is_refused():
    X, y, w = simulated()
    with pytest.raises(ValueError, match="tau must lie"):
        qrscale.expectile(X, y, 1)
    with pytest.raises(ValueError, match="must not be negative"):
        qrscale.expectile(X, y, weights=-w)
    X[3, 1] = np.inf
    with pytest.raises(ValueError, match="'x1' of X, at row 3"):
        qrscale.expectile(X, y)
