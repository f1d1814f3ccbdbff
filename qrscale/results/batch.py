"""Many fits as arrays: a stack of problems, the groups of a frame, or a path of penalties."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inputs.frames import as_table, index_of, select
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.options import require_choice
from qrscale.inputs.sample import Sample
from qrscale.inputs.source import UNSEEN, Source
from qrscale.inputs.sparsity import is_sparse
from qrscale.inputs.values import require_finite, to_float
from qrscale.models import Solution
from qrscale.results import tables
from qrscale.results.dependence import warn_of_undetermined
from qrscale.results.fit import Fit
from qrscale.results.outline import SAVE_SUMMARY, Outline, has_sparse_design, without_rows
from qrscale.results.result import Result
lazy from qrscale.inputs.group_keys import find_groups, number_groups, read_keys
lazy from qrscale.inputs.held_out import read_responses
lazy from qrscale.results.batch_bootstrap import BatchBootstrap, bootstrap_batch
lazy from qrscale.results.batch_plots import plot_batch, plot_path
lazy from qrscale.results.batch_summary import BatchSummary, summarize_batch
lazy from qrscale.results.conformal import adjustments_of_each, usable_rows
lazy from qrscale.results.distribution import Distribution

MEMBERS_PRINTED = 10


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Result):
    """B fits. Arrays lead with an axis in the order of `keys`; `batch[key]` is one Fit."""

    sample: Sample
    keys: Any  # a range, or a pandas index of groups

    noun = "problem"

    @property
    def rank(self) -> np.ndarray:
        return self.kept.sum(axis=-1)

    @property
    def empty(self) -> np.ndarray:
        """(B,) whether a member had no row of positive weight, and so has no fit."""
        return np.isnan(self.solution.objective).all(axis=-1)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, key: Any) -> Fit:
        return self._fit_at(self._position(key))

    def __iter__(self) -> Iterator[Fit]:
        return (fit for _, fit in self.items())

    def __contains__(self, key: Any) -> bool:
        return key in self.keys

    def items(self) -> Iterator[tuple[Any, Fit]]:
        """The key and the Fit of every member that is not empty."""
        keys = list(self.keys)
        return ((keys[i], self._fit_at(i)) for i in np.flatnonzero(~self.empty).tolist())

    def predict(self, new: Any, rearrange: bool = False, *, unseen: str = "raise") -> np.ndarray:
        """Every member's quantiles, (B, rows, k), for new data that all share."""
        if is_sparse(new):
            X = self.source.design(new, self.names, unseen, sparse=True)
            values = np.array([X @ coef.T for coef in self._coef_or_zero()])
        else:
            X = self.design(new, unseen=unseen)
            values = X @ self._coef_or_zero().mT
        undetermined = np.zeros(values.shape[:2], bool)
        for i in np.flatnonzero(self._doubtful({})).tolist():
            undetermined[i] = self._fit_at(i)._undetermined(X[i] if X.ndim == 3 else X, {})
        if unseen != "nan" and undetermined.any():
            warn_of_undetermined(self._named(np.flatnonzero(undetermined.any(axis=1))))
        values[undetermined] = np.nan
        return self._predictions(self._adjusted(values, np.s_[:, None]), rearrange)

    def summary(self, se: str | None = None, **options: Any) -> BatchSummary:
        """`Fit.summary` of each member. One that allows no inference gets NaN and is named."""
        if not isinstance(self.sample, Outline):
            return summarize_batch(self, se, **options)
        held = [i for i, member in self.sample.members.items() if member.summary is not None]
        if not held:
            raise without_rows(SAVE_SUMMARY)
        return BatchSummary(self, {i: self._fit_at(i).summary(se, **options) for i in held})

    def bootstrap(
        self, draws: int = 200, *, scheme: str = "weighted", cluster: Any = None, seed: Any = None
    ) -> BatchBootstrap:
        """`Fit.bootstrap` of each member, with draws that are independent of the others'."""
        return bootstrap_batch(self, draws, seed, scheme=scheme, cluster=cluster)

    def distribution(self, new: Any, *, unseen: str = "raise") -> Distribution:
        """`Fit.distribution` for the B x rows of `predict`: one member's rows after another's."""
        values = self.predict(new, unseen=unseen).reshape(-1, self.tau.size)
        rows = len(values) // len(self)

        def place(at: int) -> str:
            return f"new, at row {at % rows} for {self._named([at // rows])}"

        return self._distribution(values, None, unseen, place)

    def plot(self, columns: Any = None, **options: Any) -> Any:
        """Draw each coefficient `across` "tau" or the "members". Takes the options of `summary`."""
        return plot_batch(self, columns, **options)

    def tidy(self, **columns: np.ndarray) -> pd.DataFrame:
        frame = super().tidy(**columns)
        keys = self._key_frame().take(np.arange(len(self)).repeat(len(frame) // len(self)))
        keys = keys.rename(columns=lambda name: f"{name}_key" if name in frame else name)
        return pd.concat([keys.reset_index(drop=True), frame], axis=1)

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        empty = self.empty
        if empty.any():
            yield f"no rows to fit, so NaN coefficients, in {self._named(np.flatnonzero(empty))}"
        if (dropped := ~self.kept & ~empty[:, None]).any():
            members = self._named(np.flatnonzero(dropped.any(axis=1)))
            names = listing([self.names[j] for j in np.flatnonzero(dropped.any(axis=0))])
            yield f"too few rows or collinear columns in {members}; NaN coefficients among {names}"
        if (unsolved := self._unsolved() & ~empty[:, None]).any():
            members = self._named(np.flatnonzero(unsolved.any(axis=1)))
            yield f"{self._unsolved_caveat(unsolved.any(axis=0))} in {members}"

    def _calibration_caveats(self) -> Iterator[str]:
        assert self.conformal is not None
        if len(short := np.flatnonzero(np.isnan(self.conformal[:, 0]) & ~self.empty)):
            yield f"too few held-out rows to calibrate {self._named(short)}, so NaN is predicted"

    def _adjustments(self, new: Any, y: Any, **options: Any) -> np.ndarray:
        predicted = self.predict(new, **options).reshape(len(self), -1, self.tau.size)
        y = read_responses(self.source, new, y, members=len(self))
        members = np.flatnonzero(~self.empty).tolist()
        usable = usable_rows(y[members], predicted[members])
        shares = ((i, y[i, own], predicted[i, own]) for i, own in zip(members, usable, strict=True))
        return adjustments_of_each(shares, len(self), self.tau.reshape(-1))

    def _outline(self) -> Outline:
        codes = {} if self.penalty is None else self.source.level_codes
        doubtful = np.flatnonzero(self._doubtful(codes)).tolist()
        members = {i: self._fit_at(i)._outline() for i in doubtful}
        return replace(super()._outline(), members=members)

    def _summarised(self, outline: Outline, summary: Any) -> Outline:
        self._require_own(summary._batch if isinstance(summary, BatchSummary) else None)
        members = {i: replace(own, summary=None) for i, own in outline.members.items()}
        for i, own in summary._own.items():
            members[i] = self._fit_at(i)._without_rows(own).sample  # type: ignore[assignment]
        return replace(outline, members=members)

    def _table(self) -> tables.Table:
        heading = self._heading(f"Quantile regression of {counted(len(self), self.noun)}")
        if len(self) > MEMBERS_PRINTED:
            heading.append(f"The first {MEMBERS_PRINTED} are shown; to_frame() has all.")
        keys = self._labels(MEMBERS_PRINTED)
        rows = [f"{key}  {tau}" for key in keys for tau in tables.tau_labels(self.tau)]
        coef = self.solution.coef[:MEMBERS_PRINTED]
        return tables.of_coefficients(heading, rows, self.names, coef.reshape(len(rows), -1))

    def _coef_or_zero(self) -> np.ndarray:
        return np.where(self.empty[:, None, None], np.nan, super()._coef_or_zero())

    def _each_by_its_own(self, X: Any, members: np.ndarray) -> np.ndarray:
        """The quantiles (rows, k) of a design, given the member for each row."""
        by_quantile = self._coef_or_zero().swapaxes(0, 1)
        if not is_sparse(X):
            values = np.column_stack([np.vecdot(X, coef[members]) for coef in by_quantile])
            return self._adjusted(values, members)
        entries = X.tocoo()
        row, column = entries.coords
        terms = (entries.data * coef[members[row], column] for coef in by_quantile)
        values = np.column_stack([np.bincount(row, own, len(members)) for own in terms])
        return np.where(self.empty[members, None], np.nan, self._adjusted(values, members))

    def _doubtful(self, codes: dict[str, np.ndarray]) -> np.ndarray:
        """(B,) the members that may leave some new rows undetermined."""
        return (~self.kept.all(axis=1) | bool(codes)) & ~self.empty

    def _named(self, members: Any) -> str:
        keys = list(self.keys)
        return f"{self.noun}{'s' * (len(members) > 1)} {listing(members, lambda i: repr(keys[i]))}"

    def _key_frame(self) -> pd.DataFrame:
        return pd.DataFrame({self.noun: self.keys})

    def _labels(self, most: int | None = None) -> list[str]:
        keys = self._key_frame()[:most].astype(str)
        return [", ".join(key) for key in keys.to_numpy()]

    def _scale(self) -> tuple[Any, str] | None:
        """Where the members lie on an axis, and its name, if they have an order."""
        return None

    def _position(self, key: Any) -> int:
        if not isinstance(key, int | np.integer):
            raise TypeError(f"a {self.noun} is picked by its position; got {key!r}")
        if not -len(self) <= key < len(self):
            raise IndexError(f"there are {counted(len(self), self.noun)}; got position {key}")
        return self.keys[key]

    def _fit_at(self, i: int) -> Fit:
        solution = Solution(*(part[i] for part in self.solution))
        if np.isnan(solution.objective).all():
            raise ValueError(f"{self._named([i])} has no rows to fit")
        sample: Any
        if isinstance(self.sample, Outline):
            sample, source = self.sample.member(i, self._n_rows_at(i)), self.source
        else:
            sample, source = self._rows_at(i)
        conformal = None if self.conformal is None else self.conformal[i]
        described = self.tau, sample, source, self.options, self._penalty_at(i)
        return Fit(solution, *described, conformal=conformal)

    def _rows_at(self, i: int) -> tuple[Sample, Source]:
        return self.sample, self.source

    def _n_rows_at(self, i: int) -> int:
        return self.sample.n_rows

    def _penalty_at(self, i: int) -> np.ndarray | None:
        return self.penalty


class Stack(Batch):
    """Problems of one size, from `fit_batch`."""

    def design(self, new: Any, *, unseen: str = "raise") -> np.ndarray:
        """A shared (rows, p) design, or (B, rows, p) with one for each problem."""
        if np.ndim(new) < 3:
            return super().design(new, unseen=unseen)
        require_choice("unseen", unseen, UNSEEN)
        X = to_float(new, "new")
        if X.ndim != 3 or X.shape[::2] != (len(self), len(self.names)):
            expected = f"({len(self)}, rows, {len(self.names)})"
            raise ValueError(f"new must have shape {expected}; got {X.shape}")
        require_finite(X, "new", columns=self.names)
        return X

    def _rows_at(self, i: int) -> tuple[Sample, Source]:
        X, y, weights = self.sample.X, self.sample.y, self.sample.weights
        checksum = None if self.source.checksum is None else self.source.checksum[[i]]
        X = np.asarray(X)[i] if X.ndim == 3 else np.asarray(X)
        weights = weights[i] if weights is not None and weights.ndim == 2 else weights
        sample = replace(self.sample, X=X, y=y[i], weights=weights)
        return sample, replace(self.source, checksum=checksum)


def rows_by_group(groups: np.ndarray, wanted: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """The `wanted` (B,) groups that have rows, with those. A row of no group has -1."""
    rows = np.flatnonzero(wanted[groups] & (groups >= 0))
    rows = rows[groups[rows].argsort()]
    shares = filter(len, np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1))
    return ((groups[own[0]], own) for own in shares)


@dataclass(frozen=True, eq=False, repr=False)
class Groups(Batch):
    """The groups of a frame, from `rq(..., by=)`. The sample's rows are sorted by group."""

    bounds: np.ndarray  # (B + 1,) group g is bounds[g]:bounds[g + 1]
    dropped: np.ndarray  # (B,) rows with missing values

    noun = "group"

    @property
    def n_rows(self) -> np.ndarray:
        return np.diff(self.bounds)

    def __contains__(self, key: Any) -> bool:
        return key in self.keys or self._find(key) >= 0

    def predict(
        self, new: Any, rearrange: bool = False, *, by: Any = None, unseen: str = "raise"
    ) -> np.ndarray:
        """The (rows, k) quantiles of new data, each row by the fit of its own group.

        The groups are read from the columns that the fit was grouped by, unless `by` gives them.
        A group or a level that the fit never saw is an error, or with `unseen="nan"` gives NaN.
        """
        require_choice("unseen", unseen, UNSEEN)
        table = as_table(new, "new")
        own, groups = self._groups_of(table, by, unseen)
        values, undetermined = self._quantiles(table, unseen, own, groups)
        if unseen != "nan" and undetermined.any():
            warn_of_undetermined(self._named(np.unique(groups[undetermined])))
        values[(groups < 0) | undetermined] = np.nan
        return self._predictions(values, rearrange)

    def distribution(self, new: Any, *, by: Any = None, unseen: str = "raise") -> Distribution:
        """`Fit.distribution` of each row of new data, by the fit of its own group."""
        values = self.predict(new, by=by, unseen=unseen).reshape(-1, self.tau.size)
        return self._distribution(values, index_of(new), unseen)

    def _groups_of(self, table: Any, by: Any, unseen: str) -> tuple[np.ndarray, np.ndarray]:
        """Each new row's group among those of the table, and among the fitted ones."""
        keys = select(table, self.keys.names, "new") if by is None else read_keys(by, table, "new")
        if keys.shape[1] != self.keys.nlevels:
            raise ValueError(f"by must give {counted(self.keys.nlevels, 'key column')}")
        own = number_groups(keys)
        places = find_groups(
            self.keys, [own.keys.get_level_values(j) for j in range(keys.shape[1])]
        )
        if unseen == "raise" and len(strangers := own.keys[places < 0]):
            raise ValueError(f"new has groups that were not fitted: {listing(list(strangers))}")
        return own.codes, np.append(places, -1)[own.codes]

    def _adjustments(self, new: Any, y: Any, **options: Any) -> np.ndarray:
        predicted = self.predict(new, **options).reshape(-1, self.tau.size)
        own, groups = self._groups_of(as_table(new, "new"), options.get("by"), "nan")
        y = read_responses(self.source, new, y, groups=own)
        each = rows_by_group(np.where(usable_rows(y, predicted), groups, -1), ~self.empty)
        shares = ((group, y[rows], predicted[rows]) for group, rows in each)
        return adjustments_of_each(shares, len(self), self.tau.reshape(-1))

    def _quantiles(
        self, table: Any, unseen: str, own: np.ndarray, groups: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """`Fit._quantiles` of rows in groups of their `own`, which are these fitted `groups`."""
        assert self.source.model is not None
        X = self.source.model.design(table, unseen, own, has_sparse_design(self.sample))
        codes, undetermined = self._level_codes(table, own), np.zeros(len(own), bool)
        for group, rows in rows_by_group(groups, self._doubtful(codes)):
            theirs = {name: levels[rows] for name, levels in codes.items()}
            undetermined[rows] = self._fit_at(group)._undetermined(X[rows], theirs)
        return self._each_by_its_own(X, groups), undetermined

    def _key_frame(self) -> pd.DataFrame:
        return self.keys.to_frame(index=False)

    def _position(self, key: Any) -> int:
        if (position := self._find(key)) < 0:
            raise KeyError(f"no group {key!r}; the groups are {listing(list(self.keys))}")
        return position

    def _find(self, key: Any) -> int:
        position = self.keys.get_loc(key) if key in self.keys else None
        if isinstance(position, int | np.integer):  # part of a tuple gives a slice
            return int(position)
        # Slower, but it finds a key of another type, such as a date among times.
        parts = key if isinstance(key, tuple) else (key,)
        if len(parts) != self.keys.nlevels:
            return -1
        return int(find_groups(self.keys, [[part] for part in parts])[0])

    def _fit_at(self, i: int) -> Fit:
        fit = super()._fit_at(i)
        return replace(fit, source=replace(fit.source, n_dropped=int(self.dropped[i]), gaps={}))

    def _rows_at(self, i: int) -> tuple[Sample, Source]:
        source, rows = self.source, slice(*self.bounds[i : i + 2])
        assert source.rows is not None
        return self.sample.take(rows), replace(source, rows=source.rows[rows])

    def _n_rows_at(self, i: int) -> int:
        return int(self.bounds[i + 1] - self.bounds[i])

    def _penalty_at(self, i: int) -> np.ndarray | None:
        if self.penalty is None or self.penalty.ndim < 3:
            return self.penalty
        return self._as_asked(self.penalty[i], axis=-2) if self.penalty[i].any() else None


@dataclass(frozen=True, eq=False, repr=False)
class LassoPath(Batch):
    """One problem at several penalties, from `lasso_path`. Here `penalty` is (B, p)."""

    penalties: np.ndarray  # as the caller gave them, or by default for a column of spread 1

    noun = "step"

    def plot_path(self, *, ax: Any = None) -> Any:
        """Draw all the penalised coefficients against the penalty, in a panel for each quantile."""
        return plot_path(self, ax)

    def _key_frame(self) -> pd.DataFrame:
        steps = super()._key_frame()
        return steps.assign(penalty=self.penalties) if self.penalties.ndim == 1 else steps

    def _scale(self) -> tuple[Any, str]:
        return (
            (self.penalties, "penalty")
            if self.penalties.ndim == 1
            else (np.array(self.keys), self.noun)
        )

    def _penalty_at(self, i: int) -> np.ndarray | None:
        assert self.penalty is not None
        return self.penalty[i] if self.penalty[i].any() else None
