import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtri, stdtrit

import qrscale
from qrscale.inference import rows as rows_module
from qrscale.inference.density import bandwidth
from tests.reference import LARGE, SMALL, load_reference

TAU = [0.25, 0.5, 0.75]
SANDWICHES = [None, "iid", "nid", "ker"]
quiet = pytest.mark.filterwarnings(
    "ignore:under 5 rows", "ignore:iid inference holds", "ignore:the response is heaped"
)


def simulate(n=300, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.chisquare(2, n), rng.standard_normal(n)])
    return X, X @ [1, 2, 3] + (1 + X[:, 1] / 2) * rng.standard_normal(n), rng


@cache
def reference_fit(shared, name):
    reference = load_reference(shared, name)
    return reference.values, reference.fit()


def tolerance(name, se):
    """quantreg takes 1.5e-8 off every distance, in any units, which shows in barro's small y."""
    return 5e-5 if (name, se) == ("barro", "nid") else 1e-5


@quiet
@pytest.mark.parametrize(
    "name", [*SMALL, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in LARGE)]
)
def test_sandwiches_agree_with_quantreg(shared, name):
    values, fit = reference_fit(shared, name)
    p = values["p"]
    assert_allclose(fit.pseudo_r1, [one["pseudo_r1"] for one in values["fits"]], rtol=1e-9)
    for key in values["fits"][0]["se"]:
        se, _, rule = key.partition("_")
        summary, rtol = fit.summary(se, bandwidth=rule or "hall-sheather"), tolerance(name, se)
        for t, one in enumerate(values["fits"]):
            if not (expected := one["se"][key])["comparable"]:
                continue
            assert_allclose(summary.se[t], expected["se"], rtol=rtol)
            if one["unique"]:
                assert_allclose(summary.pvalue[t], expected["p_value"], atol=rtol)
            if "cov" in expected:
                block = summary.cov[t * p : (t + 1) * p, t * p : (t + 1) * p]
                scale = np.outer(expected["se"], expected["se"])
                assert_allclose(block / scale, expected["cov"] / scale, atol=rtol)


@pytest.mark.parametrize("name", ["barro", "cps_wages_2k", "cps_wages_2k_weighted"])
def test_cluster_sandwich_agrees_with_the_reference(shared, name):
    values, fit = reference_fit(shared, name)
    # The reference counts rows on the plane as above it, and qreg2 as below, so turn it over.
    X, y, weights = fit.sample.X, fit.sample.y, fit.sample.weights
    cluster = fit.row_labels(values["cluster"], "cluster")
    summary = qrscale.fit(X, -y, 1 - fit.tau, weights=weights).summary("ker", cluster=cluster)
    for se, one in zip(summary.se, values["fits"], strict=True):
        if one["cluster_sandwich"]["comparable"]:
            assert_allclose(se, one["cluster_sandwich"]["se"], rtol=1e-8)


@quiet
@pytest.mark.parametrize("name", ["engel", "engel_weighted", "stackloss", "barro"])
@pytest.mark.parametrize("se", ["iid", "nid", "ker"])
def test_prediction_limits_agree_with_quantreg(shared, name, se):
    values, fit = reference_fit(shared, name)
    new = load_reference(shared, name).data.iloc[values["fits"][0]["prediction"]["rows"]]
    lower, upper = fit.predict_interval(new, se=se)
    assert_allclose((lower + upper) / 2, fit.predict(new), atol=1e-12)
    for t, one in enumerate(values["fits"]):
        if (expected := one["prediction"][se])["comparable"]:
            width = np.subtract(expected["upper"], expected["lower"])
            assert_allclose((upper - lower)[:, t], width, rtol=tolerance(name, se))


