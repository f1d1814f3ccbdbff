"""A backtest: the fits of a series' windows, their forecasts, and the scores of those."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inputs.messages import counted
from qrscale.inputs.sample import Sample
from qrscale.inputs.source import Source
from qrscale.results.batch import Batch
from qrscale.results.checks import announce
from qrscale.results.dependence import breaks, dependence_of, warn_of_undetermined
from qrscale.results.distribution import Distribution, check_losses


@dataclass(frozen=True, eq=False, repr=False)
class Rolling(Batch):
    """The windows of `rolling`. Each forecasts the rows from its end to the end of the next."""

    starts: np.ndarray  # (B,) window g is the rows starts[g]:stops[g]
    stops: np.ndarray

    noun = "window"

    @property
    def n_rows(self) -> np.ndarray:
        return self.stops - self.starts

    @property
    def forecast_rows(self) -> np.ndarray:
        """(m,) the positions of the rows that have a forecast: all after the first window."""
        return np.arange(self.stops[0], self.sample.n_rows)

    @property
    def forecasts(self) -> Any:
        """(m, k) each row's quantiles by the last window before it, with the data's index."""
        values, windows = self._forecasts()
        if (absent := np.isnan(values[:, 0])).any():
            warn_of_undetermined(self._named(np.unique(windows[absent])))
        return self._indexed(values, "forecast", self.forecast_rows)

    def distribution(self, new: Any = None, *, unseen: str = "raise") -> Distribution:
        """That of each forecast row; or with `new`, as for any batch."""
        if new is not None:
            return super().distribution(new, unseen=unseen)
        index = None if self.source.index is None else self.source.index[self.forecast_rows]
        rows = self.forecast_rows
        return self._distribution(
            self._forecasts()[0], index, unseen, lambda at: f"the forecast of X, at row {rows[at]}"
        )

    def pinball(self) -> Any:
        """(k,) the mean check loss of the forecasts."""
        values, y, weights = self._scored()
        losses = check_losses(y[:, None] - values, self.tau.reshape(-1))
        return self._as_asked(np.average(losses, axis=0, weights=weights))

    def crps(self) -> float:
        """The mean continuous ranked probability score of the forecasts; lower is better."""
        values, y, weights = self._scored()
        return Distribution(self.tau, values).crps(y, weights)

    def coverage(self, level: float = 0.9) -> float:
        """The share of the responses that lie within the forecasts' central interval."""
        values, y, weights = self._scored()
        return Distribution(self.tau, values).coverage(y, level, weights)

    def _forecasts(self) -> tuple[np.ndarray, np.ndarray]:
        """The quantiles (m, k), and the window (m,) of each row."""
        self.require_unchanged()
        rows, kept = self.forecast_rows, self.kept
        X, windows = (
            np.asarray(self.sample.X)[self.stops[0] :],
            self.stops.searchsorted(rows, "right") - 1,
        )
        values = self._each_by_its_own(X, windows)
        bounds = np.append(self.stops, self.sample.n_rows) - self.stops[0]
        for i in np.flatnonzero(self._doubtful({})).tolist():
            own = slice(*bounds[i : i + 2])
            values[own][breaks(X[own], dependence_of(self._sample_at(i), kept[i]))] = np.nan
        return values, windows

    def _scored(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The forecasts, responses and weights of the rows that count."""
        values, rows = self._forecasts()[0], self.forecast_rows
        weights = np.ones(len(rows)) if self.sample.weights is None else self.sample.weights[rows]
        scored = (weights > 0) & ~np.isnan(values[:, 0])
        if not scored.any():
            raise ValueError("there is nothing to score: no row with weight has a forecast")
        if left := np.count_nonzero(weights[~scored]):
            announce([f"the scores leave out {counted(int(left), 'row')} without a forecast"])
        return values[scored], self.sample.y[rows[scored]], weights[scored]

    def _key_frame(self) -> pd.DataFrame:
        return super()._key_frame().assign(start=self.starts, stop=self.stops)

    def _labels(self, most: int | None = None) -> list[str]:
        return [f"rows {self.starts[i]}:{self.stops[i]}" for i in self.keys[:most]]

    def _scale(self) -> tuple[Any, str]:
        last, index = self.stops - 1, self.source.index
        if index is not None and index.dtype.kind in "iufM":
            last = index[last]
        return last, "last row of the window"

    def _sample_at(self, i: int) -> Sample:
        return self.sample.take(slice(self.starts[i], self.stops[i]))

    def _n_rows_at(self, i: int) -> int:
        return int(self.stops[i] - self.starts[i])

    def _rows_at(self, i: int) -> tuple[Sample, Source]:
        sample = self._sample_at(i)
        # The window's checksums differ from its data's just as those of all the rows do.
        source = self.source.toggled(self.sample).toggled(sample)
        rows = np.arange(self.starts[i], self.stops[i])
        return sample, replace(source, rows=rows)
