"""Time each call at three sizes, each ten times the last. ✗ marks over eleven times the time."""

import timeit
import warnings
from dataclasses import replace

import numpy as np

from benchmarks import report
from benchmarks.calls import CALLS
from benchmarks.survey import category, counts, levels, with_design, with_response
from benchmarks.workloads import batch, grouped, resampled, simulated

TARGET = 11
REPEATS = 4

# The least size, and the task of a size.
GROWING = {
    "rows, 8 columns": (10**5, lambda n: simulated(n, 8)),
    "rows, 19 τ": (30_000, lambda n: simulated(n, 8, tau=levels(19))),
    "rows, τ = 0.001": (50_000, lambda n: simulated(n, 8, tau=np.array([0.001]))),
    "rows, counts": (50_000, lambda n: with_response(counts, n)),
    "rows, 500 levels": (3_000, lambda n: with_design(category, n)),
    "rows, summary": (50_000, lambda n: replace(simulated(n, 8), call="summary", variant="nid")),
    "rows, 100 draws": (10**4, lambda n: resampled(n, 8, 100)),
    "quantiles, 50,000 rows": (9, lambda k: simulated(50_000, 8, tau=levels(k))),
    "draws, 20,000 rows": (50, lambda draws: resampled(20_000, 8, draws)),
    "problems of 100 rows": (300, lambda count: batch(count, 100, 4)),
    "groups of 10 to 200 rows": (300, lambda g: grouped(np.resize(range(10, 201), g), 4, "by")),
}


def seconds(task) -> float:
    return min(timeit.repeat(CALLS[task.call](task), number=1, repeat=REPEATS))


def main() -> None:
    warnings.filterwarnings("ignore", "dropped as collinear")  # levels that a short table lacks
    print(report.header("growing", "from", "time", "ten times as many", "ten times again"))
    for name, (least, make) in GROWING.items():
        times = np.array([seconds(make(least * 10**power)) for power in range(3)])
        steps = [report.flagged(report.ratio(r), r > TARGET) for r in times[1:] / times[:-1]]
        print(report.row(name, f"{least:,}", report.duration(times[0]), *steps), flush=True)


if __name__ == "__main__":
    main()
