"""Time absorbed effects, from a frame, beside quantreg's `sfn` on a ready sparse matrix."""

import argparse
import subprocess
import time
import warnings
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from math import nan
from pathlib import Path
from shutil import which
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

import qrscale
from benchmarks import report
from benchmarks.report import duration, flagged

TAU = 0.3
TARGET = 5
REPEATS = 3
PEER_LIMIT = 200  # seconds


class Panel(NamedTuple):
    frame: pd.DataFrame  # with the response y
    columns: list[str]
    factors: list[str]

    @property
    def formula(self) -> str:
        return f"y ~ {' + '.join(self.columns)} | {' + '.join(self.factors)}"

    def design(self) -> sparse.csr_array:
        """Of full rank, if the factors are connected."""
        rows = np.arange(len(self.frame))
        codes = (pd.factorize(self.frame[name])[0] for name in self.factors)
        first, *others = (sparse.csr_array((np.ones(len(rows)), (rows, own))) for own in codes)
        dense = self.frame[self.columns].to_numpy(float)
        return sparse.hstack([first, *(block[:, 1:] for block in others), dense], "csr")


def simulated(n: int, *levels: int, balanced: bool = False, counts: bool = False) -> Panel:
    rng, rows = np.random.default_rng([n, *levels]), np.arange(n)
    codes = [
        np.sort(rng.integers(levels[0], size=n)),
        *(rng.integers(k, size=n) for k in levels[1:]),
    ]
    if balanced:
        codes[:2] = np.divmod(rows, levels[1])
    X = rng.normal(size=(n, 4))
    signal = X.sum(1) + sum(rng.normal(size=k)[own] for k, own in zip(levels, codes, strict=True))
    y = (
        rng.poisson(np.exp(signal / 3))
        if counts
        else signal + rng.standard_t(3, n) * (1 + abs(X[:, 0]) / 3)
    )
    factors = {f"f{j}": own for j, own in enumerate(codes)}
    columns = {f"x{j}": column for j, column in enumerate(X.T)}
    return Panel(pd.DataFrame({"y": y, **columns, **factors}), list(columns), list(factors))


def flights(folder: Path, *factors: str) -> Panel:
    frame = pd.read_csv(folder / "flights.csv.gz").eval("y = arr_delay\ndate = 31 * month + day")
    frame["carrier_date"] = frame.groupby(["carrier", "date"]).ngroup()
    return Panel(frame, ["dep_delay", "distance", "hour"], list(factors))


def panels(folder: Path) -> dict[str, Callable[[], Panel]]:
    return {
        "30,000 rows, 500 levels": partial(simulated, 30_000, 500),
        "100,000 rows, 5,000 + 20": partial(simulated, 100_000, 5_000, 20),
        "300,000 rows, 4,000 + 365": partial(simulated, 300_000, 4_000, 365),
        "200,000 rows, 10,000 + 300 + 20": partial(simulated, 200_000, 10_000, 300, 20),
        "100,000 rows, 20,000 + 2,000": partial(simulated, 100_000, 20_000, 2_000),
        "500,000 rows, 50,000": partial(simulated, 500_000, 50_000),
        "balanced, 50,000 × 10": partial(simulated, 500_000, 50_000, 10, balanced=True),
        "balanced counts, 20,000 × 10": partial(
            simulated, 200_000, 20_000, 10, balanced=True, counts=True
        ),
        "flights, carrier + dest + date": partial(flights, folder, "carrier", "dest", "date"),
        "flights, carrier × date": partial(flights, folder, "carrier_date"),
    }


def time_sfn(panel: Panel) -> tuple[float, float]:
    """Its seconds and its loss; NaN without R, or past the limit."""
    X = panel.design()
    arrays = {
        "values": X.data,
        "columns": X.indices.astype(np.int32),
        "starts": X.indptr.astype(np.int32),
        "y": panel.frame.y.to_numpy(float),
    }
    with TemporaryDirectory() as folder:
        for name, array in arrays.items():
            array.tofile(Path(folder, name))
        command = ["Rscript", Path(__file__).with_name("sfn.R"), folder, str(TAU)]
        try:
            printed = subprocess.check_output(command, timeout=PEER_LIMIT)
        except subprocess.TimeoutExpired:
            return nan, nan
    return tuple(map(float, printed.split()))


def time_qrscale(panel: Panel, backend: str) -> tuple[float, float]:
    seconds = []
    for _ in range(1 + REPEATS):
        start = time.perf_counter()
        fit = qrscale.rq(panel.formula, panel.frame, TAU, backend=backend)
        seconds.append(time.perf_counter() - start)
        assert fit.exact
    return float(np.median(seconds[1:])), fit.objective


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="of titles, such as 'flights*'")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    print(report.header("panel", "NumPy", "JAX", "sfn", "ratio", "sfn's excess loss"))
    for title, make in panels(arguments.data).items():
        if not any(fnmatch(title, pattern) for pattern in arguments.patterns):
            continue
        panel = make()
        (on_numpy, loss), (on_jax, _) = (time_qrscale(panel, b) for b in ("numpy", "jax"))
        peer, theirs = (
            time_sfn(panel) if which("Rscript") and not arguments.no_peers else (nan, nan)
        )
        ratio = peer / min(on_numpy, on_jax)
        times = map(duration, (on_numpy, on_jax, peer))
        cells = flagged(report.ratio(ratio), ratio < TARGET), f"{theirs / loss - 1:.0e}"
        print(report.row(title, *times, *cells), flush=True)


if __name__ == "__main__":
    main()
