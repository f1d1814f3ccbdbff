"""Inference for every member of a batch."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple

import numpy as np
lazy import pandas as pd

from qrscale.backend.blas import serial_blas
from qrscale.backend.progress import with_progress
from qrscale.inference.density import BANDWIDTHS
from qrscale.inference.stacks import prepare_sandwiches
from qrscale.inputs.options import require_choice
from qrscale.inputs.sparsity import is_sparse
from qrscale.results.batch import Batch
from qrscale.results.checks import announce, require_free, rows_of, ways_of
from qrscale.results.fit import Fit
from qrscale.results.statistics import Interval, Statistics
from qrscale.results.stored import Stored
from qrscale.results.summary import Summary, summarize_quietly

ROWS_PRINTED = 60
SHARED_NUMBERS = 2**21  # of the members' designs, that are copied to be worked on together


class Member(NamedTuple):
    position: int
    fit: Fit
    rows: Any  # its `Rows`; None if it allows no inference

    @property
    def is_short(self) -> bool:
        """Whether it gains from sharing its work with others."""
        if self.rows is None or self.fit.sample.factors or is_sparse(self.fit.sample.X):
            return False
        return self.rows.length * self.rows.p < SHARED_NUMBERS


def summarize_batch(batch: Batch, se: str | None, **options: Any) -> BatchSummary:
    rule = options.get("bandwidth", BANDWIDTHS[0])
    require_choice("bandwidth", rule, BANDWIDTHS)
    if se != "boot":
        require_free(batch, f"se={se!r}")
    clustered = any(options.get(name) is not None for name in ("cluster", "lags"))

    def summarize(share: list[Member], **options: Any) -> list[Callable[[], Summary]]:
        prepare_sandwiches([own.rows for own in share if own.is_short], se, rule, clustered)
        return [partial(summarize_quietly, own.fit, own.rows, se, **options) for own in share]

    return BatchSummary(batch, of_each_member(batch, summarize, "summaries", **options))


def _shares(batch: Batch) -> Iterator[list[Member]]:
    """The members that are not empty, as many at a time as can be copied."""
    unchanged = not batch.source.changed_arrays(batch.sample)
    share, held = [], 0
    for i in np.flatnonzero(~batch.empty).tolist():
        fit, rows = batch._fit_at(i), None
        with suppress(ValueError):  # which its inference will raise
            rows = rows_of(
                replace(fit, source=replace(fit.source, checksum=None)) if unchanged else fit
            )
        share.append(Member(i, fit, rows))
        if (held := held + fit.n_rows * len(fit.names)) >= SHARED_NUMBERS:
            yield share
            share, held = [], 0
    yield share


def of_each_member(
    batch: Batch, prepare: Callable[..., list[Any]], label: str, /, **options: Any
) -> dict[int, Any]:
    """Inference for the members that allow it. The others are named.

    `prepare(members, **options)` does what they can share, and gives a call that finishes each.
    """
    if options.get("cluster") is not None:  # read once, not for each member
        ways = ways_of(batch, options["cluster"])
        labels = [batch.source.labels(way, "cluster") for way in ways]
        options["cluster"] = labels if len(labels) > 1 else labels[0]
    calls = (call for share in _shares(batch) for call in prepare(share, **options))
    members, results, failures = np.flatnonzero(~batch.empty).tolist(), {}, {}
    with serial_blas():  # once, and not for each pass of each member
        for i in with_progress(members, len(batch.empty), label, batch.options.progress):
            call = next(calls)
            try:
                results[i] = call()
            except ValueError as error:
                failures[i] = error
    if not results:  # then the request is at fault, as the longest member shows best
        sizes = np.broadcast_to(getattr(batch, "n_rows", 0), len(batch))
        raise failures[max(failures, key=sizes.__getitem__)]
    remarks = {i: result.notes[0] for i, result in results.items() if result.notes}
    for lead, troubles in (("no inference for", failures), ("take care with", remarks)):
        if troubles:
            at, first = next(iter(troubles.items()))
            which = f"in {batch._named([at])}, " * (len(troubles) > 1)
            announce([f"{lead} {batch._named(list(troubles))}: {which}{first}"])
    return results


class ByMember(Stored):
    """A result for each of a batch's members that has one."""

    noun: ClassVar[str]

    def __init__(self, batch: Batch, own: dict[int, Any]) -> None:
        self._batch, self._own = batch, own
        self.keys, self.tau, self.names = batch.keys, batch.tau, batch.names

    def __getitem__(self, key: Any) -> Any:
        position = self._batch._position(key)
        if position not in self._own:
            why = ", since it has no rows" * bool(self._batch.empty[position])
            raise ValueError(f"{self._batch._named([position])} has no {self.noun}{why}")
        return self._own[position]

    def items(self) -> Iterator[tuple[Any, Any]]:
        """The key and the result of every member that has one."""
        keys = list(self.keys)
        return ((keys[i], result) for i, result in self._own.items())

    def _stacked(self, part: Callable[[Any], Any]) -> np.ndarray:
        parts = np.array([part(result) for result in self._own.values()])
        values = np.full((len(self._batch), *parts.shape[1:]), np.nan)
        values[list(self._own)] = parts
        return values


class BatchSummary(ByMember, Statistics):
    """The summaries of a batch's members, as arrays that are NaN where a member has none."""

    noun = "summary"

    def __init__(self, batch: Batch, summaries: dict[int, Any]) -> None:
        super().__init__(batch, summaries)
        self.coef = batch.coef.copy()
        self.coef[list(summaries)] = [summary.coef for summary in summaries.values()]
        self.se, self.coef_df = (self._stacked(attrgetter(name)) for name in ("se", "coef_df"))
        first = next(iter(summaries.values()))
        self.level = first.level
        self.inverted = first.inverted and Interval(
            *self._stacked(attrgetter("inverted")).swapaxes(0, 1)
        )

    @property
    def cov(self) -> np.ndarray:
        """(B, k·p, k·p) covariances, each joint over quantiles."""
        return self._stacked(attrgetter("cov"))

    def band(self, level: float | None = None) -> Interval:
        """`Summary.band` of each member."""
        return Interval(*self._stacked(lambda own: own.band(level)).swapaxes(0, 1))

    def to_frame(self) -> pd.DataFrame:
        """One tidy frame with broom's columns, led by the keys."""
        return self._batch.tidy_inference(self)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False, max_rows=ROWS_PRINTED)

    def _repr_html_(self) -> str:
        return self.to_frame()._repr_html_()

    def _state(self) -> dict[str, Any]:
        return {"batch": self._batch, "summaries": self._own}
