"""Saved models applied to files, a block at a time."""

import gzip
import io
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.cli import main, scoring

N = 60
RANDOM = np.random.default_rng(0)
OLD = pd.DataFrame(
    {
        "y": RANDOM.normal(size=N),
        "x": RANDOM.uniform(1, 9, N),
        "count": RANDOM.integers(0, 9, N),
        "code": RANDOM.choice(["01", "1", "NA"], N),
        "key": 2**60 + RANDOM.integers(0, 2, N),
        "flag": RANDOM.random(N) < 0.5,
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(RANDOM.permutation(N), "D"),
        "grade": pd.Categorical(RANDOM.choice([3, 5], N), [5, 3], ordered=True),
    }
)
# A column is empty in the first block, and another shows a fraction only in the last.
NEW = OLD[:14].assign(x=OLD.x.mask(OLD.index < 4), count=[*range(13), 2.5]).drop(columns="y")


@pytest.fixture(autouse=True)
def short_blocks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(scoring, "MOST_ROWS", 4)


@pytest.fixture
def predict(capsys):
    def predict(fit, content, *arguments, file="new.csv"):
        """The exit status, the output and the messages."""
        fit.save("model.json")
        if content is not None:
            Path(file).write_bytes(content if isinstance(content, bytes) else content.encode())
        try:
            main(["predict", "model.json", file, *arguments])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return predict


def quantiles(out):
    return pd.read_csv(io.StringIO(out)).filter(like="q0").to_numpy()


def assert_predicts(out, fit, new):
    np.testing.assert_allclose(quantiles(out), fit.predict(new).reshape(len(new), -1), 1e-9)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ bs(x, df=4) + count + C(code) + C(key) + flag + day + grade", {}),
        ("y ~ x | code + key", {}),
        ("y ~ count", {"by": ["code", "flag"]}),
        ("y ~ lag(count, 2) + lag(x)", {"by": "key"}),
        ("y ~ lag(count, 5)", {}),
        ("y ~ lag(count, -1)", {"by": "key"}),
        ("y ~ 1", {}),
    ],
)
@pytest.mark.filterwarnings("ignore:dropped")
def test_blocks_give_what_the_whole_frame_does(predict, formula, options):
    fit = qrscale.rq(formula, OLD, [0.25, 0.75], **options)
    german = NEW.assign(code='"' + NEW.code + '"', day=NEW.day.dt.strftime("%d.%m.%Y"))
    text = german.to_csv(sep=";", decimal=",", quotechar="'", index=False)
    assert_predicts(predict(fit, text)[1], fit, NEW)
    assert_predicts(predict(fit, NEW.to_parquet(row_group_size=3), file="new.parquet")[1], fit, NEW)


LINE = qrscale.rq("y ~ x", {"x": [0.0, 1.0], "y": [1, 3]})
CODED = qrscale.rq("y ~ log(x) + C(code)", OLD)
DATED = qrscale.rq("y ~ day", OLD)


def test_every_row_but_a_blank_one_has_a_row_under_its_number(predict):
    content = gzip.compress(b"Title\nX,note\n1,a\n,b\n  \nNA,NA\n,\n 2 ,\n3,\n4,\n\n")
    status, out, err = predict(LINE, content, file="new.csv.gz")
    assert (status, out) == (0, "row,q0.5\n3,3\n4,\n6,\n8,5\n9,7\n10,9\n")
    assert "left out 2 blank rows" in err
    assert "no prediction for 2 rows" in err


@pytest.mark.parametrize(
    ("formula", "by"), [("y ~ C(code)", None), ("y ~ 1 | code", None), ("y ~ 1", "code")]
)
def test_a_level_that_looks_missing_is_missing_only_among_quoted_text(predict, formula, by):
    fit = qrscale.rq(formula, OLD, by=by)
    _, out, err = predict(fit, "code,n\n" + "NA,1\n" * 5 + "NULL,1\n,1\n01,1\n")
    assert_predicts(out, fit, pd.DataFrame({"code": [*["NA"] * 5, None, None, "01"]}))
    assert err.count("took NA in column 'code' as the fit's level") == 1
    out = predict(fit, "code,n\n" + "NA,1\n" * 5 + '"01",1\n')[1]
    assert_predicts(out, fit, pd.DataFrame({"code": [*[None] * 5, "01"]}))


