"""Which methods and backends a test runs on, by default and with --exhaustive."""

from itertools import product

import pytest

METHODS = ("ipm", "simplex", "smoothing", "irls")
BACKENDS = ("numpy", "jax")


def runs(quick, *cases, methods=("auto", *METHODS)):
    """Parameters (method, backend, *case), exhaustive unless `quick` holds for them."""
    return [
        pytest.param(*run, marks=() if quick(*run) else pytest.mark.exhaustive)
        for run in product(methods, BACKENDS, *cases)
    ]


def on_numpy(method, backend, *case):
    return backend == "numpy"


def on_numpy_or(*methods):
    """Each shape and method costs JAX seconds of compiling, so few run on it by default."""
    return lambda method, backend, *case: backend == "numpy" or method in methods
