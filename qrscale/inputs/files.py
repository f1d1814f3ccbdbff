"""Read a whole table from Parquet, or from delimited text as people save it."""

import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qrscale.inputs import dates, delimited, parquet
from qrscale.inputs.cells import is_measured, is_quantity, mentions, typed
from qrscale.inputs.layout import Layout, layout_of
from qrscale.inputs.messages import listing
from qrscale.inputs.totals import summary_rows

THOUSANDS = r"^[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?$"


def read_table(
    path: Path,
    formula: str = "",
    columns: Sequence[str] = (),
    *,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    date_order: str | None = None,
) -> pd.DataFrame:
    """The table in a file, for a formula and for the other `columns` that the caller names.

    A text file's rows are labelled as a spreadsheet numbers them.
    """
    if parquet.is_parquet(path):
        return parquet.read_whole(path, formula)
    with delimited.naming(path):
        layout = layout_of(path, " ".join([formula, *columns]), delimiter, decimal, encoding)
        keys = [name for name in layout.names if not is_measured(name, formula, columns)]
        if decimal is None:
            numbers = [j for j, name in enumerate(layout.names) if name and name not in keys]
            layout = delimited.with_late_decimal(path, layout, numbers)
        table = read_cells(path, layout, formula, keys)
        frame = typed_frame(table, layout, formula, keys)
        totals, left_out = summary_rows(frame)
        if len(totals):
            rows = f"row{'s' * (len(totals) > 1)} {listing(totals.tolist())}"
            warnings.warn(f"left out {rows} of {path} as totals", stacklevel=3)
            body = frame.index.difference(left_out) - layout.first_row
            layout = layout._replace(first_row=layout.first_row + body[0])
            frame = typed_frame(body_cells(table, body[0], body[-1] + 1), layout, formula, keys)
        if layout.decimal == ",":
            refuse_thousands(frame, formula, columns)
        return with_dates(frame, formula, date_order)


def read_cells(path: Path, layout: Layout, formula: str, keys: Collection[str]) -> pa.Table:
    """The columns, as text where the reader's own types would lose something."""
    # It would drop the leading zeros of a code and round a long key.
    as_text = {
        j
        for j, name in enumerate(layout.names)
        if j in layout.whole and not is_quantity(name, formula)
    }
    table = delimited.read_whole(path, layout, as_text)

    def lost(name: str, column: pa.ChunkedArray) -> bool:
        """The offset of a time, or the spellings of keys such as 1.1 and 1.10, or 12:30."""
        if pa.types.is_floating(column.type) and name in keys:
            return bool(pc.count_distinct(column).as_py() < len(column) - column.null_count)
        if pa.types.is_time(column.type):
            return True
        return bool(getattr(column.type, "tz", None) and mentions(name, formula))

    if again := {j for j, name in enumerate(layout.names) if lost(name, table.column(j))}:
        table = delimited.read_whole(path, layout, as_text | again)
    return table


def body_cells(table: pa.Table, start: int, stop: int) -> pa.Table:
    """Some rows, without the words that only the others had."""
    columns = [
        column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column
        for column in table[start:stop].columns
    ]
    return pa.table(columns, table.column_names)


def typed_frame(
    table: pa.Table, layout: Layout, formula: str, keys: Collection[str]
) -> pd.DataFrame:
    columns = [
        typed(column, not is_quantity(name, formula), name in keys, layout.decimal)
        for name, column in zip(layout.names, table.columns, strict=True)
    ]
    frame = parquet.to_frame(pa.table(columns, table.column_names))
    frame.index += layout.first_row
    return named(frame.dropna(how="all"), layout.names)


def named(frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Without empty nameless columns, or the nameless row labels that R and pandas write first."""
    kept = [
        j for j, name in enumerate(names) if name or (any(names[:j]) and frame.iloc[:, j].count())
    ]
    return frame.iloc[:, kept].set_axis([names[j] or f"column{j + 1}" for j in kept], axis=1)


def refuse_thousands(frame: pd.DataFrame, formula: str, named: Collection[str]) -> None:
    """Beside decimal commas, such text would later be taken for a fraction."""
    for name, column in frame.items():
        if column.dtype.kind == "O" and (name in named or is_measured(name, formula, ())):
            words = pa.array(column.astype(str), pa.string())
            grouped = pc.match_substring_regex(words, THOUSANDS)
            numeric = pc.match_substring_regex(words, r"^[+-]?\d+(\.\d{3})*(,\d+)?$")
            if grouped.true_count and 2 * numeric.true_count > column.count():
                at = pc.index(grouped, True).as_py()
                raise ValueError(
                    f"{column.iloc[at]!r} in column {name!r}, at row {column.index[at]}, has a "
                    "thousands separator, since the decimal mark is a comma; remove the separators"
                )


def with_dates(frame: pd.DataFrame, formula: str, stated: str | None) -> pd.DataFrame:
    """Doubtful dates stay text where they can only serve as labels.

    So do times with offsets that the formula names, since it may read their local clock.
    """
    orders = {}
    for j, (name, column) in enumerate(frame.items()):
        if dates.looks_like_dates(column):
            try:
                times, order, offsets = dates.as_dates(column, stated)
            except ValueError:
                if mentions(".", formula) or is_quantity(name, formula):
                    raise
                continue
            if not (offsets and mentions(name, formula)):
                frame.isetitem(j, times)
            if order:
                orders[name] = order
    if orders:
        frame.attrs[dates.ORDERS] = orders
    return frame
