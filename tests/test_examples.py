"""The examples give the published answers, and redraw the manual's pictures."""

import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a script: its variables, with `printed` and the names of its `pictures`."""
    plt.switch_backend("agg")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr("sys.argv", ["example", str(tmp_path)])

    def run(name):
        variables = runpy.run_path(str(EXAMPLES / f"{name}.py"))
        pictures = {path.stem for path in tmp_path.glob("*.png")}
        return SimpleNamespace(**variables, printed=capsys.readouterr().out, pictures=pictures)

    return run


def test_netlib(run):
    printed = run("netlib").printed
    assert "least squares: alpha = -1.03561, beta = 1.05152, so T = 0.488 (m + n)^1.052" in printed
    assert "median: alpha = -0.95082, beta = 1.04914, so T = 0.517 (m + n)^1.049" in printed


def test_income(run):
    assert "mean: $35,437\nmedian: $22,407, in 20k-25k" in run("income").printed


def test_ford(run):
    printed = run("ford").printed
    assert "intercept -0.596154, slope 0.126923\nthe line passes through 2 cars" in printed


def test_error_models(run):
    example = run("error_models")
    fanning = example.slopes.max(axis=1) - example.slopes.min(axis=1) > 0.2
    assert fanning.tolist() == [False, False, False, True]
    covering = example.misses < 0.04
    assert covering["quantile regression"].all()
    assert covering["least squares"].tolist() == [True, False, False, False]
    assert covering["location-scale"].tolist() == [True, False, False, True]


def test_properties(run):
    plain, far_y, far_x = run("properties").slopes
    assert far_y == pytest.approx(plain)
    assert far_x < plain / 2


def test_dense_grid(run):
    example = run("dense_grid")
    assert example.cdf_error < 0.02
    assert 0.88 < example.coverage < 0.92


def test_pivots(run):
    assert all(0.4 < ratio < 0.8 for ratio in run("pivots").ratios)


def test_solvers(run):
    assert run("solvers").milliseconds.shape == (3, 3)  # the script checks that the optima agree


def test_speed(run):
    example = run("speed")
    assert (len(example.workloads), example.pictures) == (6, {"speed"})
    assert list(map(example.seconds, ["250 ms", "1.5 s"])) == [0.25, 1.5]


def test_flights(run):
    assert run("flights").pictures == {"readme", "tutorial_coefficients", "tutorial_lines"}


@pytest.mark.exhaustive
def test_jax_precision(run):
    x64 = jax.config.jax_enable_x64
    try:
        rows = run("jax_precision").rows
    finally:
        jax.config.update("jax_enable_x64", x64)
    for (precision, _), row in rows.items():
        assert row["coef, held data"] <= max(np.finfo(precision).eps, 1e-11)


def test_every_picture_has_a_script():
    sources = "".join(path.read_text(encoding="utf-8") for path in EXAMPLES.glob("*.py"))
    drawn = set(re.findall(r'save\(.*, "(\w+)"\)', sources))
    drawn |= set(
        re.findall(r'"(\w+)\.png"', (EXAMPLES.parent / "benchmarks/accuracy.py").read_text())
    )
    assert {path.stem for path in EXAMPLES.parent.glob("docs/images/*.png")} == drawn
