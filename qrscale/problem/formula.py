"""From a formula and a frame to a sample, and from new data to the same design."""

import ast
import math
import re
import threading
import warnings
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.utils.code import sanitize_variable_names

from qrscale.backend.memory import require_memory
from qrscale.problem.inputs import (
    Source,
    check_weights,
    column_names,
    common_index,
    index_of,
    read_vector,
    require,
    select,
    to_float,
)
from qrscale.problem.sample import Sample

# Numbers as people write them: 12, -1.5e3, 1,234.5, 1 234,5, $7, (3), 40 %.
WRITTEN_NUMBER = r"[\s(+\-−$€£]*[.,]?\d[\d.,'\s\xa0\u202f]*(?:[eE][+-]?\d+)?[\s)%$€£]*"
R_HABITS = re.compile(r"\^|\b(factor|ns)\(")
NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
# Text with more values is seldom meant as a category, and its dummies would fill the memory.
MOST_IMPLIED_LEVELS = 1000
DESIGN_COPIES = 2  # that formulaic holds at once
WARNING_FILTERS = threading.Lock()  # they belong to the process, so one thread at a time sets them


# Which columns a formula reads


class Usage(NamedTuple):
    columns: tuple[str, ...]  # all that are read
    bare: frozenset[str]  # factors by themselves
    declared: frozenset[str]  # inside C(), so anything goes


def names_in(code: ast.AST) -> set[str]:
    calls = [node for node in ast.walk(code) if isinstance(node, ast.Call)]
    functions = [call.func for call in calls]
    quoted = [arg for call in calls if ast.unparse(call.func) == "Q" for arg in call.args]
    names = {n.id for n in ast.walk(code) if isinstance(n, ast.Name) and n not in functions}
    return names | {str(arg.value) for arg in quoted if isinstance(arg, ast.Constant)}


def usage_of(terms: Sequence[Any], available: Collection[Any]) -> Usage:
    # Formulaic's own list misses the x in center(x), and columns named "exp" or "a.b".
    bare, inside, declared = set(), set(), set()
    for factor in (factor for term in terms for factor in term.factors):
        if factor.eval_method.value == "lookup":
            bare.add(factor.expr)
        elif factor.eval_method.value == "python":
            aliases: dict[str, str] = {}
            code = ast.parse(sanitize_variable_names(factor.expr, {}, aliases))
            found = {aliases.get(name, name) for name in names_in(code)}.intersection(available)
            inside |= found
            declared |= found if factor.expr.startswith("C(") else set()
    return Usage(tuple(sorted(bare | inside)), frozenset(bare), frozenset(declared - bare))


def parse(formula: str, available: Sequence[Any]) -> tuple[SimpleFormula, SimpleFormula]:
    """The two sides of a formula, in which "." stands for the other available columns."""
    if not isinstance(formula, str):
        raise TypeError(f"formula must be a string such as 'y ~ x'; got {type(formula).__name__}")
    context = {"__formulaic_variables_available__": [c for c in available if isinstance(c, str)]}
    try:
        parsed = Formula(formula, _context=context)
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"cannot read the formula {formula!r}: {str(error).splitlines()[0]} "
            "(write a column name with spaces or symbols in `backticks`)"
        ) from None
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not (isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)):
        raise ValueError(f"formula must have the form 'response ~ terms'; got {formula!r}")
    if len(left) != 1 or not len(right):
        raise ValueError(f"formula needs one response and at least one term; got {formula!r}")
    return left, right


# Numbers or categories


def refuse_numbers_as_text(column: pd.Series) -> None:
    """Raise if a categorical column is mostly numbers, by its rows or by its distinct values."""
    levels, codes = column.cat.categories.astype(str), column.cat.codes.to_numpy()
    numeric = np.asarray(levels.str.fullmatch(WRITTEN_NUMBER))
    if not numeric.any() or max(numeric.mean(), numeric[codes].mean()) < 0.5:
        return
    readable = pd.to_numeric(levels, errors="coerce").notna()
    row = np.argmin((readable if numeric.all() else numeric)[codes])
    cause = "is stored as text" if readable.all() else "is not a plain number"
    raise ValueError(
        f"column {column.name!r} holds numbers, but {levels[codes[row]]!r} at row "
        f"{column.index[row]} {cause}; correct it, or write C({column.name}) if it is a category"
    )


def warn_of_respelled_levels(column: pd.Series) -> None:
    levels = column.cat.categories.astype(str)
    plain = levels.str.normalize("NFKC").str.casefold().str.strip(" .")
    if len(repeated := plain[plain.duplicated()]):
        first, second = levels[plain == repeated[0]][:2]
        warnings.warn(
            f"column {column.name!r} has the levels {first!r} and {second!r}, which are fitted "
            f"apart; correct one, or write C({column.name}) if they do differ",
            stacklevel=4,
        )


