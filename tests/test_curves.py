import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import qrscale

rng = np.random.default_rng(0)
FRAME = pd.DataFrame(rng.random((500, 2)), columns=["x", "z"]).assign(g=np.arange(500) % 2)
NOISE = 0.2 * rng.normal(size=500)
FRAME["y"] = np.sin(6 * FRAME.x) + NOISE
WIDE = {"x": np.linspace(-1, 2, 601)}


def error(fit, truth):
    return np.sqrt(np.mean((fit.fitted - truth) ** 2))


@pytest.mark.parametrize("backend", ["numpy", pytest.param("jax", marks=pytest.mark.exhaustive)])
def test_a_curve_follows_the_truth(backend):
    fit = qrscale.rq("y ~ s(x, knots=8)", FRAME, backend=backend)
    assert fit.exact
    assert error(fit, np.sin(6 * FRAME.x)) < 0.05


def test_several_curves_choose_their_own_smoothness():
    truth = np.sin(12 * FRAME.x) + FRAME.z + FRAME.g
    fit = qrscale.rq("y ~ s(x) + s(z) + g", FRAME.assign(y=truth + NOISE))
    used = pd.Series(fit.coef != 0, fit.names)
    assert error(fit, truth) < 0.07
    assert used.filter(like="s(z)").sum() <= 4 < used.filter(like="s(x)").sum()


def test_a_curve_ignores_units_and_goes_on_straight():
    fit = pickle.loads(pickle.dumps(qrscale.rq("y ~ s(x)", FRAME, 0.8)))
    other = qrscale.rq("y ~ s(x)", FRAME.assign(x=1e6 * FRAME.x + 3e7, y=FRAME.y / 1e4), 0.8)
    np.testing.assert_allclose(1e4 * other.fitted, fit.fitted, atol=1e-8)
    np.testing.assert_allclose(fit.predict(FRAME), fit.fitted, atol=1e-12)
    bends = np.diff(fit.predict(WIDE), 2)
    np.testing.assert_allclose(bends[abs(WIDE["x"][1:-1] - 0.5) > 0.51], 0, atol=1e-12)
    assert abs(bends).max() < 0.01


@pytest.mark.parametrize(
    ("shape", "signs"),
    [
        ("increasing", {1: 1}),
        ("decreasing", {1: -1}),
        ("convex", {2: 1}),
        ("concave", {2: -1}),
        ("decreasing convex", {1: -1, 2: 1}),
    ],
)
def test_a_shape_holds_everywhere(shape, signs):
    fit = qrscale.rq(f"y ~ s(x, shape={shape!r})", FRAME, [0.2, 0.5])
    assert fit.exact.all()
    for order, sign in signs.items():
        assert (sign * np.diff(fit.predict(WIDE), order, axis=0)).min() > -1e-11


def test_centiles_rise_and_never_cross():
    frame = FRAME.assign(y=np.log1p(9 * FRAME.x) + NOISE)
    fit = qrscale.rq("y ~ s(x, shape='increasing')", frame, [0.45, 0.5, 0.55], joint="noncrossing")
    values = np.asarray(fit.fitted)[frame.x.argsort()]
    assert fit.exact.all()
    assert min(np.diff(values, axis=0).min(), np.diff(values, axis=1).min()) > -1e-11
    assert len(fit.plot_lines().lines) == 3
    plt.close("all")


def test_each_group_has_its_curve():
    truth = np.sin(6 * FRAME.x) * (2 * FRAME.g - 1)
    groups = qrscale.rq("y ~ s(x)", FRAME.assign(y=truth + NOISE), by="g")
    assert np.sqrt(np.mean((groups.predict(FRAME) - truth) ** 2)) < 0.07


def test_a_great_penalty_leaves_a_parabola():
    fit = qrscale.rq("y ~ s(x, penalty=1e9)", FRAME)
    np.testing.assert_allclose(fit.fitted, qrscale.rq("y ~ x + x**2", FRAME).fitted, atol=1e-9)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ s(x, shape='up')", {}, "shape must be"),
        ("y ~ s(x, shape='convex concave')", {}, "shape must be"),
        ("y ~ s(x, knots=1000)", {}, "knots must be"),
        ("y ~ s(x) - 1", {}, "keep its intercept"),
        ("y ~ s(x, k=5)", {}, "s takes shape"),
        ("y ~ s(g)", {}, "three different"),
        ("y ~ s(x):g", {}, "a term of its own"),
        ("y ~ s(x)", {"stream": True}, "s\\(\\)"),
    ],
)
def test_bad_curves_are_named(formula, options, message):
    with pytest.raises(ValueError, match=message):
        qrscale.rq(formula, FRAME, **options)


def test_a_great_penalty_is_proven_under_a_shape():
    fit = qrscale.rq("y ~ s(x, penalty=1e15, shape='convex')", FRAME)
    parabola = qrscale.rq("y ~ x + I(x**2)", FRAME, constraints="`I(x ** 2)` >= 0")
    assert fit.exact
    assert fit.objective == pytest.approx(parabola.objective, rel=1e-10)