@quiet
@pytest.mark.parametrize("name", ["engel", "engel_weighted", "barro"])
@pytest.mark.parametrize("iid", [True, False])
def test_rank_intervals_agree_with_quantreg(shared, name, iid):
    values = load_reference(shared, name).values
    one = values["fits"][1]
    (expected,) = (e for e in one["rank_intervals"] if (e["iid"], e["level"]) == (iid, 0.9))
    assert expected["comparable"]
    summary = load_reference(shared, name).fit(one["tau"]).summary("rank", level=0.9, iid=iid)
    assert_allclose(summary.lower, expected["lower"], rtol=1e-5)
    assert_allclose(summary.upper, expected["upper"], rtol=1e-5)
    assert np.isnan(summary.se).all()
    assert "90% interval" in repr(summary)
    with pytest.raises(ValueError, match="needs a covariance"):
        summary.band()


def test_the_clustered_kernel_counts_rows_on_the_plane_as_below_it_as_qreg2_does():
    X, y, _ = simulate()
    fit, cluster = qrscale.fit(X, y, 0.35), np.arange(300) % 20
    u, h = fit.residuals.round(9), bandwidth(0.35, 300)
    width = np.median(abs(u - np.median(u))) * (ndtri(0.35 + h) - ndtri(0.35 - h))
    bread = np.linalg.inv(X.T * (abs(u) <= width) @ X / (2 * width))
    sums = np.eye(20)[cluster].T * (0.35 - (u <= 0)) @ X
    assert_allclose(fit.summary("ker", cluster=cluster).cov, bread @ sums.T @ sums @ bread, 1e-7)


