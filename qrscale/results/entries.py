"""What a table of several models tells of each, whatever kind of result it was given."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from qrscale.inputs.messages import counted, listing
from qrscale.results.batch import Batch
from qrscale.results.batch_summary import ByMember
from qrscale.results.bootstrap import Bootstrap
from qrscale.results.estimates import Estimates
from qrscale.results.fit import Fit
from qrscale.results.instrumented import InstrumentedFit
from qrscale.results.summary import Summary, why_no_errors
from qrscale.results.terms import Term, terms_of

PROVEN = "Proven optimal"
FIGURES = ("Observations", "Clusters", "Pseudo R¹", "First-stage F", PROVEN)
STATISTICS = ("coef", "se", "lower", "upper", "pvalue")
# Stored summaries tell of their clusters only in the words of their method.
CLUSTERS = re.compile(r"(?:,| of) ([\d,]+(?: and [\d,]+)?) clusters")


class Entry(NamedTuple):
    name: str
    terms: list[Term]
    tau: np.ndarray  # (k,)
    coef: np.ndarray  # (k, terms), as are the next four; NaN where there is none
    se: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    pvalue: np.ndarray
    level: float | None  # None without inference
    notes: list[str]
    # Of a fit, which marginal effects and the like do not keep.
    method: str = ""
    response: str = ""
    absorbed: tuple[str, ...] = ()
    levels: Mapping[str, Sequence[Any]] = MappingProxyType({})  # of each category
    figures: Mapping[str, np.ndarray] = MappingProxyType({})  # (k,) texts, by names in FIGURES

    def at(self, places: np.ndarray) -> Entry:
        """Some of its quantiles."""
        arrays = {name: getattr(self, name)[places] for name in ("tau", *STATISTICS)}
        figures = {name: texts[places] for name, texts in self.figures.items()}
        return self._replace(**arrays, figures=figures)

    def beneath(self, asked: str | None) -> str | None:
        """What can stand beneath its estimates."""
        if self.level is None:
            return None
        return "interval" if asked and self._has_only_intervals else asked

    def cells(
        self, j: int, form: str, asked: str | None, thresholds: list[float]
    ) -> Iterator[tuple[str, str]]:
        """A term's estimate at each quantile, and what stands beneath it."""

        def written(value: float) -> str:
            return "NaN" if np.isnan(value) else format(value, form)

        columns = (getattr(self, name)[:, j] for name in STATISTICS)
        for coef, se, lower, upper, pvalue in zip(*columns, strict=True):
            beneath: dict[str | None, str] = {
                "se": f"({written(se)})",
                "interval": f"[{written(lower)}, {written(upper)}]",
            }
            estimate = written(coef) + "*" * sum(pvalue < limit for limit in thresholds)
            yield estimate, "" if np.isnan(coef) else beneath.get(self.beneath(asked), "")

    def remarks(
        self, shown: Iterable[int], labels: Mapping[str, str], asked: str | None, starred: bool
    ) -> list[str]:
        """All that a reader must be told of it, and of the terms that are `shown`."""
        remarks = []
        if self.response:
            remarks.append(f"quantiles of {labels.get(self.response, self.response)}")
        if self.level and self.beneath(asked) == "interval":
            remarks.append(f"{100 * self.level:.10g}% intervals in brackets")
        if self.method:
            remarks.append(f"inference by {self.method}")
        if starred and self._has_only_intervals:
            remarks.append("no p-values, and so no stars")
        return [*remarks, *self._omitted_levels(shown, labels), *self.notes]

    def _omitted_levels(self, shown: Iterable[int], labels: Mapping[str, str]) -> Iterator[str]:
        """A dummy is relative to them, so it means something else where they differ."""
        fitted = compress(self.terms, ~np.isnan(self.coef).all(axis=0))
        present = {(part.factor, part.level) for term in fitted for part in term.parts}
        parts = {part.factor: part for j in shown for part in self.terms[j].parts}
        for factor, part in parts.items():
            levels = list(map(str, self.levels.get(factor, ())))
            if (
                0
                < len(absent := [own for own in levels if (factor, own) not in present])
                < len(levels)
            ):
                yield f"{part._replace(field=None).label(labels)} omits {listing(absent, str)}"

    @property
    def _has_only_intervals(self) -> bool:
        return bool(np.isnan(self.se).all() and not np.isnan(self.lower).all())


def called(name: str) -> str:
    return f"model {name}" if name else "the model"


