"""The response and the terms that a formula names."""

import math
import re
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from keyword import iskeyword
from typing import Any, NamedTuple

from formulaic import Formula, SimpleFormula
from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser, DefaultOperatorResolver
from formulaic.parser.types import Token

from qrscale.inputs.formula.absorbed import split_at_bar
from qrscale.inputs.formula.expressions import (
    STRING_OR_BACKTICKS,
    Expression,
    Variable,
    columns_of,
    variables_of,
)

POWERS = ("**", "^")
VARIABLES = (Token.Kind.NAME, Token.Kind.PYTHON)
INNERMOST_BRACKETS = re.compile(r"[(\[{]([^()\[\]{}]*)[)\]}]")
OPERAND_ENDS = re.compile(r"[,:]|\b(?:if|else|and|or|for)\b")
COMPARISON = re.compile(r"[=!]=|(?<![<>])[<>](?![<>])")


# The names of the factors whose levels make up each effect's, and of those with a slope in each.
type Absorbed = tuple[tuple[tuple[str, ...], tuple[str, ...]], ...]


class Term(NamedTuple):
    scale: float  # the product of its literal numbers
    factors: tuple[str, ...]  # none for the intercept


@dataclass(frozen=True)
class Terms:
    formula: str
    response: str
    terms: list[Term]
    factors: dict[str, Expression]  # by name, with the response
    absorbed: Absorbed

    @cached_property
    def predictors(self) -> list[str]:
        return list(dict.fromkeys(name for term in self.terms for name in term.factors))

    @cached_property
    def variables(self) -> dict[str, Variable]:
        return variables_of(self.factors.values())

    @property
    def columns(self) -> list[str]:
        return columns_of(self.variables)


def code_of(factor: Any) -> str:
    """A factor of Formulaic's as Python."""
    return f"Q({factor.expr!r})" if factor.eval_method.value == "lookup" else factor.expr


def parse(formula: str, available: Sequence[Any], reserved: Sequence[Any]) -> Terms:
    """Read a formula, in which "." stands for the columns but the response and the reserved."""
    columns = [name for name in available if isinstance(name, str)]
    known, (plain, effects) = set(columns), split_at_bar(formula)
    try:
        given = {text: _only_factor(text) for keys, slopes in effects for text in keys + slopes}
        factors = {f.expr: Expression(code_of(f), known) for f in given.values()}
        reserved = [*reserved, *columns_of(variables_of(factors.values()))]
        context = {"__formulaic_variables_available__": [c for c in columns if c not in reserved]}
        parsed = Formula(plain, _parser=_PARSER, _context=context)
    except (FormulaicError, SyntaxError) as error:
        advice = (
            "write I(...) around a chain of calls, as in I(x.abs().round())"
            if re.search(r"[)\]]\.[^\W\d]", formula)
            else "write a column name with spaces or symbols in `backticks`"
        )
        raise ValueError(
            f"cannot read the formula {formula!r}: {str(error).splitlines()[0]} ({advice})"
        ) from None
    _refuse_bare_comparisons(formula)
    left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
    if not (isinstance(left, SimpleFormula) and isinstance(right, SimpleFormula)):
        raise ValueError(f"formula must have the form 'response ~ terms'; got {formula!r}")
    terms = []
    for term in (*left, *right):
        literals = [f for f in term.factors if f.eval_method.value == "literal"]
        own = {f.expr: Expression(code_of(f), known) for f in term.factors if f not in literals}
        terms.append(Term(math.prod(float(f.expr) for f in literals), tuple(own)))
        factors |= own
    if len(left) != 1 or len(terms[0].factors) != 1 or not (len(right) or effects):
        raise ValueError(f"formula needs one response and at least one term; got {formula!r}")
    response, terms = terms[0].factors[0], terms[1:]
    if effects and any(variable.lag for variable in variables_of(factors.values()).values()):
        raise ValueError(
            "beside absorbed effects, lag() could reach into another level; make the lag a column, "
            "as with data.groupby('firm').x.shift()"
        )
    if effects:  # they span an intercept, so the terms are coded as they are beside one
        terms = [Term(1, ()), *(term for term in terms if term.factors)]
    absorbed = tuple(
        (tuple(given[text].expr for text in keys), tuple(given[text].expr for text in slopes))
        for keys, slopes in effects
    )
    return Terms(formula, response, terms, factors, absorbed)


def _only_factor(text: str) -> Any:
    return Formula(f"0 + {text}")[0].factors[0]  # type: ignore[index]


def _refuse_bare_comparisons(formula: str) -> None:
    """Python reads x > 3 & b as x > (3 & b). Only the text still shows the parentheses."""
    text = STRING_OR_BACKTICKS.sub("_", formula)
    while found := INNERMOST_BRACKETS.search(text):
        for part in OPERAND_ENDS.split(found[1]):
            if COMPARISON.search(part) and (symbol := re.search("[&|^]", part)):
                raise ValueError(
                    f"{symbol[0]} is computed before a comparison in {formula!r}; "
                    "add parentheses, as in (x > 3) & (z < 5)"
                )
        text = f"{text[: found.start()]} _ {text[found.end() :]}"


class _Parser(DefaultFormulaParser):
    """Formulaic reads x**2 as x, and the response y - z as y."""

    def get_tokens_from_formula(self, formula: str, *, context: Any) -> list[Token]:
        tokens: list[Token] = []
        for token in super().get_tokens_from_formula(formula, context=context):
            if _is_power(*tokens[-2:], token):
                tokens[-2:] = [Token(f"I({_quoted(tokens[-2])} ** {token})", kind="python")]
            else:
                tokens.append(token)
        if "~" in tokens:
            left = tokens[: tokens.index("~")]  # type: ignore[arg-type]
            if any(token.kind is Token.Kind.OPERATOR for token in left):
                raise ValueError(
                    f"formula needs one response; write I(...) around arithmetic in {formula!r}"
                )
            available = context["__formulaic_variables_available__"]
            context["__formulaic_variables_used_lhs__"] = [
                variable.column
                for token in left
                if token.kind in VARIABLES
                for variable in Expression(_quoted(token), available).variables.values()
            ]
        return tokens


def _is_power(*tokens: Token) -> bool:
    if len(tokens) < 3:
        return False
    base, operator, exponent = tokens
    return base.kind in VARIABLES and operator.token in POWERS and exponent.kind is Token.Kind.VALUE


def _quoted(token: Token) -> str:
    """A name or some Python, as Python."""
    text = token.token
    if token.kind is Token.Kind.PYTHON or (text.isidentifier() and not iskeyword(text)):
        return text
    return f"`{text}`"


class _Operators(DefaultOperatorResolver):
    """Refuses the powers that Formulaic would reduce to their base, as (x - 5)**2 and x:x."""

    @property
    def operators(self) -> list[Any]:
        operators = [copy(operator) for operator in super().operators]
        for operator in operators:
            if operator.symbol in (*POWERS, "*", ":"):
                operator._to_terms = _keeping_powers(operator.symbol, operator._to_terms)
        return operators


def _keeping_powers(symbol: str, to_terms: Callable[..., Any]) -> Callable[..., Any]:
    def checked(left: Any, right: Any) -> Any:
        terms = [term for term in left if term.degree]
        if len(terms) == 1 and (symbol in POWERS or list(right) == terms):
            raise ValueError(
                f"{symbol} crosses terms, so it would leave {terms[0]} as it is; "
                "write I(...) around arithmetic, as in I((x - 5) ** 2)"
            )
        return to_terms(left, right)

    return checked


_PARSER = _Parser(_Operators())
