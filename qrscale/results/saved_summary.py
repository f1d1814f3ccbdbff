"""The summary that a model file holds: its figures, without the rows and clusters behind them."""

from dataclasses import fields, replace
from operator import methodcaller
from typing import Any

import numpy as np

from qrscale.inference.covariance import Covariance
from qrscale.results.fit import Fit
from qrscale.results.outline import without_rows
from qrscale.results.summary import Summary

# The properties that need rows, by their names in a file.
COMPUTED = {"se": "se", "df": "_kept_df", "pseudo_r1": "pseudo_r1"}


class SavedSummary(Summary):
    @classmethod
    def of(cls, fit: Fit, figures: dict[str, Any]) -> SavedSummary:
        given = {name: value for name, value in figures.items() if name not in COMPUTED}
        given |= {"fit": fit, "support": None}
        summary = cls(**given)
        vars(summary).update({own: figures[name] for name, own in COMPUTED.items()})
        return summary

    def df_of(self, contrasts: np.ndarray) -> np.ndarray:
        raise without_rows()

    def __reduce__(self) -> Any:
        return methodcaller("summary"), (self.fit,)


def figures_of(summary: Summary) -> dict[str, Any]:
    if isinstance(summary, SavedSummary):
        return summary.fit.sample.summary  # type: ignore[union-attr]
    names = [field.name for field in fields(summary) if field.name not in ("fit", "support")]
    figures = {name: getattr(summary, name) for name in names}
    computed = {name: getattr(summary, own) for name, own in COMPUTED.items()}
    return figures | computed | {"covariance": _triangular(summary.covariance)}


def _triangular(covariance: Covariance) -> Covariance:
    """With a root that follows from the matrix alone. Its own may have a column for each row."""
    flat = covariance.factor.reshape(-1, covariance.factor.shape[-1])
    known = np.isfinite(flat).all(axis=1, keepdims=True)
    root = np.linalg.qr(np.where(known, flat, 0).T, mode="r").T
    factor = np.where(known, root, np.nan).reshape(*covariance.factor.shape[:2], -1)
    return replace(covariance, factor=factor)
