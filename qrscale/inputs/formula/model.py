"""A formula with what it learnt from the data, and the design that it gives any rows."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from formulaic.materializers.types import FactorValues
from formulaic.utils.cast import as_columns
lazy from scipy.sparse import csr_array, vstack

from qrscale.inputs.columns import (
    factorized,
    is_categorical,
    is_missing,
    levels_of,
    positions_in,
    tidy,
)
from qrscale.inputs.formula import layout
from qrscale.inputs.formula.arithmetic import is_time, real, unwrapped
from qrscale.inputs.formula.categories import Category, category, hashed
from qrscale.inputs.formula.expressions import (
    Columns,
    Expression,
    Learnt,
    Variable,
    called,
    columns_of,
    run,
    variables_of,
)
from qrscale.inputs.formula.learning import Gather, in_memory, learn
from qrscale.inputs.formula.terms import Absorbed, Terms
from qrscale.inputs.formula.variables import (
    conformed,
    numbered,
    read_variables,
    warn_of_respelled_levels,
)
from qrscale.inputs.frames import select
from qrscale.inputs.messages import listing
from qrscale.inputs.sparsity import is_sparse
from qrscale.inputs.values import require, to_float
lazy from qrscale.inputs.factors import Labelled


class ReadsOtherRows(ValueError):
    """A formula that needs all rows in memory, in their order."""


@dataclass(frozen=True, eq=False)
class Model:
    """Its fields are plain data, so that a stored fit depends on no class."""

    formula: str
    response: str
    codes: dict[str, str]  # the Python of each factor, with the response
    kinds: dict[str, Any]  # of each column: see `conformed`
    learnt: Learnt
    levels: dict[str, list[Any]]  # of the categories whose code does not list them
    blocks: list[layout.Block]
    names: tuple[str, ...]
    obstacle: str | None = None  # why new data has no design
    absorbed: Absorbed = ()

    @cached_property
    def factors(self) -> dict[str, Expression]:
        return {name: Expression(code, self.kinds) for name, code in self.codes.items()}

    @cached_property
    def predictors(self) -> dict[str, Expression]:
        return {name: self.factors[name] for _, parts in self.blocks for name, _ in parts}

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Those that the design reads."""
        return variables_of(self.predictors.values())

    @property
    def columns(self) -> list[str]:
        return columns_of(self.variables)

    def arrays(self, columns: Columns, rows: pd.Index) -> tuple[np.ndarray, np.ndarray]:
        """The design and the response of a chunk of the fitted rows."""
        values = self.values(self.evaluated(self.predictors, columns), rows)
        return self._design(values, rows, "F", False), self.outcome(columns, rows)

    def design(
        self, table: Any, unseen: str, groups: np.ndarray | None = None, sparse: bool = False
    ) -> Any:
        """The design of new data. A row with a missing value has NaN."""
        values, rows, usable = self._usable_values(table, unseen, groups)
        p = len(self.names)
        found = self._design(values, rows, "C", sparse) if usable.any() else np.zeros((0, p))
        if usable.all():
            return found
        if is_sparse(found):
            place = np.where(usable, usable.cumsum() - 1, len(rows))
            return vstack([found, csr_array(([np.nan], ([0], [0])), (1, p))], "csr")[place]
        X = np.full((len(usable), p), np.nan)
        X[usable] = found
        return X

    def labelled(self, columns: Columns, rows: pd.Index) -> list[Labelled]:
        """The absorbed factors, in complete rows."""

        def value(name: str) -> pd.Series:
            with _evaluating(name):
                found = run(self.factors[name].tree, columns, self.learnt)
            found = found.values if isinstance(found, Category) else unwrapped(found)
            _require_length(name, found, rows)
            found = pd.Series(found).reset_index(drop=True)
            rule = "what is absorbed must have a value"
            require(~is_missing(found), found.array, rule, name, rows=rows)
            return found

        def slope(name: str) -> np.ndarray:
            given = value(name)
            if called(self.factors[name].tree) in (category, hashed) or is_categorical(given):
                raise ValueError(
                    f"the slope {name!r} must be numbers; cross categories instead, as in firm:q"
                )
            layout.require_finite(numbers := real(given, f"the slope {name!r}", rows), name, rows)
            return numbers

        return [
            Labelled(
                pd.DataFrame({name: value(name) for name in keys}),
                {name: slope(name) for name in slopes},
            )
            for keys, slopes in self.absorbed
        ]

    def labelled_in(self, table: Any, unseen: str) -> tuple[list[Labelled], np.ndarray]:
        """The absorbed factors in the rows of new data that have them, and which those are."""
        names = (name for keys, slopes in self.absorbed for name in keys + slopes)
        columns, rows, usable = self._complete(table, names, unseen, None)
        return self.labelled(columns, rows) if usable.any() else [], usable

    def outcome_in(self, table: Any, groups: np.ndarray | None) -> np.ndarray:
        """The response of new data. A row with a missing value has NaN."""
        columns, rows, usable = self._complete(table, [self.response], "raise", groups)
        y = np.full(len(usable), np.nan)
        if usable.any():
            name, learnt = self.response, dict(self.learnt)
            if mixing := learn_factor(name, self.factors[name], in_memory(columns), learnt):
                raise ValueError(f"{mixing}, so y must give the responses of the new rows")
            y[usable] = self.outcome(columns, rows)
        return y

    def _complete(
        self, table: Any, names: Iterable[str], unseen: str, groups: np.ndarray | None
    ) -> tuple[Columns, pd.Index, np.ndarray]:
        """Some factors' variables in the new rows that have them, those rows' labels and mask."""
        variables = variables_of(self.factors[name] for name in names)
        frame = select(table, columns_of(variables), "new")
        given, missing = read_variables(frame, variables, groups)
        usable = ~np.any([np.zeros(len(frame), bool), *missing.values()], axis=0)
        columns, known = self._conformed(variables, given, usable, unseen)
        usable[usable.copy()] = known
        complete = numbered({name: column[known] for name, column in columns.items()})
        return complete, frame.index[usable], usable

    def level_codes(self, table: Any, groups: np.ndarray | None = None) -> layout.LevelCodes:
        """Those of new data."""
        values, _, usable = self._usable_values(table, "nan", groups)
        return layout.level_codes(values, usable, len(usable))

    def cells(self, codes: layout.LevelCodes) -> layout.Cells:
        """Those that these rows fill."""
        trees = {name: factor.tree for name, factor in self.predictors.items()}
        categories = {*self.levels, *(f for f in trees if called(trees[f]) in (category, hashed))}
        found = {}
        for names in sorted(map(sorted, layout.cells_of(self.blocks, codes, categories))):
            filled = pd.MultiIndex.from_arrays([codes[name] for name in names]).unique()
            found[tuple(names)] = filled.sort_values().to_frame().to_numpy().T
        return found

    def _usable_values(
        self, table: Any, unseen: str, groups: np.ndarray | None
    ) -> tuple[layout.Values, pd.Index, np.ndarray]:
        """The factors' values in the rows that have a design, their labels, and which they are."""
        if self.obstacle:
            raise ValueError(f"this fit cannot be applied to new data: {self.obstacle}")
        frame = select(table, self.columns, "new")
        given, missing = read_variables(frame, self.variables, groups)
        usable = ~np.any([np.zeros(len(frame), bool), *missing.values()], axis=0)
        while usable.any():  # a second round leaves out the rows with unseen levels
            rows = frame.index[usable]
            values, known = self._known_values(given, usable, rows, unseen)
            if known.all():
                return values, rows, usable
            usable[usable.copy()] = known
        return {}, frame.index[:0], usable

    def _conformed(
        self, variables: Mapping[str, Variable], given: Columns, usable: np.ndarray, unseen: str
    ) -> tuple[Columns, np.ndarray]:
        """The usable rows in the fit's kinds, and those of them within its ordered categories."""
        columns, known = {}, np.ones(np.count_nonzero(usable), bool)
        for name, (column, _) in variables.items():
            own = given[name] if usable.all() else given[name][usable]
            columns[name] = conformed(own, self.kinds[column]) if len(own) else own
            if isinstance(self.kinds[column], pd.CategoricalDtype):
                known &= _seen(column, own, columns[name].notna().to_numpy(), unseen)
        return columns, known

    def _known_values(
        self, given: Columns, usable: np.ndarray, rows: pd.Index, unseen: str
    ) -> tuple[layout.Values, np.ndarray]:
        """The factors' values in the usable rows, and those in which the fit saw all levels."""
        columns, known = self._conformed(self.variables, given, usable, unseen)
        if not known.all():
            return {}, known
        values = self.values(self.evaluated(self.predictors, numbered(columns)), rows, unseen)
        codes = [value.codes >= 0 for value in values.values() if isinstance(value, layout.Codes)]
        return values, np.all([known, *codes], axis=0)

    def evaluated(self, names: Iterable[str], columns: Columns) -> dict[str, Any]:
        """Factors as their code gives them, but text as a `Category`."""
        found = {}
        for name in names:
            with _evaluating(name):
                value = run(self.factors[name].tree, columns, self.learnt)
            if not isinstance(value, Category | FactorValues) and np.ndim(value) == 1:
                value = tidy(pd.Series(value, copy=False))
                if name in self.levels or not _is_numeric(value):
                    value = category(value)
            found[name] = value
        return found

    def values(
        self, evaluated: Mapping[str, Any], rows: Any, unseen: str | None = None
    ) -> layout.Values:
        values: dict[str, Any] = {}
        for name, value in evaluated.items():
            if isinstance(value, Category) and (levels := value.levels or self.levels.get(name)):
                _require_length(name, value.values, rows)
                codes = positions_in(levels, value.values, name)
                _seen(name, value.values, codes >= 0, unseen)
                values[name] = layout.Codes(codes, levels, value.contrasts, value.spans_intercept)
            else:
                values[name] = _numbers(name, value, rows)
        return values

    def outcome(self, columns: Columns, rows: pd.Index) -> np.ndarray:
        name = self.response
        with _evaluating(name):
            value = run(self.factors[name].tree, columns, self.learnt)
        y = None if isinstance(value, Category) else real(value, f"column {name!r}", rows)
        if y is None or y.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(f"the response {name} must be one column of numbers")
        layout.require_finite(y := y.flatten(), name, rows)
        return y

    def _design(self, values: layout.Values, rows: pd.Index, order: str, sparse: bool) -> Any:
        return layout.design_of(self.blocks, values, rows, order, sparse, len(self.names))[0]