def entries_of(models: Any, with_errors: bool, options: dict[str, Any]) -> list[Entry]:
    """The `options` are those of `summary`, for the fits among the models."""
    named = _named(models)
    for name, model in named:
        if not isinstance(model, Fit | Summary | Bootstrap | Estimates):
            raise TypeError(
                "models must be fits, summaries, bootstraps or effects, or else one batch; "
                f"{called(name)} is a {type(model).__name__}"
            )
    reasons = [why_no_errors(model, options) for _, model in named if isinstance(model, Fit)]
    if options and all(reasons):
        why = reasons[0] if reasons else "only fits take the options of `summary`"
        raise ValueError(f"table has no use for {listing(list(options))}: {why}")
    return [_entry(name, model, with_errors, options) for name, model in named]


def _named(models: Any) -> list[tuple[str, Any]]:
    if isinstance(models, list | tuple):
        named = [(f"({i})", model) for i, model in enumerate(models, start=1)]
    elif isinstance(models, Mapping | Batch | ByMember):
        keys = ((key if isinstance(key, tuple) else [key], own) for key, own in models.items())
        named = [(", ".join(map(str, key)), model) for key, model in keys]
        if len({name for name, _ in named if name}) < len(named):
            raise ValueError("models must have names that differ and are not empty")
    else:
        named = [("", models)]
    if not named:
        raise ValueError("models must hold at least one model")
    return named


def _entry(name: str, model: Any, with_errors: bool, options: dict[str, Any]) -> Entry:
    match model:
        case Estimates():
            level = None if np.isnan(model.se).all() else model.level
            notes = [model.title, ", ".join(model.facts), *model.notes]
            return Entry(name, terms_of(model), level=level, notes=notes, **_arrays(model))
        case Bootstrap():
            return _of_fit(name, model.fit, model.summary())
        case Summary():
            return _of_fit(name, model.fit, model)
    if not with_errors:
        return _of_fit(name, model, None)
    if why := why_no_errors(model, options):
        return _of_fit(name, model, None, f"no errors, since {why}")
    return _of_fit(name, model, _summary(name, model, options))


def _summary(name: str, fit: Fit, options: dict[str, Any]) -> Summary:
    try:
        return fit.summary(**options)
    except ValueError as error:
        raise ValueError(f"{called(name)} has no standard errors: {error}") from error


def _of_fit(name: str, fit: Fit, summary: Summary | None, *notes: str) -> Entry:
    return Entry(
        name,
        terms_of(fit),
        **_arrays(summary or fit),
        level=summary.level if summary else None,
        method=CLUSTERS.sub(", clustered", summary.method) if summary else "",
        response=fit.response,
        absorbed=tuple(name for factor in fit.sample.factors for name in factor.names),
        levels=fit.source.model.levels if fit.source.model else {},
        figures={key: np.broadcast_to(own, fit.tau.size) for key, own in _figures(fit, summary)},
        notes=[*_kind(fit), *fit.caveats(), *(summary.notes if summary else notes)],
    )


def _arrays(model: Any) -> dict[str, Any]:
    absent, tau = np.full(model.coef.shape, np.nan), model.tau.reshape(-1)
    arrays = {name: getattr(model, name, absent).reshape(len(tau), -1) for name in STATISTICS}
    return {"tau": tau, **arrays}


def _figures(fit: Fit, summary: Summary | None) -> Iterator[tuple[str, Any]]:
    rows, clusters, pseudo_r1, first_stage, proven = FIGURES
    yield rows, f"{fit.n_rows:,}"
    if summary and (found := CLUSTERS.search(summary.method)):
        yield clusters, found[1]
    if isinstance(fit, InstrumentedFit):  # which does not minimise the loss that R¹ compares
        yield first_stage, f"{fit.strength:,.1f}"
    else:
        with suppress(ValueError):  # a fit may have left its rows behind
            shares = np.ravel((summary or fit).pseudo_r1)
            yield pseudo_r1, ["" if np.isnan(share) else f"{share:z.3f}" for share in shares]
    yield proven, np.where(fit.solution.exact, "Yes", "No")


def _kind(fit: Fit) -> Iterator[str]:
    if not fit.is_plain:
        yield f"{fit.title.lower()}, which is not convex"
    if fit.penalty is not None:
        yield "penalised"
    if fit.sample.weighted:
        yield f"{fit.sample.weight_type} weights"
    if fit.options.joint:
        yield f"{fit.options.joint} quantiles"
    if fit.constraints:
        yield f"{counted(len(fit.constraints), 'constraint')}: {listing(fit.constraints, str)}"
    if fit.is_plain and not fit.solution.exact.all():
        yield f"relative gap at most {fit.solution.gap.max():.1e}"
