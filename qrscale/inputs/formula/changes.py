"""How a formula's design changes with each of its variables, on average over some rows."""

import ast
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from qrscale.inputs.columns import factorized, levels_of
from qrscale.inputs.formula.categories import category, hashed
from qrscale.inputs.formula.expressions import called, columns_of
from qrscale.inputs.formula.model import Model
from qrscale.inputs.formula.variables import conformed
from qrscale.inputs.frames import as_table, select
from qrscale.inputs.messages import listing
from qrscale.inputs.source import Source

STEP = 1e-6  # of a variable's spread: rounding and curvature then each cost under a millionth
SMOOTH = 0.1  # slopes to the two sides that differ by more have a jump or a kink between them
SETTLED = 1e-3  # by which a mean slope may change with the step, if it is finite
CELLS = 2**21  # of the designs that are held at once


def average_changes(
    source: Source, variables: Any, new: Any, weights: np.ndarray | None
) -> tuple[dict[str, np.ndarray], list[str]]:
    """Rows (p,) by name: a slope, or a level less the first. And what the caller must be told."""
    model = source.model
    assert model is not None
    if any(variable.lag for variable in model.variables.values()):
        raise ValueError("a formula with a lag has no marginal effects; make the lag a column")
    fitted = _conformed(
        model, source.columns(model.columns).take(source.fitted_rows(np.arange(source.n_rows)))
    )
    frame = fitted if new is None else select(as_table(new, "new"), model.columns, "new")
    if new is not None:
        if not len(frame) or np.isnan(model.design(frame, "raise", sparse=True).sum()):
            raise ValueError("new must have rows, and none that lacks a value")
        frame = _conformed(model, frame)
    weights = np.ones(len(frame)) if weights is None else weights
    changes = {}
    notes: list[str] = []
    for name in _chosen(model, fitted, variables, notes):
        rows, shares = _distinct(model, frame, name, weights)
        if (levels := _levels(model, fitted[name])) is not None:
            base, *others = (_mean(model, rows.assign(**{name: level}), shares) for level in levels)
            for level, mean in zip(levels[1:], others, strict=True):
                changes[f"{name}: {level} - {levels[0]}"] = mean - base
            continue
        slope, coarser = (
            _slope(model, rows, shares, fitted[name], step) for step in (STEP, 4 * STEP)
        )
        if not slope.any() or (abs(slope - coarser) > SETTLED * abs(slope).max()).any():
            notes.append(f"{name!r} has no slope: it enters by jumps alone, or is infinitely steep")
            slope = slope + np.nan
        changes[name] = slope
    if not changes:
        raise ValueError("the formula has no variable with a marginal effect")
    return changes, notes


def _conformed(model: Model, frame: pd.DataFrame) -> pd.DataFrame:
    frame = frame.reset_index(drop=True)
    return frame.assign(**{name: conformed(frame[name], model.kinds[name]) for name in frame})


def _chosen(model: Model, frame: pd.DataFrame, variables: Any, notes: list[str]) -> list[str]:
    absorbed = {
        column
        for keys, slopes in model.absorbed
        for name in keys + slopes
        for column in columns_of(model.factors[name].variables)
    }
    usable = [name for name in frame if name not in absorbed and frame[name].dtype.kind not in "mM"]
    if variables is None:
        if others := [name for name in frame if name not in usable]:
            notes.append(f"left out as dates, times or absorbed: {listing(others)}")
        return usable
    chosen = [variables] if isinstance(variables, str) else list(variables)
    if unknown := [name for name in chosen if name not in usable]:
        raise ValueError(f"variables must be among {listing(usable)}; got {listing(unknown)}")
    return chosen


def _distinct(
    model: Model, frame: pd.DataFrame, name: str, weights: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray]:
    """One row for each set of values in the terms that have this variable, and their shares."""
    terms = (
        {column for factor, _ in parts for column in columns_of(model.factors[factor].variables)}
        for _, parts in model.blocks
    )
    keys = sorted(set().union(*(columns for columns in terms if name in columns)))
    group = frame.groupby(keys, sort=False, observed=True).ngroup().to_numpy()
    shares, first = (
        np.bincount(group, weights / weights.sum()),
        np.unique(group, return_index=True)[1],
    )
    return frame.take(first[shares > 0]), shares[shares > 0]


def _levels(model: Model, column: pd.Series) -> list[Any] | None:
    """Those of a category, of a flag, or of numbers that are all 0 or 1."""
    for name, factor in model.predictors.items():
        is_call = called(factor.tree) in (category, hashed)
        inner = (
            factor.tree.args[0] if isinstance(factor.tree, ast.Call) and is_call else factor.tree
        )
        is_itself = isinstance(inner, ast.Name) and factor.variables[inner.id].column == column.name
        if is_itself and name in model.levels:
            return model.levels[name]
        if is_itself and is_call:
            break
    else:
        if column.dtype.kind in "iuf" and not column.isin([0, 1]).all():
            return None
    return levels_of(factorized(column, str(column.name))[1])


def _parts(model: Model, rows: pd.DataFrame) -> Iterator[slice]:
    size = CELLS // len(model.names) + 1
    return (slice(start, start + size) for start in range(0, len(rows), size))


def _mean(model: Model, rows: pd.DataFrame, shares: np.ndarray) -> np.ndarray:
    sums = [shares[some] @ model.design(rows.iloc[some], "raise") for some in _parts(model, rows)]
    return np.sum(sums, axis=0)


def _slope(
    model: Model, rows: pd.DataFrame, shares: np.ndarray, seen: pd.Series, step: float
) -> np.ndarray:
    """No step leaves the values `seen` in the fit, beyond which a transform may not exist."""
    total, name, seen = np.zeros(len(model.names)), str(seen.name), seen.to_numpy(float)
    for some in _parts(model, rows):
        x = (own := rows.iloc[some])[name].to_numpy(float)
        size = step * np.minimum(seen.std() or 1, x if min(x.min(), seen.min()) > 0 else np.inf)
        here, sides = model.design(own, "raise"), []
        for moved in x - size * (x != seen.min()), x + size * (x != seen.max()):
            there = model.design(own.assign(**{name: moved}), "raise")
            sides.append((there - here) / np.where(moved == x, np.nan, moved - x)[:, None])
        left, right = sides
        gentler = np.nan_to_num(np.where(np.isnan(left) | (abs(right) < abs(left)), right, left))
        total += shares[some] @ np.where(
            abs(left - right) <= SMOOTH * abs(gentler), (left + right) / 2, gentler
        )
    return total
