"""The way back from a sample to the caller's data, for labels and for new data."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inputs import fingerprints
from qrscale.inputs.frames import (
    as_column,
    as_table,
    column_names,
    common_index,
    index_of,
    is_frame,
    narrowed,
    select,
)
from qrscale.inputs.options import require_choice
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.sparsity import as_dense, is_sparse, read_sparse
from qrscale.inputs.values import require, require_finite, to_float
lazy from qrscale.inputs.columns import refuse_rounded_keys, tidy
lazy from qrscale.inputs.formula.model import Model

# A dataclass evaluates its annotations, which without these aliases would load pandas.
type Labels = pd.Index
type Formula = Model

UNSEEN = ("raise", "nan")  # what a level that the fit never saw does to a prediction


@dataclass(frozen=True, eq=False)
class Source:
    """How a sample relates to the data that the caller passed."""

    n_rows: int  # in that data
    index: Labels | None = None  # its row labels
    table: Any = None  # the frame, if it was one
    model: Formula | None = None  # the formula, if there was one
    rows: np.ndarray | None = None  # the positions of the fitted rows; None means all, in order
    n_dropped: int = 0
    gaps: dict[str, int] = field(default_factory=dict)  # how many values each column lacked
    level_codes: dict[str, np.ndarray] = field(default_factory=dict)  # of the formula's categories
    # Of what the caller can still write to: the sample's arrays, and the table's columns.
    checksum: np.ndarray | None = None
    column_checksums: dict[Any, int] = field(default_factory=dict)
    offered: tuple[str, ...] | None = None  # the design's columns, if the fit has only some
    # The part of the table that a pickle holds, if not all. A batch's members share it.
    stored: Any = None

    def watching(self, sample: Sample | Stream | None = None) -> Source:
        """With the checksums of the table, and of a sample that is not a private copy."""
        checksum = None if sample is None else fingerprints.of_sample(sample)
        columns = {} if self.table is None else fingerprints.of_columns(self.table)
        return replace(self, checksum=checksum, column_checksums=columns)

    def toggled(self, sample: Sample | Stream) -> Source:
        """From checksums to their differences from the data's, or back.

        Pickling may lay the data out anew, so it stores the differences: 0 unless they changed.
        """
        checksum, columns = self.checksum, self.column_checksums
        if checksum is not None:
            checksum = checksum ^ fingerprints.of_sample(sample)
        now = fingerprints.of_columns(self.table) if columns else {}
        columns = {name: columns[name] ^ now[name] for name in now if name in columns}
        return replace(self, checksum=checksum, column_checksums=columns)

    def pruned(self) -> Source:
        """With only the columns to be stored."""
        return self if self.stored is None else replace(self, table=self.stored)

    def keeping(self, names: Sequence[Any]) -> Source:
        self.columns(names)  # names one that is missing
        if self.stored is None:
            return self
        return replace(self, stored=narrowed(self.table, [*column_names(self.stored), *names]))

    def without_rows(self) -> Source:
        """With only what `design` needs, and the counts."""
        named = self.model is None and self.table is not None
        return Source(
            self.n_rows,
            table=pd.DataFrame(columns=column_names(self.table)) if named else None,
            model=self.model,
            n_dropped=self.n_dropped,
            gaps=self.gaps,
            level_codes={name: codes[:0] for name, codes in self.level_codes.items()},
            offered=self.offered,
        )

    def changed_arrays(self, sample: Sample | Stream) -> list[str]:
        if self.checksum is not None:
            differs = (self.checksum != 0) & (fingerprints.of_sample(sample) != self.checksum)
            return list(compress(("X", "y", "weights"), differs.any(axis=0)))
        streams_table = isinstance(sample, Stream) and self.changed(self.column_checksums)
        return ["data"] if streams_table else []

    def changed(self, columns: Iterable[Any]) -> list[Any]:
        if not (watched := [name for name in columns if name in self.column_checksums]):
            return []
        now = fingerprints.of_columns(self.table, watched)
        return [name for name in watched if now[name] != self.column_checksums[name]]

    def columns(self, names: Sequence[Any]) -> pd.DataFrame:
        """Columns of the table, as they were at the fit."""
        if changed := self.changed(names):
            raise ValueError(f"column {changed[0]!r} was changed after the fit; fit again")
        try:
            return select(self.table, names, "data")
        except ValueError as error:
            if self.stored is not self.table:
                raise
            raise ValueError(
                f"{error} (a pickle has only the columns used, or given to `keep`)"
            ) from None

    def fitted_rows(self, values: Any) -> Any:
        return values if self.rows is None else values[self.rows]

    def design(
        self, new: Any, names: tuple[str, ...], unseen: str = "raise", sparse: bool = False
    ) -> Any:
        """The design of new data: by formula, by column name or by position, as in the fit.

        If it may be `sparse`, it is so where it was given so or has many dummies.
        """
        require_choice("unseen", unseen, UNSEEN)
        if self.offered is not None:
            X = replace(self, offered=None).design(new, self.offered, unseen, sparse)
            return X[:, np.isin(self.offered, names)]
        if self.model is not None:
            return self.model.design(as_table(new, "new"), unseen, sparse=sparse)
        if self.table is not None and _has_names(new, column_names(self.table)):
            new = select(as_table(new, "new"), column_names(self.table), "new")
        X = read_sparse(new, "new") if is_sparse(new) else to_float(new, "new")
        if X.ndim < 2:
            X = X.reshape((-1, 1) if len(names) == 1 else (1, -1))
        if X.ndim != 2 or X.shape[1] != len(names):
            raise ValueError(f"new must have {len(names)} columns, as X had; got shape {X.shape}")
        if not is_sparse(X):
            require_finite(X, "new", columns=names)
        return X if sparse else as_dense(X)

    def labels(self, value: Any, name: str) -> np.ndarray:
        """One label for each row of the caller's data, given as such or as a column name."""
        if isinstance(value, str):
            if self.table is None:
                raise ValueError(f"{name}={value!r} names a column, but the fit was given arrays")
            value = self.columns([value]).iloc[:, 0]
        if np.shape(value) != (self.n_rows,):
            if self.table is not None and np.asarray(value).dtype.kind == "U":
                raise ValueError(
                    f"{name} takes one column name or {self.n_rows} labels, not several names"
                )
            raise ValueError(
                f"{name} must have length {self.n_rows}, one value for each row of the data; "
                f"got shape {np.shape(value)}"
            )
        common_index(data=self.table, **{name: value})
        if type(value) is np.ndarray:
            return value
        column = as_column(value)
        # With a gap, NumPy would make floats of integers, and long ones would merge.
        return column.to_numpy(object if column.dtype.kind != "f" and column.hasnans else None)

    def row_labels(self, value: Any, name: str) -> np.ndarray:
        """The labels of the fitted rows, none of them missing."""
        labels = self.fitted_rows(self.labels(value, name))
        rows = None if self.index is None else self.fitted_rows(self.index)
        require(~pd.isna(labels), labels, "every fitted row needs a value", name, rows=rows)
        if labels.dtype == object:
            labels = tidy(pd.Series(labels, dtype=object)).to_numpy()
        refuse_rounded_keys(labels, name)
        return labels


def _has_names(new: Any, names: list[Any]) -> bool:
    """Whether new data label their columns: a frame, a dict, or one row of a frame."""
    if is_frame(new) or isinstance(new, Mapping):
        return True
    labels = index_of(new)
    return labels is not None and isinstance(names[0], str) and names[0] in labels


def source_of(sample: Sample | Stream, X: Any, y: Any = None, weights: Any = None) -> Source:
    index = common_index(X=X, y=y, weights=weights)
    return Source(sample.n_rows, index, as_table(X, "X") if is_frame(X) else None)
