"""From estimates and their covariance to intervals, bands and tables."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.special import ndtr, stdtr, stdtrit

from qrscale.inference.covariance import Covariance
from qrscale.results import checks, tables
from qrscale.results.stored import reduced


class Interval(NamedTuple):
    lower: np.ndarray
    upper: np.ndarray

    def __reduce__(self) -> Any:
        return reduced(self, self._asdict())


def critical(df: Any, level: float) -> np.ndarray:
    distinct, back = np.unique(df, return_inverse=True)  # mostly one, and stdtrit is slow
    return stdtrit(distinct, (1 + level) / 2)[back].reshape(np.shape(df))


class Statistics:
    """What follows from estimates, their errors and their degrees of freedom."""

    coef: Any
    se: Any
    coef_df: Any
    level: float
    inverted: Interval | None

    @property
    def statistic(self) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.coef / self.se

    @property
    def pvalue(self) -> np.ndarray:
        return 2 * stdtr(self.coef_df, -abs(self.statistic))

    @property
    def lower(self) -> np.ndarray:
        return self.inverted.lower if self.inverted else self.coef - self.critical * self.se

    @property
    def upper(self) -> np.ndarray:
        return self.inverted.upper if self.inverted else self.coef + self.critical * self.se

    @cached_property
    def critical(self) -> np.ndarray:
        """How many standard errors each interval reaches to each side."""
        return critical(self.coef_df, self.level)


def band_critical(covariance: Covariance, df: np.ndarray, level: float) -> np.ndarray:
    """(k, p) how many standard errors hold each estimate at all the quantiles at once."""
    checks.require_level(level)
    pointwise = ndtr(covariance.largest_deviation(level))
    # A maximum finds the quantile whose error is most underestimated, so that noise counts.
    df = 1 / (1 / df + 1 / covariance.density_df)
    return stdtrit(df, np.maximum(pointwise, (1 + level) / 2))


class Tabulated(Statistics):
    """Statistics of some terms at some quantiles, which print as a table."""

    tau: Any
    names: Any

    def to_latex(self, digits: int = tables.DIGITS) -> str:
        """A `tabular` with the quantiles side by side. It needs the booktabs package."""
        return self._table(digits).latex()

    def to_markdown(self, digits: int = tables.DIGITS) -> str:
        """A pipe table with the quantiles side by side."""
        return self._table(digits).markdown()

    def to_text(self) -> str:
        """The whole table, of which `print` shows one screen."""
        return self._table().whole_text()

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()

    def _caption(self) -> tuple[str, list[str], list[str], dict[str, np.ndarray]]:
        """The title, the facts beneath it, the notes, and any figures of each quantile."""
        raise NotImplementedError

    def _table(self, digits: int = tables.DIGITS) -> tables.Table:
        def cells(values: np.ndarray) -> np.ndarray:
            return tables.numbers(values.reshape(self.tau.size, -1).T, digits)

        (title, facts, notes, figures), share = self._caption(), f"{100 * self.level:.10g}%"
        notes = [f"Note: {note}" for note in notes]
        footer = [[name, *cells(values)[0]] for name, values in figures.items()]
        limits = "[" + cells(self.lower) + ", " + cells(self.upper) + "]"
        if self.tau.size == 1:
            columns = {"estimate": cells(self.coef), f"{share} interval": limits}
            if not self.inverted:
                columns |= {"std. error": cells(self.se), "p-value": cells(self.pvalue)}
            body = np.column_stack([self.names, *columns.values()]).tolist()
            facts = [*tables.tau_labels(self.tau), *facts, *map(": ".join, footer)]
            return tables.Table([title, ", ".join(facts)], ["", *columns], body, [], notes)
        beneath = limits if self.inverted else "(" + cells(self.se) + ")"
        body = []
        for name, upper, lower in zip(self.names, cells(self.coef), beneath, strict=True):
            body += [[name, *upper], ["", *lower]]
        key = (
            f"{share} intervals in brackets" if self.inverted else "Standard errors in parentheses"
        )
        header = ["", *tables.tau_labels(self.tau)]
        return tables.Table([title, ", ".join(facts)], header, body, footer, [key, *notes])
