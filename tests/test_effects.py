"""Marginal effects, contrasts, decompositions and the errors of series."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import interp1d
from scipy.signal import lfilter
from scipy.special import ndtri

import qrscale

TAU, GRID = [0.25, 0.75], np.arange(1, 40) / 40
rng = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "x": rng.lognormal(0, 1, 600),
        "years": rng.integers(0, 12, 600),
        "g": rng.choice(list("cab"), 600),
        "flag": rng.random(600) < 0.4,
        "w": rng.integers(3, size=600) * 1.0,
        "firm": np.arange(600) % 30,
    }
)
FRAME["y"] = np.log(FRAME.x) + FRAME.years / 5 + FRAME.flag + rng.normal(size=600)


def test_slopes_pass_through_logs_squares_and_interactions():
    fit = qrscale.rq("y ~ log(x) + x**2 + x:years + years", FRAME, TAU, "w")
    means = {
        name: np.average(own, weights=FRAME.w) for name, own in FRAME.drop(columns="g").items()
    }
    of_x = {"log(x)": np.average(1 / FRAME.x, weights=FRAME.w), "I(x ** 2)": 2 * means["x"]}
    rows = [of_x | {"x:years": means["years"]}, {"years": 1, "x:years": means["x"]}]
    matrix = pd.DataFrame(rows).reindex(columns=fit.names).fillna(0).to_numpy()
    effects = fit.marginal_effects(["x", "years"], cluster="firm")
    cov = fit.summary(cluster="firm").cov[: len(fit.names), : len(fit.names)]
    np.testing.assert_allclose(effects.coef, fit.coef @ matrix.T, rtol=1e-6)
    np.testing.assert_allclose(effects.se[0] ** 2, np.diag(matrix @ cov @ matrix.T), rtol=1e-6)


def test_levels_are_contrasted_with_the_first():
    fit = qrscale.rq("y ~ g * bs(x, df=4) + flag + C(years)", FRAME, TAU)
    effects = fit.marginal_effects(["g", "flag", "years"], new=FRAME[:50]).to_frame()
    effects = effects.pivot(index="tau", columns="term", values="estimate")
    for name, level, base in ("g", "c", "a"), ("flag", True, False), ("years", 7, 0):
        there, here = (fit.predict(FRAME[:50].assign(**{name: own})) for own in (level, base))
        np.testing.assert_allclose(effects[f"{name}: {level} - {base}"], (there - here).mean(0))


def test_a_jump_is_no_slope():
    fit = qrscale.rq("y ~ years + I(years > 5) + I(x > 1)", FRAME)
    with pytest.warns(UserWarning, match="'x' has no slope"):
        effects = fit.marginal_effects(["years", "x"])
    np.testing.assert_allclose(effects.coef, [fit.coef[fit.names.index("years")], np.nan])


@pytest.mark.filterwarnings("ignore:dropped")
@pytest.mark.parametrize("formula", ["y ~ years + C(firm) + size", "y ~ years + size | firm"])
def test_what_the_fit_cannot_tell_is_nan(formula):
    fit = qrscale.rq(formula, FRAME.assign(size=FRAME.firm**2))
    with pytest.warns(UserWarning, match="dropped as collinear: 'size'"):
        effects = fit.marginal_effects(["years", "size"])
    np.testing.assert_allclose(effects.coef, [fit.coef[fit.names.index("years")], np.nan])
    assert np.isnan(effects.se).tolist() == [False, True]


def test_a_contrast_agrees_with_its_test_and_is_stored_without_data():
    fit = qrscale.rq("y ~ log(x) + years", FRAME, TAU)
    stored = pickle.dumps(fit.contrast("log(x) - 5 * years + 0.1, years"))
    contrast = pickle.loads(stored)
    assert len(stored) < 4000
    assert contrast.names == ("log(x) - 5 * years + 0.1", "years")
    test = fit.test("log(x) - 5 * years = -0.1")
    np.testing.assert_allclose(contrast.pvalue[:, 0], test.pvalue, rtol=1e-6)
    np.testing.assert_allclose(contrast.band().upper[:, 1], fit.summary().band().upper[:, 2])
    assert [len(panel.collections) for panel in contrast.plot()] == [2, 2]
    plt.close("all")
    with pytest.raises(ValueError, match="without a sign"):
        fit.contrast("years = 1")


def mixture(fit, rows, weights, tau):
    """By sorting every row's every quantile."""
    levels = np.unique(np.r_[GRID, np.arange(1, 100) / 100, 0.002, 0.998].round(9))
    values = interp1d(ndtri(GRID), fit.predict(rows), fill_value="extrapolate")(ndtri(levels))
    widths = np.diff([0, *(levels[1:] + levels[:-1]) / 2, 1])
    return np.quantile(values, tau, weights=np.outer(weights, widths), method="inverted_cdf")


@pytest.mark.parametrize("formula", ["y ~ x + years", "y ~ flag", "I(exp(3 * y)) ~ x"])
def test_counterfactual_quantiles_are_those_of_the_mixture(formula):
    fit, tau = qrscale.rq(formula, FRAME, GRID, "w"), np.array([0.1, 0.503, 0.951]) + 1e-7
    own = fit.counterfactual(tau=tau, draws=0).coef[:, 0]
    np.testing.assert_allclose(own, mixture(fit, FRAME, FRAME.w, tau))
    new = FRAME[:77].assign(x=2 * FRAME.x)
    found = fit.counterfactual(new, tau, weights="years", draws=0)
    np.testing.assert_allclose(found.coef[:, 0], mixture(fit, new, new.years, tau))


