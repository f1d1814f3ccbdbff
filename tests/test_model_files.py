"""A saved model predicts as the fit did, in any process, and holds none of its rows."""

import copy
import datetime as dt
import json
import pickle
import subprocess
import sys
from functools import cache
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import qrscale
from tests.stored.models import DATA, FITS, KEPT, OTHERS, TAU, X, Y, row

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MODELS = FITS | OTHERS
TERMS = [
    *("x", "z", "x ** 2", "log(x)", "np.sqrt(x)", "exp10(z / 10**2)", "abs(z)", "center(x)"),
    *("I(x / x.std())", "I(2 * np.pi * z)", "np.maximum(z, 0)", "np.where(z > 0, x, -x)", "lag(z)"),
    *(
        "bs(x, df=5)",
        "cr(z, df=4)",
        "cc(x, df=4)",
        "poly(scale(z), 3)",
        "I(x.clip(upper=3))",
        "np.clip(z.round(1), 0, None)",
    ),
    *("cr(x, df=3, constraints='center')", "I((x > 3) & ~(z < 0))", "I((z > 1).astype(int))"),
    *("kind", "size", "C(firm)", "C(firm, contr.sum)", "C(kind, contr.treatment('b'))"),
    *("C(w, Helmert, levels=[4, 3, 2, 1, 0])", "hashed(person, levels=3)", "C(z > np.median(z))"),
    *("day", "I(day.dt.day_name())", "I(day - day.min())", "I(day > '2022-02-01')"),
    *("I(day.dt.tz_convert('America/New_York').dt.day)", "I(kind.isin(['a', 'c']))"),
]
LEVELS = {
    "long integers": [10**30, 10**30 + 1, 3],
    "unsigned": np.array([2**64 - 1, 2**64 - 2, 3], np.uint64),
    "floats": [0.1, -1e-300, 2.5],
    "flags": [True, False, True],
    "text": ["nan", 'é"\n\U0001f600', "type"],
    "mixed": [1, "1", 2.5],
    "bytes": [b"b", b"a", b""],
    "tuples": [(1, "a"), (1, "b"), (2, "a")],
    "identifiers": [UUID(int=i) for i in range(3)],
    "dates": [dt.date(2020, 1, day) for day in (1, 2, 3)],
    "times": [dt.time(hour) for hour in (1, 2, 3)],
    "nanoseconds": pd.to_datetime([1, 2, 3]),
    "zoned": pd.date_range("2022-10-30 01:00", periods=3, freq="h", tz="Europe/Paris"),
    "offset": pd.to_datetime([f"2020-01-0{day} 10:00+05:30" for day in (1, 2, 3)]),
    "durations": pd.to_timedelta([1, 2, 3], "h"),
    "periods": pd.period_range("2020Q1", periods=3, freq="Q"),
    "bands": pd.cut([-1, 1, 5], [-np.inf, 0, 2, np.inf]),
}


@cache
def made(name):
    return MODELS[name][0]()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


@pytest.fixture
def reloaded(path):
    def reload(model, *summary, trusted=False):
        model.save(path, *summary)
        return qrscale.load(path, trusted=trusted)

    return reload


def random_formulas(count):
    random = np.random.default_rng(0)
    for own in np.array_split(random.permutation(TERMS), count):
        signs = random.choice([" + ", " + ", " * ", ":"], len(own) - 1)
        terms = own[0] + "".join(signs + own[1:])
        yield random.choice(["y", "log(y)"]) + f" ~ {terms}" + random.choice(["", " - 1"])


def test_every_kind_and_formula_predicts_bit_for_bit_in_a_new_process(tmp_path):
    cases = [(made(name), new) for name, (_, *new) in MODELS.items()]
    cases += [(qrscale.rq(formula, DATA, TAU), [DATA[::-1]]) for formula in random_formulas(14)]
    tasks = [(tmp_path / f"{i}.json", new) for i, (_, new) in enumerate(cases)]
    for (model, _), (path, _) in zip(cases, tasks, strict=True):
        model.save(path)
    code = """
import pickle, qrscale, sys
tasks = pickle.load(sys.stdin.buffer)
pickle.dump([qrscale.load(path).predict(*new) for path, new in tasks], sys.stdout.buffer)"""
    out = subprocess.check_output(
        [sys.executable, "-Wignore", "-c", code], input=pickle.dumps(tasks)
    )
    for (model, new), found in zip(cases, pickle.loads(out), strict=True):
        assert np.isfinite(found).any()
        assert_array_equal(found, model.predict(*new), repr(model), strict=True)


@pytest.mark.parametrize("name", MODELS)
def test_a_file_is_strict_json_without_rows_and_is_saved_again_alike(name, path, reloaded):
    model = reloaded(made(name))
    json.loads(text := path.read_text(), parse_constant=pytest.fail)
    assert not any(word in text for word in ("person", "case ", "pandas", "formulaic"))
    for values in DATA.x, DATA.y:  # a knot or a level's quantile can be one of them
        assert (
            sum(f"{value!r}," in text for value in values if len(repr(value)) > 9) < len(DATA) / 10
        )
    pickle.loads(pickle.dumps(model)).save(path)
    assert path.read_text() == text
    assert repr(model) == repr(made(name)) or name == "chosen"


