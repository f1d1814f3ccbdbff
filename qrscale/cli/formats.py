"""Results as CSV, JSON or Parquet, in a file or on standard output."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
lazy import pyarrow.parquet as pq

from qrscale.inputs.parquet import to_frame
from qrscale.results import export
from qrscale.results.writing import drafted, print_parts

# A signed number, such as the id -5, is no formula.
FORMULA = rf"^[{re.escape(''.join(export.FORMULA_STARTS))}]"
SIGNED_NUMBER = r"^[+-]\d+([.,]\d+)?$"


def write_report(report: Any, as_table: bool, output: Path | None) -> None:
    """A fit or a summary, which is printed `as_table` or else as CSV."""
    if output is None and as_table:
        _write([f"{report.to_text()}\n".encode()], output)
    elif _suffix(output) == ".parquet":
        _write([report.to_frame().to_parquet(index=False)], output)
    else:
        as_text = export.as_json if _suffix(output) == ".json" else export.as_csv
        _write([as_text(report.to_frame()).encode()], output)


def write_predictions(tables: Iterator[pa.Table], output: Path | None) -> None:
    """One table at a time. There is at least one."""
    first = next(tables)
    tables = chain([first], tables)
    if output and _suffix(output) == ".parquet":
        with drafted(output) as draft, pq.ParquetWriter(draft, first.schema) as file:
            for table in tables:
                file.write_table(table)
    elif _suffix(output) == ".json":
        _write(_json_list(tables), output)
    else:
        header = export.as_csv(pd.DataFrame(columns=first.column_names)).encode()
        _write(chain([header], map(_csv_rows, tables)), output)


def _suffix(output: Path | None) -> str:
    return "" if output is None else output.suffix.lower()


def _write(parts: Iterable[bytes], output: Path | None) -> None:
    if output is None:
        print_parts(parts)
    else:
        with drafted(output) as draft, draft.open("wb") as file:
            file.writelines(parts)


def _json_list(tables: Iterable[pa.Table]) -> Iterator[bytes]:
    for at, table in enumerate(tables):
        records = export.as_json(to_frame(table)).strip("[]\n")
        yield f"{',' if at else '['}\n{records}".encode()
    yield b"\n]\n"


def _csv_rows(table: pa.Table) -> bytes:
    """Arrow writes numbers over ten times as fast as pandas."""
    sink = pa.BufferOutputStream()
    inert = pa.table(list(map(_inert, table.columns)), table.column_names)
    inert = inert.combine_chunks()  # for an empty chunk, pyarrow 27 writes uninitialised memory
    pa.csv.write_csv(inert, sink, pa.csv.WriteOptions(include_header=False))
    return sink.getvalue().to_pybytes()


def _inert(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """With an apostrophe before text that a spreadsheet would run."""
    if pa.types.is_primitive(column.type):
        return column
    text = column.cast(pa.string())
    guarded = pc.replace_substring_regex(text, FORMULA, r"'\0")
    return pc.if_else(pc.match_substring_regex(text, SIGNED_NUMBER), text, guarded)
