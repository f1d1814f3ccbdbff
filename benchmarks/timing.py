"""Time qrscale and its peers on a task, each in a process that can be stopped."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from benchmarks.peers import PEERS, Peer
from benchmarks.task import Task

HERE = Path(__file__).resolve().parent
PYTHON = [sys.executable, "-m", "benchmarks.worker"]
R = ["Rscript", str(HERE / "peers.R")]

SET_UP_LIMIT = 120.0  # seconds
REPEAT_BUDGET = 0.3  # seconds of repeated calls, of which the best counts
MOST_REPEATS = 50
SLOW = 1.0  # a peer that needs more seconds is timed once for each number of threads
VERY_SLOW = 15.0  # and beyond this on one thread alone
SECOND_THREAD_GAIN = 1.7  # more than any peer has been seen to gain
QUICK_ENTRANTS = 3
EXACT = 1e-6  # the interior-point peers stop at a gap of this order


class Failure(Exception):
    """A solver raised, crashed or ran out of time."""


class Worker:
    """A process that speaks the protocol of worker.py. It starts again after it is stopped."""

    def __init__(self, command: list[str], threads: int | None = None):
        self.command, self.process = command, None
        path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
        self.env = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "PYTHONPATH": path}
        if threads:
            self.env |= dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))

    def ask(self, request: str, limit: float) -> dict:
        self.process = self.process or subprocess.Popen(
            self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=self.env, text=True
        )
        deadline = time.monotonic() + limit
        watchdog = threading.Timer(limit, self.process.kill)
        watchdog.start()
        try:
            print(request, file=self.process.stdin, flush=True)
            line = next((line for line in self.process.stdout if line.startswith("reply ")), None)
        except BrokenPipeError:
            line = None
        finally:
            watchdog.cancel()
        if line is None:
            self.close()
            raise Failure(f"over {limit:.3g} s" if time.monotonic() >= deadline else "crashed")
        reply = json.loads(line.removeprefix("reply "))
        if "failure" in reply:
            raise Failure(reply["failure"])
        return reply

    def close(self) -> None:
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None


@dataclass
class Timing:
    name: str
    first: float = np.nan  # seconds, imports included
    seconds: float = np.nan  # the best call
    peak_bytes: float = np.nan
    objective: np.ndarray | None = None
    draw_error: float = np.nan  # of a bootstrap draw, against a fit with the same weights
    proven: bool = True
    approximate: bool = False
    failure: str = ""

    @property
    def timed_out(self) -> bool:
        return self.failure.startswith("over ")


@dataclass
class Contest:
    """The timings of one task."""

    task: Task
    folder: Path
    ours: list[Timing] = field(default_factory=list)
    peers: list[Timing] = field(default_factory=list)

    def measure(self, worker, timing, solver, limit, options=None, repeat=True) -> Timing:
        output = self.folder / "coef.out"
        output.unlink(missing_ok=True)
        try:
            ready = worker.ask(f"{self.folder}\t{solver}\t{json.dumps(options)}", SET_UP_LIMIT)
            reply = worker.ask("", limit)
            timing.first = reply["seconds"] + ready.get("import_seconds", 0)
            times = [reply["seconds"]]
            # qrscale's first call may compile, so it is always repeated.
            repeat = repeat and (solver == "qrscale" or times[0] < SLOW)
            while repeat and len(times) < MOST_REPEATS and sum(times[1:]) < REPEAT_BUDGET:
                reply = worker.ask("", limit)
                times.append(reply["seconds"])
        except Failure as failure:
            timing.failure = str(failure)
            return timing
        timing.seconds = min(times)
        timing.peak_bytes = reply.get("peak_bytes", np.nan)
        timing.proven = reply.get("proven", True)
        timing.draw_error = reply.get("error", np.nan)
        if output.exists():
            timing.objective = np.nan_to_num(self.task.objective(np.fromfile(output)), nan=np.inf)
        return timing

    def time_qrscale(self, worker, name, limit, repeat=True, **options) -> Timing:
        self.ours.append(self.measure(worker, Timing(name), "qrscale", limit, options, repeat))
        return self.ours[-1]

    def error(self, timing: Timing) -> float:
        """The worst relative excess over the least objective that anyone reached."""
        if timing.objective is None:
            return timing.draw_error
        reached = [t.objective for t in self.ours + self.peers if t.objective is not None]
        least = np.min(reached, axis=0)
        with np.errstate(invalid="ignore", over="ignore"):
            excess = (timing.objective - least) / np.maximum(least, np.finfo(float).tiny)
        return float(np.nan_to_num(excess, nan=np.inf).max())

    def fastest_peer(self) -> Timing | None:
        finished = (t for t in self.peers if not (t.failure or t.approximate))
        exact = (t for t in finished if not self.error(t) > EXACT)
        return min(exact, key=lambda timing: timing.seconds, default=None)


@contextmanager
def contest_on(task: Task) -> Iterator[Contest]:
    with tempfile.TemporaryDirectory() as folder:
        task.save(Path(folder))
        yield Contest(task, Path(folder))


class Peers(ExitStack):
    """The installed peers, with a lasting process for each language and number of BLAS threads."""

    def __init__(self, enabled: bool = True):
        super().__init__()
        self.installed = [peer for peer in PEERS if enabled and peer.installed]
        self.workers = {
            (command is R, threads): Worker(command, threads)
            for command in (PYTHON, R)
            for threads in (1, 2)
        }
        for worker in self.workers.values():
            self.callback(worker.close)

    def race(self, contest: Contest, limit: float, patience: float = 1.1, quick=False) -> None:
        """Time each suitable peer, stopping one that takes `patience` times the best so far.

        A quick race has only the likeliest exact peers, and only the winner tries two threads.
        """
        entrants = [peer for peer in self.installed if peer.suits(contest.task)]
        if quick:
            entrants = [peer for peer in entrants if not peer.approximate][:QUICK_ENTRANTS]
        if any(peer.in_r for peer in entrants):
            contest.task.save_for_r(contest.folder)

        def run(peer: Peer, threads: int) -> Timing:
            best = contest.fastest_peer()
            allowed = min(limit, patience * best.seconds + SLOW) if best else limit
            timing = Timing(peer.name, approximate=peer.approximate)
            contest.peers.append(
                contest.measure(self.workers[peer.in_r, threads], timing, peer.name, allowed)
            )
            return timing

        single = [run(peer, threads=1) for peer in entrants]
        best = contest.fastest_peer()
        for peer, timing in zip(entrants, single, strict=True):
            may_win = best and not quick and timing.seconds < SECOND_THREAD_GAIN * best.seconds
            if (timing is best or may_win or peer.approximate) and timing.seconds < VERY_SLOW:
                run(peer, threads=2)


def best_of_each(timings: list[Timing]) -> list[Timing]:
    """The fastest timing under each name, fastest first, then the failures."""
    ranked = sorted(timings, key=lambda timing: np.nan_to_num(timing.seconds, nan=np.inf))
    return [t for i, t in enumerate(ranked) if all(t.name != other.name for other in ranked[:i])]
