"""What a fit needs of a file to predict its rows."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd
from pandas.api.types import infer_dtype

from qrscale.inputs.blocks import Expected
from qrscale.inputs.formula.expressions import variables_of
from qrscale.inputs.formula.variables import TEXT
from qrscale.results.batch import Groups
from qrscale.results.result import Result

# By pandas' name for what a column holds. The fit converts any other from text.
HOLDS: dict[str, Any] = {
    "boolean": "integers",
    "integer": "integers",
    "decimal": "integers",
    "floating": "floats",
    "datetime64": "dates",
}


class Needs(NamedTuple):
    columns: dict[str, Expected]
    groups: list[str]  # those of them that choose a row's fit
    lag: int  # how far back in its group a row reads
    looks_ahead: bool  # as lag(x, -1) does


def needs_of(result: Any) -> Needs:
    if not (isinstance(result, Result) and (model := result.source.model)):
        raise ValueError("the command predicts only from fits of a formula, not of arrays")
    absorbed = (model.factors[name] for keys, slopes in model.absorbed for name in keys + slopes)
    variables = (model.variables | variables_of(absorbed)).values()
    keys = _parts(result.keys) if isinstance(result, Groups) else {}
    columns = {name: _holding(values) for name, values in keys.items()}
    columns |= {column: _expected(model.kinds[column]) for column, _ in variables}
    levels: dict[str, Any] = dict(model.levels)
    for factor in result.sample.factors:
        levels |= _parts(factor.levels)
    for name, own in levels.items():
        for column, _ in model.factors[name].variables.values():
            columns[column] = _with_levels(columns[column], own)
    lags = [0, *(variable.lag for variable in variables)]
    return Needs(columns, list(keys), max(lags), min(lags) < 0)


def _parts(keys: pd.Index) -> dict[str, pd.Index]:
    return {name: keys.unique(j) for j, name in enumerate(keys.names)}


def _expected(kind: Any) -> Expected:
    """From a kind of `conformed`."""
    if isinstance(kind, dict):
        return Expected("dates", kind["order"], kind["clock"])
    if kind is None or isinstance(kind, str):
        return Expected("text" if kind == TEXT else "integers")
    return _holding(pd.Index([], kind))


def _holding(values: pd.Index) -> Expected:
    if isinstance(values, pd.CategoricalIndex):
        values = values.categories
    return _with_levels(Expected(HOLDS.get(infer_dtype(values), "text")), values.tolist())


def _with_levels(expected: Expected, levels: Iterable[Any]) -> Expected:
    if expected.holds != "text":
        return expected
    return expected._replace(levels=[*expected.levels, *(w for w in levels if isinstance(w, str))])
