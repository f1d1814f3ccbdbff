"""The parametric self-dual simplex takes about (m + n) / 2 pivots on an m by n linear program."""

import runpy

import matplotlib.pyplot as plt
import numpy as np
from common import HERE, read, save

maximise = runpy.run_path(str(HERE.parent / "tests" / "oracle.py"))["maximise"]
rng = np.random.default_rng(0)


def random_program(m, n):
    """c, A and b, built around a primal and a dual feasible point so that an optimum exists."""
    A = rng.integers(-10, 11, (m, n))
    (x, surplus), (y, slack) = rng.integers(0, 11, (2, n)), rng.integers(0, 11, (2, m))
    return (A.T @ y - surplus).tolist(), A.tolist(), (A @ x + slack).tolist()


shapes = np.geomspace(3, 24, 40).astype(int)[:, None] + rng.integers(0, 4, (40, 2))
sizes = shapes.sum(axis=1)
pivots = np.array([maximise(*random_program(m, n)).pivots for m, n in shapes])
netlib = read("netlib_iterations").eval("size = m + n")
ratios = np.median(pivots / sizes), np.median(netlib.iterations / netlib["size"])
print("median pivots / (m + n): {:.2f} on random programs, {:.2f} on Netlib".format(*ratios))

figure, ax = plt.subplots(figsize=(6, 4), layout="constrained")
ax.loglog(sizes, pivots, ".", label="random programs")
ax.loglog(netlib["size"], netlib.iterations, ".", label="Netlib")
ax.axline((10, 5), (100, 50), color="0.35", linestyle="--", label="(m + n) / 2")
ax.set(xlabel="constraints and variables, m + n", ylabel="pivots")
ax.legend()
save(figure, "pivots")
