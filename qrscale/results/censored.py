"""The fit of a response that is censored at known limits."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qrscale.inference.estimate import Estimate
from qrscale.inference.moments import Moments
from qrscale.inference.rows import Rows
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.sample import Sample
from qrscale.results import checks
from qrscale.results.fit import MomentFit
lazy from qrscale.results.distribution import Distribution


@dataclass(frozen=True, eq=False, repr=False)
class CensoredFit(MomentFit):
    """Its planes are the quantiles of the response as it would be without the limits."""

    sample: Sample  # with the response cut off
    limits: np.ndarray  # (2, n)
    n_cut: int  # responses that were given beyond their limits
    left_open: np.ndarray  # the columns that no row within the limits tells of, at some quantile

    title = "Censored quantile regression"
    _by_row = ("limits",)

    @property
    def identified(self) -> np.ndarray:
        """(k,) False where the data say too little, and the coefficients are NaN."""
        return self._as_asked(self._identified)

    @property
    def kept(self) -> np.ndarray:
        return ~np.isnan(self.solution.coef[self._identified]).any(axis=0)

    @property
    def moments(self) -> Moments:
        return Moments(self.sample.X[:, self.kept], self.limits)

    def uncensored_estimates(self) -> Iterator[tuple[int, Estimate]]:
        """Each quantile as a plain fit of its rows within the limits, which is what is resampled.

        The other rows are emptied but stay, so that a draw weights a row alike at every quantile.
        Responses at a limit move away, or their heap would hold the draws back.
        """
        estimate = self.estimate
        X, y, zero = estimate.sample.X, self.sample.y, Rows(estimate).zero
        far = np.ptp(y)
        moved = y + far * (y >= self.limits[1]) - far * (y <= self.limits[0])
        for t in np.flatnonzero(self._identified).tolist():
            fitted = X @ estimate.coef[t]
            inside = (self.limits[0] + zero[t] < fitted) & (fitted < self.limits[1] - zero[t])
            sample = replace(
                self.sample,
                X=X * inside[:, None],
                y=np.where(inside, moved, far),
                names=estimate.sample.names,
            )
            yield (
                t,
                replace(estimate, sample=sample, tau=estimate.tau[[t]], coef=estimate.coef[[t]]),
            )

    def distribution(self, new: Any, *, unseen: str = "raise") -> Distribution:
        self._require_identified("a distribution")
        return super().distribution(new, unseen=unseen)

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if not (known := self._identified).all():
            yield (
                f"not identified {checks.at(self.tau.reshape(-1), ~known)}, and so NaN: the "
                "quantile is at a limit in nearly all rows, or in all those that bear on "
                + (listing([self.names[j] for j in self.left_open]) or "a column")
            )

    @property
    def _identified(self) -> np.ndarray:
        return ~np.isnan(self.solution.objective)

    def _require_identified(self, what: str) -> None:
        if not (known := self._identified).all():
            place = checks.at(self.tau.reshape(-1), ~known)
            raise ValueError(f"{what} needs every quantile, but the fit is not identified {place}")

    def _row_caveats(self) -> Iterator[str]:
        units = f"they are in the units of the response, {self.response}"
        if self.n_cut:
            yield f"cut off {counted(self.n_cut, 'response')} beyond the limits; {units}"
        elif not np.isclose(self.limits, self.sample.y, atol=0).any():
            yield f"no response reaches the limits; {units}"

    def _calibration_caveats(self) -> Iterator[str]:
        yield (
            "calibrated to the held-out responses as they were given: if those are censored, "
            "predictions are no longer the quantiles without the limits"
        )

    def _adjustments(self, new: Any, y: Any, **options: Any) -> np.ndarray:
        self._require_identified("calibrate")
        return super()._adjustments(new, y, **options)

    def _coef_or_zero(self) -> np.ndarray:
        return np.where(self._identified[:, None], super()._coef_or_zero(), np.nan)

    def _predictions(self, values: np.ndarray, rearrange: bool) -> np.ndarray:
        if rearrange is True:
            self._require_identified("rearrange")
        return super()._predictions(values, rearrange)
