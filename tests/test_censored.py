import pickle
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import qrscale

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(3000), 2 * rng.random(3000), rng.normal(size=3000)])
LATENT = X @ [0, 1, 1] + rng.normal(size=3000)
y = np.minimum(LATENT, 2)


def powell(X, y, tau, coef, lower=-np.inf, upper=np.inf):
    resid = y - np.clip(coef @ X.T, lower, upper)
    return (resid * (tau - (resid < 0))).sum(-1)


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_it_finds_the_slopes_that_a_cap_hides(backend):
    fit = qrscale.fit(X, y, 0.75, censored=(None, 2), backend=backend)
    summary = fit.summary()
    assert (abs(fit.coef - [0.674, 1, 1]) < 3 * summary.se).all()
    assert fit.objective == pytest.approx(powell(X, y, 0.75, fit.coef, upper=2), rel=1e-12)
    assert not fit.exact
    assert "not proven" in str(fit)
    np.testing.assert_allclose(fit.bootstrap(seed=0).se, summary.se, rtol=0.3)


def test_short_problems_mostly_reach_the_best_of_all_vertices():
    pairs, excess = np.array(list(combinations(range(60), 2))), []
    for rows, tau in zip(np.arange(720).reshape(12, 60), (0.3, 0.5, 0.6) * 4, strict=True):
        own, cut = X[rows, ::2], LATENT[rows].clip(-0.5, 2.5)
        vertices = np.linalg.solve(own[pairs], cut[pairs][..., None])[..., 0]
        least = powell(own, cut, tau, vertices, -0.5, 2.5).min()
        excess.append(qrscale.fit(own, cut, tau, censored=(-0.5, 2.5)).objective / least - 1)
    assert np.quantile(excess, 0.75) < 1e-12
    assert max(excess) < 0.02


def test_a_lower_limit_mirrors_an_upper_one_and_weights_are_copies():
    counts = np.arange(3000) % 3
    weighted = qrscale.fit(X, y, 0.6, counts, weight_type="frequency", censored=(None, 2))
    mirrored = qrscale.fit(X.repeat(counts, 0), -y.repeat(counts), 0.4, censored=(-2, None))
    np.testing.assert_allclose(weighted.coef, -mirrored.coef, atol=1e-9)
    np.testing.assert_allclose(weighted.summary().se, mirrored.summary().se, rtol=0.1)


@pytest.mark.filterwarnings("ignore:dropped 1 row")
def test_limits_may_be_a_column():
    cap = 1 + np.arange(3000) % 3
    frame = pd.DataFrame({"y": np.minimum(LATENT, cap), "a": X[:, 1], "b": X[:, 2], "cap": cap})
    frame.loc[0, "a"] = np.nan
    fit = pickle.loads(pickle.dumps(qrscale.rq("y ~ .", frame, censored=(None, "cap"))))
    assert fit.objective == pytest.approx(
        powell(X[1:], frame.y.values[1:], 0.5, fit.coef, upper=cap[1:])
    )
    np.testing.assert_allclose(fit.marginal_effects().coef, [1, 1], atol=0.15)


def test_a_quantile_at_the_limit_is_nan_with_the_reason():
    group = np.arange(3000) % 2
    design, cut = np.column_stack([X[:, 0], group]), np.minimum(LATENT + 2 * group, 3.2)
    with pytest.warns(UserWarning, match="not identified at tau = 0.8.*bear on 'x1'"):
        fit = qrscale.fit(design, cut, [0.8, 0.3], censored=(None, 3.2))
    assert fit.identified.tolist() == [False, True]
    for values in fit.coef, fit.summary().se, fit.bootstrap(20).se, fit.predict(design[:2]).T:
        assert np.isnan(values).tolist() == [[True, True], [False, False]]
    with pytest.raises(ValueError, match="needs every quantile"):
        fit.predict(design, rearrange=True)


def test_limits_in_other_units_are_noticed():
    with pytest.warns(UserWarning, match="no response reaches the limits"):
        fit = qrscale.fit(X, LATENT, censored=(None, 900))
    np.testing.assert_allclose(fit.coef, qrscale.fit(X, LATENT).coef, atol=1e-10)
    with pytest.warns(UserWarning, match="cut off [0-9]+ responses"):
        qrscale.fit(X, LATENT, censored=(None, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"censored": 2}, "must be a pair"),
        ({"censored": (2, 1)}, "lower limit must be under"),
        ({"censored": (None, np.nan)}, "lower limit must be under"),
        ({"penalty": 1}, "penalty cannot be used with censored"),
        ({"absorb": np.arange(3000) % 5}, "cannot absorb"),
        ({"stream": True}, "censored needs all rows"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        qrscale.fit(X, y, **{"censored": (None, 2)} | options)


def test_methods_for_plain_fits_are_refused():
    fit = qrscale.fit(X, y, censored=(None, 2))
    for call in lambda: fit.summary("nid"), lambda: fit.bootstrap(scheme="wild"):
        with pytest.raises(ValueError, match="does not hold for censored"):
            call()