def test_a_sandwich_is_computed_once_for_each_set_of_options(monkeypatch):
    X, y, rng = simulate()
    fit, cluster = qrscale.fit(X, y, TAU), rng.integers(60, size=len(y))
    plain, clustered = fit.summary(), fit.summary(cluster=cluster)
    assert (fit.summary(cluster=cluster // 2).se != clustered.se).all()
    monkeypatch.delattr("qrscale.results.sandwiches.sandwich")
    monkeypatch.delattr("qrscale.results.summary.solve_sample")
    assert_array_equal(fit.summary(cluster=cluster).se, clustered.se)
    assert (fit.summary(level=0.5).upper < plain.upper).all()
    assert "pseudo R1" in repr(fit.summary())


def test_pseudo_r1_of_a_weighted_constant_is_zero():
    _, y, rng = simulate()
    weights = rng.exponential(size=len(y)) * (rng.random(len(y)) < 0.7)
    fit = qrscale.fit(np.ones(len(y)), y.round(), [1e-6, *TAU, 1 - 1e-6], weights)
    assert_allclose(fit.pseudo_r1, 0, atol=1e-9)


def test_pseudo_r1_is_scikit_learns_pinball_score_at_that_quantile():
    metrics = pytest.importorskip("sklearn.metrics")
    X, y, _ = simulate()
    fit = qrscale.fit(X, y, 0.9)
    assert_allclose(fit.pseudo_r1, metrics.d2_pinball_score(y, fit.fitted, alpha=0.9), rtol=1e-4)


def test_default_is_near_the_true_asymptotic_error():
    X, y, _ = simulate(20_000)
    bread = np.linalg.inv(X.T / (np.sqrt(2 * np.pi) * (1 + X[:, 1] / 2)) @ X)
    truth = np.sqrt(np.diag(bread @ X.T @ X @ bread)) / 2
    assert_allclose(qrscale.fit(X, y, 0.5).summary().se, truth, rtol=0.1)


def test_default_measures_the_density_where_the_quantiles_are_not_linear():
    x, e = np.random.default_rng(0).normal(size=(2, 50_000))
    X = np.column_stack([x**0, np.exp(x / 2)])
    fit = qrscale.fit(X, np.exp(x + e / 4), 0.25)
    fitted = np.maximum(fit.fitted, 1e-9)
    density = 4 * np.exp(-8 * (np.log(fitted) - x) ** 2) / np.sqrt(2 * np.pi) / fitted
    bread = np.linalg.inv(X.T * density @ X)
    truth = np.sqrt(np.diag(bread @ X.T @ X @ bread) * 0.25 * 0.75)
    assert_allclose(fit.summary().se, truth, rtol=0.15)
    assert (fit.summary("nid").se < 0.7 * truth).all()


def test_default_allows_for_weights_that_depend_on_the_response():
    rng = np.random.default_rng(1)
    y = (np.sqrt(1 + 8 * rng.random(20_000)) - 1) / 2  # a uniform, sampled in proportion to y + 1/2
    weights, tau = 1 / (0.5 + y), np.array([0.1, 0.9])
    truth = np.linalg.norm(weights * (tau[:, None] - (y < tau[:, None])), axis=1) / weights.sum()
    summary = qrscale.fit(np.ones((len(y), 1)), y, tau, weights=weights).summary()
    assert_allclose(summary.se[:, 0], truth, rtol=0.1)


@pytest.mark.parametrize("se", SANDWICHES)
def test_errors_follow_the_units_and_origin_of_the_data(se):
    X, y, _ = simulate()
    expected = qrscale.fit(X, y, TAU).summary(se).se
    for unit in (1e-12, 1e12):
        assert_allclose(qrscale.fit(X, unit * y, TAU).summary(se).se, unit * expected, rtol=1e-9)
    moved = qrscale.fit(X * [1, 1e-9, 1] + [0, 0, 1e7], y + 1e6, TAU).summary(se)
    assert_allclose(moved.se[:, 1:], expected[:, 1:] * [1e9, 1], rtol=1e-5)


@pytest.mark.parametrize(
    ("se", "clustered"), [*((se, False) for se in SANDWICHES), (None, True), ("ker", True)]
)
def test_frequency_weights_equal_repeated_rows(se, clustered):
    X, y, rng = simulate()
    counts, cluster = rng.integers(0, 4, len(y)), rng.integers(30, size=len(y))
    rows = np.arange(len(y)).repeat(counts)
    short = qrscale.fit(X, y, 0.37, weights=counts, weight_type="frequency")
    short = short.summary(se, cluster=cluster if clustered else None)
    long = qrscale.fit(X[rows], y[rows], 0.37)
    long = long.summary(se, cluster=cluster[rows] if clustered else None)
    assert_allclose(short.cov, long.cov, rtol=1e-8)
    assert_allclose(short.upper, long.upper, rtol=1e-8)


@quiet
@pytest.mark.parametrize("se", SANDWICHES)
def test_sampling_weights_have_no_scale_and_zeros_drop_rows(se):
    X, y, rng = simulate()
    weights = rng.random(len(y)) * (np.arange(len(y)) < 200)
    expected = qrscale.fit(X[:200], y[:200], TAU, weights=weights[:200]).summary(se)
    summary = qrscale.fit(X, y, TAU, weights=1e-9 * weights).summary(se)
    assert_allclose(summary.upper, expected.upper, rtol=1e-8)
    equal = qrscale.fit(X, y, TAU, weights=np.full(len(y), 7.0)).summary(se)
    assert_allclose(equal.cov, qrscale.fit(X, y, TAU).summary(se).cov, rtol=1e-8)


@pytest.mark.parametrize("clusters", [None, 12, 400])
def test_chunks_and_other_quantiles_change_nothing(monkeypatch, clusters):
    X, y, rng = simulate(600)
    cluster = clusters and rng.integers(clusters, size=len(y))
    whole = qrscale.fit(X, y, TAU).summary(cluster=cluster)
    monkeypatch.setattr(rows_module, "CHUNK_CELLS", 1)
    monkeypatch.setattr(rows_module, "CHUNK_ROWS_AT_LEAST", 7)
    assert_allclose(qrscale.fit(X, y, TAU).summary(cluster=cluster).cov, whole.cov, atol=1e-12)
    assert_allclose(qrscale.fit(X, y, 0.5).summary(cluster=cluster).se, whole.se[1], rtol=1e-9)
    assert_allclose(np.sqrt(whole.cov.diagonal()), whole.se.ravel())


def test_clusters_of_copies_add_no_precision():
    X, y, _ = simulate(1000)
    copies = qrscale.fit(X.repeat(4, axis=0), y.repeat(4), 0.5)
    summary = copies.summary(cluster=np.arange(1000).repeat(4))
    assert_allclose(summary.se, qrscale.fit(X, y, 0.5).summary().se, rtol=0.25)
    assert summary.df == 999


def test_a_dropped_column_is_nan_and_leaves_the_rest_alone():
    X, y, _ = simulate()
    with pytest.warns(UserWarning, match="collinear"):
        fit = qrscale.fit(X[:, [0, 1, 1, 2]], y, TAU)
    summary, expected = fit.summary(), qrscale.fit(X, y, TAU).summary()
    assert summary.cov.shape == (12, 12)
    assert np.isnan([summary.se[:, 2], summary.band().lower[:, 2]]).all()
    assert_allclose(summary.se[:, [0, 1, 3]], expected.se)


def test_band_lies_between_pointwise_and_bonferroni():
    X, y, _ = simulate(2000)
    summary = qrscale.fit(X, y, np.linspace(0.2, 0.8, 7)).summary()
    reach = (summary.band().upper - summary.coef) / summary.se
    assert (reach > 2.3).all()
    assert (reach < stdtrit(40, 1 - 0.025 / 7)).all()
    assert_array_equal(summary.band().lower, summary.band().lower)


@pytest.mark.parametrize("response", ["counts", "zero-inflated", "zeros in a group"])
def test_default_on_a_heaped_response_is_sane_and_warns(response):
    X, y, rng = simulate(3000)
    if response == "counts":
        y = rng.poisson(2, len(y)).astype(float)
    elif response == "zero-inflated":
        y = np.exp(X[:, 2]) * (rng.random(len(y)) < 0.2)
    else:
        X = np.column_stack([X[:, 0], np.arange(len(y)) < 100])
        y = np.where(X[:, 1] == 1, 0, y)
    with pytest.warns(UserWarning, match="heaped at tau = 0.5"):
        summary = qrscale.fit(X, y, 0.5).summary()
    least_squares = y.std() * np.sqrt(np.linalg.inv(X.T @ X).diagonal())
    assert (abs(np.log10(summary.se / least_squares)) < 1.5).all()
    assert "heaped" in repr(summary)


@pytest.mark.parametrize("se", SANDWICHES)
def test_a_perfect_fit_gives_nan_and_warns(se):
    X, _, _ = simulate()
    with pytest.warns(UserWarning, match="NaN at tau = 0.5"):
        assert np.isnan(qrscale.fit(X, X @ [1, 2, 3], 0.5).summary(se).se).all()


@pytest.mark.parametrize("seed", range(4))
def test_default_for_a_rare_dummy_is_sane(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(5000), rng.standard_normal(5000), np.arange(5000) < 4])
    summary = qrscale.fit(X, rng.standard_normal(5000), [0.4, 0.5]).summary()
    ratio = summary.se[:, 2] / (1.25 / np.sqrt(4))
    assert ((ratio > 0.7) & (ratio < 3)).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"se": "robust"}, "se must be one of"),
        ({"level": 95}, "level must be"),
        ({"bandwidth": "wide"}, "bandwidth must be one of"),
        ({"draws": 100}, "draws cannot be used"),
        ({"se": "nid", "iid": False}, "iid cannot be used"),
        ({"se": "boot", "bandwidth": "bofinger"}, "bandwidth cannot be used"),
        ({"se": "iid", "cluster": np.arange(300)}, "cluster cannot be used"),
        ({"se": "rank", "cluster": np.arange(300)}, "cluster cannot be used"),
        ({"cluster": np.zeros(300)}, "at least two clusters"),
        ({"cluster": np.arange(299)}, "cluster must have length 300"),
    ],
)
def test_impossible_requests_name_their_cause(options, message):
    X, y, _ = simulate()
    with pytest.raises(ValueError, match=message):
        qrscale.fit(X, y, 0.5).summary(**options)


