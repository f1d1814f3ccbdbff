"""A formula's rows as a stream, from Parquet or from each process's own frame.

The formula learns its constants and levels in passes over all rows, as it would in memory. Every
chunk then gets the same design.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from qrscale.backend import Backend
from qrscale.backend.hosts import position, require_same
from qrscale.backend.tally import Tally
from qrscale.inputs import census, parquet
from qrscale.inputs.arrays import check_each_weight
from qrscale.inputs.columns import is_missing
from qrscale.inputs.dates import orders_in
from qrscale.inputs.formula.expressions import Columns
from qrscale.inputs.formula.joining import joined
from qrscale.inputs.formula.model import Model, ReadsOtherRows, learn_model
from qrscale.inputs.formula.read import typed
from qrscale.inputs.formula.smooths import has_curve
from qrscale.inputs.formula.terms import Terms, parse
from qrscale.inputs.formula.variables import conformed, numbered
from qrscale.inputs.frames import arrow_to_pandas, by_name, column_names, select
from qrscale.inputs.sample import Chunk, Stream
from qrscale.inputs.source import Source
from qrscale.inputs.values import to_float

# Beside the variables, whose names have backticks, the probe holds these.
WEIGHT, ORIGIN = "weight", "origin"


class Part(NamedTuple):
    """Rows that one thread reads in order: a row group, or some of a frame."""

    place: str
    rows: range  # their numbers there
    frames: Callable[[list[str], int], Iterator[pd.DataFrame]]  # of some columns, up to so long
    complete: bool = False  # known to lack no value


def is_best_streamed(path: Path) -> bool:
    schema, groups = parquet.row_groups(path)
    return 8 * len(schema) * sum(len(group.rows) for group in groups) > census.STREAMED_BYTES


@dataclass(frozen=True)
class Reader:
    terms: Terms
    weights: str | None
    weight_type: str

    @property
    def columns(self) -> list[str]:
        return sorted({*self.terms.columns, *filter(None, [self.weights])})

    def complete(
        self, part: Part, wanted: list[str], width: int
    ) -> Iterator[tuple[pd.DataFrame, np.ndarray]]:
        """Chunks of the rows that have every value, with the count dropped and each column's."""
        first, columns = part.rows.start, wanted if part.complete else self.columns
        for frame in part.frames(columns, census.chunk_rows(width)):
            frame.index, first = pd.RangeIndex(first, first + len(frame)), first + len(frame)
            if part.complete:
                yield frame, np.zeros(0)
                continue
            missing = np.array([is_missing(column) for _, column in frame.items()])
            dropped = missing.any(axis=0)
            counts = np.array([*map(np.count_nonzero, [dropped, *missing])])
            yield frame[~dropped] if counts[0] else frame, counts

    def weighted(self, frame: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray | None]:
        """The rows of positive weight, and their weights."""
        if self.weights is None:
            return frame, None
        w = to_float(by_name(frame)[self.weights], f"column {self.weights!r}", frame.index)
        check_each_weight(w, self.weight_type, frame.index)
        return (frame, w) if w.all() else (frame[w > 0], w[w > 0])

    def variables(self, frame: pd.DataFrame, names: Collection[str], kinds: Any) -> Columns:
        given, columns = by_name(frame), {name: self.terms.variables[name].column for name in names}
        return numbered({name: conformed(given[c], kinds[c]) for name, c in columns.items()})

    def chunks(self, part: Part, model: Model) -> Iterator[Chunk]:
        with _naming(part):
            for complete, _ in self.complete(part, self.columns, len(model.names)):
                frame, w = self.weighted(complete)
                if len(frame):
                    columns = self.variables(frame, self.terms.variables, model.kinds)
                    yield Chunk(*model.arrays(columns, frame.index), w)


