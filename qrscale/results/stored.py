"""What a pickle holds: versioned records of plain data, so that classes may move and change."""

from dataclasses import fields, is_dataclass
from importlib import import_module
from typing import Any, ClassVar

VERSION = 1
KIND = "qrscale record"  # the key that tells a record from any other dict
# The kinds and their fields are the format. Raise VERSION, and convert in `restore`, to change it.
CLASSES = {
    "fit": "results.fit.Fit",
    "absorbed fit": "results.absorbed.AbsorbedFit",
    "absorbed groups": "results.absorbed.AbsorbedGroups",
    "censored fit": "results.censored.CensoredFit",
    "instrumented fit": "results.instrumented.InstrumentedFit",
    "estimates": "results.estimates.Estimates",
    "problems": "results.batch.Stack",
    "groups": "results.batch.Groups",
    "penalties": "results.batch.LassoPath",
    "windows": "results.rolling.Rolling",
    "distribution": "results.distribution.Distribution",
    "expectile": "expectiles.Expectile",
    "process": "quantile_process.Process",
    "summary": "results.summary.Summary",
    "summaries": "results.batch_summary.BatchSummary",
    "bootstrap": "results.bootstrap.Bootstrap",
    "bootstraps": "results.batch_bootstrap.BatchBootstrap",
    "test": "results.hypotheses.FTest",
    "interval": "results.statistics.Interval",
    "covariance": "inference.covariance.Covariance",
    "support": "inference.support.Support",
    "units": "inference.support.Units",
    "seed": "inference.schemes.Seed",
    "solution": "models.Solution",
    "options": "inputs.options.Options",
    "constraints": "inputs.constraints.Constraints",
    "sample": "inputs.sample.Sample",
    "factor": "inputs.factors.Factor",
    "stream": "inputs.sample.Stream",
    "rows": "inputs.sample.Chunk",
    "source": "inputs.source.Source",
    "formula": "inputs.formula.model.Model",
    "dependence": "results.dependence.Dependence",
    "rank scores": "inference.rank_scores.Path",
    "distinct rows": "simplex.parametric.Design",
    "steps": "simplex.parametric.Pieces",
    "outline": "results.outline.Outline",
    "estimator": "sklearn.QuantileRegressor",
    "cross-validated estimator": "sklearn.QuantileRegressorCV",
}
KINDS = {path.rpartition(".")[2]: kind for kind, path in CLASSES.items()}


class Stored:
    """A result that is pickled as a record."""

    _remembered: ClassVar[tuple[str, ...]] = ()  # cached properties that need a stream's rows

    def __reduce__(self) -> Any:
        return reduced(self, self._state() | self._known())

    def _known(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self._remembered}

    def _state(self) -> dict[str, Any]:
        return fields_of(self)

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Any:
        return cls(**state)


def reduced(value: Any, state: dict[str, Any]) -> Any:
    """What `__reduce__` returns, for a value to be pickled as a record."""
    return _restore, (VERSION, _record(value, state))


def class_of(kind: str) -> Any:
    module, _, name = CLASSES[kind].rpartition(".")
    return getattr(import_module(f"qrscale.{module}"), name)


def kind_of(value: Any) -> str | None:
    ours = (cls for cls in type(value).__mro__ if cls.__module__.startswith("qrscale."))
    return next((KINDS[cls.__name__] for cls in ours if cls.__name__ in KINDS), None)


def fields_of(value: Any) -> dict[str, Any]:
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value._asdict()


def _record(value: Any, state: dict[str, Any]) -> dict[str, Any]:
    def plain(part: Any) -> Any:
        if type(part) is tuple:
            return tuple(map(plain, part))
        if type(part) is dict:
            return {key: plain(own) for key, own in part.items()}
        ours = type(part).__module__.startswith("qrscale.") and not isinstance(part, Stored)
        return _record(part, fields_of(part)) if ours else part

    return {KIND: kind_of(value), **{name: plain(part) for name, part in state.items()}}


def _restore(version: int, record: Any) -> Any:
    if version > VERSION:
        raise ValueError("this was stored by a later version of qrscale; upgrade to open it")
    if type(record) is tuple:
        return tuple(_restore(version, part) for part in record)
    if type(record) is not dict:
        return record
    if KIND not in record:
        return {key: _restore(version, part) for key, part in record.items()}
    cls = class_of(record[KIND])
    state = {name: _restore(version, part) for name, part in record.items() if name != KIND}
    if not issubclass(cls, Stored):
        return cls(**state)
    known = {name: state.pop(name) for name in cls._remembered if name in state}
    vars(result := cls._from_state(state)).update(known)
    return result


_restore.__module__ = "qrscale"  # the one name in a pickle, so it must stay there