def test_too_few_rows_raise():
    X, y, _ = simulate()
    with pytest.raises(ValueError, match=r"too few rows in the tail .* 0\.999"):
        qrscale.fit(X, y, [0.5, 0.999]).summary()
    with pytest.raises(ValueError, match="more rows than coefficients"):
        qrscale.fit(X[:3], y[:3], 0.5).summary()


def test_frame_has_brooms_columns_and_the_summary_pickles():
    X, y, _ = simulate()
    summary = pickle.loads(pickle.dumps(qrscale.fit(X, y, [0.75, 0.25]).summary(level=0.9)))
    frame = summary.to_frame()
    broom = ["estimate", "std.error", "statistic", "p.value", "conf.low", "conf.high"]
    assert list(frame) == ["term", "tau", *broom]
    assert frame["tau"].tolist() == [0.75] * 3 + [0.25] * 3
    reach = stdtrit(297, 0.95) * frame["std.error"]
    assert_allclose(frame["conf.high"], frame["estimate"] + reach)


def test_tables_show_quantiles_side_by_side_and_keep_names_as_text(monkeypatch):
    X, y, _ = simulate()
    names = ["<b>one</b>", "[a|b]\n_50%", r"\input{x}&$"]
    summary = qrscale.fit(pd.DataFrame(X, columns=names), y, TAU).summary()
    monkeypatch.setenv("COLUMNS", "80")
    assert ["tau=0.25", "tau=0.5", "tau=0.75"] in [row.split() for row in repr(summary).split("\n")]
    assert f"({summary.se[2, 1]:.4g})" in repr(summary)
    monkeypatch.setenv("COLUMNS", "30")
    assert repr(summary).count("pseudo R1") == 3
    assert "<b>" not in summary._repr_html_()
    assert "&lt;b&gt;one" in summary._repr_html_()
    assert "\n| \\[a\\|b\\] \\_50% " in summary.to_markdown()
    assert "\\<b\\>" in summary.to_markdown()
    latex = summary.to_latex(digits=2)
    assert "\n{[}a{\\textbar}b{]} \\_50\\% " in latex
    assert r"{\textbackslash}input\{x\}\&\$" in latex
    assert f"{summary.coef[0, 2]:.2g}" in latex
    assert f"{summary.coef[0, 2]:.4g}" not in latex


