"""What fits and batches share."""

import os
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
lazy import pandas as pd

from qrscale.inputs.frames import as_table
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.options import Options, require_choice
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.source import UNSEEN, Source
from qrscale.models import Solution
from qrscale.results import tables
from qrscale.results.outline import Outline, without_rows
from qrscale.results.stored import Stored
from qrscale.results.top_coding import top_coding_caveats
lazy from qrscale.inputs.formula.trust import trust_caveats
lazy from qrscale.results.checks import announce
lazy from qrscale.results.distribution import Distribution
lazy from qrscale.results.model_file import save

BROOM = {
    "estimate": "coef",
    "std.error": "se",
    "statistic": "statistic",
    "p.value": "pvalue",
    "conf.low": "lower",
    "conf.high": "upper",
}


def rearranged(predictions: np.ndarray, tau: np.ndarray) -> np.ndarray:
    """Predictions (..., k) sorted to rise with tau, whatever its order and repeats."""
    _, distinct, back = np.unique(tau, return_index=True, return_inverse=True)
    return np.sort(predictions[..., distinct], axis=-1)[..., back]


def adjusted(predictions: np.ndarray, tau: np.ndarray, adjustment: np.ndarray) -> np.ndarray:
    """Sorted, and then moved. Any that cross give way outwards, so no tail holds more."""
    _, distinct, back = np.unique(tau, return_index=True, return_inverse=True)
    moved = (rearranged(predictions, tau) + adjustment)[..., distinct]
    middle = tau[distinct].searchsorted(0.5)
    moved[..., middle:] = np.maximum.accumulate(moved[..., middle:], axis=-1)
    return np.minimum.accumulate(moved[..., ::-1], axis=-1)[..., ::-1][..., back]


def tidy(
    names: tuple[str, ...], tau: np.ndarray, shape: tuple[int, ...], columns: dict[str, np.ndarray]
) -> pd.DataFrame:
    """A row for each entry of arrays (..., k, terms)."""
    terms = np.broadcast_to(np.array(names, dtype=object), shape)
    columns = {"term": terms, "tau": np.broadcast_to(tau.reshape(-1, 1), shape), **columns}
    return pd.DataFrame({name: values.flatten() for name, values in columns.items()})


def sample_facts(sample: Sample | Stream) -> list[str]:
    """For a heading."""
    absorbed = (
        f"absorbed {' and '.join(factor.names)} ({counted(len(factor.levels), 'level')})"
        for factor in sample.factors
    )
    weights = [f"{sample.weight_type} weights"] * sample.weighted
    return [counted(sample.n_rows, "row"), *weights, *absorbed]


