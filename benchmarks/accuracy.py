"""Draw time against objective error for each method and peer, and a map of the fastest method."""

import argparse
from contextlib import closing
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks import report
from benchmarks.timing import PYTHON, Contest, Peers, Timing, Worker, best_of_each, contest_on
from benchmarks.workloads import simulated

COLOURS = {"ipm": "#0072b2", "smoothing": "#e69f00", "simplex": "#009e73", "irls": "#cc79a7"}
TOLERANCES = (1e-2, 1e-4, 1e-6, None)
PANELS = {"long": (200_000, 10), "wide": (10_000, 100)}
MAP_ROWS = (100, 1_000, 10_000, 100_000, 1_000_000)
MAP_COLUMNS = (2, 10, 50, 200)
MAP_CELLS = 1e7  # the largest n·p
LIMIT = 10.0  # seconds for one call
ROUNDING = 1e-16  # where an error of 0 is drawn
PEER_MARKERS = "s^vDP*Xph<>"


def trade_off(shape, worker: Worker, peers: Peers, backend: str) -> Contest:
    with contest_on(simulated(*shape)) as contest:
        peers.race(contest, LIMIT, patience=np.inf)
        for method in COLOURS:
            options = {"method": method, "backend": backend}
            for tol in TOLERANCES:
                contest.time_qrscale(worker, f"{method} tol={tol}", LIMIT, tol=tol, **options)
            contest.time_qrscale(worker, f"{method} all rows", LIMIT, preprocess=False, **options)
    return contest


def draw_trade_offs(contests: dict[str, Contest]) -> Figure:
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    markers: dict[str, str] = {}
    panels = figure.subplots(1, len(contests), sharey=True)
    for axes, (title, contest) in zip(panels, contests.items(), strict=True):

        def points(timings, contest=contest):
            errors = [np.maximum(contest.error(timing), ROUNDING) for timing in timings]
            return [timing.seconds for timing in timings], errors

        for method, colour in COLOURS.items():
            *screened, whole = (t for t in contest.ours if t.name.split()[0] == method)
            axes.plot(*points(screened), "o-", color=colour, label=method)
            label = f"{method}, preprocess=False"
            axes.plot(*points([whole]), "o", color=colour, fillstyle="none", ms=9, label=label)
        for peer in (timing for timing in best_of_each(contest.peers) if not timing.failure):
            marker = markers.setdefault(peer.name, PEER_MARKERS[len(markers) % len(PEER_MARKERS)])
            axes.plot(*points([peer]), marker, color="0.35", label=peer.name)
        n, p = contest.task.X.shape
        axes.set(xscale="log", yscale="log", xlabel="seconds", title=f"{title}: {n:,} × {p}")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 3)), minor_formatter=NullFormatter())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("relative error of the objective")
    entries = {line.get_label(): line for axes in panels for line in axes.lines}
    figure.legend(entries.values(), entries.keys(), loc="outside right center", frameon=False)
    figure.suptitle("Each line joins tol = 1e-2, 1e-4, 1e-6 and the exact answer", size="medium")
    return figure


def time_methods(shape, worker: Worker, backend: str) -> dict[str, Timing]:
    with contest_on(simulated(*shape)) as contest:
        return {
            method: contest.time_qrscale(worker, method, LIMIT, method=method, backend=backend)
            for method in (*COLOURS, "auto")
        }


def winner(timings: dict[str, Timing]) -> Timing:
    return best_of_each([timings[method] for method in COLOURS])[0]


def draw_map(cells: dict[tuple[int, int], dict[str, Timing]]) -> Figure:
    figure = Figure(figsize=(8.5, 4.6), layout="constrained")
    axes = figure.subplots()
    fastest = np.full((len(MAP_COLUMNS), len(MAP_ROWS)), np.nan)
    for (n, p), timings in cells.items():
        best, across, up = winner(timings), MAP_ROWS.index(n), MAP_COLUMNS.index(p)
        if not best.failure:
            fastest[up, across] = list(COLOURS).index(best.name)
            auto = report.ratio(timings["auto"].seconds / best.seconds)
            text = f"{best.name}\n{report.duration(best.seconds)}\nauto {auto}"
            axes.text(across, up, text, ha="center", va="center")
    palette = ListedColormap(list(COLOURS.values()))
    limits = {"vmin": 0, "vmax": len(COLOURS) - 1}
    axes.imshow(fastest, palette, origin="lower", aspect="auto", alpha=0.5, **limits)
    axes.set_xticks(range(len(MAP_ROWS)), [f"{n:,}" for n in MAP_ROWS])
    axes.set_yticks(range(len(MAP_COLUMNS)), map(str, MAP_COLUMNS))
    axes.set(xlabel="rows", ylabel="columns", title="The fastest method, and how auto compares")
    patches = [Patch(color=colour, alpha=0.5, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=patches, loc="outside right center", frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    add = parser.add_argument
    add("--only", choices=["accuracy", "map"], help="draw one of the two pictures")
    add("--backend", default="auto", choices=["auto", "numpy", "jax"])
    add("--no-peers", action="store_true", help="time qrscale alone")
    add("--images", type=Path, default=Path("docs/images"), help="the folder for the pictures")
    arguments = parser.parse_args()
    arguments.images.mkdir(parents=True, exist_ok=True)
    print(report.machine())

    with closing(Worker(PYTHON)) as worker:
        if arguments.only != "map":
            contests = {}
            with Peers(not arguments.no_peers) as peers:
                for title, shape in PANELS.items():
                    contests[title] = trade_off(shape, worker, peers, arguments.backend)
                    print(f"\n{title}, {shape}\n{report.details(contests[title])}", flush=True)
            draw_trade_offs(contests).savefig(arguments.images / "accuracy.png", dpi=130)

        if arguments.only != "accuracy":
            print("\n" + report.header("rows", "columns", *COLOURS, "auto", "auto over the best"))
            cells = {}
            for n, p in product(MAP_ROWS, MAP_COLUMNS):
                if 5 * p <= n <= MAP_CELLS / p:
                    timings = cells[n, p] = time_methods((n, p), worker, arguments.backend)
                    times = (t.failure or report.duration(t.seconds) for t in timings.values())
                    auto = report.ratio(timings["auto"].seconds / winner(timings).seconds)
                    print(report.row(f"{n:,}", str(p), *times, auto), flush=True)
            draw_map(cells).savefig(arguments.images / "fastest_method.png", dpi=130)


if __name__ == "__main__":
    main()
