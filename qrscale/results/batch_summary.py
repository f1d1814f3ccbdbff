"""Inference for every member of a batch."""

from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from typing import Any, ClassVar

import numpy as np
lazy import pandas as pd

from qrscale.backend.blas import serial_blas
from qrscale.backend.progress import with_progress
from qrscale.inference.density import BANDWIDTHS
from qrscale.inference.rows import Rows
from qrscale.inference.sandwich import refit_for_sandwiches
from qrscale.inputs.options import require_choice
from qrscale.results.batch import Batch
from qrscale.results.checks import announce, rows_of, ways_of
from qrscale.results.fit import Fit
from qrscale.results.stored import Stored
from qrscale.results.summary import summarize_quietly

ROWS_PRINTED = 60
REFITTED_NUMBERS = 2**21  # of the members' designs, that are copied to be refitted together
STATISTICS = ("se", "statistic", "pvalue", "lower", "upper")

type Member = tuple[Fit, Rows | None]  # without rows if it allows no inference


def summarize_batch(batch: Batch, se: str | None, **options: Any) -> BatchSummary:
    rule = options.get("bandwidth", BANDWIDTHS[0])
    require_choice("bandwidth", rule, BANDWIDTHS)
    members = np.flatnonzero(~batch.empty)
    prepared: dict[int, Member] = {}

    def summarize(i: int, **options: Any) -> Any:
        if i not in prepared:
            prepared.update(_refitted(batch, members[members >= i].tolist(), se, rule))
        return summarize_quietly(*prepared.pop(i), se, **options)

    return BatchSummary(batch, of_each_member(batch, summarize, "summaries", **options))


def _refitted(batch: Batch, members: list[int], se: str | None, rule: str) -> dict[int, Member]:
    """The first few of these members, whose refits are solved as one batch."""
    share: dict[int, Member] = {}
    held = 0
    for i in members:
        fit, rows = batch._fit_at(i), None
        with suppress(ValueError):  # which its summary will raise
            rows = rows_of(fit)
        share[i], held = (fit, rows), held + fit.n_rows * len(fit.names)
        if held >= REFITTED_NUMBERS:
            break
    short = [rows for _, rows in share.values() if rows and rows.length * rows.p < REFITTED_NUMBERS]
    if not batch.sample.factors:
        refit_for_sandwiches(short, se, rule)
    return share


def of_each_member(
    batch: Batch, infer: Callable[..., Any], label: str, /, **options: Any
) -> dict[int, Any]:
    """`infer(position, **options)` for the members that allow it. The others are named."""
    if options.get("cluster") is not None:  # read once, not for each member
        ways = ways_of(batch, options["cluster"])
        labels = [batch.source.labels(way, "cluster") for way in ways]
        options["cluster"] = labels if len(labels) > 1 else labels[0]
    members = np.flatnonzero(~batch.empty).tolist()
    results, failures = {}, {}
    with serial_blas():  # once, and not for each pass of each member
        for i in with_progress(members, len(batch.empty), label, batch.options.progress):
            try:
                results[i] = infer(i, **options)
            except ValueError as error:
                failures[i] = error
    if not results:  # then the request is at fault, not a member
        raise next(iter(failures.values()))
    remarks = {i: result.notes[0] for i, result in results.items() if result.notes}
    for lead, troubles in (("no inference for", failures), ("take care with", remarks)):
        if troubles:
            first = next(iter(troubles.values()))
            announce([f"{lead} {batch._named(list(troubles))}: {first}"])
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
            raise ValueError(f"{self._batch._named([position])} has no {self.noun}")
        return self._own[position]

    def _stacked(self, part: Callable[[Any], Any]) -> np.ndarray:
        parts = np.array([part(result) for result in self._own.values()])
        values = np.full((len(self._batch), *parts.shape[1:]), np.nan)
        values[list(self._own)] = parts
        return values


class BatchSummary(ByMember):
    """The summaries of a batch's members, as arrays that are NaN where a member has none."""

    noun = "summary"

    def __init__(self, batch: Batch, summaries: dict[int, Any]) -> None:
        super().__init__(batch, summaries)
        self.coef = batch.coef.copy()
        self.coef[list(summaries)] = [summary.coef for summary in summaries.values()]
        self.se, self.statistic, self.pvalue, self.lower, self.upper = (
            self._stacked(attrgetter(name)) for name in STATISTICS
        )

    @property
    def cov(self) -> np.ndarray:
        """(B, k·p, k·p) covariances, each joint over quantiles."""
        return self._stacked(attrgetter("cov"))

    def to_frame(self) -> pd.DataFrame:
        """One tidy frame with broom's columns, led by the keys."""
        return self._batch.tidy_inference(self)

    def __repr__(self) -> str:
        return self.to_frame().to_string(index=False, max_rows=ROWS_PRINTED)

    def _repr_html_(self) -> str:
        return self.to_frame()._repr_html_()

    def _state(self) -> dict[str, Any]:
        return {"batch": self._batch, "summaries": self._own}
