"""Time the three exact methods on a small, a long and a wide problem, without screening."""

import time

import numpy as np
import pandas as pd

import qrscale

SHAPES = {"small": (50, 3), "long": (20_000, 10), "wide": (1000, 100)}
METHODS = ("simplex", "ipm", "smoothing")
rng = np.random.default_rng(0)


def timed(X, y, method):
    start = time.perf_counter()
    fit = qrscale.fit(X, y, 0.3, method=method, backend="numpy", preprocess=False)
    return 1000 * (time.perf_counter() - start), fit.objective


table = {}
for name, (n, p) in SHAPES.items():
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    y = X.sum(axis=1) + rng.standard_t(3, n)
    runs = [min(timed(X, y, method) for _ in range(3)) for method in METHODS]
    table[f"{name}, {n} by {p}"], objectives = zip(*runs, strict=True)
    np.testing.assert_allclose(objectives, objectives[0], rtol=1e-12)

milliseconds = pd.DataFrame(table, METHODS).T
print("milliseconds to the same optimum, best of three:")
print(milliseconds.round(1).assign(fastest=milliseconds.idxmin(axis=1)))
