"""Intervals where few rows or clusters support a coefficient, or the density is uneven."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import sqrtm

import qrscale
from benchmarks import coverage
from qrscale.inference.clusters import Clusters
from qrscale.inference.duals import duals
from qrscale.inference.misfit import misfit
from qrscale.inference.rows import Rows

quiet = pytest.mark.filterwarnings("ignore:standard errors")
long = partial(pytest.param, marks=pytest.mark.exhaustive)


def panel(groups, size, seed=0):
    """A slope beside a dummy for each group. The true slope is 0."""
    group = np.arange(groups).repeat(size)
    x, y = np.random.default_rng(seed).normal(size=(2, len(group)))
    return np.column_stack([x, np.eye(groups)[group]]), y, group


def treated(count, seed=0):
    """A dummy for some of 30 clusters, with no effect."""
    rng, cluster = np.random.default_rng(seed), np.arange(600) % 30
    y = 0.5 * rng.normal(size=30)[cluster] + rng.normal(size=600)
    return np.column_stack([np.ones(600), rng.normal(size=600), cluster < count]), y, cluster


def rare(rows, seed=0, spread=1):
    x, y = np.random.default_rng(seed).normal(size=(2, 400))
    dummy = np.arange(400) < rows
    return np.column_stack([np.ones(400), x, dummy]), np.where(dummy, spread * y, y)


def covered(summaries, column):
    return np.mean([s.lower[column] <= 0 <= s.upper[column] for s in summaries])


def error_ratio(summaries, column):
    errors, estimates = np.array([(s.se[column], s.coef[column]) for s in summaries]).T
    return np.median(errors) / estimates.std()


@quiet
@pytest.mark.parametrize(
    ("size", "tau", "clustered"),
    [
        (10, 0.9, True),
        long(10, 0.9, False),
        long(2, 0.5, False),
        long(2, 0.5, True),
        long(25, 0.1, False),
        long(25, 0.1, True),
    ],
)
def test_a_slope_beside_group_dummies_is_covered(size, tau, clustered):
    summaries = [
        qrscale.fit(X, y, tau).summary(cluster=group if clustered else None)
        for X, y, group in (panel(25, size, seed) for seed in range(100))
    ]
    assert covered(summaries, 0) >= 0.9
    assert 0.8 < error_ratio(summaries, 0) < 1.3


@pytest.mark.parametrize("spread", [long(0.3), long(3)])
def test_a_small_group_has_its_own_spread(spread):
    summaries = [qrscale.fit(*rare(25, seed, spread)).summary() for seed in range(400)]
    assert covered(summaries, 2) >= 0.9
    assert 0.8 < error_ratio(summaries, 2) < 1.3


UNEVEN = {
    "a wide small group": (0.5, partial(coverage.rare_dummy, 5, spread=3)),
    "a dominant cluster": (0.5, coverage.DOMINANT),
    "correlated clusters": (0.9, coverage.CORRELATED),
    "uneven weights": (0.9, partial(coverage.uneven_weights, 2.5)),
    "a gap": (0.5, partial(coverage.two_modes, 6)),
    "the edge of a heap": (0.5, partial(coverage.above_zeros, 0.45)),
    "a misfit": (0.9, coverage.bent),
    "a misfit with many columns": (0.1, coverage.priced),
}


@pytest.mark.filterwarnings("ignore:the response is heaped")
@pytest.mark.parametrize("name", UNEVEN)
@pytest.mark.exhaustive
def test_an_uneven_design_is_covered(name):
    (tau, design), rng = UNEVEN[name], np.random.default_rng(0)
    summaries = [
        qrscale.fit(X, y, tau, weights=weights).summary(cluster=cluster)
        for X, y, cluster, weights in (design(rng, tau) for _ in range(100))
    ]
    assert covered(summaries, 0) >= 0.9
    reach, error = np.array([(s.upper[0] - s.coef[0], abs(s.coef[0])) for s in summaries]).T
    assert np.median(reach) < 1.7 * np.quantile(error, 0.95)


@pytest.mark.filterwarnings("ignore:.*top-coding")
@pytest.mark.parametrize("name", UNEVEN)
def test_an_uneven_design_has_the_same_errors_shuffled_and_upside_down(name):
    (tau, design), rng = UNEVEN[name], np.random.default_rng(1)
    draw = design(rng, tau)

    def reach(rows, sign, tau):
        X, y, cluster, weights = (None if each is None else each[rows] for each in draw)
        summary = qrscale.fit(X, sign * y, tau, weights=weights).summary(cluster=cluster)
        return summary.upper - summary.coef

    shuffled = reach(rng.permutation(len(draw.y)), -1, 1 - tau)
    assert_allclose(shuffled, reach(slice(None), 1, tau), rtol=1e-8)


def test_a_small_group_has_t_on_its_own_rows():
    fit = qrscale.fit(*rare(5))
    summary = fit.summary()
    assert_allclose(summary.coef_df, [397, 397, 4], atol=0.2)
    assert_allclose(fit.test("x2 = 0").pvalue, summary.pvalue[2])
    assert fit.test("x1 = 0, x2 = 0").df2 == 397


@pytest.mark.parametrize("weighted", [False, True])
def test_the_misfit_is_the_same_at_a_quantile_alone_and_among_others(weighted):
    rng, tau = np.random.default_rng(0), np.array([0.9, 0.2, 0.7])
    X, y, *_ = coverage.bent(rng, 0.9)
    weights = rng.uniform(1, 2, len(y)) if weighted else None

    def factors(tau):
        return misfit(Rows(qrscale.fit(X, y, tau, weights=weights).estimate), tau * (1 - tau))

    assert np.linalg.norm(factors(tau)[0], 2) > 1.3
    assert_allclose(factors(tau), [factors(each)[0] for each in tau[:, None]], atol=1e-10)


def test_a_linear_model_of_a_smooth_law_keeps_its_errors():
    rng, tau = np.random.default_rng(0), np.linspace(0.1, 0.9, 9)
    X = np.column_stack([np.ones(20_000), rng.normal(size=(20_000, 3))])
    fit = qrscale.fit(X, rng.normal(size=20_000), tau)
    assert_allclose((fit.summary().se / fit.summary("nid").se).mean(), 1, atol=0.01)


@pytest.mark.filterwarnings("ignore:the response is heaped")
def test_an_interval_near_a_jump_of_a_discrete_response_reaches_across_it():
    rng, X = np.random.default_rng(0), rare(150)[0][:, ::2]
    summaries = [qrscale.fit(X, rng.poisson(6, 400), 0.6).summary() for _ in range(50)]
    assert np.mean([s.coef[1] != 0 for s in summaries]) > 0.3
    assert covered(summaries, 1) >= 0.94
    assert np.median([s.upper[1] - s.coef[1] for s in summaries]) < 1.6


@pytest.mark.parametrize("count", [2, long(4)])
def test_few_treated_clusters_are_covered(count):
    samples = (treated(count, seed) for seed in range(100))
    summaries = [qrscale.fit(X, y).summary(cluster=cluster) for X, y, cluster in samples]
    assert covered(summaries, 2) >= 0.92
    assert summaries[0].df == 29
    assert summaries[0].coef_df[1] > 20


@pytest.mark.parametrize("count", [2, 5, 15])
def test_degrees_of_freedom_are_bell_and_mccaffreys(count):
    X, y, cluster = treated(count)
    residual_maker, influence = np.eye(600) - X @ np.linalg.pinv(X), np.linalg.pinv(X)[2]
    columns = [
        residual_maker[:, own] @ np.linalg.solve(sqrtm(residual_maker[own][:, own]), influence[own])
        for own in cluster == np.arange(30)[:, None]
    ]
    values = np.linalg.eigvalsh(np.inner(columns, columns))
    fit = qrscale.fit(X, y)
    summary = fit.summary(cluster=cluster)
    assert_allclose(summary.coef_df[2], values.sum() ** 2 / (values @ values), rtol=0.02)
    assert_allclose(fit.test("x2 = 0", cluster=cluster).pvalue, summary.pvalue[2])
    lower, upper = fit.predict_interval(np.eye(3), cluster=cluster)
    assert_allclose([lower, upper], [summary.lower, summary.upper])


@pytest.mark.parametrize("tied", [False, True])
def test_cluster_scores_sum_to_zero(tied):
    X, y, cluster = treated(5)
    X, y = (X.round(), y.round()) if tied else (X, y)
    rows = Rows(qrscale.fit(X, y, [0.2, 0.7], weights=1 + cluster % 4).estimate)
    halves = Clusters(rows, np.arange(2), cluster % 2).scores(duals(rows), corrected=False)
    assert abs(halves).max() > 0.1
    assert_allclose(halves.sum(axis=-1), 0, atol=1e-12)


@pytest.mark.parametrize("options", [{}, {"se": "ker"}, {"se": "boot", "draws": 20, "seed": 0}])
def test_what_one_cluster_decides_has_no_interval(options):
    X, y, cluster = treated(1)
    fit = qrscale.fit(X, y)
    with pytest.warns(UserWarning, match="zero outside one cluster: 'x2'"):
        summary = fit.summary(cluster=cluster, **options)
    for values in summary.se, summary.pvalue, summary.band().lower, summary.cov[0]:
        assert np.isnan(values).tolist() == [False, False, True]
    with pytest.warns(UserWarning, match="one cluster"), pytest.raises(ValueError, match="freedom"):
        fit.test("x1 = 0, x1 + x2 = 0", cluster=cluster, **options)


@pytest.mark.parametrize("options", [{}, {"se": "boot", "draws": 20, "seed": 0}])
def test_a_group_with_no_row_in_the_tail_has_no_interval(options):
    with pytest.warns(UserWarning, match=r"'x2' are NaN at tau = 0\.95: .* less than one"):
        summary = qrscale.fit(*rare(10), [0.5, 0.95]).summary(**options)
    assert np.isnan(summary.lower).tolist() == [[False] * 3, [False, False, True]]


@quiet
def test_a_rare_base_level_leaves_the_other_levels_their_intervals():
    X, y = rare(1)
    X[:, 2] = 1 - X[:, 2]
    fit = qrscale.fit(X, y)
    assert np.isnan(fit.summary().se).tolist() == [True, False, True]
    assert np.isnan(fit.predict_interval(X[:2]).lower).tolist() == [True, False]
    assert fit.test("x0 + x2 = 0").pvalue > 0.01


def test_an_outlier_of_a_common_column_keeps_its_interval():
    X, y = rare(200)
    X[0, 1] = 1000
    assert np.isfinite(qrscale.fit(X, y, 0.9).summary().se).all()


@pytest.mark.parametrize(("rows", "tau"), [(3, 0.5), long(15, 0.9)])
def test_the_bootstrap_of_a_rare_dummy_covers(rows, tau):
    boots = [qrscale.fit(*rare(rows, seed), tau).bootstrap(40, seed=seed) for seed in range(60)]
    assert covered([boot.summary() for boot in boots], 2) >= 0.9
    assert covered([boot.interval() for boot in boots], 2) >= 0.9


@quiet
def test_resamples_of_groups_with_dummies_give_the_slope():
    X, y, group = panel(12, 11)
    with pytest.warns(UserWarning, match="singular"):
        boot = qrscale.fit(X, y).bootstrap(10, scheme="xy", cluster=group, seed=0)
    weights = boot.weights(3)
    drawn = weights @ abs(X) > 0
    assert np.isnan(boot.coef[3]).tolist() == (~drawn).tolist()
    assert_allclose(boot.coef[3, 0], qrscale.fit(X[:, drawn], y, weights=weights).coef[0])
    assert_allclose(boot.se[0], boot.coef[:, 0].std(ddof=1))


def test_the_chain_does_not_understate_with_few_rows_for_each_column():
    rng = np.random.default_rng(0)
    fits = [qrscale.fit(rng.normal(size=(300, 10)), rng.normal(size=300)) for _ in range(8)]
    with pytest.warns(UserWarning, match="overstates"):
        errors = [fit.bootstrap(100, scheme="mcmb", seed=0).se for fit in fits]
    assert 1 < np.median(errors) / np.sqrt(np.pi / 2 / 290) < 1.4
