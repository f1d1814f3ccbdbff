"""The limits at which a response is censored."""

from typing import Any

import numpy as np

from qrscale.inputs.source import Source
from qrscale.inputs.values import require, to_float


def named_limits(censored: Any) -> list[Any]:
    """The lower and the upper one, as they were given."""
    if censored is None:
        return []
    if not isinstance(censored, tuple | list) or len(censored) != 2:
        raise ValueError(
            f"censored must be a pair (lower, upper), such as (None, 900); got {censored!r}"
        )
    return list(censored)


def read_limits(censored: Any, source: Source, n: int) -> np.ndarray:
    """(2, n) of the fitted rows, infinite where there is none."""
    limits = np.outer([-np.inf, np.inf], np.ones(n))
    for own, given in zip(limits, named_limits(censored), strict=True):
        if isinstance(given, str) or np.ndim(given):
            given = source.row_labels(given, "censored")
        if given is not None:
            own[:] = to_float(given, "censored")
    rows = None if source.index is None else source.fitted_rows(source.index)
    rule = "the lower limit must be under the upper one"
    require(limits[0] < limits[1], limits[0], rule, "censored", rows=rows)
    return limits
