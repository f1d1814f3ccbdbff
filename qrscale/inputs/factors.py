"""Factors whose effects are absorbed: each row's level, and the sparse columns that those give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from qrscale.inputs.columns import is_missing
from qrscale.inputs.frames import as_column, as_table, column_names, common_index, is_frame, select
from qrscale.inputs.group_keys import find_groups, number_groups
from qrscale.inputs.messages import listing
from qrscale.inputs.values import require


class Labelled(NamedTuple):
    """A factor as it was given, in complete rows."""

    keys: pd.DataFrame  # each combination of these is a level
    slopes: dict[str, np.ndarray]  # the variables that have a slope in each level

    @property
    def name(self) -> str:
        return ":".join(self.keys.columns)

    def take(self, rows: np.ndarray) -> Labelled:
        return Labelled(self.keys.take(rows), {name: at[rows] for name, at in self.slopes.items()})


class Factor(NamedTuple):
    names: tuple[str, ...]  # of its effects, and then of each slope
    levels: pd.Index
    codes: np.ndarray  # (n,) -1 for a new row of no known level
    # A slope's variable is taken from its least value in the level, or it could be nearly constant.
    centres: np.ndarray  # (s, levels)
    slopes: np.ndarray  # (s, n)

    @classmethod
    def of(cls, given: Labelled) -> Factor:
        codes, levels = number_groups(given.keys, f"the absorbed {given.name}")
        values = _stacked(given)
        centres = np.full((len(values), len(levels)), np.inf)
        for centre, value in zip(centres, values, strict=True):
            np.minimum.at(centre, codes, value)
        names = given.name, *(f"{given.name}[{name}]" for name in given.slopes)
        return cls(names, levels, codes.astype(np.int32), centres, values - centres[:, codes])

    def on(self, new: Labelled, unseen: str) -> Factor:
        """The same levels, in other rows."""
        codes, found = number_groups(new.keys, f"the absorbed {new.name}")
        columns = [found.get_level_values(j) for j in range(found.nlevels)]
        places = find_groups(self.levels, columns)
        if unseen != "nan" and len(strangers := found[places < 0]):
            raise ValueError(
                f"{self.names[0]} has levels unknown to the model: {listing(list(strangers))}; "
                "the option unseen='nan' gives NaN for their rows"
            )
        codes = places[codes]
        return self._replace(codes=codes, slopes=_stacked(new) - self.centres[:, codes])

    def take(self, rows: Any) -> Factor:
        """Some rows, with only their levels."""
        present, codes = np.unique(self.codes[rows], return_inverse=True)
        own = self.levels[present], codes.astype(np.int32), self.centres[:, present]
        return Factor(self.names, *own, self.slopes[:, rows])


def _stacked(given: Labelled) -> np.ndarray:
    return np.reshape(list(given.slopes.values()), (len(given.slopes), len(given.keys)))


def largest(factors: Sequence[Factor]) -> Factor:
    return max(factors, key=lambda factor: len(factor.levels))


def spans(factors: Sequence[Factor]) -> Iterator[tuple[Factor, np.ndarray]]:
    """Each factor with its columns (1 + s, levels), the largest first.

    Levels run backwards, since of collinear columns the last is dropped.
    """
    start = 0
    for factor in sorted(factors, key=lambda factor: -len(factor.levels)):
        columns = np.arange(len(factor.names) * len(factor.levels), dtype=np.int32)
        yield factor, start + columns.reshape(len(factor.names), -1)[:, ::-1]
        start += len(columns)


def dummies(factors: Sequence[Factor]) -> csr_array:
    """The factors' columns. A row of no known level gets the last."""
    placed, n = list(spans(factors)), len(factors[0].codes)
    columns = np.concatenate([own[:, factor.codes] for factor, own in placed]).T
    values = np.concatenate([np.vstack([np.ones(n), factor.slopes]) for factor, _ in placed]).T
    starts, width = np.arange(n + 1) * values.shape[1], placed[-1][1].max() + 1
    matrix = csr_array((values.ravel(), columns.ravel(), starts), (n, width))
    matrix.eliminate_zeros()
    return matrix


def read_absorb(absorb: Any, rows: int, **others: Any) -> list[Labelled]:
    """From one factor's labels, or from a list, dict or frame of several."""
    if is_frame(absorb):
        common_index(**others, absorb=absorb)
        table = as_table(absorb, "absorb")
        absorb = {
            name: at.array for name, at in select(table, column_names(table), "absorb").items()
        }
    if getattr(absorb, "ndim", 1) == 2:
        absorb = list(absorb.T)
    if isinstance(absorb, Mapping):
        named = list(absorb.items())
    else:
        several = isinstance(absorb, list | tuple) and all(map(np.ndim, absorb[:1]))
        each = enumerate(absorb if several else [absorb])
        named = [(getattr(labels, "name", None) or f"f{j}", labels) for j, labels in each]
    names = [str(name) for name, _ in named]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"absorb needs one or more factors of different names; got {names}")
    return [_labelled(str(name), labels, rows, others) for name, labels in named]


def _labelled(name: str, labels: Any, rows: int, others: dict[str, Any]) -> Labelled:
    what = f"factor {name!r} of absorb"
    if np.shape(labels) != (rows,):
        got = repr(labels) if isinstance(labels, str) else f"shape {np.shape(labels)}"
        raise ValueError(f"{what} must have {rows} labels, one for each row; got {got}")
    common_index(**others, absorb=labels)
    column = as_column(labels)
    require(~is_missing(column), column.array, "every row needs a level", what, rows=column.index)
    return Labelled(column.to_frame(name), {})
