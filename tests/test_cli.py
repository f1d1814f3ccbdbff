import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.csv
import pytest

import qrscale
from qrscale.cli import main
from qrscale.cli.fit import quantiles_in

SAMPLE = Path(__file__).resolve().parents[1] / "examples" / "flights_sample.csv"
FLIGHTS = pd.read_csv(SAMPLE)
FORMULA = "arr_delay ~ dep_delay + distance"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, file=SAMPLE, formula=FORMULA):
        try:
            main(["fit", str(file), formula, *arguments])
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    return run


def read_back(source):
    return pyarrow.csv.read_csv(source).to_pandas()  # which keeps every digit


def test_ranges_hold_both_ends_and_round_numbers():
    assert quantiles_in("0.05:0.95:0.05") == [i / 20 for i in range(1, 20)]
    assert quantiles_in("0.9:0.2:-0.3") == [0.9, 0.6, 0.3]


def test_the_fit_is_printed(run):
    expected = qrscale.rq(FORMULA, FLIGHTS, [0.9, 0.1, 0.2, 0.5])
    assert run("--tau", "0.9,0.1:0.2:0.1", "--tau", "0.5") == (0, f"{expected}\n", "")


@pytest.mark.parametrize("options", [(), ("--se", "iid")])
def test_a_long_result_is_printed_whole(run, options):
    printed = run("--tau", "0.02:0.98:0.02", *options, formula="arr_delay ~ carrier")[1]
    assert (printed.count("tau="), printed.count("carrier[T.UA]") > 1) == (49, True)


def test_layout_options_apply_to_the_text_files_alone(run):
    FLIGHTS.to_parquet("old.parquet")
    FLIGHTS.head(3).to_csv("new.csv", sep="~", index=False)
    status, out, _ = run("--predict=new.csv", "--delimiter=~", file="old.parquet")
    assert status == 0
    expected = qrscale.rq(FORMULA, FLIGHTS).predict(FLIGHTS.head(3))
    np.testing.assert_allclose(pd.read_csv(io.StringIO(out))["q0.5"], expected)
    status, _, error = run("--delimiter=~", file="old.parquet")
    assert status == 2
    assert "--delimiter cannot be used with Parquet" in error


def test_files_hold_every_digit(run):
    expected = qrscale.rq(FORMULA, FLIGHTS, weights="hour", penalty=2, method="ipm").to_frame()
    for name in ("out.csv", "out.json"):
        assert run("--weights=hour", "--penalty=2", "--method=ipm", "-o", name) == (0, "", "")
    assert read_back("out.csv").to_dict("records") == expected.to_dict("records")
    assert json.loads(Path("out.json").read_text()) == expected.to_dict("records")


@pytest.mark.parametrize(
    "options",
    [{"se": "ker", "level": 0.8}, {"cluster": "dest"}, {"se": "boot", "draws": 20, "seed": 1}],
)
def test_inference_options_reach_the_summary(run, options):
    arguments = [f"--{name}={value}" for name, value in options.items()]
    assert run(*arguments, "--weights=hour", "--weight-type=frequency", "-o", "out.csv")[0] == 0
    fit = qrscale.rq(FORMULA, FLIGHTS, [0.5], "hour", weight_type="frequency")
    expected = fit.summary(**options).to_frame()
    pd.testing.assert_frame_equal(read_back("out.csv"), expected, check_dtype=False)


FEW = FLIGHTS[:300].assign(cap=60.0)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (
            "--constraints=dep_delay<=0.9 --constraints=distance>=0",
            {"constraints": "dep_delay <= 0.9, distance >= 0"},
        ),
        ("--joint=composite", {"joint": "composite"}),
        ("--censored-below=-20 --censored-above=cap", {"censored": (-20, "cap")}),
        ("--penalty=auto --penalty-type=scad", {"penalty": "auto", "penalty_type": "scad"}),
        ("--penalty=cv --folds=origin", {"penalty": "cv", "folds": "origin"}),
    ],
)
@pytest.mark.filterwarnings("ignore:cut off")
def test_the_kinds_of_fit_are_reached(run, arguments, options):
    FEW.rename(columns=str.upper).to_csv("few.csv")
    _, out, _ = run("--tau=0.4,0.6", *arguments.split(), file="few.csv")
    assert out == f"{qrscale.rq(FORMULA, FEW, [0.4, 0.6], **options)}\n"


