"""A formula such as "y ~ x + [d ~ z]", as two: that of the model, and that of its instruments."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qrscale.inputs.formula.expressions import STRING_OR_BACKTICKS, variables_of
from qrscale.inputs.formula.model import Model
from qrscale.inputs.formula.read import read_formula
from qrscale.inputs.formula.smooths import has_curve
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.sample import Sample
from qrscale.inputs.source import Source
from qrscale.inputs.sparsity import as_dense

MOST_ENDOGENOUS = 2  # a search takes a power of their number
SIDE = r"((?:[^\[\]~]|\[[^\[\]~]*\])+)"
BRACKET = re.compile(rf"\[{SIDE}~{SIDE}\]")


class Instrumented(NamedTuple):
    sample: Sample  # of the exogenous and the endogenous columns
    source: Source
    endogenous: np.ndarray  # (p,) a mask
    instruments: np.ndarray  # (n, q)


def split_at_bracket(formula: str) -> tuple[str, str]:
    blanked = STRING_OR_BACKTICKS.sub(lambda found: "_" * len(found[0]), formula)
    if not (found := BRACKET.search(blanked)) or blanked.count("~") != 2:
        raise ValueError(
            "the formula must have one bracket of endogenous terms and their instruments, "
            f"as in 'y ~ x + [d ~ z]'; got {formula!r}"
        )
    if re.search(r"(?<![\w.)\]])\.(?![\w.])", blanked):
        raise ValueError("a formula with instruments must name its terms, and cannot have '.'")
    before, after = formula[: found.start()], formula[found.end() :]
    model, reduced = (f"{before}({formula[slice(*found.span(side))]}){after}" for side in (1, 2))
    return model, reduced


def read_instrumented(formula: str, table: Any, weights: Any, weight_type: str) -> Instrumented:
    model, reduced = split_at_bracket(formula)
    sample, source = read_formula(model, table, weights, weight_type, beside=reduced)
    other, theirs = read_formula(reduced, table, weights, weight_type, beside=model)
    assert source.model is not None
    assert theirs.model is not None
    if sample.factors:
        raise ValueError("iv cannot absorb effects; write them as terms, as in C(firm)")
    if has_curve([*source.model.factors.values(), *theirs.model.factors.values()]):
        raise ValueError("iv cannot choose the smoothness of s(); use bs() or cr()")
    endogenous, excluded = ~np.isin(sample.names, other.names), ~np.isin(other.names, sample.names)
    names = [sample.names[j] for j in np.flatnonzero(endogenous)]
    if not 1 <= len(names) <= MOST_ENDOGENOUS:
        raise ValueError(
            "iv takes one or two endogenous columns, which are not also among the other terms; "
            f"got {listing(names) or 'none'}"
        )
    if excluded.sum() < len(names):
        raise ValueError(
            f"{listing(names)} must have {counted(len(names), 'instrument')} or more, "
            f"outside the other terms; got {excluded.sum()}"
        )
    _require_endogenous_variables(source.model, theirs.model)
    source = replace(source, model=replace(source.model, formula=formula))
    sample = sample.redesigned(as_dense, sample.names)
    return Instrumented(sample, source, endogenous, as_dense(other.X[:, excluded]))


def _require_endogenous_variables(model: Model, reduced: Model) -> None:
    """What is computed from an endogenous variable is endogenous too."""
    exogenous = [{name for name, _ in parts} for _, parts in reduced.blocks]
    for _, parts in model.blocks:
        term = dict(parts)
        variables = variables_of(model.factors[name] for name in term)
        if set(term) not in exogenous and variables.keys() <= reduced.variables.keys():
            raise ValueError(
                f"{':'.join(term)} is endogenous, but its variables are also in the instruments or "
                "the other terms; put all terms with it in the bracket, as in [d + d:x ~ z + z:x]"
            )
