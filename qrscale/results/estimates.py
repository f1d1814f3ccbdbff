"""Quantities that follow from fits, with their errors: effects, contrasts and decompositions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
lazy import pandas as pd

from qrscale.inference.covariance import Covariance
from qrscale.inputs.arrays import check_weights, read_vector
from qrscale.inputs.frames import as_table, select
from qrscale.results.result import BROOM, tidy
from qrscale.results.statistics import Interval, Tabulated, band_critical
from qrscale.results.stored import Stored
lazy from qrscale.results.plots import plot_estimates


@dataclass(frozen=True, eq=False, repr=False)
class Estimates(Stored, Tabulated):
    """`coef`, `se`, `lower`, `upper` and `pvalue` are (k, terms). It holds no rows of data."""

    title: str
    facts: tuple[str, ...]
    notes: tuple[str, ...]
    names: tuple[str, ...]
    tau: np.ndarray  # () or (k,)
    values: np.ndarray  # (k, terms)
    covariance: Covariance
    df: np.ndarray  # (k, terms); NaN where there is no interval
    level: float

    inverted = None

    @property
    def coef(self) -> np.ndarray:
        return self._as_asked(self.values)

    @property
    def coef_df(self) -> np.ndarray:
        return self._as_asked(self.df)

    @property
    def se(self) -> np.ndarray:
        return self._as_asked(np.where(np.isnan(self.df + self.values), np.nan, self.covariance.se))

    def band(self, level: float | None = None) -> Interval:
        """Limits that hold each term at all the quantiles at once."""
        critical = band_critical(self.covariance, self.df, self.level if level is None else level)
        reach = self._as_asked(critical) * self.se
        return Interval(self.coef - reach, self.coef + reach)

    def to_frame(self) -> pd.DataFrame:
        """One row for each quantile and term, with the columns of R's broom."""
        columns = {column: getattr(self, name) for column, name in BROOM.items()}
        return tidy(self.names, self.tau, self.values.shape, columns)

    def plot(self, columns: Any = None, *, band: bool | str = "uniform", **options: Any) -> Any:
        """Draw each term across tau, with its pointwise and its uniform band."""
        return plot_estimates(self, columns, band=band, **options)

    def _as_asked(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(*self.tau.shape, -1)

    def _caption(self) -> tuple[str, list[str], list[str], dict[str, np.ndarray]]:
        return self.title, list(self.facts), list(self.notes), {}


def without_errors(shape: tuple[int, ...]) -> tuple[Covariance, np.ndarray]:
    """The covariance and the degrees of freedom of estimates (k, terms) that have none."""
    return Covariance(np.full((*shape, 1), np.nan), np.eye(shape[0])), np.full(shape, np.nan)


def weights_of_new(new: Any, weights: Any) -> np.ndarray | None:
    """Given as one for each row of `new`, or as the name of one of its columns."""
    if weights is None:
        return None
    if new is None:
        raise ValueError("weights are for the rows of new; the fitted rows have their own")
    if isinstance(weights, str):
        weights = select(as_table(new, "new"), [weights], "new").iloc[:, 0]
    rows = np.shape(new)[0] if np.ndim(new) == 2 else len(as_table(new, "new"))
    check_weights(weights := read_vector(weights, "weights", rows), "sampling")
    return weights