@pytest.mark.parametrize("name", FITS)
def test_a_loaded_model_does_all_that_needs_no_rows(name, reloaded):
    fit, new = made(name), FITS[name][1]
    model = reloaded(fit)
    pd.testing.assert_frame_equal(model.to_frame(), fit.to_frame(), check_exact=True)
    fit, model = fit.calibrate(new, Y), model.calibrate(new, Y)
    assert_array_equal(reloaded(model).predict(new, True), fit.predict(new, True))
    if fit.tau.ndim:
        assert_array_equal(*(own.distribution(new, unseen="nan").quantiles for own in (fit, model)))
    members = zip(fit, model, strict=True) if isinstance(fit, qrscale.Batch) else [(fit, model)]
    for live, loaded in members:
        assert repr(loaded) == repr(live)
        assert repr(loaded.effects) == repr(live.effects)
        assert_array_equal(loaded.predict(new), live.predict(new))
    for own in model, loaded:
        for method in own.summary, own.bootstrap:
            with pytest.raises(
                ValueError, match=r"needs the fitted rows|with a penalty|does not hold"
            ):
                method()


def test_what_needs_the_rows_says_so(reloaded):
    fit, iv = reloaded(made("censored")), reloaded(made("instrumented"))
    for call in (
        lambda: fit.residuals,
        lambda: fit.pseudo_r1,
        lambda: fit.test("x = 0"),
        lambda: fit.predict_interval(DATA),
        fit.marginal_effects,
        fit.plot_lines,
        iv.confidence_set,
        iv.test_endogenous,
        reloaded(made("lasso")).refit,
        reloaded(made("windows")).pinball,
        lambda: reloaded(made("process")).rank_scores(0.5),
    ):
        with pytest.raises(ValueError, match="needs the fitted rows"):
            call()


def test_a_file_does_not_grow_with_the_rows(path):
    sizes = []
    for copies in 1, 10:
        data = pd.concat([DATA.assign(y=DATA.y + i / 7) for i in range(copies)], ignore_index=True)
        fit = qrscale.rq("y ~ x + kind", data, TAU)
        fit.save(path, fit.summary(cluster=np.arange(len(data))))
        sizes.append(path.stat().st_size)
    assert sizes[1] < 1.1 * sizes[0] < 15_000


@pytest.mark.parametrize("kind", LEVELS)
def test_levels_of_any_type(kind, reloaded):
    data = DATA.assign(level=pd.Series(LEVELS[kind]).take(row % 3).array)
    for formula, by in (
        ("y ~ C(level)", None),
        ("y ~ x | level", None),
        ("y ~ x", ["level", "size"]),
    ):
        fit = qrscale.rq(formula, data, by=by)
        model = reloaded(fit)
        assert_array_equal(model.predict(data), fit.predict(data))
        assert repr(model) == repr(fit)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("frame", {"se": "rank"}),
        ("collinear", {"se": "boot", "draws": 20, "seed": 0}),
        ("many terms", {"cluster": "person", "level": 0.8}),
        ("groups", {}),
    ],
)
def test_a_file_holds_the_summary_that_it_was_given(name, options, reloaded):
    summary = made(name).summary(**options)
    model = reloaded(reloaded(made(name), summary))
    held = pickle.loads(pickle.dumps(model.summary()))
    pd.testing.assert_frame_equal(held.to_frame(), summary.to_frame(), check_exact=True)
    np.testing.assert_allclose(held.cov, summary.cov, atol=1e-12)
    assert repr(held) == repr(summary)
    with pytest.raises(ValueError, match="needs the fitted rows"):
        model.summary(level=0.5)
    with pytest.raises(ValueError, match="this model's own summary"):
        reloaded(made("arrays"), summary)


def test_the_kept_file_predicts_and_is_still_what_is_written(path):
    model = qrscale.load(KEPT)
    expected = [
        [1.791759469228056, 1.938825113796055, 2.0644508355334774],
        [2.009032116157435, 2.1000593482645686, 2.2252732505967607],
    ]
    np.testing.assert_allclose(model.predict(DATA[:2]), expected, 1e-12)
    np.testing.assert_allclose(model.summary().se[1, 0], 0.07529391537038128, 1e-12)
    model.save(path, model.summary())
    assert path.read_text() == KEPT.read_text()


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    path.write_text("old")
    with pytest.raises(TypeError, match="cannot hold the frozenset"):
        qrscale.rq("y ~ C(level)", DATA.assign(level=[frozenset([i % 2]) for i in row])).save(path)
    monkeypatch.setattr("qrscale.results.model_file.MOST_BYTES", 100)
    with pytest.raises(ValueError, match="too large"):
        made("arrays").save(path)
    assert [own.read_text() for own in path.parent.iterdir()] == ["old"]


def test_the_members_of_a_batch_share_their_pickled_columns():
    data = pd.concat([DATA] * 10).assign(many=np.arange(10 * len(DATA)) % 40)
    groups = qrscale.rq("y ~ x", data, by="many")
    assert len(pickle.dumps(list(groups))) < 3 * len(pickle.dumps(groups))


@pytest.mark.parametrize("container", [pd.DataFrame, pl.from_pandas, pa.Table.from_pandas])
def test_a_pickle_has_only_the_columns_that_were_used_or_kept(container):
    fit = qrscale.rq("y ~ x", container(DATA.reset_index(drop=True)), 0.4, "w", by="kind")["a"]
    expected = fit.summary(cluster="person").se
    stored = pickle.dumps(fit)
    assert b"person" not in stored
    assert_array_equal(pickle.loads(stored).summary(cluster="w").se, fit.summary(cluster="w").se)
    with pytest.raises(ValueError, match=r"no column 'person'.*keep"):
        pickle.loads(stored).summary(cluster="person")
    for own in copy.copy(fit), copy.deepcopy(fit), pickle.loads(pickle.dumps(fit.keep("person"))):
        assert_array_equal(own.summary(cluster="person").se, expected)
    with pytest.raises(ValueError, match="no column 'nobody'"):
        fit.keep("nobody")
    with pytest.raises(ValueError, match="a frame in memory"):
        qrscale.fit(X, Y).keep("person")
