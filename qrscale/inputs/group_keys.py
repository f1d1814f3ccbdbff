"""The `by` argument: each row's key, and the groups that the keys make."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrscale.inputs.columns import factorized, levels_of, positions_in
from qrscale.inputs.frames import as_column, column_names, common_index, select


class Grouping(NamedTuple):
    codes: np.ndarray  # each row's group, or -1 without a key
    keys: pd.Index  # of the groups, sorted


def read_keys(by: Any, table: Any, name: str = "data") -> pd.DataFrame:
    """The group keys of each row, from column names or from one label per row."""
    if isinstance(by, str):
        return select(table, [by], name)
    words = isinstance(by, list | tuple) and by and isinstance(by[0], str)
    if words and (len(by) != len(table) or by[0] in column_names(table)):
        return select(table, list(dict.fromkeys(by)), name)
    if np.shape(by) != (len(table),):
        raise ValueError(
            f"by must be a column name, a list of them, or {len(table)} labels, one for each row"
        )
    common_index(**{name: table, "by": by})
    labels = as_column(by)
    return labels.to_frame("group" if labels.name is None else labels.name)


def number_groups(keys: pd.DataFrame, what: str = "by") -> Grouping:
    codes, levels = zip(*(factorized(column, what) for _, column in keys.items()), strict=True)
    if len(codes) == 1:
        return Grouping(codes[0], levels[0].rename(keys.columns[0]))
    groups, complete = np.full(len(keys), -1), np.all(np.array(codes) >= 0, axis=0)
    rows = pd.DataFrame({j: own[complete] for j, own in enumerate(codes)})
    grouped = rows.groupby(list(rows))
    groups[complete], found = grouped.ngroup(), grouped.size().index
    parts = [own[found.get_level_values(j)] for j, own in enumerate(levels)]
    return Grouping(groups, pd.MultiIndex.from_arrays(parts, names=keys.columns))


def find_groups(fitted: pd.Index, columns: list[Any]) -> np.ndarray:
    """The places of keys among the fitted groups, or -1. They match by value, in any type."""
    known, given = [], []
    for j, column in enumerate(columns):
        codes, values = factorized(pd.Series(fitted.get_level_values(j)), "by")
        known.append(codes)
        given.append(positions_in(levels_of(values), pd.Series(column), "by"))
    return pd.MultiIndex.from_arrays(known).get_indexer(pd.MultiIndex.from_arrays(given))
