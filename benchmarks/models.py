"""Constraints, joint fits and chosen penalties: their times, and their errors on simulated data."""

import argparse
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory

import numpy as np
from scipy import stats
from scipy.optimize import Bounds, LinearConstraint

import qrscale
from benchmarks import report
from benchmarks.report import duration, flagged, ratio
from benchmarks.workloads import VIGINTILES, simulated

REPEATS = 3
SAMPLES = 20
CURVES = {
    "sine": lambda x: np.sin(2 * np.pi * x),
    "bump": lambda x: 2 * np.exp(-(((x - 0.4) / 0.08) ** 2)),
    "growth": lambda x: 3 * np.log1p(20 * x) / np.log(21),
    "kink": lambda x: 4 * abs(x - 0.6),
}
FIXED = np.geomspace(1e-4, 1, 13)


def seconds(call: Callable) -> float:
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        assert np.all(call().exact)
        times.append(time.perf_counter() - start)
    return min(times)


def quantreg(job: str, **arrays) -> tuple[float, np.ndarray]:
    """Its seconds and what it found; NaN without R."""
    if not which("Rscript"):
        return np.nan, np.array(np.nan)
    with TemporaryDirectory() as folder:
        for name, array in arrays.items():
            np.asarray(array, float).tofile(Path(folder, name))
        printed = subprocess.check_output(
            ["Rscript", Path(__file__).with_suffix(".R"), folder, job]
        )
        return float(printed), np.fromfile(Path(folder, "found"))


def forecasts(n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    """Of unlike skill and with a common error, so that the worst get negative weights."""
    rng = np.random.default_rng([n, p])
    truth, errors = 3 * rng.normal(size=n), rng.normal(size=(n, p)) + rng.normal(size=(n, 1))
    return truth[:, None] + errors * np.linspace(0.5, 3, p), truth + rng.standard_t(4, n)


def constrained() -> Iterator[str]:
    yield report.header("weights on a simplex", "time", "over the free fit", "fnc", "ratio")
    jobs = [(f"{n:,} × 10", n, 10, 0.3, {}) for n in (10**4, 10**5, 10**6)]
    jobs.append(("300 windows of 364 × 6, 19 τ", 663, 6, VIGINTILES, {"window": 364}))
    for title, n, p, tau, options in jobs:
        (X, y), function = forecasts(n, p), qrscale.rolling if options else qrscale.fit
        call, limits = (
            partial(function, X, y, tau, backend="numpy", **options),
            [Bounds(0), LinearConstraint(np.ones(p), 1, 1)],
        )
        own, free = seconds(partial(call, constraints=limits)), seconds(call)
        peer, theirs = quantreg(function.__name__, X=X, y=y, tau=tau, **options)
        assert not (abs(call(constraints=limits).coef[..., :-1].ravel() - theirs) > 1e-2).any()
        cells = (
            flagged(ratio(own / free), own > 2 * free),
            duration(peer),
            flagged(ratio(peer / own), peer < 5 * own),
        )
        yield report.row(title, duration(own), *cells)


def joint() -> Iterator[str]:
    yield report.header("100,000 × 10, 19 τ", "apart", "noncrossing", "ratio", "composite")
    task = simulated(100_000, 10)
    X, noise = task.X, task.y - task.X.sum(1)
    for title, spread in ("the usual data", 1), ("all neighbours cross", np.exp(0.6 * X[:, 2])):
        call = partial(qrscale.fit, X, X.sum(1) + spread * noise, VIGINTILES, backend="numpy")
        apart, ordered, shared = (
            seconds(partial(call, joint=kind)) for kind in (None, "noncrossing", "composite")
        )
        cell = flagged(ratio(ordered / apart), ordered > 10 * apart)
        yield report.row(title, duration(apart), duration(ordered), cell, duration(shared))


def sparse_truth(n: int, p: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Five of the correlated columns matter."""
    rng = np.random.default_rng([n, p, seed])
    X = rng.normal(size=(n, p)) + 0.5 * rng.normal(size=(n, 1))
    X[:, 0], truth = 1, np.pad([1, 2, -1.5, 1, -1, 0.7], (0, p - 6))
    return X, X @ truth + rng.standard_t(3, n), truth


def folds() -> Iterator[str]:
    yield report.header("cross-validated lasso", "time", "the loop in quantreg", "ratio")
    for n, p in (300, 400), (2_000, 50), (10_000, 30):
        X, y, _ = sparse_truth(n, p, 0)
        own = seconds(partial(qrscale.fit, X, y, penalty="cv", backend="numpy"))
        penalties = qrscale.lasso_path(X, y, backend="numpy").penalty
        peer = quantreg("folds", X=X, y=y, tau=0.5, penalties=penalties)[0]
        cell = flagged(ratio(peer / own), peer < 10 * own)
        yield report.row(f"{n:,} × {p}", duration(own), duration(peer), cell)


def selection() -> Iterator[str]:
    yield report.header("400 × 100", "true columns of 5", "false ones", "error of the slopes")
    for rule, kind in product(("auto", "bic", "cv"), ("lasso", "scad")):
        found = []
        for X, y, truth in map(partial(sparse_truth, 400, 100), range(SAMPLES)):
            coef = qrscale.fit(X, y, penalty=rule, penalty_type=kind, backend="numpy").coef
            found.append(
                [*map(np.count_nonzero, (coef[1:6], coef[6:])), np.linalg.norm((coef - truth)[1:])]
            )
        yield report.row(f"{rule}, {kind}", *(f"{mean:.2f}" for mean in np.mean(found, axis=0)))


def curves() -> Iterator[str]:
    yield report.header("curve", "rows", "τ", "error", "over the best fixed", "over rqss's")
    for (title, curve), (n, tau) in product(CURVES.items(), [(300, 0.5), (2_000, 0.9)]):
        rng = np.random.default_rng(n)
        x, noise = rng.random((SAMPLES, n)), stats.t(5, scale=0.4)
        y, truth = curve(x) + noise.rvs(x.shape, rng), curve(x) + noise.ppf(tau)
        fitted = [
            [
                qrscale.rq(
                    f"y ~ s(x, penalty={penalty})", {"x": a, "y": b}, tau, backend="numpy"
                ).fitted
                for a, b in zip(x, y, strict=True)
            ]
            for penalty in (None, *FIXED)
        ]
        own, *fixed = np.sqrt(((np.array(fitted) - truth) ** 2).mean((1, 2)))
        theirs = quantreg("rqss", X=x.T, y=y[0], responses=y.T, tau=tau)[1]
        peer = np.sqrt(((theirs - truth.ravel()) ** 2).mean())
        cells = (
            flagged(f"{own / other:.2f}", own > most * other)
            for other, most in ((min(fixed), 1.25), (peer, 1))
        )
        yield report.row(title, f"{n:,}", str(tau), f"{own:.3f}", *cells)


def main() -> None:
    tables = {table.__name__: table for table in (constrained, joint, folds, selection, curves)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("tables", nargs="*", choices=tables)
    warnings.simplefilter("ignore")
    for name in parser.parse_args().tables or tables:
        for line in tables[name]():
            print(line, flush=True)
        print()


if __name__ == "__main__":
    main()
