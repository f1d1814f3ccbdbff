import csv
import gzip
import os
import unicodedata

import numpy as np
import pandas as pd
import pytest

import qrscale
from qrscale.inputs import parquet
from qrscale.inputs.blocks import Expected, read_blocks
from qrscale.inputs.files import read_table
from qrscale.inputs.totals import summary_rows

PLAIN = "coût total,x,city\n1.5,2,Zürich\n-0.25,,Köln\n3,4,\n"
GERMAN = PLAIN.replace(",", ";").replace(".", ",")
FROM_R = '"coût total"_"x"_"city"\n"1"_1.5_2_"Zürich"\n"2"_-0.25_NA_"Köln"\n"3"_3_4_NA\n'
FORMULA = "`coût total` ~ x + city"
EXPECTED = {"coût total": [1.5, -0.25, 3], "x": [2, None, 4], "city": ["Zürich", "Köln", None]}

SAVED_AS = {
    "plain": PLAIN.encode(),
    "semicolons": PLAIN.replace(",", ";").encode(),
    "tabs": PLAIN.replace(",", "\t").encode(),
    "decimal commas": GERMAN.encode(),
    "quoted decimal commas": PLAIN.replace("1.5", '"1,5"').replace("-0.25", '"-0,25"').encode(),
    "byte-order mark": PLAIN.encode("utf-8-sig"),
    "utf-16": PLAIN.encode("utf-16"),
    "utf-16 without a mark": PLAIN.encode("utf-16-le"),
    "big-endian utf-16 without a mark": PLAIN.encode("utf-16-be"),
    "row numbers": pd.DataFrame(EXPECTED).to_csv().encode(),
    "two row labels": pd.DataFrame(EXPECTED, index=[[1, 1, 2], [*"abc"]]).to_csv().encode(),
    "all quoted": pd.DataFrame(EXPECTED).to_csv(quoting=csv.QUOTE_ALL).encode(),
    "quoted NA among numbers": PLAIN.replace(",,", ',"NA",').encode(),
    "write.csv": ('"",' + FROM_R.replace("_", ",")).encode(),
    "write.table": FROM_R.replace("_", " ").encode(),
    "write.table with tabs": FROM_R.replace("_", "\t").encode(),
    "a separator ends each line": PLAIN.replace("\n", ",\n").encode(),
    "a separator ends each row": PLAIN.replace("\n", ",\n").replace("city,", "city").encode(),
    "padding of NULs": (PLAIN.replace("Köln", "Köln\0") + ",,\n" * 99).encode(),
    "minus sign": PLAIN.replace("-", "\N{MINUS SIGN}").encode(),
    "windows": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old mac": PLAIN.replace("\n", "\r").encode(),
    "title": f"Costs by city, 2024\n\n{PLAIN}".encode(),
    "padded title": f"Costs;;\nexported;today;noon\n;;\n{GERMAN}".encode(),
    "blank rows": ("\n" + PLAIN.replace("\n", "\n\n,,\n  \n")).encode(),
    "NA": PLAIN.replace(",,", ",NA,").replace(",\n", ",#N/A\n").encode(),
    "spaces": PLAIN.replace(",,", ",NA,").replace(",", " , ").encode(),
    "decomposed accent": unicodedata.normalize("NFD", PLAIN).encode(),
}


