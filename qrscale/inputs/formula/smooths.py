"""The penalties and the constraints that a formula's curves ask for."""

import ast
from collections.abc import Iterable, Iterator

import numpy as np

from qrscale.inputs.constraints import Row
from qrscale.inputs.formula.curves import SMOOTH_COLUMNS, shape_rows
from qrscale.inputs.formula.expressions import Expression, called
from qrscale.inputs.formula.model import Model
from qrscale.inputs.formula.transforms import TRANSFORMS
from qrscale.inputs.penalties import Curve


def has_curve(factors: Iterable[Expression]) -> bool:
    return any(called(node) is TRANSFORMS["s"] for own in factors for node in ast.walk(own.tree))


def curves_of(model: Model) -> list[Curve]:
    found = []
    for name, factor in model.factors.items():
        if not has_curve([factor]):
            continue
        terms = [block for block in model.blocks if name in dict(block[1])]
        if called(factor.tree) is not TRANSFORMS["s"] or terms != [(1, ((name, False),))]:
            raise ValueError(
                f"s() must be a term of its own, unlike {name}; by= gives each group a curve"
            )
        state, first = model.learnt[ast.unparse(factor.tree)], model.names.index(f"{name}[1]")
        columns = first + np.arange(SMOOTH_COLUMNS + len(state["knots"]))
        rows = list(_shaped(name, state, columns, len(model.names)))
        found.append(Curve(columns, columns[SMOOTH_COLUMNS:], state["penalty"], rows))
    return found


def _shaped(name: str, state: dict, columns: np.ndarray, width: int) -> Iterator[Row]:
    for shape in state["shapes"]:
        for at, own in enumerate(shape_rows(state["knots"], shape)):
            entries = np.zeros(width)
            entries[columns] = own
            yield Row(entries, 0.0, np.inf, f"{name} is {shape} [{at + 1}]")