def learn_model(
    terms: Terms,
    kinds: dict[str, Any],
    gather: Gather,
    columns: Columns,
    rows: pd.Index,
    streamed: bool = False,
    sparse: bool = False,
) -> tuple[Model, Any, np.ndarray, layout.Values]:
    """Learn from all rows, and give the design, response and factors of the rows at hand."""
    codes = {name: factor.code for name, factor in terms.factors.items()}
    model = Model(terms.formula, terms.response, codes, kinds, {}, {}, [], (), None, terms.absorbed)
    vars(model)["factors"] = terms.factors  # which are parsed already
    obstacle = None
    for name, factor in terms.factors.items():
        if mixing := learn_factor(name, factor, gather, model.learnt):
            if streamed:
                raise ReadsOtherRows(f"{mixing}, which cannot be streamed; use stream=False")
            if name in terms.predictors or name != terms.response:
                obstacle = f"{mixing}; make it a column of the data"
    y = model.outcome(columns, rows)
    evaluated = model.evaluated(terms.predictors, columns)
    model.levels.update(_levels(model, evaluated, gather, rows))
    values = model.values(evaluated, rows)
    blocks = list(layout.blocks_of(terms.terms, values))[bool(terms.absorbed) :]  # the intercept
    X, names = layout.design_of(blocks, values, rows, sparse=sparse)
    if not (names or terms.absorbed):
        raise ValueError(f"the formula {terms.formula!r} gives no columns")
    return replace(model, blocks=blocks, names=tuple(names), obstacle=obstacle), X, y, values


