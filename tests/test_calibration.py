"""Calibrated quantiles cover new rows as they should, where the fitted ones do not."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import qrscale
from qrscale.sklearn import QuantileRegressor

TAU = [0.05, 0.95]
FITTED, HELD, FRESH = slice(100), slice(100, 2100), slice(2100, None)
SLACK = 0.02  # nearly three standard errors of a 90% interval's coverage

random = np.random.default_rng(0)
# With so many columns for its rows, a fit's 90% interval covers under 70%.
X = np.c_[np.ones(12_000), random.normal(size=(12_000, 19))]
Y = X[:, 1] + random.standard_t(5, len(X)) * (1 + abs(X[:, 2]))
FRAME = pd.DataFrame(X[:, 1:]).add_prefix("x").assign(y=Y)


def coverage(predicted, y=Y[FRESH]):
    return ((predicted[..., 0] <= y) & (y <= predicted[..., -1])).mean(axis=-1)


@pytest.mark.parametrize(
    "make",
    [
        lambda X, y: qrscale.fit(X, y, TAU),
        lambda X, y: qrscale.fit_batch(X, np.array([y, y / 2]), TAU),
        lambda X, y: qrscale.lasso_path(X, y, TAU, [0.1, 0.01]),
        lambda X, y: qrscale.rolling(X, y, TAU, 80, 10),
        QuantileRegressor(quantile=TAU, alpha=0).fit,
    ],
)
def test_intervals_reach_their_coverage_also_after_saving(make, tmp_path):
    raw = make(X[FITTED], Y[FITTED])
    assert np.all(coverage(raw.predict(X[FRESH])) < 0.75)
    raw.calibrate(X[HELD], Y[HELD]).save(tmp_path / "model.json")
    assert_allclose(
        coverage(qrscale.load(tmp_path / "model.json").predict(X[FRESH])), 0.9, 0, SLACK
    )


def test_a_distribution_from_a_crossing_grid_is_calibrated():
    fit = qrscale.rq("y ~ .", FRAME[FITTED], np.arange(1, 20) / 20)
    raw, calibrated = (own.distribution(FRAME[FRESH]) for own in (fit, fit.calibrate(FRAME[HELD])))
    assert raw.coverage(Y[FRESH], 0.9) < 0.8
    for level in 0.5, 0.8, 0.9:
        assert abs(calibrated.coverage(Y[FRESH], level) - level) < SLACK


def test_few_rows_have_the_finite_sample_guarantee():
    """Each of 20 problems has another of 20 rows as its new one, so the count is exact."""
    fits = qrscale.fit_batch(X[FITTED], np.tile(Y[FITTED], (20, 1)), [0.1, 1 - 0.1])
    rows = np.array([100 + np.roll(np.arange(20), i) for i in range(20)])
    predicted = fits.calibrate(X[rows[:, 1:]], Y[rows[:, 1:]]).predict(X[rows[:, :1]])[:, 0]
    assert (Y[rows[:, :1]] < predicted).sum(axis=0).tolist() == [2, 18]


def test_rounding_leaves_no_heap_of_responses_outside():
    ones, heap = np.ones((40, 1)), np.full(40, 0.1)
    fits = qrscale.fit_batch(ones, random.normal(size=(50, 40)), TAU)
    assert coverage(fits.calibrate(ones, heap).predict(ones), heap).min() == 1


@pytest.mark.parametrize("formula", ["y ~ x0", "y ~ x0 | I(x1 > 0)"])
def test_each_group_is_calibrated_by_its_own_rows(formula):
    frame = FRAME.assign(g=np.resize(["a", "b", "c"], len(Y)))
    groups = qrscale.rq(formula, frame[FITTED], TAU, by="g")
    held = frame[HELD].query("g != 'c' or index < 110")
    with pytest.warns(UserWarning, match="too few held-out rows to calibrate group 'c'"):
        calibrated = groups.calibrate(held)
    own = held[held.g == "b"]
    assert_allclose(calibrated.predict(own), groups["b"].calibrate(own).predict(own))
    assert_array_equal(calibrated["b"].adjustment, calibrated.adjustment[1])
    assert np.isnan(calibrated.predict(held)[:, 0]).tolist() == (held.g == "c").tolist()


def test_only_predictions_move():
    fit = qrscale.rq("exp(y / 9) ~ x0", FRAME[FITTED], 0.8)
    calibrated = fit.calibrate(FRAME[FRESH]).calibrate(FRAME[HELD], np.exp(Y[HELD] / 9))
    assert fit.adjustment == 0 != calibrated.adjustment
    assert_allclose(calibrated.adjustment, fit.calibrate(FRAME[HELD]).adjustment)
    assert_allclose(calibrated.fitted, fit.predict(FRAME[FITTED]) + calibrated.adjustment)
    assert_array_equal(calibrated.summary().upper, fit.summary().upper)
    assert "calibrated" in repr(calibrated)
    with pytest.raises(ValueError, match="cannot allow for calibration"):
        calibrated.predict_interval(FRAME[HELD])


def test_fitting_the_estimator_again_undoes_it():
    estimator = QuantileRegressor(quantile=0.9).fit(X[FITTED], Y[FITTED])
    assert estimator.calibrate(X[HELD], Y[HELD] + 9).adjustment_ > 5
    assert estimator.fit(X[FITTED], Y[FITTED]).adjustment_ is None


def test_bad_rows():
    fit, held = qrscale.rq("y ~ x0", FRAME[FITTED], TAU), FRAME[HELD]
    gaps = held.assign(y=held.y.mask(held.index == 100), x0=held.x0.mask(held.index == 101))
    with pytest.warns(UserWarning, match="leaves out 2 rows"):
        assert_array_equal(fit.calibrate(gaps).adjustment, fit.calibrate(held[2:]).adjustment)
    for arguments, message in [
        ((held[:18],), "tau = 0.05 needs at least 19 held-out rows; got 18"),
        ((held[["x0"]],), "no column 'y'"),
        ((held, Y), "one value for each of the 2,000 rows"),
        ((held, held.y[::-1]), "different indexes"),
        ((held, held.y + np.inf), "y, at row 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.calibrate(*arguments)
    for other in qrscale.fit(FRAME[["x0"]], Y), qrscale.rq("y.rank() ~ x0", FRAME[FITTED]):
        with pytest.raises(ValueError, match="y must give the responses"):
            other.calibrate(held)


def test_calibrated_quantiles_stay_in_order():
    tau = np.array([10, *range(1, 20)]) / 20
    fit = qrscale.fit(X[FITTED], Y[FITTED], tau).calibrate(X[100:200], Y[100:200])
    assert (np.diff(fit.predict(X[FRESH])[:, 1:]) >= 0).all()
