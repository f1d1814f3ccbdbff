"""The arrays, labels and types within a model, as strict JSON that names no library's class."""

import datetime as dt
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

DTYPE = re.compile(r"bool|object|u?int\d+|float(16|32|64)|(datetime|timedelta)64\[\w+\]")


class Form(NamedTuple):
    cls: Any
    parts: Callable[[Any], dict[str, Any]]
    made: Callable[..., Any]  # from those parts


def _as_text(cls: type, read: Callable[[str], Any], write: Callable[[Any], str] = str) -> Form:
    return Form(cls, lambda value: {"text": write(value)}, lambda text: read(text))


def _as_values(cls: type) -> Form:
    return Form(cls, lambda value: {"values": list(value)}, lambda values: cls(values))


def _by_attributes(cls: type, *names: str) -> Form:
    """For a class that takes these as its arguments."""
    return Form(
        cls,
        lambda value: {name: getattr(value, name) for name in names},
        lambda **parts: cls(*(parts[name] for name in names)),
    )


def _dtype(name: str) -> np.dtype:
    if not DTYPE.fullmatch(name):
        raise TypeError(f"a model file has no arrays of type {name}")
    return np.dtype(name)


def _array_parts(given: np.ndarray | np.generic) -> dict[str, Any]:
    array = np.asarray(given)
    array = array.astype(object) if array.dtype.kind in "SU" else array
    values = (array.astype(np.int64) if array.dtype.kind in "mM" else array).astype(object)
    if array.dtype.kind == "f":
        odd = ~np.isfinite(array)
        values[odd] = array[odd].astype(str)
    dtype = _dtype(array.dtype.name).name
    return {"dtype": dtype, "shape": list(array.shape), "values": values.tolist()}


def _array(dtype: str, shape: list[int], values: Any) -> np.ndarray:
    array = np.array(values, _dtype(dtype))
    if list(array.shape) != shape[: array.ndim]:  # lists cannot show the axes after an empty one
        raise ValueError(f"an array of shape {shape} has values of shape {array.shape}")
    return array.reshape(shape)


def _zone_parts(zone: dt.tzinfo) -> dict[str, Any]:
    if isinstance(zone, ZoneInfo):
        return {"name": zone.key}
    if (offset := zone.utcoffset(None)) is None:
        raise TypeError(f"name the time zone {zone} as in 'Europe/Paris'")
    return {"seconds": offset.total_seconds()}


def _zone(name: str | None = None, seconds: float = 0) -> dt.tzinfo:
    return ZoneInfo(name) if name else dt.timezone(dt.timedelta(seconds=seconds))


def _moment_parts(moment: dt.datetime) -> dict[str, Any]:
    return {"utc": pd.Timestamp(moment).to_datetime64(), "zone": moment.tzinfo}


def _moment(utc: np.datetime64, zone: dt.tzinfo | None) -> pd.Timestamp:
    return pd.Timestamp(utc, tz="UTC").tz_convert(_own_zone(zone))


def _own_zone(zone: dt.tzinfo | None) -> dt.tzinfo | None:
    if not isinstance(zone, dt.tzinfo | None):  # pandas would take text as the path of a file
        raise TypeError(f"{zone!r} is not a time zone")
    return zone


def _index_parts(index: pd.Index) -> dict[str, Any]:
    dtype = index.dtype if isinstance(index.dtype, np.dtype | pd.CategoricalDtype) else None
    return {"name": index.name, "dtype": dtype, "values": index.tolist()}


def _index(name: Any, dtype: Any, values: list[Any]) -> pd.Index:
    if not isinstance(dtype, np.dtype | pd.CategoricalDtype | None):
        raise TypeError(f"{dtype!r} is not a type of labels")
    return pd.Index(values, dtype, name=name, tupleize_cols=False)


def _keys_parts(keys: pd.MultiIndex) -> dict[str, Any]:
    return {"columns": [keys.get_level_values(j) for j in range(keys.nlevels)]}


def _header_parts(frame: pd.DataFrame) -> dict[str, Any]:
    if len(frame):
        raise TypeError("a model file holds no table")
    return {"columns": frame.columns}


# A value takes the first form whose class it has.
FORMS = {
    "array": Form(np.ndarray, _array_parts, _array),
    "scalar": Form(np.generic, _array_parts, lambda **parts: _array(**parts)[()]),
    "float": _as_text(float, float),
    "tuple": _as_values(tuple),
    "set": _as_values(set),
    "positions": _as_values(range)._replace(made=lambda values: range(len(values))),
    "dict": Form(dict, lambda d: {"items": list(map(list, d.items()))}, lambda items: dict(items)),
    "bytes": _as_text(bytes, bytes.fromhex, bytes.hex),
    "decimal": _as_text(Decimal, Decimal),
    "uuid": _as_text(UUID, UUID),
    "moment": Form(dt.datetime, _moment_parts, _moment),
    "date": _as_text(dt.date, dt.date.fromisoformat),
    "time": _as_text(dt.time, dt.time.fromisoformat),
    "duration": Form(
        dt.timedelta,
        lambda length: {"length": pd.Timedelta(length).to_timedelta64()},
        lambda length: pd.Timedelta(length),
    ),
    "zone": Form(dt.tzinfo, _zone_parts, _zone),
    "period": Form(
        pd.Period,
        lambda period: {"ordinal": period.ordinal, "freq": period.freqstr},
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "band": _by_attributes(pd.Interval, "left", "right", "closed"),
    "keys": Form(pd.MultiIndex, _keys_parts, lambda columns: pd.MultiIndex.from_arrays(columns)),
    "labels": Form(pd.Index, _index_parts, _index),
    "column": Form(
        pd.api.extensions.ExtensionArray,
        lambda values: {"values": pd.Index(values)},
        lambda values: values.array,
    ),
    "series": Form(
        pd.Series,
        lambda series: {"values": pd.Index(series), "labels": series.index},
        lambda values, labels: pd.Series(values, labels),
    ),
    "header": Form(pd.DataFrame, _header_parts, lambda columns: pd.DataFrame(columns=columns)),
    "dtype": _as_text(np.dtype, _dtype),
    "categories": _by_attributes(pd.CategoricalDtype, "categories", "ordered"),
    "moments": Form(
        pd.DatetimeTZDtype,
        lambda dtype: {"unit": dtype.unit, "zone": dtype.tz},
        lambda unit, zone: pd.DatetimeTZDtype(unit, _own_zone(zone)),
    ),
    "periods": Form(
        pd.PeriodDtype,
        lambda dtype: {"freq": pd.PeriodIndex([], dtype=dtype).freqstr},
        lambda freq: pd.PeriodDtype(freq),
    ),
}
