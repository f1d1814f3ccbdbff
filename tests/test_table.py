import re
import shutil
import subprocess
from functools import cache
from html import unescape

import numpy as np
import pandas as pd
import pytest

import qrscale

TAU = [0.25, 0.75]
rng = np.random.default_rng(0)
DATA = pd.DataFrame(rng.normal(size=(400, 3)), columns=["x", "z", "noise"])
DATA["firm"], DATA["kind"] = DATA.index % 20, rng.choice(["a", "b", "c"], 400)
DATA["y"] = 20 + 2 * DATA.x + DATA.noise
DATA["d"] = DATA.z + rng.normal(size=400) / 2
AWKWARD = ["R&D 50% a_b #1 $x$ $y$", r"[a|b] *c* \input{x} <i>", "* Größe τ≥α² ~^`c` --"]


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "500")


@cache
def fitted(formula):
    return qrscale.rq(formula, DATA, TAU)


def cells(table):
    """As a browser shows them."""
    rows = re.findall("<tr>(.*?)</tr>", table.to_html())
    found = (re.findall("<t[dh].*?>(.*?)</t[dh]>", row) for row in rows)
    return [[unescape(re.sub("<.*?>", "", cell)).strip() for cell in row] for row in found]


def by_label(table):
    return {label: rest for label, *rest in cells(table) if label}


def beneath(table, label):
    rows = cells(table)
    return rows[[row[0] for row in rows].index(label) + 1][1:]


def test_models_and_quantiles_stand_side_by_side():
    small, large = fitted("y ~ x"), fitted("y ~ x + z | firm")
    table = qrscale.table({"Pooled": small, "Within": large}, cluster="firm", decimals=4)
    summaries = small.summary(cluster="firm"), large.summary(cluster="firm")
    assert cells(table)[:2] == [["", "Pooled", "Within"], ["", *["τ = 0.25", "τ = 0.75"] * 2]]
    rows = by_label(table)
    assert list(rows)[:3] == ["x", "z", "Intercept"]
    assert rows["x"] == [f"{value:.4f}" for value in (*small.coef[:, 1], *large.coef[:, 0])]
    errors = *summaries[0].se[:, 1], *summaries[1].se[:, 0]
    assert beneath(table, "x") == [f"({value:.4f})" for value in errors]
    assert rows["z"][:2] == rows["Intercept"][2:] == ["", ""]
    assert rows["firm effects"] == ["No", "No", "Yes", "Yes"]
    assert (rows["Observations"], rows["Clusters"]) == (["400"] * 4, ["20"] * 4)
    assert rows["Pseudo R¹"] == [f"{value:.3f}" for value in (*small.pseudo_r1, *large.pseudo_r1)]
    assert "Proven optimal" not in rows
    assert "Within: inference by within kernel, clustered by firm." in str(table)
    assert r"& \multicolumn{2}{c}{Pooled} & \multicolumn{2}{c}{Within} \\" in table.to_latex()


