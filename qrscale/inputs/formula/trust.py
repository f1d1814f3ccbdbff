"""Which terms of a stranger's formula may run: those that only do arithmetic within a row.

Whatever is not listed here is refused. Python also repeats text and raises integers to any power,
so each part of a term is followed as the sort of its rows, or as the constant that it is.
"""

import ast
import operator
from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any
from zoneinfo import available_timezones

import numpy as np
import pandas as pd

from qrscale.inputs.formula import arithmetic
from qrscale.inputs.formula.categories import category, hashed
from qrscale.inputs.formula.expressions import (
    FUNCTIONS,
    LOOKUPS,
    PATSY_CONTRASTS,
    Expression,
    called,
    reads,
    rebuilt,
)
from qrscale.inputs.formula.model import Model
from qrscale.inputs.formula.transforms import Transform, scaled

# These bound the work for each row, far above what models need.
LONGEST_CODE, LONGEST_TEXT = 10_000, 200
MOST_DEGREE, MOST_KNOTS, MOST_DECIMALS = 30, 1000, 308
MOST_CONTRASTED = 2000  # levels: any coding but a base level's is a square matrix
LARGEST_WHOLE = 2**63 - 1  # beyond it NumPy computes with Python's integers

NUMPY_CONSTANTS = ("pi", "e", "inf")
METHOD_OPTIONS = ("lower", "upper", "decimals", "inclusive")
CASTS = ("int", "float", "bool")
TIME_FIELDS = (
    *("year", "quarter", "month", "day", "hour", "minute", "second", "days", "seconds"),
    *("dayofweek", "day_of_week", "weekday", "dayofyear", "day_of_year"),
)
CONTRASTS = ("treatment", "SAS", "sum", "helmert", "diff", "poly")
COMPARISONS = (ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE)
STATE = "<state>"  # no code can spell this keyword


class Untrusted(Exception):
    """Why something may be opened only on trust."""


class Rows(IntEnum):
    """What an array may hold. Each sort allows less than the one before."""

    NUMBERS = auto()
    TIMES = auto()
    OBJECTS = auto()


def require_harmless(model: Model) -> None:
    for name, code in model.codes.items():
        try:
            _require(len(code) <= LONGEST_CODE)
            _Term(Expression(code, model.kinds), model).check(len(model.levels.get(name, ())))
        except Untrusted, ArithmeticError, MemoryError, RecursionError, TypeError, ValueError:
            raise Untrusted(
                f"its term {code[:LONGEST_TEXT]!r} goes beyond arithmetic and the documented "
                "transforms, and so could run any code"
            ) from None


def trust_caveats(model: Model) -> Iterator[str]:
    try:
        require_harmless(model)
    except Untrusted as error:
        yield f"the model will load only with trusted=True, or --trusted, since {error}"


class _Term:
    def __init__(self, expression: Expression, model: Model) -> None:
        self.expression, self.model = expression, model

    def check(self, n_levels: int) -> None:
        """Only a whole term may be a category, or have several columns."""
        tree = self._with_learnt(self.expression.tree)
        if called(tree) in (category, hashed):
            self._check_category(tree, n_levels)
        elif isinstance(called(tree), Transform):
            self._check_transform(tree, MOST_KNOTS)
        else:
            self._value(tree)

    def _with_learnt(self, node: Any) -> Any:
        """As `run` has it: a statistic is its stored value, and a transform has its state."""
        learnt = self.model.learnt
        if not (isinstance(node, LOOKUPS) and reads(node) and (key := ast.unparse(node)) in learnt):
            return rebuilt(node, self._with_learnt)
        if isinstance(node, ast.Call) and isinstance(called(node), Transform):
            state = ast.keyword(STATE, ast.Constant(learnt[key]))
            return ast.Call(node.func, [self._with_learnt(node.args[0])], [state])
        return ast.Constant(learnt[key])

    def _check_transform(self, call: Any, most_values: int) -> None:
        _require([keyword.arg for keyword in call.keywords] == [STATE])
        _require(isinstance(self._value(call.args[0]), Rows))
        state = call.keywords[0].value.value
        _require(state.get("degree", 0) <= MOST_DEGREE)
        _require(all(np.ndim(own) < 2 and np.size(own) <= most_values for own in state.values()))

    def _check_category(self, call: Any, n_levels: int) -> None:
        values, *options = _arguments(call)
        self._value(values)
        sizes, square = [n_levels], False
        for option in options:
            if contrast := _contrast(option):
                square |= contrast.lower() != "treatment"
            elif isinstance(given := ast.literal_eval(option), int | None):
                _require((given or 0) <= len(self.model.names) + 1)
                sizes.append(given or 0)
            else:
                _require(called(call) is category)
                sizes.append(len(given))
        _require(not square or max(sizes) <= MOST_CONTRASTED)

    def _value(self, node: ast.AST) -> Any:
        """A sort of `Rows`, or a constant."""
        match node:
            case ast.Constant(value):
                return _bounded(value)
            case ast.Name(name) if name in self.expression.variables:
                return _rows_of(self.model.kinds[self.expression.variables[name].column])
            case ast.Attribute(ast.Name("np"), name) if name in NUMPY_CONSTANTS:
                return getattr(np, name)
            case ast.Attribute(ast.Attribute(times, "dt"), name) if name in TIME_FIELDS:
                return self._numbers_from(times)
            case ast.Compare(left, [comparison], [right]) if isinstance(comparison, COMPARISONS):
                return self._numbers_from(left, right)
            case ast.UnaryOp(sign, operand):
                return _operated(type(sign).__name__, self._value(operand))
            case ast.BinOp(left, sign, right):
                return _operated(type(sign).__name__, self._value(left), self._value(right))
            case ast.Call() if (function := called(node)) is not None:
                return self._value_of_call(function, node)
            case ast.Call(ast.Attribute(owner, name)):
                return self._value_of_method(owner, name, node)
        raise Untrusted

    def _value_of_call(self, function: Any, call: ast.Call) -> Any:
        if isinstance(function, Transform) and function.apply is scaled:
            self._check_transform(call, 1)
            return Rows.NUMBERS
        _require(not call.keywords)
        if function is np.round:
            return self._rounded(*call.args)
        if function in (np.where, np.clip):
            _require(len(call.args) == 3)  # one more would be written into
            return self._mixture(call.args, open_ends=function is np.clip)
        values = list(map(self._value, call.args))
        if function is FUNCTIONS["I"]:
            (value,) = values
            return value
        is_ufunc = isinstance(function, np.ufunc) and (function.nout, function.signature) == (
            1,
            None,
        )
        _require(is_ufunc or function in (abs, FUNCTIONS["exp10"]))
        _require(len(values) == getattr(function, "nin", 1))
        return _calculated(function, values)

    def _value_of_method(self, owner: ast.expr, name: str, call: ast.Call) -> Any:
        _require(all(keyword.arg in METHOD_OPTIONS for keyword in call.keywords))
        match owner, name, _arguments(call):
            case _, "round", arguments:
                return self._rounded(owner, *arguments)
            case _, "abs" | "clip", arguments:
                _require(isinstance(self._value(owner), Rows))
                return self._mixture([owner, *arguments], open_ends=True)
            case _, "between", arguments:
                return self._numbers_from(owner, *arguments)
            case _, "isin", [listed]:
                ast.literal_eval(listed)
                return self._numbers_from(owner)
            case _, "astype", [ast.Name(cast)] if cast in CASTS:
                return self._numbers_from(owner)
            case ast.Attribute(times, "dt"), "tz_convert", [ast.Constant(str(zone))]:
                _require(zone in available_timezones() and self._value(times) is Rows.TIMES)
                return Rows.TIMES
            case ast.Attribute(times, "dt"), "total_seconds", []:
                return self._numbers_from(times)
            case ast.Attribute(times, "dt"), "day_name" | "month_name", []:
                self._numbers_from(times)
                return Rows.OBJECTS
        raise Untrusted

    def _rounded(self, values: ast.expr, decimals: ast.expr | None = None) -> Rows:
        _require(decimals is None or abs(ast.literal_eval(decimals)) <= MOST_DECIMALS)
        return _chosen_from([self._value(values)])

    def _mixture(self, operands: list[ast.expr], open_ends: bool) -> Rows:
        given = (own for own in operands if not (open_ends and _is_none(own)))
        return _chosen_from(list(map(self._value, given)))

    def _numbers_from(self, *operands: ast.expr) -> Rows:
        values = list(map(self._value, operands))
        _require(any(isinstance(value, Rows) for value in values))
        return Rows.NUMBERS


