"""Linear combinations of a fit's coefficients, and the marginal effects that are such."""

from dataclasses import replace
from typing import Any

import numpy as np

from qrscale.inputs.messages import listing
from qrscale.inputs.relations import parse_relations
from qrscale.inputs.values import to_float
from qrscale.results import checks
from qrscale.results.estimates import Estimates, weights_of_new, without_errors
from qrscale.results.fit import Fit
from qrscale.results.summary import facts_of, summarize
lazy from qrscale.inputs.formula.changes import average_changes


def contrast(fit: Fit, combination: Any, **options: Any) -> Estimates:
    if isinstance(combination, list) and all(isinstance(part, str) for part in combination):
        combination = ", ".join(combination)
    if isinstance(combination, str):
        expected = "linear and without a sign of equality, as in 'a + 2 * b, c - d'"
        matrix, offsets, signs, names = parse_relations(
            combination, fit.names, "combination", expected
        )
        if any(signs):
            raise ValueError(f"combination must be {expected}; got {combination!r}")
    else:
        matrix = np.atleast_2d(to_float(combination, "combination"))
        if matrix.shape[1:] != (len(fit.names),) or not np.isfinite(matrix).all():
            raise ValueError(
                f"combination must be text, or rows of {len(fit.names)} finite numbers"
            )
        offsets, names = np.zeros(len(matrix)), [f"contrast {i + 1}" for i in range(len(matrix))]
    found = _combined(fit, "Contrasts", names, matrix, [], options)
    return replace(found, values=found.values - offsets)


def marginal_effects(
    fit: Fit, variables: Any, new: Any, weights: Any = None, **options: Any
) -> Estimates:
    if fit.source.model is None:
        raise ValueError("marginal effects need a formula; after `fit`, use `contrast`")
    fit.require_unchanged()
    own, theirs = fit.sample.weights, weights_of_new(new, weights)
    changes, notes = average_changes(fit.source, variables, new, own if new is None else theirs)
    matrix = np.array(list(changes.values()))
    if (offered := fit.source.offered) is not None:
        matrix = matrix[:, np.isin(offered, fit.names)]
    return _combined(fit, "Average marginal effects", list(changes), matrix, notes, options)


def _combined(
    fit: Fit, title: str, names: list[str], matrix: np.ndarray, notes: list[str], options: dict
) -> Estimates:
    known, facts = np.nan_to_num(matrix), facts_of(fit)
    if (dependence := fit.dependence) is not None:
        padded = np.pad(known, [(0, 0), (len(dependence.sizes) - len(fit.names), 0)])
        if (lost := dependence.breaks(padded)).any():
            matrix = np.where(lost[:, None], np.nan, matrix)
            listed = listing([names[i] for i in np.flatnonzero(lost)])
            notes.append(f"NaN for what rests on columns that were dropped as collinear: {listed}")
    checks.announce(notes)
    contrasts, coef = known[:, fit.kept], fit.solution.coef[:, fit.kept]
    if fit.penalty is not None and not options:
        level, (covariance, df) = 0.95, without_errors((len(coef), len(names)))
        notes.append("there are no errors for a fit with a penalty, which biases it")
    else:
        summary = summarize(fit, **options)
        covariance = summary.require_covariance("a combination of coefficients").of(contrasts)
        coef, level, df = summary.kept_coef, summary.level, summary.df_of(contrasts)
        facts.append(f"inference: {summary.method}")
        notes += summary.notes
    values = np.where(np.isnan(matrix).any(axis=1), np.nan, coef @ contrasts.T)
    described = fit.titled(title), tuple(facts), (*fit.caveats(), *notes), tuple(names)
    return Estimates(*described, fit.tau, values, covariance, df, level)
