"""A formula's rows as a stream, from Parquet or from each process's own frame.

The formula learns its levels and knots once, from a probe that has random rows, a row for each
level of each category, and the extremes of each number. Every chunk then gets the same design.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import narwhals
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qrscale.backend.hosts import position, require_same
from qrscale.backend.tally import Tally
from qrscale.problem import census, parquet
from qrscale.problem.formula import Model, read_formula
from qrscale.problem.formula_terms import parse, usage_of
from qrscale.problem.frames import select
from qrscale.problem.inputs import check_each_weight
from qrscale.problem.sample import Chunk, Stream
from qrscale.problem.source import Source
from qrscale.problem.values import to_float

ORIGIN = "\0origin"  # a column of the probe that says where each row is from, for messages
MOST_LEVELS = 10_000  # a column with more values is no category


class OwnFrame(NamedTuple):
    """A frame in memory, read as a `parquet.RowGroup` is."""

    table: pa.Table
    rows: range
    place: str = "data"

    def batches(self, columns: Sequence[str], size: int) -> Iterator[pa.RecordBatch]:
        return self.table.select(columns).to_batches(size)


def is_best_streamed(path: Path) -> bool:
    schema, groups = parquet.row_groups(path)
    return 8 * len(schema) * sum(len(group.rows) for group in groups) > census.STREAMED_BYTES


@dataclass(frozen=True)
class Reader:
    columns: list[str]
    weights: str | None
    weight_type: str

    def usable(
        self, group: Any, size: int, whole: bool = False
    ) -> Iterator[tuple[pa.RecordBatch, pd.Index, Any, int]]:
        """Complete rows of positive weight: with their numbers, weights, and the count dropped."""
        first = group.rows.start
        for batch in group.batches(self.columns, size):
            rows, first = pd.RangeIndex(first, first + len(batch)), first + len(batch)
            gaps = [
                pc.is_null(column, nan_is_null=True) for column in ([] if whole else batch.columns)
            ]
            length = len(batch)
            if any(gap.true_count for gap in gaps):
                complete = ~np.any(gaps, axis=0)
                batch, rows = batch.filter(complete), rows[complete]
            dropped, w = length - len(batch), None
            if self.weights:
                w = to_float(batch[self.weights], f"column {self.weights!r}", rows)
                check_each_weight(w, self.weight_type, rows)
                if not w.all():
                    batch, rows, w = batch.filter(w > 0), rows[w > 0], w[w > 0]
            yield batch, rows, w, dropped

    def chunks(self, group: Any, count: int, model: Model) -> Iterator[Chunk]:
        size = census.chunk_rows(len(model.spec.column_names))
        try:
            for batch, rows, w, _ in self.usable(group, size, whole=count == len(group.rows)):
                if len(rows):
                    frame = batch.to_pandas(
                        use_threads=False, split_blocks=True, ignore_metadata=True
                    )
                    yield Chunk(*model.arrays(frame.set_axis(rows)), w)
        except ValueError as error:
            raise ValueError(f"in {group.place}: {error}") from error


def stream_formula(
    formula: str, data: Any, weights: Any, weight_type: str, distributed: bool, progress: Any
) -> tuple[Stream, Source]:
    if not isinstance(weights, str | None):
        raise ValueError("weights must be a column name when the rows are streamed")
    schema, groups = _own_groups(data, distributed)
    available = parquet.columns_of(schema)
    usages = [
        usage_of(side, available) for side in parse(formula, [n for n in available if n != weights])
    ]
    used = {*usages[0].columns, *usages[1].columns, *filter(None, [weights])}
    select(pd.DataFrame(columns=available), sorted(used), "data")
    columns = [name for name in available if name in used]  # in the order that "." gives them
    require_same("formula and weights", (formula, weights, weight_type), distributed)
    reader, declared = Reader(columns, weights, weight_type), usages[1].declared
    rate = census.probe_rate(sum(len(group.rows) for group in groups), distributed)

    def tallies(number: int) -> Iterator[Tally]:
        place = groups[number].place
        for batch, rows, w, dropped in reader.usable(
            groups[number], census.chunk_rows(len(columns))
        ):
            some = census.drawn(len(batch), rate, number + int(rows[:1].to_numpy().sum()))
            sums = np.array([len(batch), 0 if w is None else w.sum(), dropped])
            kept = (
                batch.take(at).append_column(
                    ORIGIN, pa.array([f"{row} of {place}" for row in rows[at]], pa.string())
                )
                for at in (some, _witnesses(batch, declared))
            )
            yield sums, *(part for rows in kept for part in _packed(rows))

    pieces = [partial(tallies, number) for number in range(len(groups))]
    found = census.Census(pieces, distributed, progress)
    random, witnesses = _unpacked(*found.kept[:2]), _unpacked(*found.kept[2:])
    if len(random) < found.n_rows:
        random = pa.concat_tables(
            [random, witnesses.take(_witnesses(witnesses.drop_columns(ORIGIN), declared))],
            promote_options="permissive",
        )
    frame = random.to_pandas(ignore_metadata=True).set_index(ORIGIN)
    probe, source = read_formula(formula, frame, weights, weight_type)
    assert source.model is not None
    _require_rowwise(source.model, frame, (probe.X, probe.y))
    stream = Stream(
        found.numbered(
            [
                partial(reader.chunks, *pair, source.model)
                for pair in zip(groups, found.counts, strict=True)
            ]
        ),
        found.n_rows,
        found.mean_weight if weights else None,
        Chunk(probe.X, probe.y, probe.weights),
        probe.names,
        weight_type,
        distributed,
    )
    dropped = int(found.sums[2])
    return stream, Source(found.n_rows + dropped, model=source.model, n_dropped=dropped)


def _own_groups(data: Any, distributed: bool) -> tuple[pa.Schema, Sequence[Any]]:
    if not isinstance(data, Path):
        table = narwhals.from_native(data).to_arrow()
        return table.schema, [OwnFrame(table, range(len(table)))]
    schema, groups = parquet.row_groups(data)
    require_same("files", [len(group.rows) for group in groups], distributed)
    own, processes = position() if distributed else (0, 1)
    return schema, groups[own * len(groups) // processes : (own + 1) * len(groups) // processes]


def _witnesses(rows: Any, declared: frozenset[str]) -> np.ndarray:
    """The first row with each value of a category, and those with each number's extremes."""
    found = [np.zeros(0, int)]
    for name in rows.column_names if len(rows) else ():
        column = rows[name]
        number = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if number or pa.types.is_temporal(column.type):
            values = np.asarray(column)
            found.append(np.array([values.argmin(), values.argmax()]))
        if not number or name in declared:
            found.append(np.flatnonzero(~column.to_pandas().duplicated())[:MOST_LEVELS])
    return np.unique(np.concatenate(found))


def _packed(batch: pa.RecordBatch) -> tuple[np.ndarray, np.ndarray]:
    """Rows as bytes and their count, which a tally can carry."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    message = np.frombuffer(sink.getvalue(), np.uint8)
    return message, np.array([len(message)])


def _unpacked(messages: np.ndarray, sizes: np.ndarray) -> pa.Table:
    parts = np.split(messages, sizes.cumsum()[:-1])
    tables = [pa.ipc.open_stream(part.tobytes()).read_all() for part in parts]
    return pa.concat_tables(tables, promote_options="permissive")


def _require_rowwise(model: Model, frame: pd.DataFrame, whole: Tally) -> None:
    """A term such as x - x.mean() would silently mean something else in each chunk."""
    for part in filter(len, np.array_split(np.arange(len(frame)), 2)):
        for mine, expected in zip(model.arrays(frame.iloc[part]), whole, strict=True):
            if (abs(mine - expected[part]) > 1e-12 * abs(expected).max(0)).any():
                raise ValueError(
                    "the formula computes a row from other rows, which cannot be streamed; "
                    "use center() or scale(), or stream=False"
                )
