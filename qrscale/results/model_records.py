"""From a model to the content of its file, and back. Only the classes named here are made."""

import math
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from qrscale.inputs.formula.model import Model
from qrscale.inputs.formula.trust import require_harmless
from qrscale.results.model_values import FORMS
from qrscale.results.outline import Outline
from qrscale.results.result import Result
from qrscale.results.stored import class_of, fields_of, kind_of

TYPE = "type"
ESTIMATORS = ("estimator", "cross-validated estimator")
FITTED = (
    "coef_",
    "intercept_",
    "exact_",
    "adjustment_",
    "alpha_",
    "n_features_in_",
    "feature_names_in_",
)
MODELS = (
    *("fit", "absorbed fit", "censored fit", "instrumented fit", "expectile", "process"),
    *("problems", "groups", "absorbed groups", "penalties", "windows", *ESTIMATORS),
)
PARTS = (
    *("solution", "outline", "source", "options", "constraints", "formula", "factor"),
    *("dependence", "covariance", "interval"),
)


def encoded(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float and math.isfinite(value):
        return value
    if isinstance(value, list):
        return list(map(encoded, value))
    kind, parts = _described(value)
    return {TYPE: kind} | {name: encoded(part) for name, part in parts.items()}


def _described(value: Any) -> tuple[str, dict[str, Any]]:
    if (kind := kind_of(value)) in ESTIMATORS:
        given = value.get_params(deep=False)
        return kind, given | {name: vars(value)[name] for name in FITTED if name in vars(value)}
    if kind in MODELS or kind in PARTS:
        return kind, {name.lstrip("_"): part for name, part in fields_of(value).items()}
    for kind, form in FORMS.items():
        if isinstance(value, form.cls):
            return kind, form.parts(value)
    raise TypeError(
        f"a model file cannot hold the {type(value).__name__} {value!r}; "
        "use text, numbers or dates, or pickle the fit"
    )


def decoded(content: Any, trusted: bool) -> Any:
    def value(part: Any) -> Any:
        if isinstance(part, list):
            return list(map(value, part))
        if not isinstance(part, dict):
            return part
        found = _made(part[TYPE], {name: value(own) for name, own in part.items() if name != TYPE})
        if isinstance(found, Model) and not trusted:
            require_harmless(found)
        return found

    if not (isinstance(content, dict) and content.get(TYPE) in MODELS):
        raise ValueError("it holds no model")
    if isinstance(model := value(content), Result):
        _require_consistent(model)
    return model


def _made(kind: str, parts: dict[str, Any]) -> Any:
    if kind in FORMS:
        return FORMS[kind].made(**parts)
    if kind not in MODELS and kind not in PARTS:
        raise ValueError(f"it has a record of the unknown type {kind!r}")
    cls = class_of(kind)
    if kind in ESTIMATORS:
        fitted = {name: parts.pop(name) for name in FITTED if name in parts}
        vars(estimator := cls(**parts)).update(fitted)
        return estimator
    own = {field.name.lstrip("_"): field.name for field in fields(cls)} if is_dataclass(cls) else {}
    return cls(**{own.get(name, name): part for name, part in parts.items()})


def _require_consistent(model: Result) -> None:
    members = (len(model.keys),) if hasattr(model, "keys") else ()
    shape = (*members, model.tau.size)
    coef, *others = model.solution
    if not (
        isinstance(model.sample, Outline)
        and coef.shape == (*shape, len(model.names))
        and all(np.shape(part) == shape for part in others)
        and all(shape)
    ):
        raise ValueError("its coefficients do not match its quantiles and names")
