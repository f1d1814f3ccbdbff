"""A result's terms: choosing them by name or by variable, and labelling them."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from qrscale.inputs.messages import listing
lazy from qrscale.inputs.formula.categories import category, hashed
lazy from qrscale.inputs.formula.expressions import called, columns_of

INTERCEPT = "Intercept"
# Without a formula, as in "state[T.CA]" and the marginal effect "sex: male - female".
NAMED_LEVEL = re.compile(r"([^\[]+?)(?:\[(T\.[^\]]*)\]|: (.*))", re.DOTALL)


class Part(NamedTuple):
    """One of the factors whose product is a term."""

    factor: str
    field: str | None  # a level, or the number of a basis function
    variables: tuple[str, ...]
    is_category: bool
    is_reduced: bool = True  # coded against a base level, which "T." marks

    @property
    def name(self) -> str:
        return self.factor if self.field is None else f"{self.factor}[{self.field}]"

    @property
    def stem(self) -> str:
        """The factor, but for `C(state)` the variable."""
        return self.variables[0] if self.is_category and self._is_plain else self.factor

    @property
    def level(self) -> str:
        return (self.field or "").removeprefix("T." * self.is_reduced)

    def label(self, labels: Mapping[str, str]) -> str:
        stem = labels.get(self.factor, labels.get(self.stem, self.stem))
        if self.field is None or self.name in labels:
            return labels.get(self.name, stem)
        if self.is_category:
            return f"{stem}: {self.level}"
        return f"{stem}[{self.field}]"

    @property
    def _is_plain(self) -> bool:
        starts = (f"C({variable}{end}" for variable in self.variables for end in ",)")
        return self.factor.startswith(tuple(starts))


class Term(NamedTuple):
    """A column of the design."""

    name: str
    parts: tuple[Part, ...]

    @property
    def family(self) -> str:
        """What the formula calls it and its fellow dummies or basis functions."""
        return ":".join(part.factor for part in self.parts)

    @property
    def is_dummy(self) -> bool:
        return all(part.is_category for part in self.parts)

    @property
    def aliases(self) -> set[str]:
        """The names that choose it, beside its own."""
        own = (name for part in self.parts for name in (part.factor, *part.variables))
        return {self.family, *own}

    def label(self, labels: Mapping[str, str]) -> str:
        return labels.get(self.name, " × ".join(part.label(labels) for part in self.parts))


def terms_of(result: Any) -> list[Term]:
    """Those of anything with `names`. If it has a formula, that tells their variables."""
    model = result.source.model if hasattr(result, "source") else None
    if model is None:
        return list(map(_by_name_alone, result.names))
    parts = {
        name: Part(
            name,
            None,
            tuple(columns_of(factor.variables)),
            name in model.levels or called(factor.tree) in (category, hashed),
        )
        for name, factor in model.predictors.items()
    }
    # The longest first, since "a[1]:b[2]" could also be the level "1]:b[2" of a.
    blocks = sorted((dict(block) for _, block in model.blocks), key=len, reverse=True)
    patterns = [
        re.compile(":".join(rf"{re.escape(name)}(?:\[(.*)\])?" for name in block), re.DOTALL)
        for block in blocks
    ]

    def parsed(name: str) -> Term:
        for block, pattern in zip(blocks, patterns, strict=True):
            if found := pattern.fullmatch(name):
                fields = zip(block, found.groups(), strict=True)
                own = (parts[f]._replace(field=at, is_reduced=block[f]) for f, at in fields)
                return Term(name, tuple(own))
        return _by_name_alone(name)

    return list(map(parsed, result.names))


def matching(terms: Sequence[Term], name: str) -> list[int]:
    """The term of this name, or else all that use the variable or factor of this name."""
    exact = [j for j, term in enumerate(terms) if term.name == name]
    return exact or [j for j, term in enumerate(terms) if name in term.aliases]


def positions(terms: Sequence[Term], columns: Any, argument: str) -> list[int]:
    """Of `columns` that are given by name, by variable or by position."""
    found = []
    for column in [columns] if np.isscalar(columns) else columns:
        if isinstance(column, Integral) and -len(terms) <= int(column) < len(terms):
            found.append(int(column) % len(terms))
        elif isinstance(column, str) and (named := matching(terms, column)):
            found += [j for j in named if len(named) == 1 or j not in found]
        else:
            raise no_such_term(argument, column, terms)
    return found


def no_such_term(argument: str, name: Any, terms: Iterable[Term]) -> ValueError:
    return ValueError(f"{argument}: there is no column {name!r}; the terms are {_listed(terms)}")


def read_labels(labels: Any, terms: Sequence[Term], others: Collection[str] = ()) -> dict[str, str]:
    """Each must be for a term, a part of one, or one of the `others`."""
    if not isinstance(labels, Mapping) or not all(isinstance(it, str) for it in labels.values()):
        raise TypeError(f"labels must be a dict from names to text; got {labels!r}")
    parts = [part for term in terms for part in term.parts]
    known = {term.name for term in terms}.union(
        others, *((p.name, p.factor, p.stem) for p in parts)
    )
    if unknown := [name for name in labels if name not in known]:
        raise ValueError(
            f"labels: nothing is called {listing(unknown)}; the terms are {_listed(terms)}"
        )
    return dict(labels)


def _listed(terms: Iterable[Term]) -> str:
    return listing(list(dict.fromkeys(term.family for term in terms)))


def _by_name_alone(name: str) -> Term:
    if found := NAMED_LEVEL.fullmatch(name):
        return Term(name, (Part(found[1], found[2] or found[3], (found[1],), True),))
    return Term(name, (Part(name, None, (), False),))
