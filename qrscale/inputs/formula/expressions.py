"""A factor's Python code: which columns it reads, and its value on some rows."""

import ast
import builtins
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS as FORMULAIC

from qrscale.inputs.columns import decoded, is_ordered
from qrscale.inputs.formula import arithmetic
from qrscale.inputs.formula.categories import category, hashed
from qrscale.inputs.formula.transforms import TRANSFORMS, Transform

Columns = Mapping[str, pd.Series]  # complete rows of variables, numbered from 0
type Learnt = dict[str, Any]  # by the code of a statistic or a transform: its value or its state

BORROWED = ("np", "log", "log2", "log10", "exp", "exp2", "I", "contr")
PATSY_CONTRASTS = ("Treatment", "Sum", "Helmert", "Diff", "Poly")
FUNCTIONS: dict[str, Any] = {
    **vars(builtins),
    **{name: FORMULAIC[name] for name in (*BORROWED, *PATSY_CONTRASTS)},
    **TRANSFORMS,
    "exp10": lambda x: 10.0 ** arithmetic.real(x),
    "C": category,
    "hashed": hashed,
}
MODULES = ("np", "contr")
# Besides the ufuncs, what multiplies or adds in the type of its operands.
ARITHMETIC_FUNCTIONS = (pow, np.prod, np.cumprod, np.dot, np.vander, np.polyval)
ARITHMETIC_METHOD = re.compile(r"r?(add|sub|mul|pow)|multiply|subtract|(cum)?prod|dot")
STRING_OR_BACKTICKS = re.compile(r"""("(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')|`([^`]*)`""")
SCOPES = (ast.Lambda, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
LOOKUPS = (ast.Call, ast.Attribute, ast.Subscript)  # the nodes that can turn rows into a constant


class Variable(NamedTuple):
    column: str
    lag: int = 0

    @property
    def name(self) -> str:
        """Its name in a syntax tree. The backticks tell it from any function's."""
        return f"lag(`{self.column}`, {self.lag})" if self.lag else f"`{self.column}`"

    @property
    def label(self) -> str:
        return f"lag({self.column}, {self.lag})" if self.lag else repr(self.column)


class Expression:
    """Code whose columns are resolved to variables. lag(f(x)) is read as f(lag(x))."""

    def __init__(self, code: str, available: Collection[str]) -> None:
        self.code = code
        self.variables: dict[str, Variable] = {}
        python = STRING_OR_BACKTICKS.sub(lambda found: found[1] or f" Q({found[2]!r})", code)
        self.tree = self._resolved(ast.parse(python.strip(), mode="eval").body, available, 0, set())

    def _resolved(self, node: Any, available: Collection[str], lag: int, local: set[str]) -> Any:
        def inside(child: Any) -> Any:
            return self._resolved(child, available, lag, local)

        match node:
            case ast.Name(name) if name not in local and (
                name in available or name not in FUNCTIONS
            ):
                return self._variable(name, lag)
            case ast.Call(ast.Name("Q"), [ast.Constant(str(name))]):
                return self._variable(name, lag)
            case ast.Call(ast.Name("lag"), [values, *rest], keywords):
                offset = _offset(*rest, *(keyword.value for keyword in keywords))
                return self._resolved(values, available, lag + offset, local)
            case ast.Call(ast.Name() as function, args, keywords):
                return ast.Call(function, [*map(inside, args)], [*map(inside, keywords)])
            case ast.Attribute(ast.Name(name), attribute) if name in MODULES and hasattr(
                FUNCTIONS[name], attribute
            ):
                return node
        if isinstance(node, SCOPES):
            local = local | _bound_in(node)
        return rebuilt(node, inside)

    def _variable(self, column: str, lag: int) -> ast.Name:
        variable = Variable(column, lag)
        self.variables[variable.name] = variable
        return _name(variable.name)


def variables_of(expressions: Iterable[Expression]) -> dict[str, Variable]:
    return {name: v for expression in expressions for name, v in expression.variables.items()}


def columns_of(variables: Mapping[str, Variable]) -> list[str]:
    return sorted({variable.column for variable in variables.values()})


def _offset(*given: ast.expr) -> int:
    text = ", ".join(map(ast.unparse, given)) or "1"
    if not re.fullmatch(r"-?\d+", text):
        raise ValueError(f"lag takes a whole number of rows, as in lag(x, 2); got {text}")
    return int(text)


def _bound_in(scope: ast.AST) -> set[str]:
    nodes = list(ast.walk(scope))
    targets = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return targets | {node.arg for node in nodes if isinstance(node, ast.arg)}


def rebuilt(node: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of a node with changed children."""

    def field(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(field, value))
        return change(value) if isinstance(value, ast.AST) else value

    return type(node)(**{name: field(value) for name, value in ast.iter_fields(node)})


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def reads(node: ast.AST) -> set[str]:
    """The names of the variables in a node."""
    return {n.id for n in ast.walk(node) if isinstance(n, ast.Name) and "`" in n.id}


def called(node: ast.AST) -> Any:
    """The function that a node calls by name, if it does."""
    match node:
        case ast.Call(ast.Name(name)):
            return FUNCTIONS.get(name)
        case ast.Call(ast.Attribute(ast.Name("np"), name)):
            return getattr(np, name, None)
    return None


def plain_variable(node: ast.AST) -> str | None:
    """The variable that a factor takes as it is: x, or C(x, ...)."""
    inner = node.args[0] if called(node) is category and node.args else node  # type: ignore[attr-defined]
    return inner.id if isinstance(inner, ast.Name) else None


def run(node: ast.AST, columns: Columns, learnt: Learnt, **functions: Any) -> Any:
    """A node's value on some rows, with what was learnt in place of statistics."""
    if isinstance(node, ast.Name) and node.id in columns:
        return columns[node.id]
    scope = FUNCTIONS | functions
    for name in reads(node) & columns.keys():
        as_stored = name == plain_variable(node) or is_ordered(columns[name])
        scope[name] = columns[name] if as_stored else decoded(columns[name])

    def given(value: Any) -> ast.Name:
        scope[name := f"<{len(scope)}>"] = value
        return _name(name)

    def call(function: Any, *args: Any, keywords: Any = ()) -> ast.Call:
        return ast.Call(given(function), list(args), list(keywords))

    def runnable(node: Any) -> Any:
        if not reads(node):
            return node
        function = called(node)
        if isinstance(node, LOOKUPS) and (key := ast.unparse(node)) in learnt:
            if isinstance(function, Transform):
                values = call(arithmetic.real, runnable(node.args[0]))  # type: ignore[union-attr]
                state = ast.keyword(None, given(learnt[key]))
                return call(function.apply, values, keywords=[state])
            return given(learnt[key])
        node = rebuilt(node, runnable)
        if isinstance(function, np.ufunc) or function in ARITHMETIC_FUNCTIONS:
            return call(arithmetic.calculate, node.func, *node.args, keywords=node.keywords)
        if isinstance(node, ast.Attribute) and ARITHMETIC_METHOD.fullmatch(node.attr):
            node.value = call(arithmetic.widened, node.value)
        if isinstance(node, ast.BinOp | ast.UnaryOp):
            symbol = type(node.op).__name__
            operands = (node.left, node.right) if isinstance(node, ast.BinOp) else (node.operand,)
            if symbol in arithmetic.OPERATORS:
                return call(arithmetic.calculate, given(arithmetic.OPERATORS[symbol]), *operands)
            if symbol in arithmetic.LOGIC:
                return call(arithmetic.LOGIC[symbol], *operands)
        return node

    tree = ast.fix_missing_locations(ast.Expression(runnable(node)))
    with np.errstate(all="ignore"):  # a value that is not finite is named later, with its row
        return eval(compile(tree, "<formula>", "eval"), scope)
