"""Check what a caller passed, once, and turn it into float64 arrays."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

import numpy as np

from qrscale.backend import Array
from qrscale.problem.options import Options, require_choice
from qrscale.problem.sample import Sample, Stream
from qrscale.problem.whitening import NonFiniteDesign

if TYPE_CHECKING:
    import pandas as pd

    from qrscale.problem.formula import Model

WEIGHT_TYPES = ("sampling", "frequency")
NAMES_LISTED = 8  # a message stays one readable line
PROBE_ROWS = 64  # enough to rule out most columns as constant without reading them


def listing(items: Sequence[Any], show: Callable[[Any], str] = repr) -> str:
    """The first few items, for a message."""
    more = len(items) - NAMES_LISTED
    return ", ".join(map(show, items[:NAMES_LISTED])) + (f" and {more:,} more" if more > 0 else "")


def is_loaded_type(value: Any, module: str, *names: str) -> bool:
    """`isinstance` without importing the module, which another thread may be halfway through."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), name, ()) for name in names))


# Frames


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns")


def index_of(value: Any) -> "pd.Index | None":
    return value.index if is_loaded_type(value, "pandas", "Series", "DataFrame") else None


def column_names(table: Any) -> list[Any]:
    return list(getattr(table, "column_names", table.columns))


def as_table(data: Any, name: str) -> Any:
    """A frame that keeps today's rows and columns, whatever the caller does to theirs."""
    if isinstance(data, Mapping):
        import pandas as pd

        return pd.DataFrame(data)
    if not is_frame(data):
        raise TypeError(f"{name} must be a frame or a dict of columns; got {type(data).__name__}")
    if index_of(data) is not None:
        return data.copy(deep=False)
    import narwhals

    return narwhals.from_native(data, eager_only=True).clone().to_native()


def select(table: Any, columns: Sequence[Any], name: str) -> "pd.DataFrame":
    """Some columns of any kind of frame, in pandas."""
    counts = Counter(column_names(table))
    for column in columns:
        if counts[column] > 1:
            raise ValueError(f"{name} has {counts[column]} columns named {column!r}")
        if not counts[column]:
            known = list(map(str, counts))
            close = [other for other in known if other.lower() == str(column).lower()]
            close = close or get_close_matches(str(column), known, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"it has {listing(known)}"
            raise ValueError(f"{name} has no column {column!r}; {hint}")
    if index_of(table) is not None:
        return table[list(columns)]
    import narwhals
    import pandas as pd

    if not columns:
        return pd.DataFrame(index=range(len(table)))
    return narwhals.from_native(table).select(list(columns)).to_pandas()


def common_index(**values: Any) -> "pd.Index | None":
    """The pandas index of the arguments. Rows pair by position, so two indexes must agree."""
    indexes = {name: at for name, value in values.items() if (at := index_of(value)) is not None}
    require_same_index(**indexes)
    return next(iter(indexes.values()), None)


def require_same_index(**named: "pd.Index") -> None:
    indexes = list(named.items())
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"{name} and {indexes[0][0]} have different indexes; align them, "
                "or pass arrays to pair their rows by position"
            )


# Numbers


def is_jax(value: Any) -> bool:
    return is_loaded_type(value, "jax", "Array")


def is_sharded(value: Any) -> bool:
    return is_jax(value) and not value.is_fully_replicated


def place(position: Sequence[Any], name: str, columns: Sequence[str] = (), rows: Any = None) -> str:
    """Words for one entry of an argument. `rows` labels the rows, `columns` the last axis."""
    position = [int(i) for i in position]
    if columns:
        name = f"column {columns[position.pop()]!r} of {name}"
    if not position:
        return name
    row = position.pop()
    problem = f" of problem {position[0]}" if position else ""
    return f"{name}, at row {row if rows is None else rows[row]}{problem},"


def require(ok: np.ndarray, values: np.ndarray, rule: str, name: str, **labels: Any) -> None:
    """Raise at the first of the values that breaks a rule."""
    if not ok.all():
        position = np.unravel_index(ok.argmin(), ok.shape)
        raise ValueError(f"{place(position, name, **labels)} is {values[position]}; {rule}")


def require_finite(values: Array, name: str, **labels: Any) -> None:
    values = np.asarray(values)
    require(np.isfinite(values), values, "NaN and infinite values are not allowed", name, **labels)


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


def to_float(value: Any, name: str, rows: Any = None) -> np.ndarray:
    """Any real numbers as a float64 array: the same array, if it is one."""
    if type(value) is np.ndarray and value.dtype == np.float64:
        return value
    if value is None or hasattr(value, "toarray"):
        raise TypeError(f"{name} must be a dense array of numbers; got {type(value).__name__}")
    if isinstance(value, np.ma.MaskedArray):
        return np.where(value.mask, np.nan, to_float(value.data, name))
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"the rows of {name} differ in length") from error
    if array.dtype.kind in "cmM":
        raise ValueError(f"{name} must hold real numbers; got {array.dtype}")
    try:
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError):
        for position, entry in np.ndenumerate(array.astype(object)):
            try:
                np.float64(entry)
            except (TypeError, ValueError):
                columns = default_names(array.shape[-1]) if name == "X" and array.ndim > 1 else ()
                where = place(position, name, columns, rows)
                raise ValueError(f"{where} is {entry!r}, not a number") from None
        raise


def default_names(n_columns: int) -> tuple[str, ...]:
    return tuple(f"x{j}" for j in range(n_columns))


