import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import qrscale
from qrscale.results.distribution import Distribution

GRID = np.arange(1, 100) / 100
MEAN, SD = np.array([[0.0], [5.0], [-2.0]]), np.array([[1.0], [2.0], [0.5]])
NORMAL = Distribution(GRID, stats.norm.ppf(GRID, MEAN, SD))
# Crossing, heaped and constant rows, on a grid out of order and with a repeat.
ROUGH = Distribution(
    [0.5, 0.1, 0.8, 0.3, 0.5, 0.95],
    [[1, 2, 0, 7, 1, 3], [0, 0, 0, 0, 0, 4], [3, 3, 3, 3, 3, 3], [2, 0, 2, 1, 2, 2]],
)
LEVELS = (np.arange(200_000) + 0.5) / 200_000
extrapolating = pytest.mark.filterwarnings("ignore:quantiles at .* are extrapolated")


def test_recovers_a_known_law():
    y = MEAN + SD * np.linspace(-4, 4, 81)
    np.testing.assert_allclose(NORMAL.cdf(y), stats.norm.cdf(y, MEAN, SD), atol=2e-3)
    np.testing.assert_allclose(NORMAL.pdf(y) * SD, stats.norm.pdf(y, MEAN, SD) * SD, atol=8e-3)
    np.testing.assert_allclose(NORMAL.interval(0.9), stats.norm.interval(0.9, MEAN.T[0], SD.T[0]))


def test_crossing_predictions_are_sorted():
    assert ROUGH.tau.tolist() == [0.1, 0.3, 0.5, 0.8, 0.95]
    assert ROUGH.quantile(ROUGH.tau)[0].tolist() == [0, 1, 2, 3, 7]


@extrapolating
@pytest.mark.parametrize("law", [NORMAL, ROUGH])
def test_is_a_distribution(law):
    y = np.linspace(-60, 60, 48_001)
    cdf, pdf = law.cdf(y[None]), law.pdf(y[None])
    assert (np.diff(cdf) >= 0).all()
    assert (np.diff(law.quantile(LEVELS)) >= 0).all()
    assert law.cdf([[-np.inf, np.inf]]).tolist() == [[0, 1]] * len(law)
    assert (pdf >= 0).all()
    spread_out = np.ptp(law.quantiles, axis=1) > 0
    np.testing.assert_allclose(np.trapezoid(pdf, y), spread_out, atol=0.01)


@extrapolating
def test_cdf_inverts_quantile_and_counts_heaps():
    levels = [1e-6, 0.005, 0.01, 0.333, 0.99, 0.9999]
    np.testing.assert_allclose(NORMAL.cdf(NORMAL.quantile(levels)), [levels] * 3)
    assert ROUGH.cdf([0, 0, 3, 2]).tolist() == [0.1, 0.8, 1, 1]
    assert ROUGH.cdf([0, -1e-9, 3 - 1e-9, 2])[1:3].tolist() == [0, 0]


@pytest.mark.parametrize("level", [0.7, 0.8, 0.9, 0.94])
def test_interval_ends_are_exactly_the_fitted_quantiles(level):
    at = round(50 * (1 - level)) - 1
    np.testing.assert_array_equal(NORMAL.interval(level), NORMAL.quantiles[:, [at, -1 - at]].T)


@extrapolating
@pytest.mark.parametrize("y", [-5.0, 0.0, 2.0, 2.5, 3.0, 20.0])
def test_crps_is_twice_the_integrated_check_loss(y):
    resid = y - ROUGH.quantile(LEVELS)
    expected = 2 * (resid * (LEVELS - (resid < 0))).mean(axis=1)
    scores = [ROUGH.crps(np.full(4, y), weights=row) for row in np.eye(4)]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_samples_are_seeded_and_follow_the_cdf():
    draws = NORMAL.sample(5000, seed=1)
    np.testing.assert_array_equal(draws, NORMAL.sample(5000, seed=1))
    assert stats.kstest(NORMAL.cdf(draws).ravel(), "uniform").pvalue > 0.01


def test_shapes():
    one = Distribution(GRID, NORMAL.quantiles[:1])
    assert NORMAL.cdf(0).shape == NORMAL.pdf([1, 2, 3]).shape == NORMAL.quantile(0.5).shape == (3,)
    assert NORMAL.cdf([[1, 2]]).shape == NORMAL.quantile([0.1, 0.2]).shape == (3, 2)
    assert (one.cdf([1, 2]).shape, one.pdf(0).shape, one.sample().shape) == ((2,), (1,), (1, 1))
    assert "3 rows" in repr(pickle.loads(pickle.dumps(NORMAL)))


def test_scores_on_held_out_data():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 3, 12_000)
    data = pd.DataFrame({"x": x, "y": x + x * rng.normal(size=len(x))})
    train, test = data[:6000], data[6000:]
    fit = qrscale.rq("y ~ x", train, GRID)
    law = fit.distribution(test)
    assert law.coverage(test.y, 0.8) == pytest.approx(0.8, abs=0.02)
    np.testing.assert_allclose(law.calibration(test.y), GRID, atol=0.025)
    assert law.crps(test.y) == pytest.approx(2 / np.pi**0.5, rel=0.03)  # the mean sd is 2
    np.testing.assert_allclose(fit.distribution(train).pinball(train.y), fit.objective / 6000, 1e-4)


def test_warns_beyond_the_grid():
    with pytest.warns(UserWarning, match="0.005, 0.995 are extrapolated") as caught:
        NORMAL.interval(0.99)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Distribution([0.5, 0.5], [[1, 1]]), "needs a grid"),
        (lambda: Distribution([0.2, 0.5], [[1, np.nan]]), "at row 0"),
        (lambda: NORMAL.cdf([1, 2]), "each of the 3 rows"),
        (lambda: NORMAL.cdf([1, np.nan, 2]), "NaN at row 1"),
        (lambda: NORMAL.pdf(0, smoothing=0), "smoothing"),
        (lambda: NORMAL.quantile(1), "tau must lie"),
        (lambda: NORMAL.interval(90), "level"),
        (lambda: NORMAL.sample(0), "size"),
        (lambda: NORMAL.crps([1, 2]), "y must have length 3"),
        (lambda: NORMAL.pinball([1, 2, 3], [1, -1, 1]), "weights, at row 1"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_price_intervals_cover_held_out_diamonds(shared):
    diamonds = pd.read_csv(shared / "data" / "diamonds.csv.gz").sample(frac=1, random_state=0)
    train, test = diamonds[:40_000], diamonds[40_000:]
    fit = qrscale.rq("log(price) ~ log(carat) + cut + color + clarity", train, [0.05, 0.5, 0.95])
    lower, upper = np.exp(fit.distribution(test).interval(0.9))
    assert 0.88 <= test.price.between(lower, upper).mean() <= 0.92


def test_responses_in_another_order_than_the_rows_are_refused():
    frame = pd.DataFrame({"x": np.arange(20.0), "y": np.arange(20.0) % 7})
    distribution = qrscale.rq("y ~ x", frame, [0.05, 0.95]).distribution(frame)
    with pytest.raises(ValueError, match="different indexes"):
        distribution.coverage(frame.y[::-1])