def test_errors_under_constraints_come_from_the_bootstrap(run):
    FEW.to_csv("few.csv")
    assert run("--constraints=dep_delay>=0", "--se=auto", "--save=m.json", file="few.csv")[0] == 0
    assert "boot" in qrscale.load("m.json").summary().method


def test_a_bracket_brings_instruments(run):
    z, u, e = np.random.default_rng(0).normal(size=(3, 300))
    frame = pd.DataFrame({"z": z, "d": 2 * z + u, "y": 2 * z + 2 * u + e})
    frame.to_csv("in.csv")
    given = {"file": "in.csv", "formula": "y ~ [d ~ z]"}
    expected = qrscale.iv(given["formula"], frame, [0.5]).summary()
    assert run("--se=auto", "--no-stream", **given) == (0, f"{expected}\n", "")
    assert "--penalty cannot be used with instruments" in run("--penalty=1", **given)[2]


def test_a_seed_implies_the_bootstrap(run):
    expected = qrscale.rq(FORMULA, FLIGHTS, [0.5]).summary("boot", draws=20, seed=1)
    assert run("--draws=20", "--seed=1")[:2] == (0, f"{expected}\n")


def test_groups_and_predictions(run):
    fits = qrscale.rq(FORMULA, FLIGHTS, [0.1, 0.9], by="origin")
    _, out, _ = run("--by=origin", "--tau=0.1,0.9")
    assert read_back(io.BytesIO(out.encode())).to_dict("list") == fits.to_frame().to_dict("list")
    FLIGHTS[:5].drop(columns="arr_delay").to_csv("new.csv", index=False, sep=";")
    _, out, _ = run("--by=origin", "--tau=0.1,0.9", "--predict=new.csv", "--rearrange")
    predicted = read_back(io.BytesIO(out.encode()))
    assert list(predicted) == ["row", "q0.1", "q0.9"]
    np.testing.assert_allclose(predicted.iloc[:, 1:], fits.predict(FLIGHTS[:5], rearrange=True))


def test_unseen_groups_are_left_empty_on_request(run):
    new = FLIGHTS[:2].assign(origin=["JFK", "SFO"])
    new.to_csv("new.csv", index=False)
    assert run("--by=origin", "--predict=new.csv")[0] == 1
    _, out, _ = run("--by=origin", "--predict=new.csv", "--unseen=nan")
    expected = qrscale.rq(FORMULA, FLIGHTS, by="origin").predict(new[:1])
    np.testing.assert_allclose(read_back(io.BytesIO(out.encode()))["q0.5"], [*expected, np.nan])


