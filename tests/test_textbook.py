"""Published results, and the facts that every introduction shows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import qrscale
from tests.solvers import on_numpy, runs

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
every_solver = pytest.mark.parametrize(("method", "backend"), runs(on_numpy))


def example(name):
    return pd.read_csv(EXAMPLES / f"{name}.csv")


@every_solver
def test_the_netlib_median_line(method, backend):
    netlib = example("netlib_iterations")
    X = np.log(np.column_stack([np.full(len(netlib), 2), netlib.m + netlib.n]))
    fit = qrscale.fit(X, np.log(netlib.iterations), method=method, backend=backend)
    np.testing.assert_allclose(fit.coef, [-0.95082, 1.04914], atol=5e-6)


@every_solver
def test_the_median_income(method, backend):
    incomes = example("income_1995").eval("income = 1000 * income_thousands / returns")
    fit = qrscale.rq("income ~ 1", incomes, weights="returns", method=method, backend=backend)
    assert fit.coef.round() == [22_407]


@every_solver
def test_the_ford_line_passes_through_two_cars(method, backend):
    fit = qrscale.rq("price ~ horsepower", example("ford_cars"), method=method, backend=backend)
    np.testing.assert_allclose(fit.coef, [-0.596154, 0.126923], atol=5e-7)
    assert np.sum(abs(fit.residuals) < 1e-12) == 2


@every_solver
def test_an_intercept_alone_gives_sample_quantiles_which_pass_through_a_monotone_map(
    method, backend
):
    y, tau = np.random.default_rng(0).standard_normal(101), [0.05, 0.5, 0.8]
    for transform in (np.positive, np.exp):
        fit = qrscale.fit(np.ones((101, 1)), transform(y), tau, method=method, backend=backend)
        expected = transform(np.quantile(y, tau, method="inverted_cdf"))
        np.testing.assert_allclose(fit.coef[:, 0], expected, rtol=1e-12)


ERRORS = {
    "normal": (lambda rng, x: rng.standard_normal(len(x)), [2, 2, 2]),
    "uniform": (lambda rng, x: rng.uniform(0, 10, len(x)), [2, 2, 2]),
    "lognormal": (lambda rng, x: rng.lognormal(0, 1.25, len(x)), [2, 2, 2]),
    "growing spread": (lambda rng, x: rng.normal(0, 1 + x), [2 - 0.6745, 2, 2 + 0.6745]),
}


@pytest.mark.parametrize("model", ERRORS)
def test_quantile_lines_are_parallel_unless_the_spread_grows(model):
    draw, slopes = ERRORS[model]
    rng = np.random.default_rng(1)
    x = rng.chisquare(2, 50_000)
    X = np.column_stack([np.ones(len(x)), x])
    fit = qrscale.fit(X, 1 + 2 * x + draw(rng, x), [0.25, 0.5, 0.75], backend="numpy")
    np.testing.assert_allclose(fit.coef[:, 1], slopes, atol=0.05)


def test_a_far_x_moves_the_fit_where_a_far_y_does_not():
    x = np.arange(20.0)

    def slope_with(far_x, far_y):
        return qrscale.rq("y ~ x", {"x": np.r_[x, far_x], "y": np.r_[x, far_y]}).coef[1]

    assert slope_with(10, -1e6) == pytest.approx(1)
    assert slope_with(1e3, -1e3) < 0
