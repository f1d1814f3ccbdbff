"""Linear equations and inequalities among coefficients, written as text."""

import re
from itertools import pairwise
from typing import NamedTuple

import numpy as np
lazy from formulaic.errors import FormulaicError
lazy from formulaic.utils.constraints import LinearConstraints

from qrscale.inputs.messages import listing

SIGN = re.compile(r"\s*([<>=]=|=)\s*")
ALIAS = re.compile(r"_b(\d+)_")


class Relations(NamedTuple):
    matrix: np.ndarray  # (q, p)
    values: np.ndarray  # (q,)
    signs: list[str]  # "=", "<=", ">=", or "" for a part that has none
    texts: list[str]


def parse_relations(text: str, names: tuple[str, ...], argument: str, expected: str) -> Relations:
    """Such as "0 <= a <= 1, a + b = 1". A part without a sign is compared with 0."""

    def spelt(aliased: str) -> str:
        return ALIAS.sub(lambda alias: names[int(alias[1])], aliased)

    found: list[tuple[str, str, str]] = []
    for part in filter(None, map(str.strip, _aliased(text, names).split(","))):
        pieces = SIGN.split(part) if SIGN.search(part) else [part, "", "0"]
        for (left, right), sign in zip(pairwise(pieces[::2]), pieces[1::2], strict=True):
            found.append((left, sign.replace("==", "="), right))
    differences = [_in_decimals(f"({left}) - ({right})") for left, _, right in found]
    if not found:
        raise ValueError(f"{argument} is empty")
    if any(re.search("[<>]", difference) for difference in differences):
        raise ValueError(f"{argument} must be {expected}; got {text!r}")
    try:
        parsed = LinearConstraints.from_spec(differences, [f"_b{j}_" for j in range(len(names))])
    except KeyError as error:
        raise ValueError(
            f"{argument} names {spelt(str(error))}, which is not among the terms {listing(names)}"
        ) from None
    except (FormulaicError, RuntimeError, SyntaxError, ZeroDivisionError) as error:
        raise ValueError(f"{argument} must be {expected}; got {text!r}") from error
    texts = [spelt(" ".join(own) if own[1] else own[0]) for own in found]
    signs = [sign for _, sign, _ in found]
    return Relations(parsed.constraint_matrix, parsed.constraint_values, signs, texts)


def _aliased(text: str, names: tuple[str, ...]) -> str:
    """Formulaic cannot read a name such as a:b."""
    aliases = {f"`{name}`": f"_b{j}_" for j, name in enumerate(names)}
    aliases |= {
        name: f"_b{j}_" for j, name in enumerate(names) if not re.fullmatch(r"[\d.]*", name)
    }
    aliases = {name.replace(" ", ""): own for name, own in aliases.items() if "(" in name} | aliases
    known = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
    return re.sub(rf"(?<![\w.])(?:{known})(?![\w.])", lambda name: aliases[name[0]], text)


def _in_decimals(text: str) -> str:
    """Nor can it read 1e-3."""
    return re.sub(
        r"(?<![\w.])(\d+\.?\d*|\.\d+)[eE][-+]?\d+",
        lambda number: np.format_float_positional(float(number[0]), trim="0"),
        text,
    )