def test_the_plot_is_written(run):
    assert run("--tau=0.25,0.5,0.75", "--se=ker", "--plot=out.png")[0] == 0
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_text_stays_text_and_warnings_go_to_standard_error(run):
    Path("in.csv").write_text("y,x,g\n1,1,=1+1\n2,1,=1+1\n-5,1,=1+1\n4,NA,=1+1\n")
    status, out, err = run("--by=g", file="in.csv", formula="y ~ x")
    assert (status, out.splitlines()[1]) == (0, "'=1+1,Intercept,0.5,1.0")
    assert err.splitlines()[0] == "qrscale: warning: dropped 1 row with missing values in 'x' (1)"
    run("--by=g", "-o", "out.json", file="in.csv", formula="y ~ x")
    slope = json.loads(Path("out.json").read_text())[1]
    assert slope == {"g": "=1+1", "term": "x", "tau": 0.5, "estimate": None}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--tau=50", "between 0 and 1"),
        ("--tau=0.1:0.9", "start:stop:step"),
        ("--tau=0.1:0.9:0", "start:stop:step"),
        ("--tau=0.9:0.1:0.1", "between 1 and"),
        ("--weights=carrier", "'carrier', at row 2,"),
        ("--weight-type=sampling", "needs --weights"),
        ("--by=orign", "did you mean 'origin'"),
        ("--cluster=state", "no column 'state'"),
        ("--method=br", "--method"),
        ("--se=nid --penalty=1", "--penalty"),
        ("--by=origin --plot=p.png", "--by"),
        ("--rearrange", "needs --predict"),
        ("--unseen=nan", "needs --predict"),
        ("--predict=absent.csv", "does not exist"),
        ("--predict=out.csv", "would overwrite"),
        ("--plot=absent/p.png", "no folder"),
        ("--output=out.xlsx", ".csv or .json"),
        ("--encoding=klingon", "klingon"),
        ("--keep=origin", "needs --predict"),
        ("--save=model.pickle", "must end in .json"),
        ("--save=a.json --output=a.json", "would overwrite the file of --output"),
        ("--penalty=best", "not a number, auto, cv, bic"),
        ("--penalty-type=scad", "needs --penalty"),
        ("--penalty=bic --folds=3", "needs --penalty cv"),
        ("--constraints=dep_dely>=0", "dep_dely"),
        ("--censored-above=ceiling", "no column 'ceiling'"),
        ("--censored-below=0 --by=origin", "by cannot be used with censored"),
    ],
)
def test_a_failure_is_one_line_and_leaves_files_alone(run, arguments, cause):
    Path("out.csv").write_text("earlier")
    status, out, err = run("--output=out.csv", *arguments.split())
    assert status > 0
    assert (out, err.count("\n")) == ("", 1)
    assert cause in err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("out.csv", "earlier")]


def test_an_interrupted_write_leaves_nothing(run, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGTERM))
    assert run("--output=out.csv")[0] == 130
    assert not list(Path().iterdir())


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_output_keeps_the_mode_and_the_links_of_a_file(run, link):
    private = Path("private.csv")
    private.write_text("earlier")
    private.chmod(0o600)
    link(Path("link.csv"), private)
    assert run("--output=link.csv")[0] == 0
    assert private.read_text().startswith("term,tau,estimate\n")
    assert private.samefile("link.csv")
    assert private.stat().st_mode & 0o777 == 0o600
    assert len(list(Path().iterdir())) == 2


def predict_in_a_shell(script, folder):
    command = [sys.executable, "-B", "-m", "qrscale", "fit", SAMPLE, FORMULA, "--predict", SAMPLE]
    arguments = ["bash", "-c", script, "bash", *command, "--tau=0.1:0.9:0.1"]
    return subprocess.run(arguments, cwd=folder, capture_output=True, text=True)


def test_a_closed_pipe_is_quiet(tmp_path):
    done = predict_in_a_shell('set -o pipefail; "$@" | head -c 3', tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (1, "row", "")


@pytest.mark.parametrize(
    "script",
    [
        'ulimit -f 1; PYTHONUNBUFFERED=1 "$@" > printed.csv',
        'ulimit -f 1; "$@" --output=out.csv',
        '"$@" >&-',
    ],
    ids=["no room to print", "no room for the file", "closed output"],
)
def test_truncated_output_is_a_failure(tmp_path, script):
    (tmp_path / "out.csv").write_text("earlier")
    done = predict_in_a_shell(script, tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "cannot write to" in done.stderr
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_options_name_columns_in_any_letter_case(run):
    FLIGHTS.rename(columns=str.upper).to_csv("upper.csv")
    options = "--by=origin", "--weights=hour"
    assert run(*options, file="upper.csv") == run(*options)


def test_the_date_order_reaches_the_reader(run):
    Path("in.csv").write_text("y,day\n1,01/02/2024\n")
    _, out, _ = run("--by=day", "--date-order=dmy", file="in.csv", formula="y ~ 1")
    assert out.splitlines()[1] == "2024-02-01,Intercept,0.5,1.0"


def test_help_has_examples_and_imports_no_numpy():
    command = [sys.executable, "-X", "importtime", "-m", "qrscale", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Examples:" in done.stdout
    assert "numpy" not in done.stderr


def test_devices_are_listed(capsys):
    import jax

    main(["devices"])
    assert jax.default_backend() in capsys.readouterr().out.lower()