def typed(column: pd.Series, usage: Usage, known_category: bool) -> pd.Series:
    """A complete column, in the type that the formula should see."""
    name, kind = column.name, column.dtype.kind
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if name in usage.declared:
        return column.astype(np.int64) if kind == "i" else column
    if known_category:
        return column.astype("category")
    if kind == "b":
        return column.astype(bool)
    if kind in "iuf" or pd.api.types.infer_dtype(column) in NUMBER_TYPES:
        return column.astype(np.float64)  # products of small integer types overflow
    if kind in "cmM":
        if name in usage.bare:
            raise ValueError(f"column {name!r} must hold real numbers or text; got {column.dtype}")
        return column
    column = column.astype("category")
    refuse_numbers_as_text(column)
    if name in usage.bare and (count := len(column.cat.categories)) > MOST_IMPLIED_LEVELS:
        raise ValueError(
            f"column {name!r} is text with {count:,} different values, such as "
            f"{column.iloc[0]!r}; write C({name}) if it is a category"
        )
    return column


def typed_frame(frame: pd.DataFrame, usage: Usage, categories: Collection[str]) -> pd.DataFrame:
    columns = {name: typed(frame[name], usage, name in categories) for name in usage.columns}
    return pd.DataFrame(
        {name: column.array for name, column in columns.items()}, range(len(frame)), copy=False
    )


# Evaluation


def matrix_of(spec: ModelSpec, frame: pd.DataFrame) -> Any:
    """Formulaic's matrix. It would read an unknown level as the base level, so that raises."""
    try:
        with np.errstate(all="ignore"):
            return spec.get_model_matrix(frame)
    except DataMismatchWarning as warning:
        if len(spec.terms) > 1 and spec.structure:
            for term in spec.terms:  # to find the one at fault
                matrix_of(spec.subset([term]), frame)
        levels = str(warning).partition("{")[2].rpartition("}")[0]
        levels = re.sub(r"np\.\w+\((.*?)\)", r"\1", levels)
        raise ValueError(f"{spec.formula} has levels unknown to the model: {levels}") from None


def evaluate(spec: ModelSpec, frame: pd.DataFrame, rows: pd.Index) -> tuple[np.ndarray, ModelSpec]:
    """The finite matrix of one side of a formula, and the state that its transforms learned."""
    try:
        with WARNING_FILTERS, warnings.catch_warnings(action="error", category=DataMismatchWarning):
            matrix = matrix_of(spec, frame)
    except FormulaicError as error:
        hint = " (formulas are Python: x ** 2, C(x), bs(x))" if R_HABITS.search(str(error)) else ""
        raise ValueError(f"cannot evaluate the formula: {error}{hint}") from error
    except TypeError as error:
        raise ValueError(
            f"the terms {spec.formula} must give numbers; write C(...) around a category"
        ) from error
    X, spec = to_float(matrix.__wrapped__, "the design", rows), matrix.model_spec
    rule = "the formula must give finite numbers"
    require(np.isfinite(X), X, rule, "the formula", columns=spec.column_names, rows=rows)
    return X, spec


def response_of(spec: ModelSpec, usage: Usage, frame: pd.DataFrame) -> tuple[np.ndarray, ModelSpec]:
    outcome = {name: to_float(frame[name], f"column {name!r}", frame.index) for name in usage.bare}
    y, spec = evaluate(spec, typed_frame(frame.assign(**outcome), usage, ()), frame.index)
    if y.shape[1] != 1:
        raise ValueError(f"the response {spec.formula} must be one column of numbers")
    return y[:, 0], spec


def require_room(terms: SimpleFormula, frame: pd.DataFrame) -> None:
    """Refuse a design with too many dummies, which formulaic would build until it is killed."""

    def width(factor: Any) -> int:
        declared = re.fullmatch(r"C\(`?(.+?)`?(,.*)?\)", factor.expr)
        column = frame.get(declared[1] if declared else factor.expr)
        if column is None or not (declared or column.dtype == "category"):
            return 1
        return len(column.cat.categories) if column.dtype == "category" else column.nunique()

    columns = sum(math.prod(map(width, term.factors)) for term in terms)
    size = DESIGN_COPIES * 8 * len(frame) * columns
    require_memory(size, f"a design of {len(frame):,} rows and about {columns:,} columns")


def new_spec(side: SimpleFormula) -> ModelSpec:
    # Missing values are gone by now; a NaN that a transform makes is an error, not a lost row.
    return ModelSpec(formula=side, output="numpy", na_action="ignore")


