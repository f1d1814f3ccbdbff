"""Fits with absorbed effects."""

import pickle

import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.cli import main
from tests import panels

TAU = [0.23, 0.61]
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def panel():
    rng, n = np.random.default_rng(0), 900
    firm, year = rng.integers(30, size=n), 2000 + rng.integers(6, size=n)
    x, w = rng.normal(size=n) + firm / 10, rng.uniform(0.5, 2, n)
    y = x + np.sin(firm) + year % 3 + rng.standard_t(4, n)
    columns = {"y": y, "x": x, "w": w, "year": year, "kind": rng.choice(list("abc"), n)}
    return pd.DataFrame(columns | {"firm": [f"f{at:02}" for at in firm], "sector": firm // 10})


@pytest.mark.parametrize(
    ("seed", "rows"),
    [
        *((s, 40) for s in range(30)),
        *((s, 700) for s in range(30, 40)),
        (2226, 15_000),
        (2256, 15_000),
        (2312, 15_000),
    ],
)
def test_awkward_panels_are_solved_exactly(seed, rows):
    assert panels.faults_of(panels.generate(seed, rows)) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize("first", range(100, 400, 50))
def test_many_awkward_panels(first):
    found = {
        s: panels.faults_of(panels.generate(s, 10 ** (2 + s % 3))) for s in range(first, first + 50)
    }
    assert not any(found.values()), found


@pytest.mark.parametrize("seed", [5, 15])
def test_long_panels_on_both_backends(seed, backend):
    assert panels.faults_of(panels.generate(seed, 14_000), backend=backend) == []


def test_long_levels_are_screened_from_a_sample():
    problem = panels.generate(0, 60_000)
    problem = problem._replace(frame=problem.frame.eval("unit = unit % 7"), factors=["unit"])
    assert panels.faults_of(problem) == []


@pytest.mark.parametrize(
    ("absorbed", "terms"),
    [
        ("firm", "firm"),
        ("C(year) + firm", "firm + C(year)"),
        ("sector:year", "C(sector):C(year)"),
        ("firm[year] + firm", "firm * year"),
        ("I(year // 2) + sector[w, I(w**2)]", "C(year // 2) + C(sector) * (w + I(w**2))"),
    ],
)
def test_the_fit_is_that_of_the_dummies(panel, absorbed, terms):
    fit = qrscale.rq(f"y ~ x + kind | {absorbed}", panel, TAU, "w")
    whole = qrscale.rq(f"y ~ x + kind + {terms}", panel, TAU, "w")
    assert fit.names == ("x", "kind[T.b]", "kind[T.c]")
    assert fit.exact.all()
    np.testing.assert_array_equal(fit.unique, whole.unique)
    np.testing.assert_allclose(fit.objective, whole.objective, rtol=1e-11)
    np.testing.assert_allclose(fit.coef, whole.coef[:, 1:4], rtol=1e-8)
    new = panel.sample(50, random_state=0).assign(x=1.5, w=3.0)
    for own in fit, pickle.loads(pickle.dumps(fit)):
        np.testing.assert_allclose(own.predict(new), whole.predict(new), atol=1e-8)
        np.testing.assert_allclose(own.residuals, whole.residuals, atol=1e-8)


def test_the_effects_add_up_to_the_fit(panel):
    fit = qrscale.rq("y ~ x | year + firm[w]", panel, 0.4)
    effects = fit.effects
    assert list(effects) == ["year", "firm", "firm[w]"]
    assert effects["year"][2000] == 0
    total = panel.x * fit.coef[0] + panel.year.map(effects["year"])
    total += panel.firm.map(effects["firm"]) + panel.w * panel.firm.map(effects["firm[w]"])
    np.testing.assert_allclose(total, fit.fitted, atol=1e-12)


def test_an_effect_alone_is_the_lower_sample_quantile(panel):
    effects = qrscale.rq("y ~ 1 | firm", panel, [0.25, 0.5]).effects["firm"]
    for name, y in panel.groupby("firm").y:
        assert (
            effects.loc[name].tolist()
            == np.quantile(y, [0.25, 0.5], method="inverted_cdf").tolist()
        )


def test_arrays_take_labels_in_any_container(panel):
    expected, X = qrscale.rq("y ~ x | firm + year", panel, TAU), panel[["x"]]
    given = panel[["firm", "year"]]
    for absorb in given, dict(given.items()), [given.firm.tolist(), given.year.to_numpy()]:
        fit = qrscale.fit(X, panel.y, TAU, absorb=absorb)
        np.testing.assert_allclose(fit.predict(X, absorb=absorb), expected.fitted, atol=1e-12)
    swapped = qrscale.fit(X, panel.y, TAU, absorb=given).predict(X, absorb=given[["year", "firm"]])
    np.testing.assert_allclose(swapped, expected.fitted, atol=1e-12)
    with pytest.raises(ValueError, match="absorb must give the levels"):
        fit.predict(X)


def test_a_level_that_is_spelt_twice_is_noted(panel):
    panel.loc[:5, "firm"] = "F03 "
    with pytest.warns(UserWarning, match="fitted apart"):
        qrscale.rq("y ~ x | firm", panel)


def test_a_dot_leaves_out_what_is_absorbed(panel):
    assert qrscale.rq("y ~ . | firm + year", panel[["y", "x", "firm", "year"]]).names == ("x",)


def test_unknown_and_missing_levels(panel):
    fit = qrscale.rq("y ~ x | firm", panel)
    new = {"x": [1, 1, 1, None], "firm": ["f03", None, "other", "f03"]}
    with pytest.raises(ValueError, match="firm has levels unknown to the model: 'other'"):
        fit.predict(new)
    expected = [fit.coef[0] + fit.effects["firm"]["f03"], np.nan, np.nan, np.nan]
    np.testing.assert_allclose(fit.predict(new, unseen="nan"), expected)


def test_what_real_panels_lose_is_said_and_changes_no_slope(panel):
    expected = qrscale.rq("y ~ x | firm", panel, TAU, "w").coef[:, 0]
    extra = panel[:3].assign(firm=["lone", "idle", "idle"], w=[1, 0, 0], sector=0)
    with pytest.warns(UserWarning, match=".") as caught:
        fit = qrscale.rq("y ~ sector + x | firm + sector", pd.concat([panel, extra]), TAU, "w")
    said = " ".join(str(warning.message) for warning in caught)
    for words in (
        "absorbed by the effects",
        "1 level of firm without weight",
        "a single row",
        "nested",
    ):
        assert words in said
    np.testing.assert_allclose(fit.coef, np.column_stack([[np.nan] * 2, expected]))
    assert fit.effects["firm"].loc["idle"].isna().all()
    assert fit.fitted.iloc[-1].isna().all()


def test_levels_that_are_not_connected_are_not_predicted_together(panel):
    panel["year"] += 10 * panel.sector
    with pytest.warns(UserWarning, match="not connected"):
        fit = qrscale.rq("y ~ x | firm + year", panel)
    with pytest.warns(UserWarning, match="never seen"):
        predicted = fit.predict({"x": 0, "firm": "f00", "year": [2001, 2011]})
    assert np.isnan(predicted).tolist() == [False, True]


def test_each_group_has_effects_of_its_own(panel):
    groups = qrscale.rq("y ~ x | firm + year", panel, TAU, by="sector")
    groups = pickle.loads(pickle.dumps(groups))
    predicted, summary = groups.predict(panel), groups.summary(cluster="firm")
    for key, rows in panel.groupby("sector"):
        alone = qrscale.rq("y ~ x | firm + year", rows, TAU)
        pd.testing.assert_frame_equal(groups[key].effects["firm"], alone.effects["firm"])
        np.testing.assert_allclose(predicted[rows.index], alone.fitted, atol=1e-12)
        np.testing.assert_allclose(summary[key].se, alone.summary(cluster="firm").se)


def test_a_penalty_spares_the_effects(panel):
    fit = qrscale.rq("y ~ x + kind + w | firm + year", panel, TAU, penalty=20.0)
    spared = np.r_[0, [20.0] * 4, [0] * 34]
    whole = qrscale.rq("y ~ x + kind + w + firm + C(year)", panel, TAU, penalty=spared)
    np.testing.assert_allclose(fit.objective, whole.objective, rtol=1e-11)
    np.testing.assert_allclose(fit.predict(panel), fit.fitted)
    assert (fit.coef == 0).any()


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (lambda d: qrscale.rq("y ~ x | firm^year", d), "cannot absorb 'firm\\^year'"),
        (lambda d: qrscale.rq("y ~ lag(y) | firm", d), "make the lag a column"),
        (lambda d: qrscale.rq("y ~ x |", d), "cannot absorb ''"),
        (lambda d: qrscale.rq("y ~ x | frim", d), "did you mean 'firm'"),
        (lambda d: qrscale.rq("y ~ x | firm[kind]", d), "the slope 'kind'"),
        (lambda d: qrscale.rq("y ~ x | firm", d, stream=True), "use stream=False"),
        (lambda d: qrscale.fit(d.x, d.y, absorb=[d.firm[1:]]), "must have 900 labels"),
        (lambda d: qrscale.fit(d.x, d.y, absorb="firm"), "must have 900 labels"),
        (lambda d: qrscale.fit(d.x, d.y, absorb=d.firm.where(d.index != 4)), "at row 4"),
        (lambda d: qrscale.fit(d.x, d.y, absorb=d.firm[::-1]), "different indexes"),
        (lambda d: qrscale.fit(d.x.where(d.index != 4), d.y, absorb=d.firm), "at row 4"),
    ],
)
def test_bad_input_is_named(panel, request_, message):
    with pytest.raises(ValueError, match=message):
        request_(panel)


def test_the_command_absorbs_and_clusters_in_two_ways(panel, tmp_path, capsys):
    panel.to_csv(path := tmp_path / "panel.csv", index=False)
    options = ["--cluster", "firm", "--cluster", "year", "--jackknife", "year"]
    main(["fit", str(path), "y ~ x | firm + year", *options])
    summary = qrscale.rq("y ~ x | firm + year", panel).summary(
        cluster=["firm", "year"], jackknife="year"
    )
    assert capsys.readouterr().out.strip() == str(summary).strip()


@pytest.mark.parametrize("slope", ["C(q)", "kind"])
def test_a_category_is_no_slope(slope):
    q = np.arange(60) % 3
    frame = pd.DataFrame({"y": np.sin(np.arange(60)), "firm": np.arange(60) // 12, "q": q})
    with pytest.raises(ValueError, match="cross categories instead"):
        qrscale.rq(f"y ~ 1 | firm[{slope}]", frame.assign(kind=pd.Categorical(q)))
