"""Parquet files, or a folder of them, as one table or in pieces."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.dataset as ds

SUFFIXES = (".parquet", ".pq")
# Without these, the reader holds the whole of a row group, which may be the whole file.
FRUGAL = ds.ParquetFragmentScanOptions(
    pre_buffer=False, use_buffered_stream=True, buffer_size=2**16
)


def is_parquet(path: Path) -> bool:
    return path.is_dir() or path.suffix.lower() in SUFFIXES


@contextmanager
def naming(path: Any) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error


class RowGroup(NamedTuple):
    fragment: Any
    schema: pa.Schema  # of the whole data set
    rows: range  # their numbers in the file

    @property
    def place(self) -> str:
        return self.fragment.path

    def batches(self, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        with naming(self.place):
            yield from self.fragment.to_batches(
                self.schema,
                list(columns),
                batch_size=size,
                batch_readahead=0,
                fragment_scan_options=FRUGAL,
                use_threads=False,
            )


def row_groups(path: Path) -> tuple[pa.Schema, list[RowGroup]]:
    """Every file's footer is read now, so that a bad one is named before any work is done."""
    if not path.exists():
        raise FileNotFoundError(f"there is no file or folder {path}")
    with naming(path):
        dataset = ds.dataset(path, format="parquet", partitioning="hive")
    files, schema = list(dataset.get_fragments()), dataset.schema
    if not files:
        raise ValueError(f"there are no Parquet files in {path}")
    for file in files:
        with naming(file.path):
            if odd := set(file.physical_schema.names) ^ set(files[0].physical_schema.names):
                raise ValueError(
                    f"{file.path} and {files[0].path} have different columns: "
                    f"{', '.join(map(repr, sorted(odd)))} in only one of them"
                )
            schema = pa.unify_schemas([schema, file.physical_schema], promote_options="permissive")
    groups = []
    for file in files:
        first = 0
        for fragment in file.split_by_row_group():
            rows = range(first, first + fragment.row_groups[0].num_rows)
            groups.append(RowGroup(fragment, schema, rows))
            first = rows.stop
    return schema, groups


def read_whole(path: Path) -> Any:
    """The pandas frame of all the files."""
    schema, groups = row_groups(path)
    batches = [b for group in groups for b in group.batches(schema.names, max(len(group.rows), 1))]
    return pa.Table.from_batches(batches, schema).to_pandas()