@dataclass(frozen=True, eq=False, repr=False)
class Result(Stored):
    """What fits and batches share. A batch adds a leading axis; a scalar tau drops its own."""

    solution: Solution  # always with the quantile axis
    tau: np.ndarray  # () or (k,)
    sample: Sample | Stream
    source: Source
    options: Options
    penalty: np.ndarray | None  # (p,), or shaped as `coef` where it was chosen
    conformal: np.ndarray | None = field(default=None, kw_only=True)  # (k,) added to predictions

    title = "Quantile regression"
    is_plain = True  # it minimises a check loss, which is convex
    _by_row: ClassVar[tuple[str, ...]] = ()  # the other fields that a model file leaves out

    @property
    def coef(self) -> np.ndarray:
        """(k, p); NaN in a column dropped as collinear."""
        return self._as_asked(self.solution.coef, axis=-2)

    @property
    def objective(self) -> np.ndarray:
        """(k,) summed weighted check loss, plus the penalty term."""
        return self._as_asked(self.solution.objective)

    @property
    def gap(self) -> np.ndarray:
        """(k,) proven bound on the relative distance from the least objective."""
        return self._as_asked(self.solution.gap)

    @property
    def exact(self) -> np.ndarray:
        """(k,) whether optimality was proven on all rows."""
        return self._as_asked(self.solution.exact)

    @property
    def unique(self) -> np.ndarray:
        """(k,) whether no other coefficients reach the objective."""
        return self._as_asked(self.solution.unique)

    @property
    def kept(self) -> np.ndarray:
        """(p,) False for a column dropped as collinear."""
        return ~np.isnan(self.solution.coef).any(axis=-2)

    @property
    def constraints(self) -> tuple[str, ...]:
        """Each of them in words."""
        return () if self.options.constraints is None else self.options.constraints.labels

    @property
    def active(self) -> np.ndarray:
        """(k, constraints) whether each holds with equality."""
        if self.options.constraints is None:
            return np.zeros((*self.coef.shape[:-1], 0), bool)
        return self.options.constraints.active(self.coef)

    @property
    def adjustment(self) -> np.ndarray:
        """(k,) what `calibrate` adds to the predictions, once they are sorted; 0 without it."""
        none = np.zeros(self.solution.objective.shape)
        return self._as_asked(none if self.conformal is None else self.conformal)

    @property
    def names(self) -> tuple[str, ...]:
        return self.sample.names

    @property
    def formula(self) -> str | None:
        return self.source.model.formula if self.source.model else None

    @property
    def response(self) -> str:
        return self.source.model.response if self.source.model else "y"

    @property
    def n_dropped(self) -> int:
        """How many rows were left out for missing values."""
        return self.source.n_dropped

    def design(self, new: Any, *, unseen: str = "raise") -> np.ndarray:
        """The (rows, p) design of new data."""
        return self.source.design(new, self.names, unseen)

    def calibrate(self, new: Any, y: Any = None, **options: Any) -> Self:
        """A copy whose predicted quantiles are moved to cover these held-out rows as they should.

        After a formula, `new` has the response too. The options are those of `predict`.
        """
        if "rearrange" in options:
            raise TypeError("calibrate has no option 'rearrange'; give it to predict")
        # Sorted first, or the sorting in `distribution` would spoil the coverage.
        found = self._with(conformal=None)._adjustments(new, y, rearrange=True, **options)
        calibrated = self._with(conformal=found)
        announce(calibrated._calibration_caveats())
        return calibrated

    def save(self, path: str | os.PathLike, summary: Any = None) -> None:
        """Write a model file for `qrscale.load`: no rows of data, but a `summary` if given."""
        save(self._without_rows(summary), path)
        if self.source.model:
            announce(trust_caveats(self.source.model))

    def keep(self, *columns: Any) -> Self:
        """A copy whose pickles hold these columns of the data too, such as one to cluster by."""
        self.require_unchanged()
        if isinstance(self.sample, Stream) or self.source.table is None:
            raise ValueError("keep is for a fit to a frame in memory")
        return replace(self, source=self.source.keeping(columns))

    def to_frame(self) -> pd.DataFrame:
        """The coefficients as a tidy frame: term, tau, estimate."""
        return self.tidy(estimate=self.coef)

    def tidy(self, **columns: np.ndarray) -> pd.DataFrame:
        """A frame with one row for each entry of arrays that are shaped as `coef`."""
        return tidy(self.names, self.tau, self.solution.coef.shape, columns)

    def tidy_inference(self, summary: Any) -> pd.DataFrame:
        """`tidy` of a summary's arrays, under the names that R's broom gives them."""
        return self.tidy(**{column: getattr(summary, name) for column, name in BROOM.items()})

    def titled(self, title: str | None = None) -> str:
        return (title or self.title) + (f": {self.formula}" if self.formula else "")

    def require_unchanged(self) -> None:
        if isinstance(self.sample, Outline):
            raise without_rows()
        if changed := self.source.changed_arrays(self.sample):
            raise ValueError(f"{' and '.join(changed)} changed after the fit; fit again")

    def caveats(self) -> Iterator[str]:
        """What the caller must be told, each in one message."""
        if self.n_dropped:
            gaps = listing(list(self.source.gaps.items()), lambda gap: "{} ({:,})".format(*gap))
            where = f" in {gaps}" if gaps else ""
            yield f"dropped {counted(self.n_dropped, 'row')} with missing values{where}"
        yield from self.sample.notes if isinstance(self.sample, Outline) else self._row_caveats()
        if self.conformal is not None:
            yield from self._calibration_caveats()

    def _row_caveats(self) -> Iterator[str]:
        """Those that only the rows show."""
        return top_coding_caveats(self.sample)

    def _calibration_caveats(self) -> Iterator[str]:
        return iter(())

    def _adjustments(self, new: Any, y: Any, **options: Any) -> np.ndarray:
        raise NotImplementedError

    def _without_rows(self, summary: Any) -> Self:
        outline: Any = self.sample
        if not isinstance(outline, Outline):
            outline = self._outline()
        if summary is not None:
            outline = self._summarised(outline, summary)
        emptied: dict[str, Any] = dict.fromkeys(self._by_row)
        return replace(self, sample=outline, source=self.source.without_rows(), **emptied)

    def _outline(self) -> Outline:
        return Outline.of(self.sample, notes=tuple(self._row_caveats()))

    def _summarised(self, outline: Outline, summary: Any) -> Outline:
        raise NotImplementedError

    def _require_own(self, summarised: Result | None) -> None:
        if not (
            summarised is not None
            and (summarised.names, summarised.sample.n_rows) == (self.names, self.sample.n_rows)
            and np.array_equal(summarised.tau, self.tau)
            and np.array_equal(summarised.coef, self.coef, equal_nan=True)
        ):
            raise ValueError("summary must be what this model's own summary() gave")

    def _with(self, **changes: Any) -> Self:
        vars(changed := replace(self, **changes)).update(self._known())
        return changed

    def __copy__(self) -> Self:
        """Unlike a pickle, a copy has every column."""
        return self._with()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        whole = self._with(source=replace(self.source, stored=None))
        restore, arguments = whole.__reduce__()
        twin = restore(*deepcopy(arguments, memo))
        return twin._with(source=replace(twin.source, stored=deepcopy(self.source.stored, memo)))

    def _state(self) -> dict[str, Any]:
        source = self.source.pruned()
        if isinstance(self.sample, Stream):
            source = replace(source, table=None, checksum=None, column_checksums={})
        portable = {"sample": self.sample.portable(), "source": source.toggled(self.sample)}
        return super()._state() | portable

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Any:
        return cls(**state | {"source": state["source"].toggled(state["sample"])})

    def to_text(self) -> str:
        """The whole table, of which `print` shows one screen."""
        return self._table().whole_text()

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _table(self) -> tables.Table:
        raise NotImplementedError

    def _unsolved(self) -> np.ndarray:
        if self.options.tol is None:
            return ~self.solution.exact
        return ~(self.solution.exact | (self.solution.gap <= self.options.tol))

    def _unsolved_caveat(self, unsolved: np.ndarray) -> str:
        goal = "optimal" if self.options.tol is None else "within tol"
        tau = listing(self.tau.reshape(-1)[unsolved].tolist())
        return f"not proven {goal} at tau = {tau} (see `gap`; another method may succeed)"

    def _level_codes(self, new: Any, groups: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Those of new data, if a penalty keeps a cell without rows from showing as collinear."""
        if self.penalty is None or self.source.model is None or not self.source.level_codes:
            return {}
        return self.source.model.level_codes(as_table(new, "new"), groups)

    def _coef_or_zero(self) -> np.ndarray:
        # In one order of memory, on which the last digit of a product depends.
        return np.ascontiguousarray(np.where(np.isnan(self.solution.coef), 0.0, self.solution.coef))

    def _adjusted(self, values: np.ndarray, at: Any = ...) -> np.ndarray:
        """Values (..., k) of planes as predictions. `at` matches a batch's members to them."""
        if self.conformal is None:
            return values
        return adjusted(values, self.tau.reshape(-1), self.conformal[at])

    def _predictions(self, values: np.ndarray, rearrange: bool) -> np.ndarray:
        if rearrange not in (True, False):
            raise ValueError(f"rearrange must be True or False; got {rearrange!r}")
        return self._as_asked(rearranged(values, self.tau.reshape(-1)) if rearrange else values)

    def _distribution(
        self,
        values: np.ndarray,
        index: Any,
        unseen: str,
        place: Callable[[int], str] = "new, at row {}".format,
    ) -> Distribution:
        require_choice("unseen", unseen, UNSEEN)
        if unseen == "raise" and (absent := np.isnan(values[:, 0])).any():
            raise ValueError(
                f"{place(int(absent.argmax()))}, has no distribution: it lacks a value, or has "
                "values or levels never seen in the fitted rows; unseen='nan' gives it NaN"
            )
        return Distribution(self.tau.reshape(-1), values, index)

    def _indexed(self, values: np.ndarray, name: str, rows: np.ndarray | None) -> Any:
        """Values (m, k) of these rows of the data, or of all, with their labels if they had any."""
        if self.source.index is None:
            return self._as_asked(values)
        index = self.source.index if rows is None else self.source.index[rows]
        if not self.tau.ndim:
            return pd.Series(values[:, 0], index, name=name, copy=False)
        return pd.DataFrame(values, index, pd.Index(self.tau, name="tau"), copy=False)

    def _as_asked(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        return values if self.tau.ndim else values.squeeze(axis)[()]

    def _heading(self, title: str) -> list[str]:
        rows, *others = sample_facts(self.sample)
        sizes = counted(len(self.names), "coefficient"), counted(self.tau.size, "quantile")
        facts = [rows, *sizes, *others]
        if self.penalty is not None:
            facts.append("lasso")
        if self.conformal is not None:
            facts.append("calibrated")
        if self.options.joint:
            facts.append(self.options.joint)
        if self.constraints:
            active = self.active.reshape(-1, len(self.constraints)).any(axis=0).sum()
            facts.append(f"{counted(len(self.constraints), 'constraint')} ({active} active)")
        if self.solution.exact.all():
            facts.append("exact")
        elif not self.is_plain:
            facts.append("not convex, so not proven")
        elif not self._unsolved().any():
            facts.append(f"relative gap at most {self.solution.gap.max():.1e}")
        caveats = [f"Note: {caveat}" for caveat in self.caveats()]
        return [self.titled(title), ", ".join(facts), *caveats]