def test_a_coarse_grid_keeps_the_tails():
    x, e = np.random.default_rng(2).normal(size=(2, 40_000))
    fit = qrscale.fit(np.column_stack([x**0, x]), x + e, GRID[1::2])
    found = fit.counterfactual(tau=[0.05, 0.95], draws=0).coef[:, 0]
    np.testing.assert_allclose(found, np.quantile(x + e, [0.05, 0.95]), atol=0.03)


def test_a_decomposition_splits_the_later_group_less_the_earlier():
    tau = np.add(TAU, 1e-7)  # off the steps of the mixture

    def call(**options):
        model = "y ~ x + years"
        return qrscale.decompose(model, FRAME, "flag", tau, "w", grid=GRID, draws=0, **options).coef

    fits = qrscale.rq("y ~ x + years", FRAME, GRID, "w", by="flag")
    rows = dict(iter(FRAME.groupby("flag")))
    q = {(a, b): mixture(fits[a], rows[b], rows[b].w, tau) for a in rows for b in rows}
    np.testing.assert_allclose(call().T, [q[1, 1] - q[0, 0], q[0, 1] - q[0, 0], q[1, 1] - q[0, 1]])
    np.testing.assert_allclose(call(reference=True)[:, 1], q[1, 1] - q[1, 0])


def test_groups_share_the_weights_of_clusters_but_not_of_rows():
    twins = pd.concat([FRAME[:200].assign(twin=0), FRAME[:200].assign(twin=1)], ignore_index=True)
    options = {"grid": GRID[1::2], "draws": 20, "seed": 0}
    shared = qrscale.decompose("y ~ x", twins, "twin", 0.5, cluster="firm", **options)
    apart = qrscale.decompose("y ~ x", twins, "twin", 0.5, **options)
    np.testing.assert_allclose([shared.coef, shared.se], 0, atol=1e-9)
    assert apart.se[0] == pytest.approx(1.25 * FRAME.y.std() * (2 / 200) ** 0.5, rel=0.4)


@pytest.mark.filterwarnings("ignore:too few rows")
@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x", {"by": "g"}, "two groups"),
        ("y ~ x", {"grid": [0.25, 0.5, 0.75]}, "no gap over 0.05"),
        ("y ~ x", {"tau": 0.001}, "within the grid"),
        ("y ~ x", {"reference": "men"}, "reference must be"),
        ("y ~ x | g", {}, "as in C\\(firm\\)"),
        ("y ~ x + flag", {}, "cannot be predicted"),
    ],
)
def test_bad_decompositions_are_named(formula, options, message):
    with pytest.raises(ValueError, match=message):
        qrscale.decompose(formula, FRAME, **{"by": "flag", "grid": GRID, "draws": 0} | options)


@pytest.fixture(scope="module")
def series():
    x, e = lfilter([0.6], [1, -0.8], np.random.default_rng(1).normal(size=(2, 3000)))
    return qrscale.fit(np.column_stack([x**0, x]), x + e, 0.5)


def test_lags_have_bartletts_weights(series):
    n, lags, X = series.n_rows, 7, series.sample.X
    on = abs(series.residuals) < 1e-12
    scores = np.sign(series.residuals)[:, None] / 2 * X * ~on[:, None]
    scores[on] = np.linalg.solve(X[on].T, -scores.sum(0))[:, None] * X[on]
    apart = abs(np.arange(n) - np.arange(n)[:, None])
    meats = [scores.T @ np.maximum(1 - apart / (own + 1), 0) @ scores for own in (0, lags)]
    plain, serial = (series.summary("nid", lags=own).cov for own in (0, lags))
    ratios = np.linalg.eigvals(np.linalg.solve(plain, serial))
    expected = np.linalg.eigvals(np.linalg.solve(*meats)) / (1 - lags / n)
    np.testing.assert_allclose(np.sort(ratios), np.sort(expected), rtol=1e-8)


def test_blocks_and_lags_agree_that_a_series_tells_less(series):
    boot = series.bootstrap(block=50, seed=0)
    assert boot.n_clusters == len(np.flatnonzero(np.diff(boot.weights(0)))) + 1 == 60
    np.testing.assert_allclose(boot.se, series.summary(lags=49).se, rtol=0.25)
    assert (boot.se > 1.4 * series.summary().se).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lags": -1}, "lags must be a whole number"),
        ({"lags": 2000}, "half the rows"),
        ({"lags": 3, "se": "iid"}, "lags cannot be used"),
        ({"lags": 3, "se": "boot"}, "takes block"),
        ({"lags": 3, "cluster": np.arange(3000) % 9}, "cluster cannot be used with lags"),
        ({"block": 3}, "block cannot be used"),
    ],
)
def test_bad_options_for_a_series_are_named(series, options, message):
    with pytest.raises(ValueError, match=message):
        series.summary(**options)