def frame_to_float(frame: "pd.DataFrame", name: str) -> np.ndarray:
    if (frame.dtypes == np.float64).all():
        return frame.to_numpy()
    X = np.empty(frame.shape, order="F")
    for j, (column, values) in enumerate(frame.items()):
        X[:, j] = to_float(values, f"column {column!r} of {name}", frame.index)
    return X


# Arguments


def read_design(X: Any, *, stacked: bool = False) -> tuple[Array, tuple[str, ...]]:
    """The design and its column names. A vector is one column."""
    names: tuple[str, ...] = ()
    if isinstance(X, str):
        raise TypeError("X must be an array or a frame; for a formula, use rq(formula, data)")
    if is_frame(X):
        frame = select(X, column_names(X), "X")
        X, names = frame_to_float(frame, "X"), tuple(map(str, frame.columns))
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


def read_sample(X: Any, y: Any, weights: Any = None, weight_type: str = "sampling") -> Sample:
    """Check one regression's arrays. X is not scanned: solve it under `naming_non_finite`."""
    X, names = read_design(X)
    y = read_vector(y, "y", len(X))
    require_finite(y, "y")
    weights = None if weights is None else read_vector(weights, "weights", len(X))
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
    X = np.asarray(X)
    first = X[..., :1, :]
    alike = (X[..., :PROBE_ROWS, :] == first) & (first != 0)
    constant = alike.reshape(-1, X.shape[-1]).all(axis=0)
    for j in np.flatnonzero(constant):
        constant[j] = (X[..., j] == first[..., j]).all()
    return constant


def read_strengths(value: Any, name: str) -> np.ndarray:
    strengths = to_float(value, name).copy()
    if (bad := strengths[~(np.isfinite(strengths) & (strengths >= 0))]).size:
        raise ValueError(f"{name} must be finite and not negative; got {listing(bad.tolist())}")
    return strengths


def read_penalty(penalty: Any, X: Array) -> np.ndarray | None:
    """One penalty per column, or None if nothing is penalised."""
    if penalty is None:
        return None
    strengths = read_strengths(penalty, "penalty")
    if strengths.shape not in ((), X.shape[-1:]):
        raise ValueError(
            f"penalty must be a number, or {X.shape[-1]} numbers, one for each column; "
            f"got shape {strengths.shape}"
        )
    if not strengths.ndim:
        strengths = strengths * ~constant_columns(X)
    return strengths if strengths.any() else None


def read_penalties(penalties: Any, X: Array) -> tuple[np.ndarray, np.ndarray]:
    """A path of penalties as given, and as (m, p)."""
    path = read_strengths(penalties, "penalties")
    if not path.ndim or not path.size or path.shape[1:] not in ((), X.shape[-1:]):
        raise ValueError(f"penalties must have shape (m,) or (m, {X.shape[-1]}); got {path.shape}")
    return path, path if path.ndim == 2 else np.outer(path, ~constant_columns(X))


# The way back to the caller's data


@dataclass(frozen=True, eq=False)
class Source:
    """How a sample relates to the data that the caller passed."""

    n_rows: int  # in that data
    index: "pd.Index | None" = None  # its row labels
    table: Any = None  # the frame, if it was one
    model: "Model | None" = None  # the formula, if there was one
    rows: np.ndarray | None = None  # the positions of the fitted rows; None means all, in order
    n_dropped: int = 0

    def fitted_rows(self, values: Any) -> Any:
        return values if self.rows is None else values[self.rows]

    def design(self, new: Any, names: tuple[str, ...]) -> np.ndarray:
        """The design of new data: by formula, by column name or by position, as in the fit."""
        if self.model is not None:
            return self.model.design(as_table(new, "new"))
        if self.table is not None and (is_frame(new) or isinstance(new, Mapping)):
            new = select(as_table(new, "new"), column_names(self.table), "new")
        X = to_float(new, "new")
        if X.ndim < 2:
            X = X.reshape((-1, 1) if len(names) == 1 else (1, -1))
        if X.ndim != 2 or X.shape[1] != len(names):
            raise ValueError(f"new must have {len(names)} columns, as X had; got shape {X.shape}")
        require_finite(X, "new", columns=names)
        return X

    def labels(self, value: Any, name: str) -> np.ndarray:
        """One label for each row of the caller's data, given as such or as a column name."""
        if isinstance(value, str):
            if self.table is None:
                raise ValueError(f"{name}={value!r} names a column, but the fit was given arrays")
            value = select(self.table, [value], "data")[value]
        labels = np.asarray(value)
        if labels.dtype.kind == "U" and self.table is not None and labels.size != self.n_rows:
            raise ValueError(
                f"{name} takes one column name or {self.n_rows} labels, not several names"
            )
        if labels.shape != (self.n_rows,):
            raise ValueError(
                f"{name} must have length {self.n_rows}, one value for each row of the data; "
                f"got shape {labels.shape}"
            )
        common_index(data=self.table, **{name: value})
        return labels

    def row_labels(self, value: Any, name: str) -> np.ndarray:
        """The labels of the fitted rows, none of them missing."""
        import pandas as pd

        labels = self.fitted_rows(self.labels(value, name))
        rows = None if self.index is None else self.fitted_rows(self.index)
        require(~pd.isna(labels), labels, "every fitted row needs a value", name, rows=rows)
        return labels


def source_of(sample: Sample | Stream, X: Any, y: Any = None, weights: Any = None) -> Source:
    index = common_index(X=X, y=y, weights=weights)
    return Source(sample.n_rows, index, as_table(X, "X") if is_frame(X) else None)