@dataclass(frozen=True, eq=False)
class Model:
    """A formula with what it learned from the data: levels, knots, means."""

    formula: str
    response: str
    spec: ModelSpec
    usage: Usage
    categories: frozenset[str]  # the columns that were not numbers
    response_spec: ModelSpec
    response_usage: Usage

    def arrays(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The design and the response of rows that have every value.

        Columns that go in as they are get copied, as formulaic would take several times as long.
        """
        names, plain = self.spec.column_names, self.usage.bare - self.categories
        X = np.empty((len(frame), len(names)), order="F")
        computed = []
        for term, columns in self.spec.term_indices.items():
            if term == "1":
                X[:, columns[0]] = 1
            elif columns and names[columns[0]] in plain:
                X[:, columns[0]] = frame[names[columns[0]]]
            else:
                computed.append(term)
        if computed:
            usage = usage_of(computed, frame.columns)
            typed = typed_frame(
                frame, usage._replace(declared=self.usage.declared), self.categories
            )
            part, spec = evaluate(self.spec.subset(computed), typed, frame.index)
            X[:, [names.index(name) for name in spec.column_names]] = part
        if self.response in self.response_usage.bare:
            return X, frame[self.response].to_numpy(float)
        return X, response_of(self.response_spec, self.response_usage, frame)[0]

    def design(self, table: Any) -> np.ndarray:
        """The design of new data. A row with a missing value becomes a row of NaN."""
        frame = select(table, self.usage.columns, "new")
        complete = frame.notna().all(axis=1).to_numpy()
        if len(frame) and complete.all():
            return self._complete_design(frame)
        X = np.full((len(frame), len(self.spec.column_names)), np.nan)
        if complete.any():
            X[complete] = self._complete_design(frame[complete])
        return X

    def _complete_design(self, frame: pd.DataFrame) -> np.ndarray:
        return evaluate(self.spec, typed_frame(frame, self.usage, self.categories), frame.index)[0]


def read_weights(weights: Any, table: Any) -> np.ndarray:
    if isinstance(weights, str):
        column = select(table, [weights], "data")[weights]
        return to_float(column, f"column {weights!r}", column.index)
    vector = read_vector(weights, "weights", len(table))
    common_index(data=table, weights=weights)
    return vector


def read_formula(
    formula: str, table: Any, weights: Any, weight_type: str, keys: pd.DataFrame | None = None
) -> tuple[Sample, Source]:
    """The sample of a formula, without the rows that lack a value, a weight or a group key."""
    available = column_names(table)
    reserved = [weights if isinstance(weights, str) else None, *(() if keys is None else keys)]
    left, right = parse(formula, [name for name in available if name not in reserved])
    response, predictors = usage_of(left, available), usage_of(right, available)
    frame = select(table, sorted({*response.columns, *predictors.columns}), "data")
    if not len(frame):
        raise ValueError("data has no rows")
    index = frame.index
    weights = None if weights is None else read_weights(weights, table)

    missing = {f"column {name!r}": column.isna().to_numpy() for name, column in frame.items()}
    if weights is not None:
        missing["weights"] = np.isnan(weights)
    if keys is not None:
        missing["by"] = keys.isna().any(axis=1).to_numpy()
    rows = None
    if any(mask.any() for mask in missing.values()):
        rows = np.flatnonzero(~np.any(list(missing.values()), axis=0))
        if not len(rows):
            worst = max(missing, key=lambda name: missing[name].sum())
            raise ValueError(f"no rows are left without missing values; most are in {worst}")
        for name in predictors.columns:  # a stray word may sit in a row that is about to go
            if frame[name].dtype.kind == "O":
                typed(frame[name].dropna(), predictors, known_category=False)
        frame, weights = frame.take(rows), None if weights is None else weights[rows]
    check_weights(weights, weight_type, frame.index)

    y, response_spec = response_of(new_spec(left), response, frame)
    regressors = typed_frame(frame, predictors, ())
    require_room(right, regressors)
    for name in sorted(predictors.bare):
        if regressors[name].dtype == "category":
            warn_of_respelled_levels(regressors[name])
    X, spec = evaluate(new_spec(right), regressors, frame.index)
    categories = frozenset(regressors.select_dtypes("category"))
    model = Model(formula, str(left), spec, predictors, categories, response_spec, response)
    sample = Sample(X, y, weights, tuple(spec.column_names), weight_type)
    return sample, Source(len(index), index, table, model, rows, len(index) - len(frame))


# Groups


def read_keys(by: Any, table: Any, name: str = "data") -> pd.DataFrame:
    """The group keys of each row, from column names or from one label per row."""
    if isinstance(by, str):
        return select(table, [by], name)
    words = isinstance(by, list | tuple) and by and isinstance(by[0], str)
    if words and (len(by) != len(table) or by[0] in column_names(table)):
        return select(table, list(dict.fromkeys(by)), name)
    if np.shape(by) != (len(table),):
        raise ValueError(
            f"by must be a column name, a list of them, or {len(table)} labels, one for each row"
        )
    common_index(**{name: table, "by": by})
    labels = by if index_of(by) is not None else pd.Series(by)
    return labels.to_frame("group" if labels.name is None else labels.name)


def number_groups(keys: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Each row's group (-1 without a key) and the groups' keys, sorted."""
    if keys.shape[1] == 1:
        labels = keys.iloc[:, 0].astype("category").cat
        return labels.codes.to_numpy(), labels.categories.rename(keys.columns[0])
    groups = keys.reset_index(drop=True).groupby(list(keys), observed=True)
    return groups.ngroup().fillna(-1).to_numpy(np.int64), groups.size().index
