"""Numbers and tables as text."""

import os
import platform
from importlib.metadata import version
from math import isnan

from benchmarks.timing import Contest, Timing, best_of_each

BLANK = "–"


def duration(seconds: float) -> str:
    if isnan(seconds):
        return BLANK
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def ratio(value: float) -> str:
    return BLANK if isnan(value) else f"{float(f'{value:.2g}'):g}×"


def error(value: float) -> str:
    return BLANK if isnan(value) else f"{max(value, 0):.0e}".replace("0e+00", "0")


def gigabytes(size: float) -> str:
    return BLANK if isnan(size) else f"{size / 1e9:.2f} GB"


def flagged(text: str, missed: bool) -> str:
    return f"{text} ✗" if missed else text


def peer_cell(timing: Timing | None) -> str:
    return f"{timing.name} {duration(timing.seconds)}" if timing else BLANK


def row(*cells: str) -> str:
    return "| " + " | ".join(cells) + " |"


def header(*titles: str) -> str:
    return row(*titles) + "\n" + row(*["---"] * len(titles))


def details(contest: Contest) -> str:
    """A line for each solver that was tried."""
    return "\n".join(
        f"    {t.name}: {t.failure or f'{duration(t.seconds)}, error {error(contest.error(t))}'}"
        for t in contest.ours + best_of_each(contest.peers)
    )


def machine() -> str:
    return (
        f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, "
        f"NumPy {version('numpy')}, JAX {version('jax')}."
    )
