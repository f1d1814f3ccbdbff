import numpy as np
import pytest
from scipy.special import ndtri, stdtrit

import qrscale
from qrscale.inference.rank import rank_intervals, rank_test
from tests.reference import load_reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SCORES = [("tau", True), ("tau", False), ("sign", True), ("wilcoxon", True), ("normal", True)]
LAST_TWO = np.array([False, False, True, True])


def simulated(n=120, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, 3))])
    return X, X[:, :3] @ [1, 2, 0.3] + rng.standard_t(4, n)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "name", ["engel", "engel_weighted", "stackloss", "barro", "cps_wages_2k_weighted"]
)
def test_intervals_agree_with_quantreg(shared, name):
    reference, compared = load_reference(shared, name), 0
    for fit in reference.values["fits"]:
        for entry in fit["rank_intervals"]:
            if entry["comparable"]:
                estimate = reference.fit(fit["tau"]).estimate
                ours = np.vstack(rank_intervals(estimate, entry["level"], entry["iid"]))
                theirs = np.array([entry["lower"], entry["upper"]], float)
                theirs = np.where(np.isnan(theirs), [[-np.inf], [np.inf]], theirs)
                # Measured from the estimate, since an end can lie arbitrarily near 0.
                assert_close(ours - estimate.coef, theirs - estimate.coef)
                compared += 1
    assert compared


@pytest.mark.parametrize("name", ["engel", "engel_weighted", "barro", "cps1988_2k"])
def test_tests_agree_with_quantreg(shared, name):
    reference = load_reference(shared, name)
    nested = reference.values["nested"]
    dropped = np.isin(reference.values["columns"], nested["dropped"])
    entries = [entry for entry in nested["rank"] if entry["comparable"]]
    if name == "engel_weighted":  # quantreg's process lacks the last two steps there
        entries = [entry for entry in entries if entry["score"] in ("tau", "sign")]
    assert entries
    for entry in entries:
        estimate = reference.fit(entry["tau"] or 0.5).estimate
        statistic, *df = rank_test(estimate, dropped, entry["score"], entry["iid"])
        assert_close(np.ravel(statistic), entry["statistic"])
        assert df == [entry["df1"], entry["df2"]]


@pytest.mark.parametrize("column", range(4))
def test_the_test_starts_to_reject_around_each_end(column):
    X, y = simulated()
    cutoff, dropped = stdtrit(116, 0.95) ** 2, np.arange(4) == column
    ends = rank_intervals(qrscale.fit(X, y, 0.3).estimate, 0.9, iid=True)
    lower, upper = (end[0, column] for end in ends)

    def rejects(value):
        estimate = qrscale.fit(X, y - value * X[:, column], 0.3).estimate
        return rank_test(estimate, dropped, "tau", iid=True)[0][0] > cutoff

    margin = 0.2 * (upper - lower)
    values = [lower - margin, lower + 1e-9, upper - 1e-9, upper + margin]
    assert list(map(rejects, values)) == [True, False, False, True]


def test_the_interval_of_a_sample_quantile_lies_between_order_statistics():
    y = np.arange(100.0)
    lower, upper = rank_intervals(qrscale.fit(np.ones(100), y).estimate, 0.95, iid=True)
    reach = 5 * stdtrit(99, 0.975)
    assert_close([lower[0, 0], upper[0, 0]], [50 - reach, 49 + reach])


def test_an_end_is_infinite_where_the_test_never_rejects():
    X, y = simulated(30)
    lower, upper = rank_intervals(qrscale.fit(X[:, :1], y, [0.05, 0.95]).estimate, 0.99, iid=True)
    assert np.isinf(np.hstack([lower, upper])).tolist() == [[True, False], [False, True]]
    assert lower[0, 0] < 0 < upper[1, 0]


@pytest.mark.parametrize("rounded", [False, True])
def test_frequency_weights_equal_repeated_rows(rounded):
    X, y = simulated()
    X, y = (X.round(), y.round()) if rounded else (X, y)
    counts, tau = np.random.default_rng(1).integers(0, 4, len(y)), [0.6, 0.31]
    weighted = qrscale.fit(X, y, tau, counts, weight_type="frequency").estimate
    repeated = qrscale.fit(X.repeat(counts, 0)[::-1], y.repeat(counts)[::-1], tau).estimate
    for iid in (True, False):
        assert_close(*(np.ravel(rank_intervals(each, 0.9, iid)) for each in (weighted, repeated)))
    for score, iid in SCORES:
        results = (rank_test(each, LAST_TWO, score, iid) for each in (weighted, repeated))
        assert_close(*map(np.hstack, results))


@pytest.mark.parametrize("iid", [True, False])
def test_intervals_follow_the_units(iid):
    X, y = simulated()
    units = np.array([1, 1e8, 1e-6, 3])
    plain = rank_intervals(qrscale.fit(X, y, [0.2, 0.5]).estimate, 0.95, iid)
    scaled = rank_intervals(qrscale.fit(X * units, y * 1e-10, [0.2, 0.5]).estimate, 0.95, iid)
    assert_close(np.ravel(scaled * units * 1e10), np.ravel(plain))


@pytest.mark.parametrize("score", ["wilcoxon", "normal"])
def test_against_an_intercept_the_scores_are_those_of_weighted_midranks(score):
    X, y = simulated(200)
    y, w = y.round(1), np.random.default_rng(1).uniform(0.5, 2, 200)
    below, equal = (compare(y, y[:, None]) @ w / w.sum() for compare in (np.less, np.equal))
    grid = below[:, None] + equal[:, None] * (np.arange(5000) + 0.5) / 5000
    scores = ((grid - 0.5) * 12**0.5 if score == "wilcoxon" else ndtri(grid)).mean(1)
    centred = w * (X[:, 1] - np.average(X[:, 1], weights=w**2))
    estimate = qrscale.fit(X[:, :2], y, 0.5, w).estimate
    statistic, *df = rank_test(estimate, np.array([False, True]), score, iid=True)
    assert statistic == pytest.approx((scores @ centred) ** 2 / (centred @ centred), rel=1e-5)
    assert df == [1, 198]


def test_impossible_tests_are_refused():
    estimate = qrscale.fit(*simulated()).estimate
    with pytest.raises(ValueError, match="iid=False needs score='tau'"):
        rank_test(estimate, LAST_TWO, "wilcoxon", iid=False)
    with pytest.raises(ValueError, match="some that are kept"):
        rank_test(estimate, np.ones(4, bool), "tau", iid=True)


def test_intervals_on_tied_data_ignore_the_order_of_the_rows():
    random = np.random.default_rng(1)
    X = np.column_stack([np.ones(400), random.integers(4, size=(400, 2))])
    y, order = X.sum(1) + random.integers(8, size=400), random.permutation(400)
    one, other = (qrscale.fit(X[at], y[at], [0.3, 0.5]).summary("rank") for at in (..., order))
    np.testing.assert_allclose([one.lower, one.upper], [other.lower, other.upper], atol=1e-9)
