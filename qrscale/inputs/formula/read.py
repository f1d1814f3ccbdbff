"""The sample of a formula, from a table in memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from qrscale.inputs.arrays import check_weights, read_vector
from qrscale.inputs.dates import orders_in
from qrscale.inputs.formula.layout import level_codes
from qrscale.inputs.formula.learning import in_memory
from qrscale.inputs.formula.model import learn_model
from qrscale.inputs.formula.terms import Terms, parse
from qrscale.inputs.formula.variables import (
    TEXT,
    first_typed,
    numbered,
    read_variables,
    usage_of,
    warn_of_respelled_levels,
)
from qrscale.inputs.frames import column_names, common_index, narrowed, select
from qrscale.inputs.group_keys import Grouping
from qrscale.inputs.sample import Sample
from qrscale.inputs.source import Source
from qrscale.inputs.values import to_float
lazy from qrscale.inputs.factors import Factor


def read_formula(
    formula: str,
    table: Any,
    weights: Any,
    weight_type: str,
    groups: Grouping | None = None,
    beside: str | None = None,
    reserved: Sequence[Any] = (),
) -> tuple[Sample, Source]:
    """The sample of a formula, without the rows that lack a value, a weight or a group key.

    It also leaves out those that the formula `beside` it would. A "." skips the `reserved`.
    """
    reserved = [*reserved, weights if isinstance(weights, str) else None]
    reserved += [] if groups is None else groups.keys.names
    terms = parse(formula, column_names(table), reserved)
    frame = select(table, terms.columns, "data")
    if not len(frame):
        raise ValueError("data has no rows")
    given, lacking = read_variables(frame, terms.variables, groups and groups.codes)

    missing = {terms.variables[name].label: mask for name, mask in lacking.items()}
    used = [*terms.columns, *(name for name in reserved if name is not None)]
    if beside is not None:
        other = parse(beside, column_names(table), reserved)
        theirs = read_variables(select(table, other.columns, "data"), other.variables, None)[1]
        missing |= {other.variables[name].label: mask for name, mask in theirs.items()}
        used += other.columns
    if weights is not None:
        name, weights = _weights(weights, table)
        missing[name] = np.isnan(weights)
    if groups is not None:
        missing["by"] = groups.codes < 0
    gaps = {name: count for name, mask in missing.items() if (count := int(np.count_nonzero(mask)))}
    rows = np.flatnonzero(~np.any([missing[name] for name in gaps], axis=0)) if gaps else None
    labels = frame.index if rows is None else frame.index[rows]
    if not len(labels):
        worst = max(gaps, key=gaps.__getitem__)
        raise ValueError(f"no rows are left without missing values; most are in {worst}")
    if weights is not None:
        weights = weights.copy() if rows is None else weights[rows]
    check_weights(weights, weight_type, labels)

    columns, kinds = typed(terms, given, lacking, rows, orders_in(table))
    model, X, y, values = learn_model(
        terms, kinds, in_memory(columns), columns, labels, sparse=True
    )
    codes = level_codes(values, slice(None) if rows is None else rows, len(frame))
    stored = narrowed(table, used) if set(column_names(table)) - set(used) else None
    counts = len(frame) - len(y), gaps
    source = Source(len(frame), frame.index, table, model, rows, *counts, codes, stored=stored)
    factors = tuple(Factor.of(given) for given in model.labelled(columns, labels))
    for factor in factors:
        if kinds.get(factor.names[0]) is TEXT:  # a column by itself
            warn_of_respelled_levels(factor.names[0], factor.levels.tolist())
    return Sample(X, y, weights, model.names, weight_type, factors), source.watching()


def typed(
    terms: Terms,
    given: Mapping[str, pd.Series],
    lacking: Mapping[str, np.ndarray],
    rows: np.ndarray | None,
    date_orders: Mapping[str, str],
) -> tuple[Mapping[str, pd.Series], dict[str, Any]]:
    """The variables in some complete rows, and the kinds of their columns."""
    usage, columns, kinds = usage_of(terms), {}, {}
    for name, column in given.items():
        # All its values are judged, since a stray word may sit in a row that is about to go.
        present = ~lacking[name] if name in lacking and lacking[name].any() else None
        column = column if present is None else column[present]
        source = terms.variables[name].column
        column, kinds[source] = first_typed(name, column, usage, date_orders.get(source))
        if rows is not None:
            column = column.take(rows if present is None else present.cumsum()[rows] - 1)
        columns[name] = column
    return numbered(columns), kinds


def _weights(weights: Any, table: Any) -> tuple[str, np.ndarray]:
    if isinstance(weights, str):
        column = select(table, [weights], "data").iloc[:, 0]
        return repr(weights), to_float(column, f"column {weights!r}", column.index)
    vector = read_vector(weights, "weights", len(table))
    common_index(data=table, weights=weights)
    return "weights", vector
