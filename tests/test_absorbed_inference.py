"""Standard errors beside absorbed effects, clusters in two ways, and the jackknife."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array

import qrscale

TAU = [0.27, 0.52]
FORMULA = "y ~ x + z | firm + year"


def simulate(firms, years, seed=0, spread=0.0):
    rng = np.random.default_rng(seed)
    firm, year = np.divmod(np.arange(firms * years), years)
    x, z = rng.chisquare(2, len(firm)), rng.normal(size=len(firm)) + np.cos(firm)
    y = x + z + np.sin(firm) + year % 3 + (1 + spread * x) * rng.normal(size=len(firm))
    columns = {"y": y, "x": x, "z": z, "firm": firm, "year": year}
    return pd.DataFrame(
        columns | {"w": rng.uniform(0.5, 2, len(y)), "count": rng.integers(4, size=len(y))}
    )


@pytest.mark.parametrize("se", ["ker", "nid"])
def test_named_sandwiches_are_those_of_the_dummies(se):
    panel = simulate(8, 400).eval("year = year % 5")
    own = qrscale.rq(FORMULA, panel, TAU, "w").summary(se)
    whole = qrscale.rq("y ~ x + z + C(firm) + C(year)", panel, TAU, "w").summary(se)
    np.testing.assert_allclose(own.se, whole.se[:, 1:3], rtol=1e-5)
    assert own.df == whole.df


@pytest.mark.exhaustive
def test_the_default_is_the_spread_over_samples_of_a_short_panel():
    fits = [
        qrscale.rq("y ~ x + z | firm", simulate(150, 6, seed), [0.2, 0.5]) for seed in range(250)
    ]
    spread = np.std([fit.coef for fit in fits], axis=0)
    for options in {}, {"cluster": "firm"}:
        errors = np.mean([fit.summary(**options).se for fit in fits], axis=0)
        np.testing.assert_allclose(errors, spread, rtol=0.2)


@pytest.mark.filterwarnings("ignore:the response is heaped")
@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"cluster": ["firm", "year"]}])
def test_frequency_weights_are_repeated_rows(options):
    panel = simulate(40, 30)
    weighted = qrscale.rq(FORMULA, panel, TAU, "count", weight_type="frequency")
    repeated = qrscale.rq(FORMULA, panel.loc[panel.index.repeat(panel["count"])], TAU)
    np.testing.assert_allclose(
        weighted.summary(**options).cov, repeated.summary(**options).cov, rtol=1e-5
    )


def test_errors_follow_units_and_not_the_order_of_rows():
    panel = simulate(40, 30)
    other = panel.sample(frac=1, random_state=0).eval(
        "y = 1e6 * y + 1e3 * firm\nx = x / 1e8\nw = 7 * w"
    )
    first, second = (qrscale.rq(FORMULA, data, TAU, "w").summary() for data in (panel, other))
    np.testing.assert_allclose(second.se, first.se * [1e14, 1e6], rtol=1e-5)


@pytest.mark.parametrize("formula", ["y ~ x + z", "y ~ x + z | firm"])
def test_two_ways_are_the_sum_less_the_cells(formula):
    panel, rng = simulate(60, 50), np.random.default_rng(1)
    for way in panel.firm // 2, panel.year:
        panel["y"] += rng.normal(size=60)[way] * panel.z
    panel["pair"], fit = panel.firm // 2, qrscale.rq(formula, panel, 0.5)
    first, second, cells = (
        fit.summary(cluster=way).se[-1]
        for way in (panel.pair, "year", panel.pair * 50 + panel.year)
    )
    both = fit.summary(cluster=[panel.pair, "year"])
    assert both.se[-1] == pytest.approx(np.sqrt(first**2 + second**2 - cells**2), rel=0.03)
    assert both.df == 29
    np.testing.assert_allclose(fit.summary(cluster=panel[["year", "pair"]]).se, both.se)


def test_the_jackknife_is_twice_the_fit_less_its_halves():
    panel = simulate(300, 20, spread=0.5).sample(frac=1, random_state=0)
    fit = qrscale.rq("y ~ x + z | firm", panel, [0.1, 0.5])
    with pytest.warns(UserWarning, match="bias of 'x' may rival the standard error at tau = 0.1;"):
        fit.summary()
    halves = [
        qrscale.rq("y ~ x + z | firm", half, [0.1, 0.5]).coef
        for _, half in panel.groupby(panel.year < 10)
    ]
    with pytest.warns(UserWarning, match="bias of 'x'"):
        fit.bootstrap(2, cluster="firm")
    assert (
        fit.plot(jackknife="year")[0].lines[0].get_ydata()[0]
        == fit.summary(jackknife="year").coef[0, 0]
    )
    summary = pickle.loads(pickle.dumps(fit.summary(jackknife="year")))
    np.testing.assert_allclose(summary.coef, 2 * fit.coef - np.mean(halves, axis=0))
    np.testing.assert_allclose(
        fit.test("x = 0", jackknife="year").statistic, summary.statistic[:, 0] ** 2
    )


@pytest.mark.parametrize(
    ("scheme", "cluster"), [("weighted", None), ("weighted", "firm"), ("xy", "firm")]
)
def test_draws_are_refits(scheme, cluster, backend):
    panel = simulate(30, 12)
    draws = qrscale.rq(FORMULA, panel, TAU, backend=backend).bootstrap(
        4, scheme=scheme, cluster=cluster, seed=1
    )
    assert not draws.n_failed.any()
    w = draws.weights(2)
    refit = qrscale.rq("y ~ x + z + C(firm) + C(year)", panel[w > 0], TAU, w[w > 0])
    np.testing.assert_allclose(draws.coef[2], refit.coef[:, 1:3], rtol=1e-9)


@pytest.mark.parametrize(
    ("years", "options", "message"),
    [
        (2, {}, "a level has about 2 rows, and less than one in the tail"),
        (12, {"jackknife": True}, "half of a level has about 6 rows"),
        (12, {"se": "nid"}, "too short for se='nid'"),
    ],
)
def test_levels_that_are_too_short_are_noted(years, options, message):
    with pytest.warns(UserWarning, match=message):
        qrscale.rq("y ~ x | firm", simulate(80, years), 0.9).summary(**options)


@pytest.mark.parametrize(
    ("dummy", "cluster", "message"),
    [("year == 3", None, "so few rows"), ("year > 9", "firm", "a single cluster decides")],
)
def test_a_dummy_for_one_row_or_firm_has_no_error(dummy, cluster, message):
    panel = simulate(40, 20).eval(f"z = 1.0 * ((firm == 0) & ({dummy}))")
    with pytest.warns(UserWarning, match=message):
        summary = qrscale.rq(FORMULA, panel).summary(cluster=cluster)
    assert np.isnan(summary.se).tolist() == [False, True]


def test_sparse_columns_beside_a_factor_that_is_clustered_by_name():
    panel = simulate(30, 20)
    fit = qrscale.fit(csr_array(panel[["x", "z"]]), panel.y, absorb=panel[["firm", "year"]])
    expected = qrscale.rq(FORMULA, panel).summary(cluster="firm").se
    np.testing.assert_allclose(fit.summary(cluster="firm").se, expected)


def test_short_levels_are_drawn_whole():
    short, long = (qrscale.rq(FORMULA, simulate(30, years)) for years in (12, 25))
    expected = short.bootstrap(3, cluster="firm", seed=1).coef
    np.testing.assert_array_equal(short.bootstrap(3, seed=1).coef, expected)
    assert long.bootstrap(3, seed=1).n_clusters is None


def test_tests_and_plots_take_the_other_terms():
    panel = simulate(30, 40)
    fit, smaller = (qrscale.rq(f"y ~ {terms} | firm", panel, TAU) for terms in ("x + z", "x"))
    np.testing.assert_allclose(
        fit.test_nested(smaller).statistic, fit.summary().statistic[:, 1] ** 2
    )
    assert fit.test_equal_slopes().df1 == 2
    within = panel - panel.groupby("firm").transform("mean")
    least_squares = np.linalg.lstsq(within[["x", "z"]], within.y)[0]
    assert fit.plot()[1].lines[1].get_ydata()[0] == pytest.approx(least_squares[1])


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda fit: fit.summary("rank"), "with absorbed effects"),
        (lambda fit: fit.bootstrap(scheme="wild"), "with absorbed effects"),
        (lambda fit: fit.bootstrap(cluster=["firm", "year"]), "in one way"),
        (lambda fit: fit.summary(cluster=["firm", "year", "x"]), "one or two columns"),
        (lambda fit: fit.summary("boot", jackknife=True), "jackknife cannot be used"),
        (lambda fit: fit.summary(jackknife="year"), "both halves of the levels, unlike 'late'"),
        (lambda fit: fit.summary(jackknife="firm"), "constant within each level"),
        (lambda fit: fit.summary(jackknife=np.arange(200).astype(str)), "numbers or dates"),
        (lambda fit: fit.predict_interval({"x": 1}), "no standard errors"),
        (
            lambda fit: fit.test_nested(qrscale.rq("y ~ x | year", fit.source.table)),
            "same absorbed effects",
        ),
        (
            lambda fit: qrscale.rq("y ~ x", fit.source.table).summary(jackknife=True),
            "without absorbed",
        ),
    ],
)
def test_what_is_not_offered_is_refused(request_, message):
    panel = simulate(20, 10).eval("late = 1.0 * (year > 7)")
    with pytest.raises(ValueError, match=message):
        request_(qrscale.rq("y ~ x + late | firm", panel))


@pytest.mark.filterwarnings("ignore:.*of a single row")
@pytest.mark.parametrize("options", [{}, {"cluster": "firm"}, {"se": "ker"}, {"jackknife": True}])
def test_rows_that_are_alone_in_a_level_change_no_error(options):
    panel, lone = simulate(8, 300), simulate(900, 1, seed=1).eval("firm = firm + 8")
    panel["year"] %= 5
    own, more = (
        qrscale.rq(FORMULA, data, TAU).summary(**options)
        for data in (panel, pd.concat([panel, lone]))
    )
    np.testing.assert_allclose(more.se, own.se, rtol=1e-6)
    np.testing.assert_allclose(more.df, own.df)


@pytest.mark.parametrize("formula", ["y ~ x + z", FORMULA])
def test_nested_ways_are_the_coarser_one(formula):
    fit = qrscale.rq(formula, simulate(60, 20).eval("industry = firm // 3"), TAU)
    both, coarser = (fit.summary(cluster=ways) for ways in (["firm", "industry"], "industry"))
    np.testing.assert_array_equal(both.cov, coarser.cov)
