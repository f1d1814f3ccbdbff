import pickle

import numpy as np
import pandas as pd
import pytest

import qrscale

MODEL, TAU = "y ~ x + [d ~ z]", [0.3, 0.5]


def simulated(n=2000, strength=1.0, seed=0):
    """The coefficients of x, d and d2 are 1, 2 and -1."""
    x, z, z2, v, v2, e = np.random.default_rng(seed).normal(size=(6, n))
    d, d2 = strength * z + v + x, z2 - z + v2
    return pd.DataFrame(
        {"y": x + 2 * d + v + e, "x": x, "d": d, "z": z, "z2": z2, "d2": d2, "v": v}
    )


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_the_estimate_leaves_nothing_to_the_instrument(backend):
    frame = simulated()
    fit = pickle.loads(pickle.dumps(qrscale.iv(MODEL, frame, TAU, backend=backend)))
    summary = fit.summary()
    assert fit.names == ("Intercept", "x", "d")
    assert not fit.exact.any()
    assert (abs(fit.coef[:, 1:] - [1, 2]) < 3 * summary.se[:, 1:]).all()
    assert (qrscale.rq("y ~ x + d", frame, TAU).coef[:, 2] > 2.4).all()
    for tau, coef in zip(TAU, fit.coef, strict=True):
        check = qrscale.rq("y ~ x + z", frame.assign(y=frame.y - coef[2] * frame.d), tau)
        assert abs(check.summary().statistic[2]) < 0.1
    np.testing.assert_allclose(fit.predict({"x": 1, "d": 1})[0], fit.coef.sum(1))


def test_errors_and_the_robust_set_agree_with_theory():
    fit = qrscale.iv(MODEL, simulated(20_000))
    theory = (np.pi / 2 * 2 / 20_000) ** 0.5  # of a normal's median, with a first stage of 1
    assert fit.summary().se[2] == pytest.approx(theory, rel=0.1)
    low, high = fit.confidence_set()[["conf.low", "conf.high"]].squeeze()
    assert high - low == pytest.approx(2 * 1.96 * theory, rel=0.2)
    assert fit.test_endogenous(high).pvalue == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("seed", range(4))
def test_a_weak_instrument_gives_an_unbounded_set_that_the_test_confirms(seed):
    with pytest.warns(UserWarning, match="instruments are weak|no coefficient"):
        fit = qrscale.iv(MODEL, simulated(400, 0.03, seed))
    low, high = fit.confidence_set()[["conf.low", "conf.high"]].to_numpy().T
    for value in -1e4, -20, 2, 30, 1e4:
        pvalue = fit.test_endogenous(value).pvalue
        assert ((low <= value) & (value <= high)).any() == (pvalue > 0.05) or abs(
            pvalue - 0.05
        ) < 0.02
    assert np.isinf(low[0]) == (fit.test_endogenous(-1e6).pvalue > 0.05)


def test_a_heaped_response_is_noted():
    frame = simulated()
    frame = frame.assign(y=frame.y.clip(lower=0), d=frame.d > 0)
    with pytest.warns(UserWarning, match="needs a continuous response"):
        fit = qrscale.iv("y ~ [d ~ z]", frame, [0.2, 0.95])
    assert fit.heaped.tolist() == [True, False]


def test_two_endogenous_columns():
    frame = simulated(1500)
    fit = qrscale.iv("y ~ x + [d + d2 ~ z + z2]", frame.assign(y=frame.y - frame.d2))
    summary, sets = fit.summary(), fit.confidence_set().groupby("term")
    assert (abs(fit.coef[1:] - [1, 2, -1]) < 3 * summary.se[1:]).all()
    widths = sets["conf.high"].max() - sets["conf.low"].min()
    np.testing.assert_allclose(widths, 2 * 2.45 * summary.se[2:], rtol=0.3)


def test_units_weights_and_missing_values():
    frame = simulated(900).assign(w=np.arange(900) % 3)
    frame.loc[4, "z"] = np.nan
    with pytest.warns(UserWarning, match="dropped 1 row with missing values in 'z'"):
        weighted = qrscale.iv(MODEL, frame, 0.4, "w", weight_type="frequency")
    copies = frame.dropna().pipe(lambda own: own.loc[own.index.repeat(own.w)])
    scaled = qrscale.iv(MODEL, copies.assign(d=copies.d * 1e6, z=copies.z / 1e5 + 3), 0.4)
    se = weighted.summary().se
    assert (abs(scaled.coef * [1, 1, 1e6] - weighted.coef) < 0.15 * se).all()
    np.testing.assert_allclose(scaled.summary().se * [1, 1, 1e6], se, rtol=0.15)


def test_a_binary_treatment_with_a_categorical_instrument():
    frame = simulated(6000)
    frame = frame.assign(arm=pd.cut(frame.z, [-9, -0.5, 0.5, 9], labels=list("abc")).astype(str))
    frame["took"] = frame.z + frame.v > 0
    fit = qrscale.iv("y ~ [took ~ arm] + x", frame.assign(y=frame.y - 2 * frame.d + frame.took))
    effect = fit.marginal_effects("took", cluster=np.arange(6000) % 40)
    assert abs(effect.coef - 1) < 3 * effect.se < 0.4


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x + d", "one bracket"),
        ("y ~ [d ~ z] + [d2 ~ z2]", "one bracket"),
        ("y ~ [d + d2 ~ z]", "2 instruments or more"),
        ("y ~ z + [d ~ z]", "1 instrument or more"),
        ("y ~ [d + d2 + x ~ z + z2 + v]", "one or two endogenous"),
        ("y ~ x + [d ~ I(2 * x)]", "tell nothing of 'd'"),
        ("y ~ x + [I(2 * x + 0 * d) ~ z]", "is collinear"),
        ("y ~ x + d:x + [d ~ z]", "put all terms with it in the bracket"),
        ("y ~ . + [d ~ z]", "must name its terms"),
        ("y ~ 0 + [d ~ z]", "needs an intercept"),
    ],
)
def test_bad_formulas_are_named(formula, message):
    with pytest.raises(ValueError, match=message):
        qrscale.iv(formula, simulated(100))
