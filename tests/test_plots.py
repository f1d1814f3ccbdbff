import io

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.results import plots

pytestmark = pytest.mark.usefixtures("figures")

TAU = [0.75, 0.25, 0.5]
rng = np.random.default_rng(0)
DATA = pd.DataFrame({"x": rng.uniform(1, 5, 401), "z": rng.normal(size=401)})
DATA["kind"] = rng.choice(["a", "b"], 401, p=[0.2, 0.8])
DATA["w"] = rng.exponential(size=401)
DATA["y"] = DATA.x + DATA.z + DATA.x * rng.normal(size=401)


@pytest.fixture
def figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def line(ax, label):
    (found,) = (line for line in ax.lines if line.get_label() == label)
    return np.asarray(found.get_xdata()), np.asarray(found.get_ydata())


def test_coefficients_band_and_least_squares(monkeypatch):
    monkeypatch.setattr(plots, "BLOCK_ROWS", 100)
    fit = qrscale.rq("y ~ x + z", DATA, TAU, weights="w")
    axes, summary = fit.plot(se="ker", level=0.8), fit.summary("ker", level=0.8)
    root = np.sqrt(DATA.w.to_numpy())
    mean = np.linalg.lstsq(fit.design(DATA) * root[:, None], DATA.y * root)[0]
    assert tuple(ax.get_title() for ax in axes) == fit.names
    for j, ax in enumerate(axes):
        np.testing.assert_array_equal(line(ax, "estimate"), [sorted(TAU), fit.coef[[1, 2, 0], j]])
        np.testing.assert_allclose(line(ax, "least squares")[1], mean[j])
        (band,) = ax.collections
        assert band.get_label() == "80% pointwise band"
        assert set(band.get_paths()[0].vertices[:, 1]) == {*summary.lower.T[j], *summary.upper.T[j]}


def test_chosen_columns_on_given_axes():
    fit, (_, given) = qrscale.rq("y ~ x + z", DATA), plt.subplots(2)
    axes = fit.plot(["z", 1], ax=given)
    assert [ax.get_title() for ax in given] == ["z", "x"]
    assert list(axes) == list(given)


def titles(axes):
    return [ax.get_title() for ax in axes]


def heights(band):
    return set(band.get_paths()[0].vertices[:, 1])


def test_a_uniform_band_surrounds_the_pointwise_one():
    fit = qrscale.rq("y ~ x", DATA, TAU)
    summary = fit.summary(level=0.9)
    for (ax,) in (fit.plot("x", band="uniform", level=0.9), summary.plot("x", band="uniform")):
        outer, inner = ax.collections
        assert outer.get_label() == "90% uniform band"
        assert heights(outer) == set(np.array(summary.band())[..., 1].flat)
        assert heights(inner) == {*summary.lower[:, 1], *summary.upper[:, 1]}
    fits = qrscale.rq("y ~ x", DATA, TAU, by="kind")
    band = fits.plot("x", band="uniform")[0].collections[1]
    np.testing.assert_allclose(
        sorted(heights(band)), np.sort(np.array(fits["b"].summary().band())[..., 1], axis=None)
    )
    with pytest.raises(ValueError, match="across='tau'"):
        fits.plot(band="uniform", across="members")
    with pytest.raises(ValueError, match="penalty"):
        qrscale.rq("y ~ x", DATA, TAU, penalty=5).plot(band="uniform")


def test_terms_are_chosen_by_their_variables_and_labelled():
    fit = qrscale.rq("y ~ log(x) * C(kind) + z + I(z**2)", DATA)
    both = ["C(kind)[T.b]", "log(x):C(kind)[T.b]"]
    assert titles(fit.plot("kind", band=False)) == both
    assert titles(fit.plot(["kind", "x"], band=False)) == [*both, "log(x)"]
    assert titles(fit.plot("z", band=False)) == ["z"]
    labelled = fit.plot("kind", band=False, labels={"kind": "Sort", "log(x)": "Size"})
    assert titles(labelled) == ["Sort: b", "Size × Sort: b"]
    effects = fit.marginal_effects()
    assert titles(effects.plot("kind", band=False, labels={"kind": "Sort"})) == ["Sort: b - a"]


def test_dozens_of_dummies_are_left_out_unless_asked_for():
    data = DATA.assign(shop=DATA.index % 18)
    fit = qrscale.rq("y ~ C(shop) + x + kind", data)
    axes = fit.plot(band=False)
    assert titles(axes) == ["Intercept", "x", "kind[T.b]"]
    assert axes[0].figure.get_suptitle() == "Not shown: C(shop) (17 terms)"
    assert len(fit.plot("shop", band=False)) == 17
    assert tuple(titles(fit.plot(band=False, ax=plt.subplots(4, 5)[1]))) == fit.names
    alone = qrscale.rq("y ~ C(shop)", data).plot(band=False)
    assert (len(alone), alone[0].figure.get_suptitle()) == (16, "Not shown: C(shop) (2 terms)")


def test_a_model_file_is_drawn_with_the_summary_that_it_holds(tmp_path):
    fit, path = qrscale.rq("y ~ x + kind", DATA, TAU), tmp_path / "model.json"
    fit.save(path)
    (ax,) = qrscale.load(path).plot("kind")
    assert not ax.collections
    np.testing.assert_array_equal(line(ax, "estimate")[1], fit.coef[[1, 2, 0], 2])
    fit.save(path, summary := fit.summary(level=0.8))
    outer, _ = qrscale.load(path).plot("x", band="uniform")[0].collections
    expected = np.sort(np.array(summary.band())[..., 1], axis=None)
    np.testing.assert_allclose(sorted(heights(outer)), expected, rtol=0.01)


