"""Pandas, polars and Arrow frames, treated alike and without importing pandas for arrays."""

from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
lazy import narwhals
lazy import pandas as pd
lazy import pyarrow as pa

from qrscale.inputs.messages import listing
from qrscale.inputs.values import EXACT_INTEGERS, is_jax, is_loaded_type
lazy from qrscale.inputs.parquet import to_frame


def is_frame(value: Any) -> bool:
    return hasattr(type(value), "columns")  # a pandas object also shows its labels as attributes


def index_of(value: Any) -> pd.Index | None:
    return value.index if is_loaded_type(value, "pandas", "Series", "DataFrame") else None


def column_names(table: Any) -> list[Any]:
    return list(table.column_names if is_loaded_type(table, "pyarrow", "Table") else table.columns)


def by_name(frame: pd.DataFrame) -> dict[Any, pd.Series]:
    """Its columns. A frame's own look-up sets the warning filters, which threads would garble."""
    return dict(frame.items())


def arrow_to_pandas(table: Any) -> pd.DataFrame:
    return to_frame(table.replace_schema_metadata())  # or a pandas index would take columns away


def as_column(values: Any) -> pd.Series:
    return pd.Series(_exact(values))


def _scalar(value: Any) -> Any:
    return np.asarray(value)[()] if hasattr(value, "__array__") else value


def _exact(values: Any) -> Any:
    """A column in a form that pandas takes without rounding its integers to make room for gaps."""
    if is_loaded_type(values, "polars", "Series"):
        values = values.to_arrow()
    if is_loaded_type(values, "pyarrow", "Array", "ChunkedArray"):
        return arrow_to_pandas(pa.table({"values": values}))["values"].array
    if isinstance(values, np.ma.MaskedArray) and values.dtype.kind in "iu":
        return pd.arrays.IntegerArray(values.data, np.ma.getmaskarray(values))
    if isinstance(values, list | tuple):
        column = pd.Series(values)
        rounded = column.dtype.kind == "f" and column.abs().max() >= EXACT_INTEGERS
        return np.array(values, object) if rounded else column.array
    return np.asarray(values) if is_jax(values) else values


def as_table(data: Any, name: str) -> Any:
    """A frame that keeps today's rows and columns, whatever the caller does to theirs."""
    if is_loaded_type(data, "pandas", "Series") and name == "new":
        data = data.to_dict()  # one row of a frame
    if isinstance(data, Mapping):
        if not any(getattr(v, "ndim", pd.api.types.is_list_like(v)) for v in data.values()):
            data = {key: [_scalar(value)] for key, value in data.items()}
        return pd.DataFrame({key: _exact(values) for key, values in data.items()})
    if not is_frame(data):
        raise TypeError(f"{name} must be a frame or a dict of columns; got {type(data).__name__}")
    if index_of(data) is not None:
        return data.copy(deep=False)
    try:
        return narwhals.from_native(data, eager_only=True).clone().to_native()
    except TypeError:
        advice = "; collect() it first" if hasattr(data, "collect") else ""
        raise TypeError(
            f"{name} must be a pandas or polars DataFrame or an Arrow Table; "
            f"got {type(data).__name__}{advice}"
        ) from None


def select(table: Any, columns: Sequence[Any], name: str) -> pd.DataFrame:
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
        place = {column: j for j, column in enumerate(column_names(table))}
        return table.take([place[column] for column in columns], axis=1)
    if not columns:
        return pd.DataFrame(index=range(len(table)))
    return arrow_to_pandas(narwhals.from_native(table).select(list(columns)).to_arrow())


def narrowed(table: Any, columns: Sequence[Any]) -> Any:
    """A frame of the same kind, with those of these columns that it has. Nothing is copied."""
    names, wanted = column_names(table), set(columns)
    places = [j for j, name in enumerate(names) if name in wanted]
    if index_of(table) is not None:
        return pd.DataFrame({names[j]: table.iloc[:, j] for j in places}, copy=False)
    if is_loaded_type(table, "pyarrow", "Table"):  # whose metadata describes every column
        return table.select(places).replace_schema_metadata()
    return narwhals.from_native(table).select([names[j] for j in places]).to_native()


def common_index(**values: Any) -> pd.Index | None:
    """The pandas index of the arguments. Rows pair by position, so two indexes must agree."""
    indexes = {name: at for name, value in values.items() if (at := index_of(value)) is not None}
    require_same_index(**indexes)
    return next(iter(indexes.values()), None)


def require_same_index(**named: pd.Index) -> None:
    indexes = list(named.items())
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]):
            raise ValueError(
                f"{name} and {indexes[0][0]} have different indexes; align them, "
                "or pass arrays to pair their rows by position"
            )
