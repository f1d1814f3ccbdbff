"""Effects, decompositions, censoring, instruments and series: their coverage, and their times."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.signal import lfilter
from scipy.special import ndtr, ndtri

import qrscale
from benchmarks import report
from benchmarks.models import quantreg
from benchmarks.report import duration, flagged, ratio

TAU = np.array([0.25, 0.5, 0.75])
Z = ndtri(TAU)
ROWS = 1000
GRID = np.arange(1, 20) / 20
DRAWS = 60
PEER_DRAWS = 2  # that quantreg is timed on; each takes it as long
PEER_VALUES = 30  # of a coefficient, for quantreg's search: Stata's ivqregress tries so many


def clustered(rng, count):
    """Normals (count, ROWS) that are correlated within 50 clusters, and the cluster of each row."""
    cluster = np.arange(ROWS) % 50
    shared = rng.normal(size=(count, 50))[:, cluster]
    return 0.3**0.5 * shared + 0.7**0.5 * rng.normal(size=(count, ROWS)), cluster


def normals(rng, count, cluster):
    return clustered(rng, count) if cluster else (rng.normal(size=(count, ROWS)), None)


def slope_of(summary, name):
    """The estimate, the interval and the band of one term."""
    parts = summary.coef, summary.lower, summary.upper, *summary.band()
    return np.array(parts)[..., summary.names.index(name)]


def effects(rng):
    x, g, e = rng.lognormal(0, 0.5, ROWS), rng.integers(2, size=ROWS), rng.normal(size=ROWS)
    y = np.log(x) + x * g - x**2 / 10 + (1 + x / 2) * e
    fit = qrscale.rq("y ~ log(x) + x * g + x**2", {"y": y, "x": x, "g": g}, TAU)
    return slope_of(fit.marginal_effects("x"), "x"), np.mean(1 / x + g - x / 5) + Z / 2


def censored(rng, cluster=False, **options):
    (a, b, e), groups = normals(rng, 3, cluster)
    x = 2 * ndtr(a)
    data = {"y": np.minimum(x + b + (1 + x / 2) * e, 2.3), "x": x, "b": b}  # a quarter is cut off
    fit = qrscale.rq("y ~ x + b", data, TAU, censored=(None, 2.3))
    return slope_of(fit.summary(cluster=groups, **options), "x"), 1 + Z / 2


def instrumented(rng, strength, cluster=False):
    (x, z, v, e), groups = normals(rng, 4, cluster)
    d, rank = 2 * ndtr(strength * z + v + x / 3), 0.7 * v + 0.51**0.5 * e
    data = {"y": x + d + (1 + d / 2) * rank, "x": x, "d": d, "z": z}
    return qrscale.iv("y ~ x + [d ~ z]", data, TAU), groups


def sandwich(rng, cluster=False):
    fit, groups = instrumented(rng, 1, cluster)
    return slope_of(fit.summary(cluster=groups), "d"), 1 + Z / 2


def robust(rng, strength, cluster=False):
    fit, groups = instrumented(rng, strength, cluster)
    kept = fit.test_endogenous(1 + Z[:, None] / 2, cluster=groups).pvalue > 0.05
    ends = np.outer([np.nan, -1, 1, np.nan, np.nan], np.where(kept, np.inf, -np.inf))
    return ends, 1 + Z / 2


def series(rng, **options):
    x, e = lfilter([0.75**0.5], [1, -0.5], rng.normal(size=(2, ROWS + 50)))[:, 50:]
    fit = qrscale.rq("y ~ x", {"y": x + e, "x": x}, TAU)
    return slope_of(fit.summary(**options), "x"), 1 + 0 * Z


def wages(a, e, rows, pay):
    x = 2 * ndtr(a + rows / 2)
    return x, (1 + pay / 2) * x + (0.5 + x / 4) * e


@cache
def true_quantiles(rows, pay):
    a, e = np.random.default_rng(0).normal(size=(2, 10**7))
    return np.quantile(wages(a, e, rows, pay)[1], TAU)


def decomposed(rng, term, cluster=False):
    (a, e), groups = normals(rng, 2, cluster)
    x, y = wages(a, e, g := rng.integers(2, size=ROWS), g)
    options = {"grid": GRID, "draws": DRAWS, "cluster": groups, "seed": int(rng.integers(2**31))}
    found = qrscale.decompose("y ~ x", {"y": y, "x": x, "g": g}, "g", TAU, **options)
    ends = {"composition": [(1, 0), (0, 0)], "structure": [(1, 1), (1, 0)]}[term]
    return slope_of(found, term), true_quantiles(*ends[0]) - true_quantiles(*ends[1])


def unconditional(rng):
    x, y = wages(*rng.normal(size=(2, ROWS)), 0, 0)
    found = qrscale.rq("y ~ x", {"y": y, "x": x}, GRID).counterfactual(tau=TAU, draws=DRAWS)
    return slope_of(found, "y"), true_quantiles(0, 0)


# From a generator to an estimate with its limits (5, k), and the truth (k,).
STUDIES: dict[str, Callable] = {
    "marginal effect": effects,
    "counterfactual": unconditional,
    "composition": partial(decomposed, term="composition"),
    "structure, clusters": partial(decomposed, term="structure", cluster=True),
    "censored": censored,
    "censored, clusters": partial(censored, cluster=True),
    "censored, bootstrap": partial(censored, se="boot", draws=DRAWS),
    "instrument": sandwich,
    "instrument, clusters": partial(sandwich, cluster=True),
    "robust test, weak instrument": partial(robust, strength=0.05),
    "robust test, weak instrument, clusters": partial(robust, strength=0.05, cluster=True),
    "series, 10 lags": partial(series, lags=10),
    "series, blocks of 20": partial(series, se="boot", block=20, draws=DRAWS),
}


def coverage(arguments) -> Iterator[str]:
    yield report.header("estimate", "bias over its spread", "intervals", "band")
    for title, study in STUDIES.items():
        if arguments.only and not title.startswith(tuple(arguments.only)):
            continue
        runs = (study(np.random.default_rng(seed)) for seed in range(arguments.repeats))
        error, *ends = np.array([found - truth for found, truth in runs]).swapaxes(0, 1)
        inside, banded = (
            np.array([low <= 0, high >= 0]).all(0) for low, high in (ends[:2], ends[2:])
        )
        bias = np.median(error, axis=0) / error.std(axis=0)
        shares = [*inside.mean(axis=0), banded.all(axis=1).mean()]
        *each, band = (flagged(f"{100 * own:.1f}", not 0.92 <= own <= 0.98) for own in shares)
        biases = ", ".join(f"{own:.2f}" for own in bias)
        if np.isnan(error).all():
            biases = band = report.BLANK
        yield report.row(title, biases, ", ".join(each), band)


def timed(call: Callable):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def speed(arguments) -> Iterator[str]:
    def row(title: str, own: float, peer: float, remark: str = "") -> str:
        return report.row(title, duration(own), duration(peer), ratio(peer / own), remark)

    yield report.header("job", "time", "quantreg", "ratio", "")
    (x, z, v, e), deciles = (
        np.random.default_rng(0).normal(size=(4, 250_000)),
        np.arange(1, 10) / 10,
    )
    data = {"y": x + (d := z + v + x / 3) + v + e, "x": x, "d": d, "z": z}
    own = timed(lambda: qrscale.iv("y ~ x + [d ~ z]", data, deciles))[1]
    X, values = np.column_stack([x**0, x, z, d]), np.linspace(0.98, 1.02, PEER_VALUES)
    peer = quantreg("inverse", X=X, y=data["y"], tau=deciles, values=values)[0]
    yield row("instrumented, 250,000 rows, 9 τ", own, peer)
    X, top, tau = np.column_stack([x**0, x, z, v])[:5000], 2.0, [0.25, 0.5, 0.75]
    y = np.minimum(X.sum(1) + e[:5000], top)
    fit, own = timed(lambda: qrscale.fit(X, y, tau, censored=(None, top)))
    peer, theirs = quantreg("crq", X=np.column_stack([X, fit.limits[1]]), y=y, tau=tau)
    excess = ", ".join(f"{own:.0e}" for own in theirs / fit.objective - 1)
    yield row("censored, 5,000 × 4, 3 τ", own, peer, f"crq's excess loss: {excess}")
    if not arguments.data:
        return
    data, model = (
        pd.read_csv(arguments.data / "cps_wages.csv.gz"),
        "log(wage) ~ education + race + month",
    )
    grid = np.arange(1, 100) / 100
    own = timed(lambda: qrscale.decompose(model, data, "sex", grid, "weight", cluster="state"))[1]
    peer, states = 0.0, pd.factorize(data.state)[0]
    for weights in np.random.default_rng(0).exponential(size=(PEER_DRAWS, states.max() + 1)):
        for fit in qrscale.rq(model, data, weights=data.weight * weights[states], by="sex"):
            w = fit.sample.weights / fit.sample.weights.mean()
            peer += quantreg("grid", X=fit.sample.X * w[:, None], y=fit.sample.y * w, tau=grid)[0]
    yield row("the gap in cps_wages, 99 τ, 200 draws of states", own, peer * 201 / PEER_DRAWS)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.studies", description=__doc__)
    parser.add_argument("table", choices=["coverage", "speed"])
    parser.add_argument("--only", nargs="+", help="how the titles of the coverage rows begin")
    parser.add_argument("--repeats", type=int, default=300)
    parser.add_argument("--data", type=Path, help="a folder with cps1988 and cps_wages.csv.gz")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for line in {"coverage": coverage, "speed": speed}[arguments.table](arguments):
        print(line, flush=True)


if __name__ == "__main__":
    main()
