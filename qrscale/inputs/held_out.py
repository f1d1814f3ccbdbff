"""The responses of rows that were held out of a fit."""

from typing import Any

import numpy as np

from qrscale.inputs.frames import as_table, common_index
from qrscale.inputs.source import Source
from qrscale.inputs.values import require, to_float


def read_responses(
    source: Source, new: Any, y: Any, groups: np.ndarray | None = None, members: int | None = None
) -> np.ndarray:
    """(rows,) as given or by the formula, and NaN where missing; or (members, rows) of a batch."""
    if y is None:
        if source.model is None:
            raise ValueError("y must give the responses of the new rows, as in calibrate(X, y)")
        return source.model.outcome_in(as_table(new, "new"), groups)
    common_index(new=new, y=y)
    y = to_float(y, "y")
    require(~np.isinf(y), y, "a response must be finite, or NaN if missing", "y")
    if members is not None and y.ndim == 2 and len(y) == members:
        return y
    if y.shape[1:] not in ((), (1,)) or not y.ndim:
        shapes = "(rows,)" if members is None else f"(rows,) or ({members}, rows)"
        raise ValueError(f"y must have shape {shapes}; got {y.shape}")
    return y.ravel() if members is None else np.broadcast_to(y.ravel(), (members, len(y)))