def _require(condition: Any) -> None:
    if not condition:
        raise Untrusted


def _is_none(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _arguments(call: ast.Call) -> list[ast.expr]:
    _require(all(keyword.arg for keyword in call.keywords))
    return [*call.args, *(keyword.value for keyword in call.keywords)]


def _contrast(node: ast.expr) -> str | None:
    """The name of the coding that a node is, if it is one."""
    match node:
        case ast.Name(name) if name in PATSY_CONTRASTS:
            return name
        case ast.Attribute(ast.Name("contr"), name) if name in CONTRASTS:
            return name
        case ast.Call(ast.Name() | ast.Attribute() as coding):
            for argument in _arguments(node):
                ast.literal_eval(argument)
            return _contrast(coding)
    return None


def _rows_of(kind: Any) -> Rows:
    if isinstance(kind, np.dtype) and kind.kind != "O":
        return Rows.TIMES if kind.kind in "mM" else Rows.NUMBERS
    is_time = isinstance(kind, dict | pd.DatetimeTZDtype | pd.PeriodDtype)
    return Rows.TIMES if is_time else Rows.OBJECTS


def _sort(value: Any) -> Rows:
    """That of rows, or of rows that are all this constant."""
    if isinstance(value, Rows):
        return value
    if isinstance(value, str):
        return Rows.OBJECTS
    return Rows.TIMES if arithmetic.is_time(value) else Rows.NUMBERS


def _bounded(constant: Any) -> Any:
    if isinstance(constant, str):
        _require(len(constant) <= LONGEST_TEXT)
    elif isinstance(constant, int):
        _require(abs(constant) <= LARGEST_WHOLE)
    else:
        _require(isinstance(constant, float | np.number | np.bool | pd.Timestamp | pd.Timedelta))
    return constant


def _operated(sign: str, *operands: Any) -> Any:
    if sign == "Add" and Rows.OBJECTS in map(_sort, operands):
        return _chosen_from(list(operands))
    if sign in arithmetic.LOGIC:
        _require(all(operand is Rows.NUMBERS for operand in operands))
        return Rows.NUMBERS
    _require(sign in arithmetic.OPERATORS)
    return _calculated(arithmetic.OPERATORS[sign], list(operands))


def _calculated(function: Any, operands: list[Any]) -> Any:
    _require((sort := max(map(_sort, operands))) is not Rows.OBJECTS)
    if any(isinstance(operand, Rows) for operand in operands):
        return sort
    if function is operator.pow:
        function(*map(float, operands))  # which overflows at once
    with np.errstate(all="ignore"):
        return _bounded(function(*operands))


def _chosen_from(values: list[Any]) -> Rows:
    """Rows that mix these values. NumPy makes objects of any mixture but that of numbers."""
    _require(any(isinstance(value, Rows) for value in values))
    return Rows.NUMBERS if max(map(_sort, values)) is Rows.NUMBERS else Rows.OBJECTS
