"""The cells of a text file whose layout is known, all at once or a part at a time."""

import csv
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from qrscale.inputs.cells import MISSING
from qrscale.inputs.layout import FRACTION, Layout, decimal_mark
from qrscale.inputs.messages import counted

# By a part of Arrow's message.
CAUSES = {
    "straddl": "a quote is never closed, or a row is over 1 MB",
    "invalid UTF8": "not all of it is utf-8 text; give the --encoding",
}


@contextmanager
def naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, LookupError, csv.Error) as error:
        cause = next((plain for part, plain in CAUSES.items() if part in str(error)), error)
        raise ValueError(f"cannot read {path}: {cause}") from error


def with_late_decimal(path: Path, layout: Layout, numbers: Sequence[int]) -> Layout:
    """With the mark of the first fractions, if the head showed none among these positions."""
    assumed = layout.decimal == "." and layout.delimiter != ","
    if assumed and numbers and set(numbers) <= set(layout.whole):
        for part in _open(path, layout, MISSING, numbers, None):
            cells = pc.utf8_trim_whitespace(pa.concat_arrays(part.columns))
            fractions = cells.filter(pc.match_substring_regex(cells, f"^{FRACTION.pattern}$"))
            if len(fractions):
                return layout._replace(
                    decimal=decimal_mark([fractions.to_pylist()], layout.delimiter)
                )
    return layout


def read_whole(path: Path, layout: Layout, as_text: Collection[int]) -> pa.Table:
    """In Arrow's own types, but for the columns at some positions."""
    types = {str(j): pa.dictionary(pa.int32(), pa.string()) for j in as_text}
    table = pa.csv.read_csv(path, *_options(layout, MISSING, types))
    for name, column in zip(layout.names, table.columns, strict=True):
        if column.type == pa.binary():
            raise ValueError(f"column {name!r} is not {layout.encoding} text; give the --encoding")
    if len(table):
        _require_closed(table.columns[-1][-1].as_py(), layout.first_row + len(table) - 1, layout)
    return table


def read_parts(
    path: Path,
    layout: Layout,
    values: Sequence[int],
    verbatim: Sequence[int],
    labels: Mapping[int, Sequence[str]],
) -> Iterator[list[pa.Array]]:
    """The numbers of the rows that are not blank, and their text at two lists of positions.

    Among the `values`, a mark such as NA is null unless it is quoted or one of that position's
    `labels`. Arrow nulls marks in all columns or none, so a second reader runs beside the first.
    """
    skipped: list[int] = []  # lines of white space, which Arrow passes over
    everything = _open(path, layout, [""], [], skipped.append)
    marked = _open(path, layout, MISSING, values, None)
    first, last_cell, filled, gaps = layout.first_row, None, layout.first_row - 1, 0
    for cells, own in zip(everything, marked, strict=True):
        if not len(cells):
            continue
        numbers = np.setdiff1d(first + np.arange(len(cells) + len(skipped)), skipped, True)
        numbers = numbers[: len(cells)]
        first, last_cell = numbers[-1] + 1, cells.columns[-1][-1].as_py()
        skipped[:] = [number for number in skipped if number >= first]
        read = (_with_labels(own[str(j)], cells[j], labels[j], layout.names[j]) for j in values)
        columns = [pa.array(numbers), *read, *(cells[j] for j in verbatim)]
        if (blank := _blank(cells)).any():
            columns, numbers = [column.filter(~blank) for column in columns], numbers[~blank]
        if len(numbers):
            filled, gaps = numbers[-1], gaps + numbers[-1] - filled - len(numbers)
            yield columns
    _require_closed(last_cell, first - 1, layout)
    if gaps:
        warnings.warn(f"left out {counted(gaps, 'blank row')} of {path}", stacklevel=1)


def bare_labels(path: Path, layout: Layout, position: int, levels: Sequence[str]) -> list[str]:
    """The marks among a column's levels, if the file has no other way to write them.

    One that quotes its text, as R does, means a missing value by a mark without quotes.
    """
    if not (marks := [level for level in levels if level in MISSING]):
        return []
    plain = [*marks, *filter(str.isalnum, levels)]  # which no writer needs to quote
    parts = _open(path, layout, plain, [position], None)
    return [] if any(pc.is_in(part[0], pa.array(plain)).true_count for part in parts) else marks


def _with_labels(marked: pa.Array, cells: pa.Array, labels: Sequence[str], name: str) -> pa.Array:
    for label in labels:
        if (found := pc.equal(cells, label)).true_count:
            marked = pc.if_else(found, cells, marked)
            message = f"took {label} in column {name!r} as the fit's level, not as a missing value"
            warnings.warn(message, stacklevel=1)
    return marked


def _open(
    path: Path,
    layout: Layout,
    marks: list[str],
    positions: Sequence[int],
    on_skip: Callable[[int], None] | None,
) -> Iterator[pa.RecordBatch]:
    """Text at these positions, or at all if there are none."""
    types = {str(j): pa.string() for j in range(len(layout.names))}
    read, parse, convert = _options(layout, marks, types, on_skip)
    read.use_threads = False  # so that Arrow knows the numbers of the rows
    convert.include_columns = list(map(str, positions))
    with pa.csv.open_csv(path, read, parse, convert) as reader:
        yield from reader


def _options(
    layout: Layout,
    marks: list[str],
    types: dict[str, pa.DataType],
    on_skip: Callable[[int], None] | None = None,
) -> tuple[Any, Any, Any]:
    """Columns are named by their positions, since Arrow confuses columns of one name."""

    def judge(row: Any) -> str:
        if row.text.strip():
            return "error"
        if on_skip:
            on_skip(row.number)
        return "skip"

    positions = list(map(str, range(len(layout.names))))
    return (
        pa.csv.ReadOptions(
            column_names=positions,
            skip_rows_after_names=layout.first_row - 1,
            encoding=layout.encoding,
        ),
        pa.csv.ParseOptions(
            delimiter=layout.delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,  # they count in the row numbers
            invalid_row_handler=judge,
        ),
        pa.csv.ConvertOptions(
            decimal_point=layout.decimal,
            null_values=marks,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
            column_types=types | ({positions[-1]: pa.null()} if layout.spare_field else {}),
        ),
    )


def _blank(cells: pa.RecordBatch) -> np.ndarray:
    """Which rows have nothing but white space. A quoted empty cell is something."""
    blank = np.ones(len(cells), bool)
    for column in cells.columns:
        if blank.any() and column.type == pa.string():
            spaces = pc.match_substring_regex(column, r"^[\s\x00]+$").fill_null(True)
            blank &= spaces.to_numpy(zero_copy_only=False)
    return blank


def _require_closed(last: Any, row: int, layout: Layout) -> None:
    """An open quote takes all later rows into the last cell."""
    if isinstance(last, str) and layout.delimiter in last.partition("\n")[2] and last[-1] == "\n":
        raise ValueError(f"a quote in row {row} is never closed")
