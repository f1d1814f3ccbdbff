"""The README's table of times, as a picture."""

import re

import matplotlib.pyplot as plt
import numpy as np
from common import HERE, save

ROW = re.compile(r"^\| (.+) \| (.+) \| (.+) \| ([a-z]+) (.+) \| \d+× \|$", re.MULTILINE)


def seconds(cell):
    number, _, unit = cell.partition(" ")
    return float(number) / {"s": 1, "ms": 1000}[unit] if unit else np.nan


workloads, first, compiled, peers, theirs = zip(
    *ROW.findall((HERE.parent / "README.md").read_text(encoding="utf-8")), strict=True
)
figure, ax = plt.subplots(figsize=(8, 2.9), layout="constrained")
for label, cells, marker, colour in (
    ("qrscale, compiled", compiled, "o", "C0"),
    ("qrscale, first call", first, "x", "C1"),
    ("fastest exact peer", theirs, "s", "0.35"),
):
    ax.plot(list(map(seconds, cells)), workloads, marker, color=colour, label=label)
for workload, peer, cell in zip(workloads, peers, theirs, strict=True):
    ax.annotate(peer, (seconds(cell), workload), (7, 0), textcoords="offset points", va="center")
ax.set(xscale="log", xlim=(0.07, 200), xlabel="seconds on two cores")
ax.xaxis.set_major_formatter("{x:g}")
ax.margins(y=0.1)
ax.invert_yaxis()
ax.grid(axis="y", color="0.9")
figure.legend(loc="outside upper right", ncols=3, frameon=False)
save(figure, "speed")