def contents(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@pytest.fixture
def read(tmp_path):
    def read(content, name="table.csv", formula=FORMULA, **options):
        path = tmp_path / name
        path.write_bytes(content)
        return read_table(path, formula, **options)

    return read


@pytest.mark.parametrize("form", SAVED_AS)
def test_tables_as_people_save_them(read, form):
    assert contents(read(SAVED_AS[form])) == EXPECTED


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.filterwarnings("ignore:left out . blank rows")
def test_the_same_tables_in_blocks(tmp_path, form):
    (path := tmp_path / "table.csv").write_bytes(SAVED_AS[form])
    held = dict(zip(EXPECTED, map(Expected, ["floats", "integers", "text"]), strict=True))
    blocks = [block.values for block in read_blocks(path, held, [], 1)]
    assert contents(pd.concat(blocks)) == EXPECTED


def test_gzip_and_parquet(read):
    assert contents(read(gzip.compress(PLAIN.encode()), "table.csv.gz")) == EXPECTED
    assert contents(read(pd.DataFrame(EXPECTED).to_parquet(), "table.parquet")) == EXPECTED


def test_two_columns_of_decimal_commas_are_not_split_at_the_commas(read):
    assert contents(read(b"x;y\n1,5;2,25\n3,5;4,5\n")) == {"x": [1.5, 3.5], "y": [2.25, 4.5]}


def test_rows_are_numbered_as_in_a_spreadsheet(read):
    assert read(b"Title\n\nx,y\n1,2\n\n3,4\n").index.tolist() == [4, 6]


def test_a_late_fraction_or_word_changes_no_earlier_value(read):
    frame = read(b"x,y\n" + b"1,2\n" * 300_000 + b"0.5,many\n")
    assert frame.iloc[[0, -1]].to_numpy().tolist() == [[1, "2"], [0.5, "many"]]


def test_a_late_fraction_tells_the_decimal_mark(read):
    head = b"x;y\n" + b"1;2\n" * 200
    assert read(head + b"0,5;2\n", formula="y ~ x").x.iloc[-1] == 0.5
    with pytest.raises(ValueError, match=r"1\.500.*--decimal"):
        read(head + b"1.500;2\n", formula="y ~ x")


def test_fractions_that_may_be_thousands_need_the_decimal_mark(read):
    content = b"x;y\n1,500;2\n12,250;3\n"
    with pytest.raises(ValueError, match=r"1,500.*--decimal"):
        read(content)
    assert read(content, decimal=",").x.tolist() == [1.5, 12.25]


@pytest.mark.parametrize("formula", ["y ~ x", "x ~ y", "y ~ ."])
def test_a_thousands_separator_beside_decimal_commas_is_named(read, formula):
    with pytest.raises(ValueError, match=r"'5\.561' in column 'x', at row 3, .*thousands"):
        read(b"x;y\n812;0,5\n5.561;1,5\n", formula=formula)


def test_a_row_of_totals_is_left_out(read):
    rows = "".join(f"{2000 + i},{i},{i / 10}\n" for i in range(9))
    with pytest.warns(UserWarning, match="left out row 11 .* totals"):
        frame = read(f"year,x,y\n{rows}All,36,3.6\n".encode())
    assert frame.year.tolist() == list(range(2000, 2009))


BODY = [f"{'ab'[x % 2]},{x},{2 * x + 50 + x % 5}" for x in range(1, 41)]
TOTAL, AVERAGE = "Total,820,3720", "Average,20.5,93"


def lines(*rows):
    return "\n".join(["g,x,y", *rows, ""]).encode()


@pytest.mark.parametrize(
    ("above", "below"),
    [
        ([], [TOTAL, ",,", "Source: ONS,,"]),
        ([TOTAL], []),
        ([TOTAL], [TOTAL]),
        ([], [TOTAL, AVERAGE]),
        ([], [AVERAGE, TOTAL]),
        ([AVERAGE], [TOTAL]),
        ([], ["All,820,93"]),
        ([], [",20.5,3720"]),
    ],
)
def test_totals_are_left_out_at_either_end(read, above, below):
    with pytest.warns(UserWarning, match="totals"):
        frame = read(lines(*above, *BODY, *below))
    assert contents(frame) == contents(read(lines(*BODY)))
    assert frame.index[0] == 2 + len(above)


@pytest.mark.parametrize(
    "below", [[AVERAGE], ["Total,,3720"], [TOTAL, "Largest,40,132"], [TOTAL, "a,41,133"]]
)
def test_what_may_be_a_summary_or_data_is_refused(read, below):
    with pytest.raises(ValueError, match=r"row 42 holds.*delete"):
        read(lines(*BODY, *below))


@pytest.mark.parametrize("last", ["a,820,3720", "b,20.5,93", "Total,7,66"])
def test_a_row_that_only_resembles_totals_is_data(read, last):
    assert len(read(lines(*BODY, last))) == 41


def test_small_numbers_make_no_totals_by_chance():
    rng = np.random.default_rng(0)
    for shape in [(12, 3), (12, 8), (40, 2), (40, 20)] * 8:
        frame = pd.DataFrame(rng.integers(rng.choice([-3, 0, 1]), 6, shape))
        assert not len(summary_rows(frame.assign(name=frame.index.astype(str)))[0])


@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("keys", [["2020.1", "2020.10"], ["10E1", "1E2"]])
def test_keys_that_are_one_number_stay_apart(tmp_path, keys, quote):
    rows = (f"{i % 7},{i}.5,{quote}{keys[i % 2]}{quote}\n" for i in range(20))
    (path := tmp_path / "t.csv").write_text("y,x,k\n" + "".join(rows))
    assert list(qrscale.rq("y ~ .", path, by="k").keys) == keys
    assert qrscale.rq("y ~ C(k)", path).rank == 2
    assert set(qrscale.rq("y ~ x", path).row_labels("k", "cluster")) == set(keys)
    for formula in "y ~ k", "y ~ .", "y ~ C(k > 1)":
        assert read_table(path, formula).k.nunique() == 1


def test_a_whole_key_is_the_same_with_a_decimal_point(read):
    assert read(b"y,k\n1,2\n2,2.0\n3,2.5\n").k.tolist() == [2, 2, 2.5]


def test_times_of_day_stay_as_they_are_spelled(read):
    assert read(b"y,slot\n1,12:30\n2,13:00\n").slot.tolist() == ["12:30", "13:00"]


def test_a_centre_point_is_no_total(read):
    assert len(read(b"a,b\n" + b"1,1\n1,-1\n-1,1\n-1,-1\n" * 2 + b"0,0\n")) == 9


def test_nameless_row_labels_can_be_asked_for(read):
    assert contents(read(b",y\n7,1\n", formula="y ~ column1")) == {"column1": [7], "y": [1]}


def test_a_stated_layout_is_used(read):
    frame = read("x y\n1 Łódź\n".encode("cp1250"), delimiter=" ", encoding="cp1250")
    assert contents(frame) == {"x": [1], "y": ["Łódź"]}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"", "t.csv", "empty"),
        (b"x,y\n1,2\n3,4\n5,6,7\n", "t.csv", "Expected 2 columns, got 3: 5,6,7"),
        (b"x,y\n1,2\n3\n5,6\n", "t.csv", "Expected 2 columns, got 1"),
        (b"x,y\n" + b"1,a\n" * 100_000 + b"1,\xfc\n", "t.csv", "'y'.*--encoding"),
        (b"x,y\n1,2,5\n1,3,5\n", "t.csv", "Expected 2 columns, got 3"),
        (b"x,y\n" + b"1,2,\n" * 200 + b"1,2,3\n", "t.csv", "invalid value '3'"),
        ("\n".encode("utf-16"), "t.csv", "empty"),
        (b'x,y\n1,a\n2,"b\n3,c\n4,d\n', "t.csv", "quote in row 3 is never closed"),
        (b'x,y\n1,"a\n' + b"2,b\n" * 900_000, "t.csv", "quote is never closed"),
        (bytes(range(256)) * 9, "t.xlsx", "not text"),
        (gzip.compress(PLAIN.encode())[:-20], "t.csv.gz", "cannot read"),
        (PLAIN.encode(), "t.parquet", "cannot read"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_unreadable_files_name_the_cause(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_letter_case_of_names_is_matched_and_that_of_levels_is_reported(tmp_path):
    path = tmp_path / "cased.csv"
    path.write_text("PRICE,Shop\n1,north\n2,North\n4,south\n")
    with pytest.warns(UserWarning, match="'North' and 'north'"):
        fit = qrscale.rq("price ~ shop", path)
    assert fit.response == "price"


def test_codes_keep_their_leading_zeros_unless_used_as_numbers(tmp_path):
    path = tmp_path / "codes.csv"
    path.write_text("y,month,zip,x,x\n1,01,01,1,a\n2,02,01,2,b\n4,03,1,3,c\n3,10,1,4,d\n")
    fits = qrscale.rq("y ~ month", path, by="zip")
    assert (list(fits.keys), fits.names) == (["01", "1"], ("Intercept", "month"))


def test_a_leading_zero_counts_however_late_it_comes(read):
    assert set(read(b"y,zip\n" + b"1,1\n" * 200 + b"2,01\n").zip) == {"1", "01"}


def test_a_quoted_mark_among_text_is_text(read):
    frame = read(b'x,city\n1,"NA"\n2,NA\n3,""\n4,"."\n5,"EU"\n')
    assert contents(frame)["city"] == ["NA", None, None, ".", "EU"]


def test_keys_too_long_for_any_number_stay_text(read):
    assert read(b"x,id\n1," + b"1" * 45).id.tolist() == ["1" * 45]


@pytest.mark.parametrize("first", [2**60, -(2**60), 2**63, 10**20])
def test_long_keys_with_a_gap_stay_exact(read, first):
    keys = [None, first, first + 1]
    frame = pd.DataFrame({"x": [1, 2, 3], "id": pd.Series(keys, dtype=object)})
    assert contents(read(frame.to_csv().encode()))["id"] == keys
    if first < 2**63:
        assert contents(read(frame.to_parquet(), "table.parquet"))["id"] == keys


MOMENTS = pd.Series(pd.to_datetime(["2024-01-31 00:00", None, "1999-05-02 15:04"]))


@pytest.mark.parametrize(
    "spelling",
    [
        *["%Y-%m-%d", " %Y-%m-%d ", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y"],
        *["%d %b %Y", "%d-%b-%y", "%B %d, %Y", "%Y-%m-%dT%H:%M", "%d.%m.%Y %H:%M:%S"],
        "%m/%d/%Y %I:%M %p",
    ],
)
def test_dates_arrive_as_from_parquet(read, spelling):
    moments = MOMENTS if "%M" in spelling else MOMENTS.dt.date
    frame = pd.DataFrame({"x": [1, 2, 3], "day": moments})
    text = frame.assign(day=MOMENTS.dt.strftime(spelling)).to_csv().encode()
    days = read(text, formula="x ~ day").day, read(frame.to_parquet(), "t.parquet").day
    assert [column.dtype.kind for column in days] == ["M", "M"]
    np.testing.assert_array_equal(*days)


def test_ambiguous_dates_need_their_order_unless_they_are_only_labels(read):
    content = b"x,day\n1,01/01/2024\n2,01/02/2024\n"
    for formula in ("x ~ day", "x ~ ."):
        with pytest.raises(ValueError, match=r"'01/02/2024' .*'day', at row 3.*--date-order"):
            read(content, formula=formula)
    assert read(content, date_order="dmy").day[3] == pd.Timestamp("2024-02-01")
    assert read(content, date_order="mdy").day[3] == pd.Timestamp("2024-01-02")
    assert read(content, formula="x ~ C(day)").day[3] == "01/02/2024"


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        ("2/30/24", "not a date"),
        ("soon", "not a date"),
        ("1/31/55", "century"),
        ("1/31/24 25:61", "time"),
    ],
)
def test_a_wrong_date_is_named(read, wrong, cause):
    with pytest.raises(ValueError, match=f"'{wrong}' .* row 4, .*{cause}"):
        read(f"x,day\n1,1/31/24\n2,2/28/24\n3,{wrong}\n".encode(), formula="x ~ day")


def write_parts(folder, names):
    for i, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        pd.DataFrame({"i": [i]}).to_parquet(folder / name / "part.parquet")
    return folder


@pytest.mark.parametrize(
    "keys",
    [
        {"01": "01", "1": "1"},
        {"1.1": "1.1", "1.10": "1.10"},
        {"NA": "NA", "a%2Fb": "a/b"},
        {"-1": -1, str(2**60 + 1): 2**60 + 1, parquet.NO_KEY: None},
        {"0.5": 0.5, "2": 2},
        {"2024-01-31": pd.Timestamp("2024-01-31"), parquet.NO_KEY: None},
    ],
)
def test_hive_keys_keep_their_values(tmp_path, keys):
    frame = read_table(write_parts(tmp_path, [f"k={key}" for key in keys]))
    assert contents(frame.sort_values("i"))["k"] == list(keys.values())


def test_padded_hive_keys_are_numbers_where_the_formula_says_so(tmp_path):
    folder = write_parts(tmp_path, ["month=01", "month=10"])
    assert read_table(folder, "i ~ month").month.tolist() == [1, 10]
    write_parts(folder, ["month=1"])
    assert set(read_table(folder, "i ~ month").month) == {"01", "1", "10"}


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        ("_delta_log/0.json", "Delta"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
@pytest.mark.parametrize("part", ["", "table", "table/k=1"])
def test_a_table_with_a_log_is_refused(tmp_path, log, kind, part):
    table = write_parts(tmp_path / "table", ["k=1", "k=2"])
    (table / log).parent.mkdir()
    (table / log).write_text("{}")
    with pytest.raises(ValueError, match=kind):
        qrscale.rq("i ~ 1", tmp_path / part)


def test_a_file_that_changes_between_passes_is_refused(tmp_path):
    path = tmp_path / "a.parquet"
    pd.DataFrame({"x": [1.0, 2.0]}).to_parquet(path)
    os.utime(path, (0, 0))
    _, (group,) = parquet.row_groups(path)
    this_pass = group.batches(["x"], 1)
    assert next(this_pass).to_pydict() == {"x": [1]}
    pd.DataFrame({"x": [3.0, 4.0]}).to_parquet(path)
    for batches in (this_pass, group.batches(["x"], 1)):
        with pytest.raises(ValueError, match=r"a\.parquet: it has changed"):
            next(batches)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("layout", [{"row_group_size": 7}, {"partition_cols": ["k"]}])
def test_a_category_of_numbers_stays_one_in_parquet(tmp_path, layout, stream):
    frame = pd.DataFrame({"y": np.arange(27.0) ** 2, "k": pd.Categorical(np.repeat([2, 5, 7], 9))})
    frame.to_parquet(tmp_path / "t.parquet", **layout)
    fit = qrscale.rq("y ~ k", tmp_path / "t.parquet", stream=stream)
    assert fit.names == ("Intercept", "k[T.5]", "k[T.7]")
    np.testing.assert_allclose(fit.coef, [16, 169 - 16, 484 - 16])
