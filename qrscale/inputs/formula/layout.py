"""From the values of factors to the columns of a design, laid out as Formulaic and patsy do."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import TreatmentContrasts
lazy from scipy.sparse import coo_array

from qrscale.backend.memory import require_memory
from qrscale.inputs.formula.terms import Term
from qrscale.inputs.values import require

DESIGN_COPIES = 2  # itself, and as much again to work on it
NAME_BYTES = 200  # of a column
MANY_DUMMIES = 100  # beyond the entries of a row: from so many, a design is stored sparse

# A factor's name, and whether it is reduced: coded without the constant that its columns span.
type Part = tuple[str, bool]
type Block = tuple[float, tuple[Part, ...]]  # a number times every product of its parts' columns


class Coding(NamedTuple):
    """Columns as entries (column, value). Each is one for all rows, or has one for each row."""

    names: list[str]
    entries: list[tuple[Any, Any]]


class Numbers(NamedTuple):
    """A factor's columns, by the field that is added to its name."""

    columns: dict[Any, np.ndarray]
    spare: Any = None  # the field that is left out beside an intercept, if they span one
    is_flag: bool = False

    @property
    def spans_intercept(self) -> bool:
        return self.spare is not None

    def coding(self, name: str, reduced: bool) -> Coding:
        fields = [field for field in self.columns if not (reduced and field == self.spare)]
        names = [name if field is None else f"{name}[{field}]" for field in fields]
        return Coding(names, [(j, self.columns[field]) for j, field in enumerate(fields)])


class Codes(NamedTuple):
    """A category as each row's place among its levels."""

    codes: np.ndarray
    levels: list[Any]
    contrasts: Any
    spans_intercept: bool

    def coding(self, name: str, reduced: bool) -> Coding:
        levels, contrasts = self.levels, self.contrasts
        if reduced and len(levels) == 1:
            return Coding([], [])
        try:
            fields = list(contrasts.get_coding_column_names(levels, reduced))
        except ValueError as error:
            raise ValueError(f"cannot code {name}: {error}") from error
        pattern = contrasts.get_factor_format(levels, reduced)
        names = [pattern.format(name=name, field=field) for field in fields]
        if isinstance(contrasts, TreatmentContrasts):  # one entry for a row, however many levels
            place = {field: j for j, field in enumerate(fields)}
            column = np.array([place.get(level, -1) for level in levels])[self.codes]
            return Coding(names, [(column.clip(0), column >= 0)])
        matrix = np.asarray(contrasts.get_coding_matrix(levels, reduced), float)
        return Coding(names, [(j, column[self.codes]) for j, column in enumerate(matrix.T)])


Values = Mapping[str, Numbers | Codes]
# Each row's level in each category or flag; -1 without a design.
type LevelCodes = dict[str, np.ndarray]
# For the categories that a term crosses, (categories, m) the combinations of levels that have rows.
type Cells = dict[tuple[str, ...], np.ndarray]


def level_codes(values: Values, places: Any, length: int) -> LevelCodes:
    """For a table of this length, in which the rows with values are at `places`."""
    found = {}
    for name, value in values.items():
        if isinstance(value, Codes):
            found[name] = np.full(length, -1, np.min_scalar_type(-len(value.levels)))
            found[name][places] = value.codes
        elif value.is_flag:
            found[name] = np.full(length, -1, np.int8)
            found[name][places] = value.columns[None]
    return found


def cells_of(
    blocks: Sequence[Block], coded: Collection[str], categories: Collection[str]
) -> set[frozenset[str]]:
    """The sets of coded factors in which each combination of levels has an effect of its own.

    A flag is a number, so its false level has one only beside the term without that flag.
    """
    terms = {frozenset(name for name, _ in parts) for _, parts in blocks}
    cells = {
        frozenset(f for f in term if f in coded and (f in categories or term - {f} in terms))
        for term in terms
    }
    return set(filter(None, cells))


def in_empty_cells(new: LevelCodes, cells: Cells) -> np.ndarray:
    """Which new rows have a level, or levels that a term crosses, without a fitted row."""
    empty = np.zeros(len(next(iter(new.values()))), bool)
    for names, filled in cells.items():
        if new.keys() >= set(names):
            asked = [new[name] for name in names]
            known = pd.MultiIndex.from_arrays(asked).isin(pd.MultiIndex.from_arrays(filled))
            empty |= (asked[0] >= 0) & ~known
    return empty