def test_a_long_summary_prints_on_one_screen_and_exports_whole(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    X, y, rng = simulate(1500)
    data = {"y": y, "x": X[:, 1], "shop": rng.permutation(1500) % 30, "z": X[:, 2]}
    fit = qrscale.rq("y ~ x + C(shop) + z", data, np.arange(2, 9) / 10)
    lines = repr(summary := fit.summary("ker")).split("\n")
    assert len(lines) <= 55
    assert max(map(len, lines)) <= 80
    assert lines[3].split() == ["tau=0.2", "tau=0.4", "tau=0.5", "tau=0.6", "tau=0.8"]
    (last,) = (line.split() for line in lines if line.startswith("z "))
    assert last[1:] == [f"{value:.4g}" for value in fit.coef[[0, 2, 3, 4, 6], -1]]
    assert lines[-1] == "Only 5 of 7 columns and 21 of 32 rows are shown; to_frame() has all."
    for whole in (summary.to_latex(), summary.to_markdown(), summary._repr_html_()):
        assert "T.29" in whole
        assert "= 0.7" in whole


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_iid_errors_of_counts_do_not_depend_on_the_order_of_rows():
    rng = np.random.default_rng(0)
    X = np.column_stack(
        [np.ones(600), rng.normal(size=600).round(), np.eye(3)[rng.integers(3, size=600), 1:]]
    )
    y, orders = rng.poisson(np.exp(X[:, 1] / 2)), [rng.permutation(600) for _ in range(6)]
    tau = np.arange(5, 20) / 20
    errors = np.array([qrscale.fit(X[at], y[at], tau).summary("iid").se for at in orders])
    assert np.isfinite(errors).any()
    np.testing.assert_allclose(errors, errors[[0] * 6], rtol=1e-9)
