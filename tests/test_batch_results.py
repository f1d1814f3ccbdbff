import pickle

import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.inference import density
from tests.optimality import ExactProblem

TAU = [0.71, 0.29]
rng = np.random.default_rng(3)
X = np.concatenate([np.ones((4, 50, 1)), rng.normal(size=(4, 50, 2))], axis=-1)
Y = X.sum(axis=-1) + rng.normal(size=(4, 50))
WEIGHTS = rng.uniform(0.5, 2, (4, 50))


@pytest.fixture
def sales():
    rng = np.random.default_rng(4)
    store = rng.permutation(np.repeat(["north", "east", "west"], [60, 200, 90]))
    price, weight = rng.uniform(1, 3, (2, len(store)))
    units = (store == "east") - price + rng.normal(size=len(store))
    columns = {"store": store, "year": rng.integers(2020, 2022, len(store)), "price": price}
    return pd.DataFrame({**columns, "weight": weight, "units": units}).rename(lambda i: f"r{i}")


@pytest.mark.parametrize("X", [X, X[0]], ids=["own designs", "shared design"])
@pytest.mark.parametrize("weights", [None, WEIGHTS, WEIGHTS[0]], ids=["none", "own", "shared"])
def test_each_problem_is_its_own_fit(X, weights):
    fits = qrscale.fit_batch(X, Y, TAU, weights)
    assert fits.sample.X is X
    assert (len(fits), fits.coef.shape, fits.objective.shape) == (4, (4, 2, 3), (4, 2))
    for i, member in enumerate(fits):
        own = None if weights is None else np.broadcast_to(weights, Y.shape)[i]
        design = X[i] if X.ndim == 3 else X
        single = qrscale.fit(design, Y[i], TAU, own)
        np.testing.assert_allclose(fits.coef[i], single.coef, rtol=1e-9)
        np.testing.assert_allclose(member.residuals, single.residuals, atol=1e-9)
        np.testing.assert_allclose(fits.predict(X)[i], single.fitted, atol=1e-9)


def test_a_scalar_tau_drops_its_axis():
    fits = qrscale.fit_batch(X, Y)
    assert (fits.coef.shape, fits.exact.shape, fits[-1].coef.shape) == ((4, 3), (4,), (3,))
    assert fits.predict(X[0, :5]).shape == (4, 5)
    assert fits.to_frame().iloc[7].tolist() == [2, "x1", 0.5, fits.coef[2, 1]]


def test_bad_stacks_are_named():
    spoiled = X.copy()
    spoiled[2, 9, 1] = np.nan
    with pytest.raises(ValueError, match="column 'x1' of X, at row 9 of problem 2, is nan"):
        qrscale.fit_batch(spoiled, Y)
    with pytest.raises(ValueError, match=r"y must have shape \(4, 50\)"):
        qrscale.fit_batch(X, Y[:3])
    with pytest.raises(ValueError, match=r"y must have shape \(B, 50\)"):
        qrscale.fit_batch(X[0], Y.T)
    with pytest.raises(ValueError, match="weights must have shape"):
        qrscale.fit_batch(X, Y, weights=np.ones(4))


@pytest.mark.parametrize("by", ["store", ["store", "year"]])
def test_each_group_is_its_own_fit(sales, by):
    fits = qrscale.rq("units ~ price", sales, TAU, "weight", by=by)
    fits = pickle.loads(pickle.dumps(fits.keep("year")))
    predicted = pd.DataFrame(fits.predict(sales), sales.index)
    tidy = dict(list(fits.to_frame().groupby(by)))
    assert list(fits.keys) == list(tidy)
    for key, rows in sales.groupby(by):
        single = qrscale.rq("units ~ price", rows, TAU, "weight")
        np.testing.assert_allclose(tidy[key].estimate, single.coef.ravel(), rtol=1e-9)
        np.testing.assert_allclose(predicted.loc[rows.index], single.fitted, atol=1e-9)
        pd.testing.assert_frame_equal(fits[key].residuals, single.residuals)
        np.testing.assert_array_equal(fits[key].row_labels("year", "cluster"), rows.year)
    with pytest.raises(KeyError, match="no group 'south'"):
        fits["south"]
    with pytest.raises(ValueError, match=r"not fitted.*'south'"):
        fits.predict(sales.assign(store="south"))


