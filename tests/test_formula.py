import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

import qrscale

N = 90


@pytest.fixture
def data():
    rng = np.random.default_rng(2)
    x, z = rng.uniform(1, 5, N), rng.normal(size=N)
    columns = {
        "y": 10 + x + z + rng.normal(size=N),
        "x": x,
        "z": z,
        "kind": np.resize(["b", "a", "c"], N),
        "count": rng.integers(1, 5, N),
    }
    return pd.DataFrame(columns, index=np.arange(N) + 100)


def test_formula_is_fit_on_its_design(data):
    fit = qrscale.rq("np.log(y) ~ log(x) + kind + x:z", data, [0.3, 0.7], weights="count")
    X = np.column_stack(
        [np.ones(N), np.log(data.x), data.kind == "b", data.kind == "c", data.x * data.z]
    )
    assert fit.names == ("Intercept", "log(x)", "kind[T.b]", "kind[T.c]", "x:z")
    np.testing.assert_allclose(
        fit.coef, qrscale.fit(X, np.log(data.y), fit.tau, data["count"]).coef
    )


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda data: pl.from_pandas(data).to_arrow(),
        lambda data: data.to_dict("list"),
        pd.DataFrame.convert_dtypes,
        lambda data: data.convert_dtypes(dtype_backend="pyarrow"),
        lambda data: data.astype(object),
        lambda data: data.astype({"kind": pd.CategoricalDtype(["unused", "a", "b", "c"])}),
        lambda data: data.set_axis([0] * N),
    ],
)
def test_every_kind_of_frame_gives_the_same_fit(data, convert):
    formula = "y ~ x * kind + C(count)"
    fit, expected = qrscale.rq(formula, convert(data), 0.43), qrscale.rq(formula, data, 0.43)
    assert fit.names == expected.names
    np.testing.assert_allclose(fit.predict(convert(data)), expected.fitted)


@pytest.mark.parametrize(
    "terms", ["bs(x, df=4)", "cr(x, df=3) - 1", "center(x) + scale(z)", "poly(x, 2) * kind", "1"]
)
def test_transforms_carry_over_to_new_rows(data, terms):
    fit = qrscale.rq(f"y ~ {terms}", data)
    np.testing.assert_allclose(fit.predict(data.drop(columns="y")[3:5]), fit.fitted[3:5])
    assert fit.predict(data[:0]).shape == (0,)


@pytest.mark.parametrize("name", ["exp", "scale", "log", "a.b", "coût total", "x (km/h)"])
def test_awkward_column_names(data, name):
    expected = qrscale.rq("y ~ center(x) + log(count)", data).coef
    data = data.rename(columns={"x": name})
    logarithm = "np.log" if name == "log" else "log"
    for term in (f"center(`{name}`)", f"Q('{name}')", f"`{name}`"):
        fit = qrscale.rq(f"y ~ {term} + {logarithm}(count)", data)
        np.testing.assert_allclose(fit.coef[1:], expected[1:])
    assert qrscale.rq(f"y ~ `{name}`", data).names == ("Intercept", name)


def test_dot_leaves_out_weights_and_groups(data):
    assert qrscale.rq("y ~ .", data, weights="count", by="kind").names == ("Intercept", "x", "z")


def test_small_integers_do_not_overflow(data):
    data["small"] = (data.x * 20).astype(np.int8)
    X = qrscale.rq("y ~ I(small ** 2)", data).sample.X
    np.testing.assert_array_equal(X[:, 1], data.small.astype(int) ** 2)


def test_rows_with_missing_values_are_dropped_and_counted(data):
    data["weight"] = 2.0
    for row, column in enumerate(["y", "x", "kind", "weight", "z"]):
        data.loc[100 + row, column] = None
    before = data.copy()
    with pytest.warns(UserWarning, match="dropped 4 rows with missing values"):
        fit = qrscale.rq("y ~ center(x) + kind", data, weights="weight")
    pd.testing.assert_frame_equal(data, before)
    assert (fit.n_rows, fit.n_dropped) == (N - 4, 4)
    assert fit.residuals.index.equals(data.index[4:])
    expected = qrscale.rq("y ~ center(x) + kind", data[4:], weights="weight")
    np.testing.assert_allclose(fit.coef, expected.coef)
    assert np.flatnonzero(np.isnan(fit.predict(data))).tolist() == [1, 2]
    np.testing.assert_array_equal(fit.row_labels("count", "cluster"), data["count"][4:])
    np.testing.assert_array_equal(fit.row_labels(np.arange(N), "cluster"), np.arange(4, N))
    with pytest.raises(ValueError, match="cluster, at row 104, is nan"):
        fit.row_labels("z", "cluster")
    with pytest.raises(ValueError, match="cluster must have length 90"):
        fit.row_labels(np.arange(N - 1), "cluster")


