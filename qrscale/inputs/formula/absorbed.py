"""What follows the bar in "y ~ x | firm + industry:year + firm[t]"."""

import re
from itertools import pairwise
from typing import NamedTuple

from formulaic.errors import FormulaicError
from formulaic.parser.algos.tokenize import tokenize

from qrscale.inputs.formula.expressions import STRING_OR_BACKTICKS

USAGE = "after | write factors as in 'y ~ x | firm + industry:year + firm[t]'"
BRACKETED = re.compile(r"[(\[{][^()\[\]{}]*[)\]}]")
WITH_SLOPES = re.compile(r"(.+?)\[(.+)\]", re.DOTALL)


class Absorbed(NamedTuple):
    """Each part is the text of one variable."""

    keys: tuple[str, ...]
    slopes: tuple[str, ...]


def split_at_bar(formula: str) -> tuple[str, list[Absorbed]]:
    """The formula without its factors, and those, each once."""
    first, *others = _split(formula, "|")
    if len(others) > 1 or (others and "~" not in first):
        raise ValueError(f"cannot read the formula {formula!r}: {USAGE}")
    found: dict[frozenset[str], Absorbed] = {}
    for term in _split(others[0], "+") if others else ():
        keys, slopes = sloped.groups() if (sloped := WITH_SLOPES.fullmatch(term)) else (term, None)
        own = Absorbed(_variables(keys, ":"), () if slopes is None else _variables(slopes, ","))
        before = found.get(frozenset(own.keys), own)
        merged = tuple(dict.fromkeys(before.slopes + own.slopes))
        found[frozenset(own.keys)] = before._replace(slopes=merged)
    return first, list(found.values())


def _variables(text: str, separator: str) -> tuple[str, ...]:
    parts = tuple(dict.fromkeys(_split(text, separator)))
    for part in parts:
        try:
            kinds = [token.kind and token.kind.value for token in tokenize(part)]
        except FormulaicError:
            kinds = []
        if kinds not in (["name"], ["python"]) or part == ".":
            raise ValueError(f"cannot absorb {part!r}: {USAGE}")
    return parts


def _split(text: str, separator: str) -> list[str]:
    """At the separators outside all quotes and brackets."""
    masked = STRING_OR_BACKTICKS.sub(_blank, text)
    while BRACKETED.search(masked):
        masked = BRACKETED.sub(_blank, masked)
    cuts = [-1, *(at for at, symbol in enumerate(masked) if symbol == separator), len(text)]
    return [text[start + 1 : stop].strip() for start, stop in pairwise(cuts)]


def _blank(found: re.Match[str]) -> str:
    return "_" * len(found[0])