def test_rows_keep_their_numbers_through_the_parts_of_a_long_file(predict, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_ROWS", 500)
    rows = (f"{i},{'a' * 999}" if i % 7 else " " for i in range(2, 3000))
    out = pd.read_csv(io.StringIO(predict(LINE, "\n".join(["x,note", *rows]))[1]))
    assert out.row.tolist() == [i for i in range(2, 3000) if i % 7]
    np.testing.assert_allclose(out["q0.5"], 1 + 2 * out.row)


def test_a_file_without_rows_gives_a_header(predict):
    assert predict(CODED, "x,code\n") == (0, "row,q0.5\n", "")
    predict(DATED, "day\n", "-o", "out.json")
    assert json.loads(Path("out.json").read_text()) == []


def test_a_late_fraction_tells_the_decimal_mark(predict):
    out = predict(LINE, "n;x\n" + "1;\n" * 150 + "1;0,5\n", "--keep=x")[1]
    assert out.splitlines()[-1] == '152,"0,5",2'


def test_a_column_of_dates_may_be_empty(predict):
    assert predict(DATED, "x,day\n1,\n2,NA\n")[:2] == (0, "row,q0.5\n2,\n3,\n")


def test_the_command_saves_what_it_predicts_from(capsys):
    OLD.to_csv("old.csv")
    main(["fit", "old.csv", "y ~ x + day", "--se=iid", "--save=model.json", "--predict=old.csv"])
    at_once = capsys.readouterr().out
    main(["predict", "model.json", "old.csv"])
    assert capsys.readouterr().out == at_once
    fit = qrscale.rq("y ~ x + day", OLD, [0.5])
    assert_predicts(at_once, fit, OLD)
    np.testing.assert_allclose(qrscale.load("model.json").summary().se, fit.summary("iid").se)


@pytest.mark.filterwarnings("ignore:the model will load only")
def test_a_model_with_code_of_its_own_needs_trust(predict):
    fit = qrscale.rq("y ~ I(x.map(lambda value: value + 1))", OLD)
    status, out, err = predict(fit, "x\n2\n")
    assert (status, out) == (1, "")
    assert "give --trusted" in err
    assert_predicts(predict(fit, None, "--trusted")[1], fit, pd.DataFrame({"x": [2]}))


def test_a_model_of_arrays_is_refused(predict):
    assert "a formula" in predict(qrscale.fit(OLD[["x"]], OLD.y), "x\n2\n")[2]


def test_kept_columns_are_verbatim_but_for_formulas(predict):
    ids = ["007", "NA", " a,b ", "1.10", "-5", "1e3", "=1+1", "@x"]
    text = pd.DataFrame({"id": ids, "x": "01.0"}).to_csv(index=False)
    out = predict(LINE, text, "--keep=id", "--keep=x")[1]
    kept = pd.read_csv(io.StringIO(out), dtype=str, keep_default_na=False)
    assert kept.id.tolist() == [*ids[:-2], "'=1+1", "'@x"]
    assert set(kept.x) == {"01.0"}
    for name in "out.json", "out.parquet":
        assert predict(LINE, text, "--keep=id", "-o", name) == (0, "", "")
    expected = [{"row": row, "id": word, "q0.5": 3} for row, word in enumerate(ids, 2)]
    assert json.loads(Path("out.json").read_text()) == expected
    assert pd.read_parquet("out.parquet").to_dict("records") == expected


def test_kept_columns_of_parquet_keep_their_types(predict):
    NEW.to_parquet("parts", partition_cols=["flag"])
    predict(LINE, None, "--keep=key", "--keep=day", "--keep=flag", "-o", "a.parquet", file="parts")
    out = pd.read_parquet("a.parquet").set_index("row")
    expected = NEW.sort_values("flag", kind="stable", ignore_index=True)[["key", "day", "flag"]]
    assert out[["key", "day", "flag"]].to_dict() == expected.to_dict()


@pytest.mark.parametrize("file", ["new.csv", "new.parquet"])
def test_a_late_date_tells_the_order_of_all(predict, file):
    def saved(*days):
        frame = pd.DataFrame({"x": 1, "day": [None] * 5 + ["01/02/2024"] * 5 + list(days)})
        return frame.to_csv() if file == "new.csv" else frame.to_parquet()

    for last, day in ("13/02/2024", "2024-02-01"), ("02/13/2024", "2024-01-02"):
        found = quantiles(predict(DATED, saved(last), file=file)[1])[5:10]
        np.testing.assert_allclose(found, DATED.predict({"day": day})[0])
    assert "may be in the order dmy or mdy" in predict(DATED, saved(), file=file)[2]
    mixed = saved("13/02/2024", "14/02/2024", *["02/13/2024"] * 4)
    assert "is not a date like the others" in predict(DATED, mixed, file=file)[2]


def test_dates_are_read_in_the_order_of_the_fitted_file(predict):
    OLD.to_csv("old.csv", date_format="%m/%d/%Y")
    fit, text = qrscale.rq("y ~ day", "old.csv"), "day\n01/02/2024\n"
    assert_predicts(predict(fit, text)[1], fit, pd.DataFrame({"day": ["2024-01-02"]}))
    stated = predict(fit, text, "--date-order=dmy")[1]
    assert_predicts(stated, fit, pd.DataFrame({"day": ["2024-02-01"]}))
    assert "not a date in the order mdy" in predict(fit, "day\n13/02/2024\n")[2]


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("many;1", "'many' in column 'x', at row 11, is not a plain number"),
        ("1.234;1", "at row 11, is not a plain number, as those of the fit were; remove any thou"),
        ("2;001", "row 11 of new.csv: C(code) has levels unknown to the model: '001'; --unseen"),
        ("-1;1", "at row 11"),
        ("2", "Row #11: Expected 2 columns"),
        ('2;"1', "a quote in row 11 is never closed"),
    ],
)
def test_an_error_names_the_row_of_the_file_and_writes_nothing(predict, wrong, cause):
    Path("out.csv").write_text("earlier")
    rows = ["x;code", *["1,5;01"] * 9, wrong, "2;1", "2;1", ""]
    status, _, err = predict(CODED, "\n".join(rows), "--output=out.csv")
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err
    assert Path("out.csv").read_text() == "earlier"
    assert len(list(Path().iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--output=new.csv", "would overwrite the input new.csv"),
        ("--output=model.json", "would overwrite the input model.json"),
        ("--keep=idd", "new.csv: it has no column 'idd'; did you mean 'id'"),
        ("--keep=q0.5", "the name of a predicted quantile"),
    ],
)
def test_bad_arguments_are_named(predict, arguments, cause):
    status, out, err = predict(LINE, "id,x,q0.5\n1,2,3\n", arguments)
    assert (status > 0, out) == (True, "")
    assert cause in err


def test_output_never_joins_the_input(predict, monkeypatch):
    NEW.to_parquet("parts", partition_cols=["flag"])
    assert "would write into" in predict(LINE, None, "-o", "parts/a.parquet", file="parts")[2]
    with open("new.csv", "a") as appended:
        monkeypatch.setattr(sys, "stdout", appended)
        assert "standard output is the input" in predict(LINE, "x\n1\n")[2]


def test_kept_numbers_from_parquet_are_written_as_they_are(predict, monkeypatch):
    monkeypatch.setattr(scoring, "MOST_ROWS", 2**16)
    (new := pd.concat([OLD] * 50, ignore_index=True)).to_parquet("new.parquet")
    printed = predict(qrscale.rq("y ~ x", OLD), None, "--keep", "count", file="new.parquet")[1]
    assert printed.splitlines()[1].startswith(f"0,{new['count'][0]},")
    assert len(printed.splitlines()) == len(new) + 1
