"""What `qrscale.solve` gives, and costs, with JAX in float32 and in float64."""

import time

import jax
import numpy as np
import pandas as pd

import qrscale

TAU = 0.3
rng = np.random.default_rng(0)


def simulate(n, p):
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X, X.sum(axis=1) + rng.standard_t(3, n)


def error(found, expected):
    return abs(np.asarray(found) - expected).max() / abs(expected).max()


def measure(X, y):
    """Errors against `fit` on the data as given and as JAX holds it, and processor time."""
    solve = jax.jit(lambda X, y: qrscale.solve(X, y, TAU))
    held = jax.device_put((X, y))
    coef = solve(*held).block_until_ready()
    start = time.process_time()
    solve(*held).block_until_ready()
    milliseconds = 1000 * (time.process_time() - start)

    held_X, held_y = (np.asarray(part, float) for part in held)
    fit = qrscale.fit(held_X, held_y, TAU)
    basis = np.argsort(abs(fit.residuals))[: X.shape[1]]
    jacobian = np.zeros(X.T.shape)
    jacobian[:, basis] = np.linalg.inv(held_X[basis])
    return {
        "coef, held data": error(coef, fit.coef),
        "coef, given data": error(coef, qrscale.fit(X, y, TAU).coef),
        "derivative": error(jax.jacrev(solve, 1)(*held), jacobian),
        "ms": milliseconds,
    }


X, y = simulate(1000, 5)
problems = {
    "1,000 by 5": (X, y),
    "the same, a column near 10,000": (X + np.eye(5)[1] * 10_000, y),
    "100,000 by 10": simulate(100_000, 10),
}
rows = {}
for precision in ("float32", "float64"):
    jax.config.update("jax_enable_x64", precision == "float64")
    rows |= {(precision, name): measure(*problem) for name, problem in problems.items()}
print(f"jax {jax.__version__}")
print(pd.DataFrame(rows).T.to_string(float_format="{:.2g}".format))
