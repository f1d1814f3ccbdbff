"""The process in which a Python solver is timed.

A request is a line. `folder<TAB>solver<TAB>options` sets a call up, and an empty line times it once
and leaves its coefficients in `coef.out`. A reply is the word "reply" and a JSON object.
"""

import json
import os
import re
import sys
import time
import warnings
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.task import Task

load_task = lru_cache(maxsize=1)(Task.load)


def peak_bytes() -> float:
    # getrusage would report the peak of the parent, which holds the data too.
    status = Path("/proc/self/status")
    return (
        1024 * int(re.findall(r"VmHWM:\s*(\d+)", status.read_text())[0]) if status.exists() else 0
    )


def on_device(task: Task) -> Task:
    import jax

    with jax.enable_x64(True):
        X, y = jax.block_until_ready(jax.device_put((task.X, task.y)))
    return replace(task, X=X, y=y)


def set_up(folder: Path, solver: str, options: dict):
    """Return the call, what reads its result, and the seconds spent importing qrscale."""
    os.chdir(folder)
    task = load_task(folder)
    if solver != "qrscale":
        return peers.SOLVERS[solver](task), lambda coef: (coef, {}), 0.0
    placed = on_device(task) if options.pop("on_device", False) else task
    start = time.perf_counter()
    calls = import_module("benchmarks.calls")
    import_seconds = time.perf_counter() - start
    return calls.CALLS[task.call](placed, **options), partial(calls.inspect, task), import_seconds


def time_once(call, inspect) -> dict:
    start = time.perf_counter()
    result = call()
    reply = {"seconds": time.perf_counter() - start, "peak_bytes": peak_bytes()}
    coef, facts = inspect(result)
    if coef is not None:
        np.asarray(coef, float).tofile("coef.out")
    return reply | facts


def serve() -> None:
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        try:
            if line.strip():
                folder, solver, options = line.split("\t")
                call, inspect, seconds = set_up(Path(folder), solver, json.loads(options))
                reply = {"import_seconds": seconds}
            else:
                reply = time_once(call, inspect)
        except Exception as error:
            reply = {"failure": f"{type(error).__name__}: {error}"}
        print("\nreply", json.dumps(reply), flush=True)


if __name__ == "__main__":
    serve()
