"""New data from a file of any length, a block of rows at a time, in the types that a fit saw."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from qrscale.inputs import dates, delimited, parquet
from qrscale.inputs.cells import held_to_numbers, held_to_text
from qrscale.inputs.frames import select
from qrscale.inputs.layout import layout_of

NUMBERS = ("integers", "floats")
TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
PARQUET_ROWS = 2**14  # decoded at once: enough to hide the cost of a call


class Expected(NamedTuple):
    """What a column held in the fit."""

    holds: Literal["text", "integers", "floats", "dates"]
    order: str | None = None  # of day, month and year
    clock: bool = False  # whether the formula reads the local time
    levels: Sequence[str] = ()  # of text


class Block(NamedTuple):
    values: pd.DataFrame  # labelled by the rows' numbers in the file
    verbatim: dict[str, pa.ChunkedArray]


def read_blocks(
    path: Path,
    expected: Mapping[str, Expected],
    verbatim: Sequence[str],
    size: int,
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> Iterator[Block]:
    """At least one block. No value depends on the block that its row falls in."""
    names = list(expected)
    if parquet.is_parquet(path):
        file: TextFile | ParquetFiles = ParquetFiles(path, expected, verbatim)
    else:
        file = TextFile(path, expected, verbatim, delimiter, decimal, encoding)

    def blocks() -> Iterator[Block]:
        for table in _of_size(file.parts(), file.types, size):
            rows, *columns = table.columns
            frame = file.frame(dict(zip(names, columns, strict=False)), pd.Index(rows.to_numpy()))
            yield Block(frame, dict(zip(verbatim, columns[len(names) :], strict=True)))

    orders = {name: date_order or expected[name].order for name in file.written_dates}
    telling = {
        name: dates.telling_dates((block.values[name] for block in blocks()), order)
        for name, order in orders.items()
    }
    for block in blocks():
        for name, order in orders.items():
            column = pd.concat([telling[name], block.values[name]]).rename(name)
            with delimited.naming(path):
                times, _, offsets = dates.as_dates(column, order)
            if not (expected[name].clock and offsets > 1):  # which the fit refuses, as text
                block.values[name] = times.array[len(telling[name]) :]
        yield block


class TextFile:
    """Its rows are numbered as in a spreadsheet."""

    def __init__(
        self,
        path: Path,
        expected: Mapping[str, Expected],
        verbatim: Sequence[str],
        delimiter: str | None,
        decimal: str | None,
        encoding: str | None,
    ) -> None:
        self.path, self.expected, wanted = path, expected, [*expected, *verbatim]
        with delimited.naming(path):
            self.layout = layout_of(path, " ".join(wanted), delimiter, decimal, encoding)
            header = [name or f"column{j + 1}" for j, name in enumerate(self.layout.names)]
            self.values, self.verbatim = _positions(header, expected), _positions(header, verbatim)
            placed = dict(zip(self.values, expected.values(), strict=True))
            if decimal is None:
                numbers = [j for j, own in placed.items() if own.holds in NUMBERS]
                self.layout = delimited.with_late_decimal(path, self.layout, numbers)
            self.labels = {
                j: delimited.bare_labels(path, self.layout, j, own.levels)
                for j, own in placed.items()
            }
        self.types = [pa.string()] * len(wanted)
        self.written_dates = [name for name in expected if expected[name].holds == "dates"]

    def parts(self) -> Iterator[list[pa.Array]]:
        with delimited.naming(self.path):
            yield from delimited.read_parts(
                self.path, self.layout, self.values, self.verbatim, self.labels
            )

    def frame(self, columns: Mapping[str, pa.ChunkedArray], rows: pd.Index) -> pd.DataFrame:
        with delimited.naming(self.path):
            return _frame({name: self._held(name, columns[name], rows) for name in columns}, rows)

    def _held(self, name: str, cells: pa.ChunkedArray, rows: pd.Index) -> pa.Array:
        holds, decimal = self.expected[name].holds, self.layout.decimal
        if holds not in NUMBERS:
            return held_to_text(cells)

        def first(count: int) -> pa.Array | None:
            return held_to_numbers(cells[:count], holds == "integers", decimal)

        if (numbers := first(len(cells))) is not None:
            return numbers
        at = bisect_left(range(len(cells)), True, key=lambda at: first(at + 1) is None)
        word = cells[at].as_py()
        marked = set(word) & set(".,") - {decimal}
        advice = f"; remove any thousands separators, or give a --decimal other than {decimal!r}"
        raise ValueError(
            f"{word!r} in column {name!r}, at row {rows[at]}, is not a plain number, as those of "
            f"the fit were{advice if marked else ''}"
        )


class ParquetFiles:
    """Their rows are numbered from 0, through all the files. Their columns have types already."""

    def __init__(
        self, path: Path, expected: Mapping[str, Expected], verbatim: Sequence[str]
    ) -> None:
        numbers = [name for name in expected if expected[name].holds in NUMBERS]
        schema, self.groups = parquet.row_groups(path, " ".join(numbers))
        self.wanted = [*expected, *verbatim]
        with delimited.naming(path):
            self.types = [_decoded(schema.types[j]) for j in _positions(schema.names, self.wanted)]
        self.written_dates = [
            name
            for name, kind in zip(expected, self.types, strict=False)
            if expected[name].holds == "dates" and kind in TEXT_TYPES
        ]

    def parts(self) -> Iterator[list[pa.Array]]:
        first = 0
        for group in self.groups:
            for batch in group.batches(list(dict.fromkeys(self.wanted)), PARQUET_ROWS):
                rows = pa.array(np.arange(first, first := first + len(batch)))
                yield [rows, *(batch[name] for name in self.wanted)]

    def frame(self, columns: Mapping[str, pa.ChunkedArray], rows: pd.Index) -> pd.DataFrame:
        return _frame(columns, rows)


def _decoded(kind: pa.DataType) -> pa.DataType:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _positions(header: Sequence[str], names: Iterable[str]) -> list[int]:
    places = pd.DataFrame([range(len(header))], columns=header)
    return select(places, list(names), "it").iloc[0].tolist()


def _frame(columns: Mapping[str, pa.Array], rows: pd.Index) -> pd.DataFrame:
    if not columns:
        return pd.DataFrame(index=rows)
    return parquet.to_frame(pa.table(dict(columns))).set_axis(rows)


def _of_size(
    parts: Iterable[list[pa.Array]], types: Sequence[pa.DataType], size: int
) -> Iterator[pa.Table]:
    """The same rows in tables of one size, and then the rest."""
    schema = pa.schema([(str(j), kind) for j, kind in enumerate([pa.int64(), *types])])
    waiting = schema.empty_table()
    for columns in parts:
        waiting = pa.concat_tables([waiting, pa.table(columns, schema=schema)])
        while len(waiting) > size:
            yield waiting[:size]
            waiting = waiting[size:]
    yield waiting
