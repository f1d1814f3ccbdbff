"""Opening pickles, among them those of release 0.1.0, which named its classes."""

import ast
import inspect
import pickle
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np

from qrscale.inputs.frames import select
from qrscale.inputs.sample import Sample, Stream
from qrscale.inputs.source import Source
from qrscale.results.dependence import dependence_of
from qrscale.results.stored import class_of
lazy from qrscale.inference.support import Support, Units
lazy from qrscale.inputs.columns import levels_of, tidy
lazy from qrscale.inputs.formula.expressions import called
lazy from qrscale.inputs.formula.learning import in_memory
lazy from qrscale.inputs.formula.model import Model, learn_factor
lazy from qrscale.inputs.formula.terms import code_of
lazy from qrscale.inputs.formula.variables import numbered

# The classes of that release, and the kind of record that each is now.
RELEASED = {
    "results.fit.Fit": "fit",
    "results.batch.Stack": "problems",
    "results.batch.Groups": "groups",
    "results.batch.LassoPath": "penalties",
    "expectiles.Expectile": "expectile",
    "quantile_process.Process": "process",
    "results.hypotheses.FTest": "test",
    "results.summary.Interval": "interval",
    "inference.covariance.Covariance": "covariance",
    "direct.kernel.Solution": "solution",
    "problem.options.Options": "options",
    "problem.sample.Sample": "sample",
    "problem.sample.Stream": "stream",
    "problem.sample.Chunk": "rows",
    "problem.source.Source": "source",
    "inference.rank_scores.Path": "rank scores",
    "simplex.parametric.Design": "distinct rows",
    "simplex.parametric.Pieces": "steps",
}
SAME_DESIGN = 1e-9  # of a column's largest value: a recomputed design differs by rounding alone


def unpickled(file: BinaryIO, path: object) -> Any:
    try:
        return _Unpickler(file).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"{path} is not a whole pickle: {error}") from error


class _Usage(tuple):
    def __new__(cls, *parts: Any) -> _Usage:
        return super().__new__(cls, parts)


class _Resamples(SimpleNamespace):
    def weights(self) -> dict[str, Any]:
        """A bootstrap held this method. It now gives the fields that take its place."""
        codes = None
        if self.scheme.clusters is not None:
            codes = np.zeros(self.n_fitted, int)
            codes[self.live] = self.scheme.clusters
        return {"_clusters": codes, "_seed": self.scheme.entropy}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".removeprefix("qrscale.")
        if path in ("problem.formula.Model", "inference.schemes.Scheme"):
            return SimpleNamespace
        if path == "problem.formula_terms.Usage":
            return _Usage
        if path == "inference.resamples.Resamples":
            return _Resamples
        if path in RELEASED:
            cls = class_of(RELEASED[path])
            return cls if issubclass(cls, tuple) else _becoming(cls, partial(_fields, cls))
        if path == "results.batch.BatchSummary":
            return _becoming(class_of("summaries"), _summaries)
        if path == "results.summary.Summary":
            return _becoming(class_of("summary"), _with_full_support)
        if path == "results.bootstrap.Bootstrap":
            return _becoming(class_of("bootstrap"), _bootstrap)
        return super().find_class(module, name)


def _becoming(cls: type, upgraded: Callable[[dict[str, Any]], dict[str, Any]]) -> type:
    """A stand-in that takes the fields of an old object, and then turns into today's."""

    class Released:
        def __setstate__(self, state: dict[str, Any]) -> None:
            vars(self).update(upgraded(state))
            self.__class__ = cls

    return Released


def _fields(cls: Any, state: dict[str, Any]) -> dict[str, Any]:
    return vars(_result(cls, state) if "solution" in state else cls(**state))


def _summaries(state: dict[str, Any]) -> dict[str, Any]:
    return vars(class_of("summaries")(state["_batch"], state["_summaries"]))


def _bootstrap(old: dict[str, Any]) -> dict[str, Any]:
    weights = old.pop("row_weights")
    return _with_full_support(old) | (weights() if weights else {"_clusters": None, "_seed": 0})


def _with_full_support(old: dict[str, Any]) -> dict[str, Any]:
    """A support that limits no degrees of freedom, so that stored intervals stay as they were."""
    fit = old["fit"]
    none = Units(np.empty((0, fit.rank)), np.empty(0, int), np.empty(0), 1)
    each, unlimited = (none,) * fit.tau.size, np.full(fit.tau.size, np.inf)
    return old | {
        "support": Support(np.eye(fit.rank), none.directions, none, each, each, unlimited)
    }


