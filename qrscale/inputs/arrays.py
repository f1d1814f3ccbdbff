"""Check the arguments of a fit, once, and turn them into float64 arrays."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from qrscale.backend import Array
from qrscale.inputs.frames import as_table, column_names, is_frame, select
from qrscale.inputs.messages import listing
from qrscale.inputs.options import Options, require_choice
from qrscale.inputs.sample import Sample
from qrscale.inputs.sparsity import is_sparse, read_sparse
from qrscale.inputs.values import (
    NonFiniteDesign,
    default_names,
    frame_to_float,
    is_jax,
    require,
    require_finite,
    to_float,
)

WEIGHT_TYPES = ("sampling", "frequency")
PROBE_ROWS = 64  # enough to rule out most columns as constant without reading them


def read_design(
    X: Any, *, stacked: bool = False, sparse: bool = False
) -> tuple[Array, tuple[str, ...]]:
    """The design and its column names. A vector is one column."""
    names: tuple[str, ...] = ()
    if isinstance(X, str):
        raise TypeError("X must be an array or a frame; for a formula, use rq(formula, data)")
    if is_frame(X):
        table = as_table(X, "X")
        frame = select(table, column_names(table), "X")
        X, names = frame_to_float(frame, "X"), tuple(map(str, frame.columns))
    elif sparse and is_sparse(X):
        X = read_sparse(X, "X")
    elif not (is_jax(X) and X.dtype == np.float64 and X.ndim > 1 and len(X.devices()) == 1):
        X = to_float(X, "X")
    if X.ndim == 1:
        X = X[:, None]
    if X.ndim not in ((2, 3) if stacked else (2,)):
        expected = "(n, p) or (B, n, p)" if stacked else "(n, p)"
        raise ValueError(f"X must have shape {expected}; got {X.shape}")
    if 0 in X.shape:
        raise ValueError(f"X has no {'rows' if 0 in X.shape[:-1] else 'columns'}: {X.shape}")
    return X, names or default_names(X.shape[-1])


def read_vector(value: Any, name: str, n_rows: int) -> np.ndarray:
    vector = to_float(value, name)
    if vector.shape not in ((n_rows,), (n_rows, 1)):
        raise ValueError(
            f"{name} must have length {n_rows}, one value for each row; got shape {vector.shape}"
        )
    return vector.reshape(n_rows)


def check_weights(weights: np.ndarray | None, weight_type: str, rows: Any = None) -> None:
    check_each_weight(weights, weight_type, rows)
    if weights is not None and not weights.any():
        raise ValueError("weights are all zero")


def check_each_weight(weights: np.ndarray | None, weight_type: str, rows: Any) -> None:
    require_choice("weight_type", weight_type, WEIGHT_TYPES)
    if weights is None:
        if weight_type == "frequency":
            raise ValueError("weight_type='frequency' needs weights")
        return
    require_finite(weights, "weights", rows=rows)
    require(weights >= 0, weights, "weights must not be negative", "weights", rows=rows)
    if weight_type == "frequency":
        rule = "frequency weights count rows, so they must be whole numbers"
        require(weights == np.rint(weights), weights, rule, "weights", rows=rows)


def read_sample(
    X: Any, y: Any, weights: Any = None, weight_type: str = "sampling", *, sparse: bool = False
) -> Sample:
    """Check one regression's arrays. X is not scanned: solve it under `naming_non_finite`."""
    X, names = read_design(X, sparse=sparse)
    y = read_vector(y, "y", X.shape[0])
    require_finite(y, "y")
    weights = None if weights is None else read_vector(weights, "weights", len(y))
    check_weights(weights, weight_type)
    return Sample(X, y, weights, names, weight_type)


def read_stack(X: Any, y: Any, weights: Any, weight_type: str) -> Sample:
    """Check a stack of regressions: a Sample whose y, and perhaps X and weights, lead with B."""
    X, names = read_design(X, stacked=True)
    y, n_rows = to_float(y, "y"), X.shape[-2]
    if y.ndim != 2 or y.shape[1] != n_rows or (X.ndim == 3 and len(y) != len(X)):
        problems = len(X) if X.ndim == 3 else "B"
        raise ValueError(f"y must have shape ({problems}, {n_rows}) to match X; got {y.shape}")
    if not len(y):
        raise ValueError(f"y has no problems: {y.shape}")
    require_finite(y, "y")
    if weights is not None:
        weights = to_float(weights, "weights")
        if weights.shape not in (y.shape, (n_rows,)):
            raise ValueError(
                f"weights must have shape ({n_rows},) or {y.shape}; got {weights.shape}"
            )
    check_weights(weights, weight_type)
    return Sample(X, y, weights, names, weight_type)


def require_finite_design(sample: Sample) -> None:
    if not is_sparse(sample.X):  # which was checked as it was read
        require_finite(sample.X, "X", columns=sample.names)


@contextmanager
def naming_non_finite(sample: Sample) -> Iterator[None]:
    """Say where X is not finite. The engine notices in passing, so good data is never scanned."""
    try:
        yield
    except NonFiniteDesign:
        try:
            require_finite(sample.X, "X", columns=sample.names)
        except ValueError as error:
            raise error from None
        raise


def read_tau(tau: Any) -> np.ndarray:
    """Quantiles in the caller's order: shape () for a number, else (k,)."""
    if is_frame(tau):
        raise TypeError("tau must be a number or a list of numbers; the data come before it")
    levels = to_float(tau, "tau").copy()
    if levels.ndim > 1 or not levels.size:
        raise ValueError(f"tau must be a number or a list of numbers; got shape {levels.shape}")
    if outside := [level for level in levels.ravel().tolist() if not 0 < level < 1]:
        raise ValueError(f"tau must lie strictly between 0 and 1; got {listing(outside)}")
    return levels


def read_options(arrays: Sequence[Any], *choices: Any) -> Options:
    """The fields of Options, in order. A JAX array settles an open choice of backend."""
    options = Options(*choices)
    if options.backend == "auto" and any(map(is_jax, arrays)):
        return replace(options, backend="jax")
    return options


def constant_columns(X: Array) -> np.ndarray:
    """Which columns are intercepts: one value, not zero, in every row (of each problem)."""
    if is_sparse(X):
        constant = np.bincount(X.indices, minlength=X.shape[1]) == X.shape[0]
        constant[constant] = constant_columns(X[:, constant].toarray()) if constant.any() else []
        return constant
    X = np.asarray(X)
    first = X[..., :1, :]
    alike = (X[..., :PROBE_ROWS, :] == first) & (first != 0)
    constant = alike.reshape(-1, X.shape[-1]).all(axis=0)
    for j in np.flatnonzero(constant):
        constant[j] = (X[..., j] == first[..., j]).all()
    return constant
