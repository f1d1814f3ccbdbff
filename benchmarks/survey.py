"""Time inputs that nothing was tuned on beside the fastest peer, and list the worst ratios first.

✗ marks a call that takes a peer over 20 ms and is not twice as fast here.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.report import duration, flagged
from benchmarks.task import Task
from benchmarks.timing import EXACT, PYTHON, Peers, Worker, contest_on
from benchmarks.workloads import VIGINTILES, batch, grouped, resampled, simulated

PEER_LIMIT = 6.0  # seconds for one call
OWN_LIMIT = 30.0
NOTICEABLE = 0.02
TARGET = 2
DECILES = np.arange(1, 10) / 10
QUARTILES = np.array([0.25, 0.5, 0.75])


def with_response(respond: Callable, n: int = 60_000, p: int = 8, **fields) -> Task:
    """`respond(rng, signal)` draws y from a standardised linear signal."""
    task = simulated(n, p, **fields)
    signal = task.X[:, 1:].sum(1)
    y = respond(np.random.default_rng(1), (signal - signal.mean()) / signal.std())
    return replace(task, y=y.astype(float))


def with_design(columns: Callable, n: int = 60_000, **fields) -> Task:
    """`columns(rng, n)` draws the columns beside the intercept."""
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(n), columns(rng, n)])
    return Task(X, X @ rng.standard_normal(X.shape[1]) + rng.standard_t(3, n), **fields)


def counts(rng, signal):
    return rng.poisson(np.exp(1 + signal / 2))


def binary(rng, signal):
    return signal > rng.logistic(size=len(signal))


def zero_inflated(rng, signal):
    return (signal > rng.logistic(0.5, size=len(signal))) * rng.lognormal(signal / 2)


def rounded(rng, signal):
    return 5 * np.round(rng.normal(signal, 1) + 4)


def dummies(rng, n, levels=(2, 3, 5, 12)):
    codes = [rng.choice(k, n, p=rng.dirichlet(np.full(k, 3))) for k in levels]
    return np.column_stack(
        [c[:, None] == np.arange(1, k) for c, k in zip(codes, levels, strict=True)]
    )


def category(rng, n):
    return np.column_stack([rng.standard_normal((n, 3)), dummies(rng, n, levels=[500])])


def two_categories(rng, n):
    return np.column_stack([dummies(rng, n, levels=[150, 8]), rng.standard_normal((n, 2))])


def splines(rng, n):
    from scipy.interpolate import BSpline

    knots = np.r_[0, 0, 0, np.linspace(0, 1, 18), 1, 1, 1]
    return BSpline.design_matrix(rng.beta(2, 4, n), knots, 3).toarray()[:, 1:]


def heavy_tails(rng, n):
    return np.column_stack([rng.standard_cauchy((n, 4)), rng.lognormal(0, 3, (n, 3))])


def sorted_rows() -> Task:
    task = simulated(150_000, 7)
    order = np.argsort(task.y)
    return Task(task.X[order], task.y[order])


def skewed_weights() -> Task:
    return simulated(80_000, 12, weights=np.random.default_rng(3).lognormal(0, 2.5, 80_000))


def clustered() -> Task:
    return resampled(30_000, 6, 200, clusters=np.random.default_rng(4).integers(80, size=30_000))


def levels(count: int) -> np.ndarray:
    return np.arange(1, count + 1) / (count + 1)


SHAPES = [(50, 3), (400, 40), (3_000, 2), (4_000, 300), (4_000, 1_000), (25_000, 50)]
SHAPES += [(300_000, 1), (3_000_000, 6), (10_000_000, 3)]

INPUTS: dict[str, Callable[[], Task]] = {
    **{f"shape {n:,} × {p:,}": partial(simulated, n, p) for n, p in SHAPES},
    **{
        f"tau {tau}": partial(simulated, 200_000, 8, tau=np.array([tau]))
        for tau in (0.001, 0.05, 0.999)
    },
    **{
        f"grid of {k}, {n:,} × {p}": partial(simulated, n, p, tau=levels(k))
        for k, n, p in [(2, 150_000, 12), (9, 3_000, 30), (999, 300, 3), (999, 8_000, 4)]
    },
    **{
        f"response {respond.__name__}": partial(with_response, respond, tau=QUARTILES)
        for respond in (counts, binary, zero_inflated, rounded)
    },
    "design of dummies": partial(with_design, dummies),
    "design with 500 levels": partial(with_design, category, 30_000),
    "design with 150 and 8 levels": partial(with_design, two_categories, 90_000),
    "design of splines": partial(with_design, splines),
    "design with heavy tails": partial(with_design, heavy_tails),
    "rows sorted by y": sorted_rows,
    "weights skewed": skewed_weights,
    "rq 120,000 × 12": partial(simulated, 120_000, 12, call="rq"),
    "fit_batch 4,000 of 30 × 2": partial(batch, 4_000, 30, 2),
    "fit_batch 40 of 3,000 × 12, 3 τ": partial(batch, 40, 3_000, 12, tau=QUARTILES),
    "by 600 groups of 10 to 600 × 3": partial(grouped, np.arange(10, 610), 3, "by"),
    "process 5,000 × 5": partial(simulated, 5_000, 5, call="process"),
    "lasso 10,000 × 60": partial(simulated, 10_000, 60, penalty=300.0),
    "lasso 150 × 400": partial(simulated, 150, 400, penalty=8.0),
    "lasso 300 × 1,500": partial(simulated, 300, 1_500, penalty=16.0),
    **{
        f"summary {se}, {n:,} × 6": partial(simulated, n, 6, call="summary", variant=se)
        for se, n in {
            "iid": 40_000,
            "nid": 40_000,
            "ker": 40_000,
            "rank": 900,
            "boot": 2_000,
        }.items()
    },
    **{
        f"bootstrap {scheme}, {n:,} × 6": partial(resampled, n, 6, 200, scheme)
        for scheme, n in [("weighted", 20_000), ("xy", 20_000), ("onestep", 20_000)]
        + [(scheme, 2_500) for scheme in ("pwy", "mcmb", "wild")]
    },
    "bootstrap of 80 clusters, 30,000 × 6": clustered,
    "equal_slopes 20,000 × 6": partial(simulated, 20_000, 6, call="equal_slopes", tau=QUARTILES),
    "predict 300,000 × 8, 9 τ": partial(simulated, 300_000, 8, call="predict", tau=DECILES),
    "distribution 4,000 × 4": partial(simulated, 4_000, 4, call="distribution", tau=VIGINTILES),
    "estimator 10,000 × 10": partial(simulated, 10_000, 10, call="estimator"),
    "command 60,000 × 6": partial(simulated, 60_000, 6, call="command"),
}


def survey(name: str, peers: Peers, options: dict) -> tuple[float, str]:
    """The ratio, 0 if qrscale failed, and the row of the table."""
    with contest_on(INPUTS[name]()) as contest, closing(Worker(PYTHON)) as worker:
        peers.race(contest, PEER_LIMIT, quick=True)
        takes_options = contest.task.call not in ("process", "estimator", "command")
        ours = contest.time_qrscale(worker, name, OWN_LIMIT, **(options if takes_options else {}))
    peer = contest.fastest_peer()
    timed_out = not peer and any(timing.timed_out for timing in contest.peers)
    peer_seconds = peer.seconds if peer else PEER_LIMIT if timed_out else np.nan
    speedup, error = peer_seconds / ours.seconds, contest.error(ours)
    missed = peer_seconds > NOTICEABLE and speedup < TARGET
    return 0 if ours.failure else np.nan_to_num(speedup, nan=np.inf), report.row(
        name,
        f"over {duration(PEER_LIMIT)}" if timed_out else report.peer_cell(peer),
        duration(ours.first),
        ours.failure or duration(ours.seconds) + ("" if ours.proven else " unproven"),
        flagged("over " * timed_out + report.ratio(speedup), missed),
        flagged(report.error(error), error > EXACT),
        # The command runs in a child of the process whose memory is read.
        report.gigabytes(np.nan if contest.task.call == "command" else ours.peak_bytes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help="the first words of the inputs to run, such as shape or bootstrap")
    add("--backend", default="auto", choices=["auto", "numpy", "jax"])
    add("--method", default="auto", help="for the calls that take one")
    add("--no-peers", action="store_true", help="time qrscale alone")
    add("--output", type=Path, help="also write the table to this file")
    arguments = parser.parse_args()
    for pattern in arguments.names:
        if not any(fnmatch(name, pattern + "*") for name in INPUTS):
            parser.error(f"no input starts with {pattern!r}; there are: {'; '.join(INPUTS)}")
    options = {"backend": arguments.backend, "method": arguments.method}

    rows = []
    with Peers(not arguments.no_peers) as peers:
        for name in INPUTS:
            if any(fnmatch(name, pattern + "*") for pattern in arguments.names or [""]):
                rows.append(survey(name, peers, options))
                print(rows[-1][1], file=sys.stderr, flush=True)
    titles = ("input", "fastest exact peer", "first call", "repeated", "ratio", "error", "memory")
    lines = [report.machine(), "", report.header(*titles), *(row for _, row in sorted(rows))]
    print("\n".join(lines))
    if arguments.output:
        arguments.output.write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