def learn_factor(name: str, factor: Expression, gather: Gather, learnt: Learnt) -> str | None:
    """Learn its constants, and say if it still reads other rows."""
    with _evaluating(name):
        mixing = list(learn(factor.tree, gather, learnt))
    return f"{name} computes a row from other rows" if mixing else None


def _levels(model: Model, evaluated: Mapping[str, Any], gather: Gather, rows: Any) -> dict:
    categories = {name: value for name, value in evaluated.items() if isinstance(value, Category)}
    for name, value in categories.items():
        _require_length(name, value.values, rows)
        rule, present = "a category must have a value", value.values.notna().to_numpy()
        require(present, value.values.array, rule, name, rows=rows)
    levels = {}

    def distinct(columns: Columns) -> Columns:
        found = model.evaluated(unlisted, columns)
        return {name: pd.Series(value.values.unique()) for name, value in found.items()}

    if unlisted := [name for name, value in categories.items() if not value.levels]:
        variables = variables_of(model.factors[name] for name in unlisted)
        for name, values in gather(variables, distinct).items():
            levels[name] = levels_of(factorized(values, name)[1])
            if model.codes[name] != name:  # a column by itself
                warn_of_respelled_levels(name, levels[name])
    return levels


def _is_numeric(column: pd.Series) -> bool:
    if is_categorical(column):
        return False
    return column.dtype.kind in "biufc" or is_time(column) or type(column.iloc[0]) is int


def _numbers(name: str, value: Any, rows: Any) -> layout.Numbers:
    if isinstance(value, Category):
        value = to_float(value.values, name, rows)
    fields = unwrapped(as_columns(value))
    columns = fields if isinstance(fields, dict) else {None: fields}
    for column in columns.values():
        _require_length(name, column, rows)
    about = getattr(value, "__formulaic_metadata__", None)
    spare = about.drop_field if about and about.spans_intercept else None
    is_flag = isinstance(value, pd.Series) and value.dtype.kind == "b"
    return layout.Numbers({key: real(v, name, rows) for key, v in columns.items()}, spare, is_flag)


def _require_length(name: str, values: Any, rows: Any) -> None:
    if np.shape(values) != (len(rows),):
        raise ValueError(f"{name} must give one value for each row; got shape {np.shape(values)}")


def _seen(name: str, values: pd.Series, seen: np.ndarray, unseen: str | None) -> np.ndarray:
    if unseen != "nan" and not seen.all():
        levels = listing(values[~seen].drop_duplicates().tolist())
        hint = "; the option unseen='nan' gives NaN for their rows" if unseen else ""
        raise ValueError(f"{name} has levels unknown to the model: {levels}{hint}")
    return seen


@contextmanager
def _evaluating(name: str) -> Iterator[None]:
    try:
        yield
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        NameError,
        TypeError,
        ValueError,
    ) as error:
        hint = " (formulas are Python: C(x), bs(x), np.sqrt(x))" * isinstance(error, NameError)
        raise ValueError(f"cannot evaluate {name}: {error}{hint}") from error