def test_groups_may_be_given_as_labels(sales):
    labels = sales.store.to_numpy()
    fits, named = (qrscale.rq("units ~ price", sales, by=by) for by in (labels, "store"))
    np.testing.assert_array_equal(fits.predict(sales, by=labels), named.predict(sales))
    with pytest.raises(ValueError, match="350 labels"):
        qrscale.rq("units ~ price", sales, by=labels[1:])
    with pytest.raises(ValueError, match="no column 'stor'"):
        qrscale.rq("units ~ price", sales, by=["stor", "year"])


@pytest.fixture
def troubled(sales):
    store = ["tiny", "flat", "flat", "flat", "blank", "weightless", None]
    extra = {
        "price": [1, 2, 2, 2, np.nan, 1, 1],
        "weight": [1, 1, 1, 1, 1, 0, 1],
        "units": range(7),
    }
    data = pd.concat([sales, pd.DataFrame({"store": store, **extra})])
    with pytest.warns(UserWarning, match="rows") as caught:
        fits = qrscale.rq("units ~ price", data, TAU, "weight", by="store")
    return fits, [str(warning.message) for warning in caught]


def test_bad_groups_are_named_and_spoil_no_other(sales, troubled):
    fits, (dropped, empty, singular) = troubled
    assert "2 rows" in dropped
    assert "groups 'blank', 'weightless'" in empty
    assert "groups 'flat', 'tiny'" in singular
    assert "'price'" in singular
    assert [key for key, _ in fits.items()] == ["east", "flat", "north", "tiny", "west"]
    for key, fit in qrscale.rq("units ~ price", sales, TAU, "weight", by="store").items():
        np.testing.assert_allclose(fits[key].coef, fit.coef, rtol=1e-9)
    new = {"store": ["blank", None, "east"], "price": [1, 1, 1]}
    assert np.isnan(fits.predict(new)).all(axis=1).tolist() == [True, True, False]
    with pytest.raises(ValueError, match="group 'blank' has no rows"):
        fits["blank"]
    assert "Quantile regression of 7 groups: units ~ price" in str(fits)


@pytest.mark.filterwarnings("ignore:take care", "ignore:too few rows")
@pytest.mark.parametrize(
    ("se", "weights", "kind"),
    [(None, None, "sampling"), ("nid", "w", "frequency"), (None, "w", "sampling")],
)
def test_a_batch_summary_refits_its_members_together(monkeypatch, se, weights, kind):
    random = np.random.default_rng(3)
    group = np.arange(6).repeat(random.integers(60, 200, 6))
    x, z, error = random.normal(size=(3, len(group)))
    w = random.integers(0, 4, len(group))
    data = pd.DataFrame({"x": x, "z": z * (group > 1), "y": x + error, "w": w})
    fits = qrscale.rq("y ~ x + z", data, [0.3, 0.8], weights, by=group, weight_type=kind)
    alone = np.array([fit.summary(se).se for fit in fits])
    monkeypatch.delattr(density, "solve_sample")
    np.testing.assert_allclose(fits.summary(se).se, alone, rtol=1e-8)
    assert np.isfinite(alone[..., :2]).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("options", [{}, {"scheme": "xy"}, {"cluster": "year"}])
def test_the_draws_of_short_members_are_one_batch(sales, options, monkeypatch):
    fits = qrscale.rq("units ~ price", sales, TAU, "weight", by="store")
    monkeypatch.delattr("qrscale.results.bootstrap.draw")
    boot = fits.bootstrap(9, seed=2, **options)
    for key, rows in sales.groupby("store"):
        X = np.column_stack([np.ones(len(rows)), rows.price])
        problem = ExactProblem(X, rows.units.to_numpy(), boot[key].weights(8))
        for tau, coef in zip(TAU, boot[key].coef[8], strict=True):
            least = problem.minimum(tau, coef).value
            assert float(problem.loss(coef, tau)) == pytest.approx(float(least), rel=1e-12)