def _result(cls: Any, state: dict[str, Any]) -> Any:
    sample, source = state["sample"], state["source"]
    if source.model is not None:
        source = replace(source, model=_model(source, sample))
    watched = isinstance(sample, Sample) and source.model is None
    result = cls(**{**state, "source": source.watching(sample if watched else None)})
    if isinstance(sample, Stream):  # its probe had a row of every level
        rows = Sample(*sample.probe, sample.names)
        vars(result)["dependence"] = dependence_of(rows, result.kept)
    return result


def _model(source: Source, sample: Sample | Stream) -> Model:
    """Today's model from Formulaic's specification, with the levels and the coding that it had."""
    old: Any = source.model
    spec, response = old.spec, old.response_spec.formula[0].factors[-1]
    factors = (f for term in spec.formula for f in term.factors if f.eval_method.value != "literal")
    codes = {old.response: code_of(response), **{f.expr: code_of(f) for f in factors}}
    levels = {
        name: levels_of(state["categories"])
        for name, (_, state) in spec.encoder_state.items()
        if "categories" in state
    }
    blocks = [
        (scoped.scale, tuple((part.factor.expr, part.reduced) for part in scoped.factors))
        for term in spec.structure
        for scoped in term.scoped_terms
    ]
    kinds = dict.fromkeys([*old.usage[0], *old.response_usage[0]])
    model = Model(old.formula, old.response, codes, kinds, {}, levels, blocks, sample.names)
    states = {_spelling(code): state for code, state in spec.transform_state.items()}
    for node in (node for factor in model.predictors.values() for node in ast.walk(factor.tree)):
        if isinstance(node, ast.Call):
            state = states.get(_spelling(code := ast.unparse(node)), {})
            if state.keys() & {"alpha", "center", "knots"}:
                model.learnt[code] = _transform_state(node, state)
    try:
        return replace(model, obstacle=_completed(model, source, sample))
    except ValueError as error:
        return replace(model, obstacle=f"{error}; fit again")


def _spelling(code: str) -> str:
    """Formulaic's key for a call, in which the columns are identifiers."""

    def identifier(found: re.Match) -> str:
        return re.sub(r"\W|^(?=\d)", "_", found[1] or found[2])

    return re.sub(r"`(.+?)`|Q\('(.+?)'\)", identifier, code)


def _transform_state(call: ast.Call, old: dict[str, Any]) -> dict[str, Any]:
    if "alpha" in old:
        alpha, norms = ([old[name][k] for k in sorted(old[name])] for name in ("alpha", "norms2"))
        return {"degree": len(alpha), "alpha": alpha, "norms": norms}
    if "center" in old:
        center, scale = old["center"], old["scale"]
        return {"center": 0 if center is None else center, "scale": 1 if scale is None else scale}
    keywords: Any = {keyword.arg: keyword.value for keyword in call.keywords}
    bound = inspect.signature(called(call).learn).bind(*call.args, **keywords)
    bound.apply_defaults()
    state = {
        name: ast.literal_eval(value) if isinstance(value, ast.expr) else value
        for name, value in bound.arguments.items()
        if name in ("degree", "include_intercept", "extrapolation")
    }
    if "cyclic" in old:
        return {**state, "knots": old["knots"], "constraints": old["constraints"]}
    return {**state, "knots": old["knots"][state["degree"] : len(old["knots"]) - state["degree"]]}


def _completed(model: Model, source: Source, sample: Sample | Stream) -> str | None:
    """Learn what that release forgot, such as a mean. Returns why it cannot predict, if so."""
    gather: Callable[..., Any] = _without_rows
    if isinstance(sample, Sample):
        frame = select(source.table, model.columns, "data")
        frame = frame if source.rows is None else frame.take(source.rows)
        columns = {name: tidy(frame[v.column]) for name, v in model.variables.items()}
        gather = in_memory(numbered(columns))
    for name, factor in model.predictors.items():
        if mixing := learn_factor(name, factor, gather, model.learnt):
            return mixing
    if isinstance(sample, Sample):
        allowed = SAME_DESIGN * abs(sample.X).max(axis=0)
        same = (abs(model.design(frame, "nan") - sample.X) <= allowed).all()
    else:  # exp10(x) was x ** 10, and a sum of flags was a flag
        sums = [j for j, name in enumerate(sample.names) if " + " in name]
        flags = np.isin(sample.probe.X[:, sums], (0, 1)).all(axis=0)
        same = "exp10(" not in model.formula and not flags.any()
    return None if same else "its formula now has another meaning; fit again"


def _without_rows(*_: Any) -> Any:
    raise ValueError("it was streamed, and stored without its rows")