def stream_formula(
    formula: str, data: Any, weights: Any, weight_type: str, distributed: bool, progress: Any
) -> tuple[Stream, Source]:
    if not isinstance(weights, str | None):
        raise ValueError("weights must be a column name when the rows are streamed")
    available, parts = _own_parts(data, formula, distributed)
    terms = parse(formula, available, [weights])
    if terms.absorbed:
        raise ReadsOtherRows("absorbed effects need all rows in memory; use stream=False")
    if has_curve(terms.factors.values()):
        raise ReadsOtherRows("s() needs all rows in memory; use stream=False")
    if lags := [variable.label for variable in terms.variables.values() if variable.lag]:
        raise ReadsOtherRows(f"{lags[0]} needs the rows in memory, in order; use stream=False")
    reader = Reader(terms, weights, weight_type)
    select(pd.DataFrame(columns=available), reader.columns, "data")  # names a missing column
    require_same("formula and weights", (formula, weights, weight_type), distributed)
    found, parts, probe = _survey(reader, parts, distributed, progress)
    origins = pd.Index(probe[ORIGIN])
    given = {
        name: probe[name].set_axis(origins).rename(variable.column)
        for name, variable in terms.variables.items()
    }
    columns, kinds = typed(terms, given, {}, None, orders_in(data))

    def gather(names: Collection[str], work: Callable[[Columns], Columns]) -> Columns:
        wanted = sorted({terms.variables[name].column for name in names}) or reader.columns

        def results(part: Part) -> list[Columns]:
            with _naming(part):
                frames = (frame for frame, _ in reader.complete(part, wanted, len(wanted)))
                return [work(reader.variables(f, names, kinds)) for f in frames if len(f)]

        return joined(lambda: Backend(progress).map(results, parts, "learning"), distributed)

    model, X, y, _ = learn_model(terms, kinds, gather, columns, origins, streamed=True)
    stream = Stream(
        found.numbered([partial(reader.chunks, part, model) for part in parts]),
        found.n_rows,
        found.mean_weight if weights else None,
        Chunk(X, y, probe[WEIGHT].to_numpy() if weights else None),
        model.names,
        weight_type,
        distributed,
    )
    dropped, *counts = map(int, found.sums[2:])
    gaps = {repr(name): count for name, count in zip(reader.columns, counts, strict=True) if count}
    table = None if isinstance(data, Path) else data
    return stream, Source(
        found.n_rows + dropped, None, table, model, None, dropped, gaps
    ).watching()


def _survey(
    reader: Reader, parts: list[Part], distributed: bool, progress: Any
) -> tuple[census.Census, list[Part], Columns]:
    """Count the rows, note which parts lack none, and draw a probe."""
    rate = census.probe_rate(sum(len(part.rows) for part in parts), distributed)
    drawn: list[list[Columns]] = [[] for _ in parts]
    surveyed = [part._replace(complete=True) for part in parts]

    def tallies(number: int) -> Iterator[Tally]:
        part = parts[number]
        for complete, counts in reader.complete(part, reader.columns, len(reader.columns)):
            if counts[0]:
                surveyed[number] = part
            frame, w = reader.weighted(complete)
            yield (np.array([len(frame), 0 if w is None else w.sum(), *counts]),)
            if len(frame):
                at = census.drawn(len(frame), rate, number + int(frame.index[0]))
                at = at if len(at) else np.zeros(1, int)  # so that the probe is never empty
                some = by_name(frame.take(at))
                probe = {name: some[v.column] for name, v in reader.terms.variables.items()}
                probe[ORIGIN] = pd.Series([f"{row} of {part.place}" for row in frame.index[at]])
                drawn[number].append(probe if w is None else {**probe, WEIGHT: pd.Series(w[at])})

    pieces = [partial(tallies, number) for number in range(len(parts))]
    found = census.Census(pieces, distributed, progress)
    return found, surveyed, joined(lambda: drawn, distributed)


def _own_parts(data: Any, formula: str, distributed: bool) -> tuple[list[Any], list[Part]]:
    """The names of the columns, and this process's rows."""
    if not isinstance(data, Path):
        return column_names(data), [Part("data", range(len(data)), partial(_slices, data))]
    schema, groups = parquet.row_groups(data, formula)
    require_same("files", [len(group.rows) for group in groups], distributed)
    own, processes = position() if distributed else (0, 1)
    groups = groups[own * len(groups) // processes : (own + 1) * len(groups) // processes]
    return parquet.columns_of(schema), [Part(g.place, g.rows, partial(_frames, g)) for g in groups]


def _slices(table: Any, columns: list[str], size: int) -> Iterator[pd.DataFrame]:
    return (select(table[at : at + size], columns, "data") for at in range(0, len(table), size))


def _frames(group: parquet.RowGroup, columns: list[str], size: int) -> Iterator[pd.DataFrame]:
    return map(arrow_to_pandas, group.batches(columns, size))


@contextmanager
def _naming(part: Part) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {part.place}: {error}") from error