def test_changing_the_frame_later_does_not_change_the_labels(data):
    fit, expected = qrscale.rq("y ~ x", data), data.kind.to_numpy(copy=True)
    data["kind"] = "other"
    np.testing.assert_array_equal(fit.row_labels("kind", "cluster"), expected)


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ log(x)", "x ~ y", "log(x) ~ y", "y ~ z:x"])
def test_a_stray_word_does_not_make_a_category(data, formula):
    data["x"] = data.x.astype(str)
    data.loc[107, ["x", "z"]] = "unknown", np.nan
    with pytest.raises(ValueError, match="column 'x'") as error:
        qrscale.rq(formula, data)
    assert "'unknown'" in str(error.value)
    assert "row 107" in str(error.value)


def test_c_makes_numbers_in_text_a_category(data):
    data["rooms"] = np.resize(["1", "2", "many"], N)
    with pytest.raises(ValueError, match=r"'many' at row 102.*C\(rooms\)"):
        qrscale.rq("y ~ rooms", data)
    assert qrscale.rq("y ~ C(rooms)", data).rank == 3


def test_text_with_very_many_values_needs_c():
    data = {"y": np.arange(1001), "name": [f"id{i}" for i in range(1001)]}
    with pytest.raises(ValueError, match="1,001 different values"):
        qrscale.rq("y ~ name", data)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ kindd", "no column 'kindd'; did you mean 'kind'"),
        ("y ~ log(nothing)", "nothing"),
        ("y ~ log(z)", r"'log\(z\)'.*row 1\d\d, is nan"),
        ("y ~ far", "'far'.*row 103, is inf"),
        ("far ~ x", "'far'.*row 103, is inf"),
        ("y ~ blank", "no rows are left.*'blank'"),
        ("y ~ x + I(x.mean())", "one value for each row"),
        ("kind ~ x", "'kind', at row 100, is 'b', not a number"),
        ("C(kind) ~ x", "one column of numbers"),
        ("y ~ C(kind.map({'a': 1}))", "row 100, is nan; a category must have a value"),
        ("y ~ C(kind, contr.treatment('z'))", "cannot code C.kind.*'z'"),
        ("y ~ poly(count, 4)", "less than the number of different values"),
        ("y ~ factor(kind)", r"factor.*C\(x\)"),
        ("y + z ~ x", "one response"),
        ("y ~ 0", "at least one term"),
        ("x + z", "response ~ terms"),
        ("y ~ x | z | z", "after | write factors"),
        ("y ~ x z", "cannot read the formula"),
        ("y ~ log(x", "cannot read the formula"),
    ],
)
def test_bad_formulas_and_columns_are_named(data, formula, message):
    far = np.where(data.index == 103, np.inf, 1)
    data = data.assign(far=far, blank=np.nan)
    with pytest.raises(ValueError, match=message):
        qrscale.rq(formula, data)


def test_bad_data_is_named(data):
    with pytest.raises(ValueError, match="no rows"):
        qrscale.rq("y ~ x", data[:0])
    with pytest.raises(ValueError, match="2 columns named 'x'"):
        qrscale.rq("y ~ x", data.rename(columns={"z": "x"}))
    with pytest.raises(ValueError, match="must not be negative"):
        qrscale.rq("y ~ x", data, weights="z")
    with pytest.raises(ValueError, match="different indexes"):
        qrscale.rq("y ~ x", data, weights=data.x[::-1])
    with pytest.raises(TypeError, match="frame"):
        qrscale.rq("y ~ x", [1, 2])


@pytest.mark.parametrize(("column", "level"), [("kind", "zebra"), ("count", 77)])
def test_unseen_levels_are_named(data, column, level):
    fit = qrscale.rq("y ~ kind + C(count)", data)
    with pytest.raises(ValueError, match=f"{column}.*{level}"):
        fit.predict(data[:3].assign(**{column: level}))


def test_a_pickled_fit_predicts_in_a_fresh_process(data):
    fit = qrscale.rq("np.log(y) ~ bs(x, df=4) + center(z) + C(kind, contr.sum)", data, [0.2, 0.8])
    code = """
import pickle, sys
fit, new = pickle.load(sys.stdin.buffer)
pickle.dump(fit.predict(new), sys.stdout.buffer)"""
    out = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps((fit, data[:2])))
    np.testing.assert_allclose(pickle.loads(out), fit.fitted[:2])


def test_data_in_the_place_of_the_formula_is_named(data):
    with pytest.raises(TypeError, match="formula must be a string"):
        qrscale.rq(data, "y ~ x")