def test_collinear_columns_are_left_out():
    with pytest.warns(UserWarning, match="collinear"):
        fit = qrscale.rq("y ~ x + I(2 * x)", DATA, TAU)
    assert [ax.get_title() for ax in fit.plot()] == ["Intercept", "x"]
    assert np.isfinite(line(fit.plot_lines(), "τ = 0.5")).all()


def test_no_band_for_the_lasso_or_on_request():
    lasso = qrscale.rq("y ~ x + z", DATA, TAU, penalty=5)
    assert not lasso.plot("x")[0].collections
    assert not qrscale.rq("y ~ x", DATA, TAU).plot("x", band=False)[0].collections
    with pytest.raises(ValueError, match="penalty"):
        lasso.plot(se="ker")


def test_an_endless_interval_reaches_the_edge():
    ax = plt.subplot()
    plots.draw_band(ax, np.array([0.2, 0.8]), np.array([-np.inf, 1]), np.array([2, 3]))
    assert ax.collections[0].get_paths()[0].vertices[:, 1].min() == ax.get_ylim()[0] < 1


def test_lines_follow_the_formula_with_other_variables_held():
    data = DATA.assign(x=DATA.x.mask(DATA.index < 2))
    with pytest.warns(UserWarning, match="dropped 2 rows"):
        fit = qrscale.rq("y ~ bs(x, df=4) + z + kind", data, TAU)
    ax = fit.plot_lines("x")
    x, curve = line(ax, "τ = 0.75")
    expected = fit.predict({"x": x, "z": data.z[2:].median(), "kind": "b"})[:, 0]
    np.testing.assert_allclose(curve, expected)
    assert (x[0], x[-1]) == (data.x.min(), data.x.max())
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), data[["x", "y"]][2:])
    assert "typical" in ax.get_title()


def test_many_rows_are_binned_and_many_quantiles_get_a_colour_bar():
    x = np.random.default_rng(1).normal(size=(2, plots.MOST_POINTS + 1))
    fit = qrscale.fit(np.column_stack([np.ones(x.shape[1]), x[0]]), x.sum(0), np.arange(1, 12) / 12)
    ax = fit.plot_lines()
    assert ax.collections[0].get_array().sum() == fit.n_rows
    assert (len(ax.lines), len(ax.figure.axes), ax.get_legend()) == (11, 2, None)
    ends, heights = line(ax, "τ = 0.5")
    np.testing.assert_allclose(heights, fit.coef[5, 0] + fit.coef[5, 1] * ends)


def test_density_and_calibration():
    fit = qrscale.rq("y ~ x", DATA, np.arange(1, 20) / 20)
    two, every = fit.distribution(DATA[:2]), fit.distribution(DATA)
    y, density = two.plot_density().lines[1].get_data()
    np.testing.assert_allclose(density, two.pdf(y[None])[1])
    drawn = line(every.plot_calibration(DATA.y, DATA.w), "observed")
    np.testing.assert_allclose(drawn, [every.tau, every.calibration(DATA.y, DATA.w)])
    with pytest.raises(ValueError, match="at most 10"):
        every.plot_density()
    with pytest.raises(ValueError, match="labels must have length 2"):
        two.plot_density(["one"])


def test_names_are_not_read_as_mathematics():
    name = r"_cost $\frac$"
    fit = qrscale.fit(DATA[["x"]].rename(columns={"x": name}), DATA.y, TAU)
    density = fit.distribution([[1.0]]).plot_density([name])
    assert density.get_legend().get_texts()[0].get_text() == name
    for ax in (*fit.plot(), fit.plot_lines(), density):
        ax.figure.savefig(io.BytesIO(), format="png")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit: fit.plot("age"), "no column 'age'"),
        (lambda fit: fit.plot([]), "no columns"),
        (lambda fit: fit.plot(ax=[None]), "ax must hold 3"),
        (lambda fit: fit.plot(band=False, se="ker"), "no use for 'se'"),
        (lambda fit: fit.plot(band="none"), "band must be one of"),
        (lambda fit: fit.plot(labels={"age": "Age"}), "nothing is called 'age'"),
        (lambda fit: fit.plot_lines(), "x must name the variable"),
        (lambda fit: fit.plot_lines("z"), "x must be a variable of the formula"),
        (lambda fit: fit.plot_lines("kind"), "column of numbers"),
    ],
)
def test_bad_arguments_are_named_before_a_figure_opens(call, message):
    with pytest.raises(ValueError, match=message):
        call(qrscale.rq("y ~ x + kind", DATA, TAU))
    assert not plt.get_fignums()


def test_a_batch_across_tau_and_across_its_members():
    fits = qrscale.rq("y ~ x", DATA, TAU, by="kind")
    (panel,) = fits.plot("x", level=0.8)
    np.testing.assert_array_equal(line(panel, "b"), [sorted(TAU), fits["b"].coef[[1, 2, 0], 1]])
    assert len(panel.collections) == 2
    panel = fits.plot(across="members")[1]
    np.testing.assert_array_equal(line(panel, "τ = 0.25")[1], fits.coef[:, 1, 1])
    assert [label.get_text() for label in panel.get_xticklabels()] == ["a", "b"]
    with pytest.raises(ValueError, match="across must"):
        fits.plot(across="time")


def test_windows_and_penalties_are_drawn_in_their_order():
    fits = qrscale.rolling(DATA[["x", "z"]], DATA.y, TAU, 300, 50)
    np.testing.assert_array_equal(
        line(fits.plot()[0], "τ = 0.5"), [[299, 349, 399], fits.coef[:, 2, 0]]
    )
    path = qrscale.lasso_path(DATA[["x", "z"]], DATA.y, 0.5, [30, 3])
    np.testing.assert_array_equal(line(path.plot()[1], "τ = 0.5"), [[3, 30], path.coef[::-1, 1]])