def blocks_of(terms: Sequence[Term], values: Values) -> Iterator[Block]:
    """Give each term what the terms before it do not span already."""
    spanned: set[frozenset[Part]] = set()
    for scale, factors in terms:
        choices = [
            [(name, True), None] if values[name].spans_intercept else [(name, False)]
            for name in factors
        ]
        pieces = (tuple(filter(None, choice)) for choice in product(*choices))
        new = [piece for piece in pieces if frozenset(piece) not in spanned]
        spanned.update(map(frozenset, new))
        yield from ((scale, parts) for parts in _joined(new))


def _joined(pieces: Iterable[tuple[Part, ...]]) -> list[tuple[Part, ...]]:
    """A piece, and the same piece times a reduced factor, are that piece times the whole factor."""
    joined: list[tuple[Part, ...]] = []
    for piece in sorted(pieces, key=len):
        for smaller in joined:
            extra = set(piece) - set(smaller)
            if len(piece) == len(smaller) + 1 and len(extra) == 1 and min(extra)[1]:
                whole = tuple((part[0], False) if part in extra else part for part in piece)
                joined = _joined([*(other for other in joined if other != smaller), whole])
                break
        else:
            joined.append(piece)
    return joined


def design_of(
    blocks: Sequence[Block],
    values: Values,
    rows: Sequence[Any],
    order: Any = "C",
    sparse: bool = False,
    expected: int | None = None,
) -> tuple[Any, list[str]]:
    """The finite design, and its columns' names. `rows` labels the rows in errors.

    If it may be `sparse`, one with many dummies is a CSR matrix. It must have `expected` columns.
    """
    codings = {part: values[part[0]].coding(*part) for _, parts in blocks for part in parts}
    width, held = (
        sum(math.prod(len(codings[part][field]) for part in parts) for _, parts in blocks)
        for field in range(len(Coding._fields))
    )
    if expected not in (None, width):
        raise ValueError(f"the formula gives {width} columns here, not {expected}")
    n, sparse = len(rows), sparse and width - held >= MANY_DUMMIES
    size = DESIGN_COPIES * (16 * n * held if sparse else 8 * n * width) + NAME_BYTES * width
    require_memory(size, f"a design of {n:,} rows and {width:,} columns")
    X, names, entries = np.zeros((n, 0 if sparse else width), order=order), list[str](), []
    for scale, parts in blocks:
        block = _crossed([codings[part] for part in parts], scale)
        for column, value in block.entries:
            if not np.all(finite := np.isfinite(value)):
                at_fault = np.broadcast_to(column, n)[finite.argmin()]
                require_finite(value, block.names[at_fault], rows)
            if sparse:
                entries.append((len(names) + column, value))
            else:
                X[np.arange(n) if np.ndim(column) else slice(None), len(names) + column] = value
        names += block.names
    return _compressed(entries, (n, width)) if sparse else X, names


def _compressed(entries: list[tuple[Any, Any]], shape: tuple[int, int]) -> Any:
    columns, values = (
        np.column_stack([np.broadcast_to(part, shape[0]) for part in parts])
        for parts in zip(*entries, strict=True)
    )
    at = np.nonzero(values)
    return coo_array((values[at].astype(float), (at[0], columns[at])), shape).tocsr()


def require_finite(values: np.ndarray, name: str, rows: Sequence[Any]) -> None:
    rule = "the formula must give finite numbers"
    require(np.isfinite(values), values, rule, f"column {name!r} of the formula", rows=rows)


def _crossed(codings: Sequence[Coding], scale: float) -> Coding:
    """All products of columns, in which those of the first coding vary fastest."""
    if not all(coding.names for coding in codings):
        return Coding([], [])
    names, entries = codings[0] if codings else Coding(["Intercept"], [(0, 1.0)])
    with np.errstate(all="ignore"):
        for other in codings[1:]:
            pairs = product(other.entries, entries)
            entries = [(j * len(names) + i, a * b) for (j, b), (i, a) in pairs]
            names = [f"{first}:{second}" for second, first in product(other.names, names)]
    return Coding(names, entries if scale == 1 else [(j, scale * value) for j, value in entries])