def test_a_batch_summary_holds_its_members_summaries(troubled):
    fits, _ = troubled
    with pytest.warns(UserWarning, match="groups? .*'(tiny|flat)'"):
        summary = fits.summary("ker", level=0.9)
    single, east = fits["east"].summary("ker", level=0.9), fits.keys.get_loc("east")
    for name in ("coef", "se", "lower", "upper", "pvalue", "cov"):
        np.testing.assert_array_equal(getattr(summary, name)[east], getattr(single, name))
    assert np.isnan(summary.se[fits.keys.get_loc("tiny")]).all()
    rows = summary.to_frame().query("store == 'east'").drop(columns="store")
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), single.to_frame(), check_dtype=False)
    with pytest.raises(ValueError, match="se must be one of"):
        fits.summary("wrong")


def test_a_group_predicts_nan_for_a_level_it_never_had():
    data = {"g": list("aaaabb"), "kind": list("uuvvvv"), "y": [1, 1, 5, 5, 7, 7]}
    with pytest.warns(UserWarning, match="collinear"):
        fits = qrscale.rq("y ~ kind", data, by="g")
    with pytest.warns(UserWarning, match="never seen in .*'b'"):
        predicted = fits.predict({"g": list("abb"), "kind": list("uuv")})
    np.testing.assert_allclose(predicted, [1, np.nan, 7])


def test_members_are_resampled_independently_and_exactly():
    fits = qrscale.fit_batch(X[0], np.tile(Y[0], (3, 1)), TAU)
    draws = fits.bootstrap(6, seed=1)
    assert draws.coef.shape == (3, 6, 2, 3)
    assert len({draws[i].weights(0).tobytes() for i in range(3)}) == 3
    np.testing.assert_array_equal(fits.bootstrap(6, seed=1).coef, draws.coef)
    for i in range(3):
        problem = ExactProblem(X[0], Y[0], draws[i].weights(5))
        for tau, coef in zip(TAU, draws.coef[i, 5], strict=True):
            assert problem.loss(coef, tau) <= problem.minimum(tau, coef).value * (1 + 1e-12)
        np.testing.assert_array_equal(draws.interval(0.8).upper[i], draws[i].interval(0.8).upper)
        np.testing.assert_array_equal(draws.band().lower[i], draws[i].band().lower)
    again = pickle.loads(pickle.dumps(draws))
    np.testing.assert_array_equal(again.summary().se, draws.se)
    assert repr(again) == repr(draws)


def test_a_group_too_small_to_resample_spoils_no_other(sales):
    sales.loc[sales.index[:2], "store"] = "tiny"
    sales["week"] = np.arange(len(sales)) % 25
    fits = qrscale.rq("units ~ price", sales, by="store")
    with pytest.warns(UserWarning, match="no inference for group 'tiny'"):
        draws = fits.bootstrap(8, cluster="week", seed=0)
    assert np.isnan(draws.se).any(axis=1).tolist() == [False, False, True, False]
    assert draws["east"].n_clusters == 25
    with pytest.raises(ValueError, match="'tiny' has no bootstrap"):
        draws["tiny"]
    for bad in {"seed": -1}, {"draws": 1.5}, {"scheme": "jackknife"}:
        with pytest.raises(ValueError, match=f"^{next(iter(bad))} must"):
            fits.bootstrap(**bad)


def test_distributions_are_those_of_the_members(sales):
    fits = qrscale.fit_batch(X, Y, TAU)
    each = [fits[i].distribution(X[i, :5]).cdf(0.5) for i in range(4)]
    np.testing.assert_allclose(fits.distribution(X[:, :5]).cdf(0.5).reshape(4, 5), each)
    stores, east = qrscale.rq("units ~ price", sales, TAU, by="store"), sales.store == "east"
    own = stores["east"].distribution(sales[east]).quantiles
    np.testing.assert_allclose(stores.distribution(sales).quantiles[east], own)
    new = {"store": ["east", "south"], "price": [2, 2]}
    assert np.isnan(stores.distribution(new, unseen="nan").cdf(0)).tolist() == [False, True]
    with pytest.raises(ValueError, match="not fitted"):
        stores.distribution(new)


@pytest.mark.filterwarnings("ignore:too few rows")
def test_a_tiny_member_does_not_hide_a_bad_request(sales):
    sales.loc[sales.index[0], "store"] = "a"
    with pytest.raises(ValueError, match="at least two clusters"):
        qrscale.rq("units ~ price", sales, by="store").summary(cluster="store")