def test_summaries_bootstraps_and_effects_bring_their_own_errors():
    fit = fitted("y ~ x")
    draws, rank = fit.bootstrap(30, cluster="firm", seed=0), fit.summary("rank", level=0.9)
    two_ways = fit.summary(cluster=["firm", DATA.index // 20])
    models = [draws, rank, two_ways, fit.marginal_effects()]
    table = qrscale.table(models, tau=0.75, decimals=3, stars=True)
    assert beneath(table, "x") == [
        f"({draws.se[1, 1]:.3f})",
        f"[{rank.lower[1, 1]:.3f}, {rank.upper[1, 1]:.3f}]",
        f"({two_ways.se[1, 1]:.3f})",
        f"({fit.summary().se[1, 1]:.3f})",
    ]
    assert by_label(table)["Clusters"] == ["20", "", "20 and 20", ""]
    assert "90% intervals in brackets; inference by rank inversion; no p-values" in str(table)


@pytest.mark.filterwarnings("ignore:cut off")
def test_every_kind_of_fit_says_what_it_is_and_whether_it_is_proven():
    models = {
        "censored": qrscale.rq("y ~ x", DATA, censored=(None, 23)),
        "iv": qrscale.iv("y ~ x + [d ~ z]", DATA),
        "lasso": qrscale.rq("y ~ x + z", DATA, penalty=30),
        "bound": qrscale.rq("y ~ x", DATA, constraints="x <= 1"),
        "rough": qrscale.rq("y ~ x", DATA, tol=0.1, method="irls"),
    }
    rows = by_label(table := qrscale.table(models))
    assert rows["Proven optimal"] == ["No", "No", "Yes", "Yes", "No"]
    assert [bool(cell) for cell in beneath(table, "x")] == [True, True, False, False, True]
    assert (rows["First-stage F"][1], rows["Pseudo R¹"][1]) == (f"{models['iv'].strength:,.1f}", "")
    for note in ("lasso: penalised; no errors", "1 constraint: x <= 1", "relative gap at most"):
        assert note in str(table)
    assert "not proven optimal" in models["rough"].summary().to_markdown()
    assert "not proven optimal" in str(qrscale.table(models["rough"].marginal_effects()))
    held = qrscale.rq("y ~ x", DATA, constraints="x >= 0")
    assert beneath(qrscale.table(held, se="boot", draws=10, seed=0), "x")[0].startswith("(0.")


@pytest.mark.parametrize(
    ("formula", "options"),
    [("y ~ x + kind | firm", {}), ("y ~ x + kind", {"constraints": "x >= 0"})],
)
def test_a_model_file_gives_what_it_holds(tmp_path, formula, options):
    fit, path = qrscale.rq(formula, DATA, TAU, **options), tmp_path / "model.json"
    fit.save(path, summary := fit.summary("boot", draws=5, cluster="firm", seed=0))
    assert str(qrscale.table(qrscale.load(path), drop="kind")) == str(
        qrscale.table(summary, drop="kind")
    )
    fit.save(path)
    bare = qrscale.table(qrscale.load(path), decimals=3)
    assert by_label(bare)["x"] == by_label(qrscale.table(summary, decimals=3))["x"]
    assert "no errors, since it was saved without a summary" in str(bare)
    with pytest.raises(ValueError, match="no use for 'cluster': it was saved without"):
        qrscale.table(qrscale.load(path), cluster="firm")


def test_groups_are_named_models():
    groups = qrscale.rq("y ~ x", DATA, by="kind")
    assert cells(qrscale.table(groups))[0] == ["", "a", "b", "c"]
    assert cells(qrscale.table(groups.summary())) == cells(qrscale.table(groups))


def test_terms_are_kept_and_dropped_by_name_or_variable():
    models = [fitted("y ~ x * C(kind) + log(z + 9)"), fitted("y ~ x + kind + C(firm)")]
    labels = {"kind": "Sort", "x": "Size", "firm": "Firm"}
    rows = by_label(qrscale.table(models, keep=["kind", "x"], labels=labels, beneath=None))
    assert list(rows)[:5] == ["Sort: b", "Sort: c", "Size × Sort: b", "Size × Sort: c", "Size"]
    assert all(rows["Sort: b"])
    assert rows["Firm effects"] == ["No", "No", "Yes", "Yes"]
    assert rows["Other controls"] == ["1", "1", "0", "0"]
    dropped = ["firm", "z", "x:C(kind)", "kind[T.c]", "C(kind)[T.c]"]
    rows = by_label(qrscale.table(models, drop=dropped, beneath=None))
    assert list(rows)[:3] == ["x", "kind: b", "Intercept"]


def test_stars_count_the_thresholds_that_a_p_value_is_under():
    summary = fitted("y ~ x + z").summary()
    between = summary.pvalue[:, 2].mean()
    rows = by_label(qrscale.table(summary, stars=[1e-9, between]))
    assert [cell.count("*") for cell in rows["x"]] == [2, 2]
    assert [cell.count("*") for cell in rows["z"]] == list(summary.pvalue[:, 2] < between)
    assert "* p < 0.1; ** p < 0.05; *** p < 0.01" in str(qrscale.table(summary, stars=True))
    assert "*" not in str(qrscale.table(summary))


@pytest.mark.parametrize("unit", [1e-200, 1e-9, 1e-4, 1, 1e4, 1e12])
def test_decimals_suit_the_size_of_the_numbers(unit):
    summary = qrscale.rq("y ~ x", DATA.assign(y=DATA.y * unit), TAU).summary()
    table = qrscale.table(summary)
    shown = [by_label(table)["x"], [cell.strip("()") for cell in beneath(table, "x")]]
    coef, se = np.strings.replace(shown, "−", "-").astype(float)
    np.testing.assert_allclose(coef, summary.coef[:, 1], rtol=0.005)
    np.testing.assert_allclose(se, summary.se[:, 1], rtol=0.05)
    assert max(map(len, shown[0])) <= 9


def test_points_line_up_in_text_and_in_latex():
    data = DATA.assign(x=-DATA.x * 1000, 幅=DATA.z)
    table = qrscale.table(qrscale.rq("y ~ x + 幅", data), stars=True)
    body = str(table).replace("幅", "ww").split("\n")[2:8]  # it is two cells wide
    assert len({line.index(".") for line in body}) == 1
    rows = table.to_latex().split(r"\midrule")[1].strip().split("\n")
    glyphs = {"".join(sorted(re.findall(r"[\d*-]", re.sub(r"\d", "0", row)))) for row in rows}
    assert len(glyphs) == 1


def awkward_table():
    fit = qrscale.fit(pd.DataFrame(DATA[["x", "z", "d"]].to_numpy(), columns=AWKWARD), DATA.y, TAU)
    return qrscale.table({AWKWARD[0]: fit, AWKWARD[1]: fit}, stars=True, notes=AWKWARD)


def test_text_stays_text():
    table = awkward_table()
    assert list(by_label(table))[:3] == AWKWARD
    assert cells(table)[0][1:] == AWKWARD[:2]
    assert "<i>" not in table._repr_html_()
    unescaped = re.sub(r"\\.", "", markdown := table.to_markdown())
    assert not set(unescaped) & set("\\*_[]<>&$#`~")
    assert {line.count("|") for line in unescaped.split("\n")} == {0, 6}
    assert all(name in re.sub(r"\\(.)", r"\1", markdown) for name in AWKWARD)
    assert all(name in str(table) for name in AWKWARD)
    assert r"R\&D 50\% a\_b \#1 \$x\$ \$y\$" in table.to_latex()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_compiles_with_booktabs_alone(tmp_path):
    tables = awkward_table().to_latex() + fitted("y ~ x").summary().to_latex()
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "paper.tex").write_text(preamble + tables + r"\end{document}", encoding="utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "age"}, "keep: there is no column 'age'"),
        ({"drop": ["x", "Intercept"]}, "leaves no term"),
        ({"keep": []}, "leaves no term"),
        ({"drop": [1]}, "drop must be text"),
        ({"labels": {"age": "Age"}}, "nothing is called 'age'"),
        ({"labels": {"x": "Intercept"}}, "labels must tell"),
        ({"labels": ["x"]}, "labels must be a dict"),
        ({"tau": 0.5}, r"model \(1\) was not fitted at 0.5"),
        ({"stars": 5}, "stars must be"),
        ({"decimals": -1}, "decimals must be"),
        ({"beneath": "t"}, "beneath must be"),
        ({"cluster": "firm"}, "no use for 'cluster'"),
        ({"models": {1: None, "1": None}}, "names that differ"),
        ({"models": {"few": qrscale.rq("y ~ x", DATA[:2])}}, "model few has no standard errors"),
        ({"models": []}, "at least one"),
        ({"models": [DATA]}, r"\(1\) is a DataFrame"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        qrscale.table(**{"models": [fitted("y ~ x").summary()]} | options)


def test_the_notes_tell_base_levels_and_clusters_apart():
    other = qrscale.rq("y ~ kind * x", DATA[DATA.kind != "a"], TAU)
    table = qrscale.table([fitted("y ~ x * kind").summary(cluster="firm"), other])
    first, second = (line for line in table.to_text().splitlines() if line.startswith("("))
    assert first.endswith("clustered by firm; kind omits a.")
    assert second.endswith("kind omits b.")
    assert all(by_label(table)["x × kind: c"])


@pytest.mark.filterwarnings("ignore:the fit lies at")
def test_an_imposed_value_has_no_stars():
    fit = qrscale.rq("y ~ x + z", DATA, constraints="z = 0.5")
    rows = by_label(qrscale.table(fit, se="boot", draws=20, seed=0, stars=True, decimals=1))
    assert (rows["z"], rows["x"][0][-3:]) == (["0.5"], "***")
