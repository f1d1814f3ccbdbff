"""Results as the contents of files."""

import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run such a cell


def as_csv(frame: pd.DataFrame) -> str:
    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell

    text = {name: frame[name].map(inert) for name in frame if frame[name].dtype.kind in "OU"}
    return frame.assign(**text).rename(columns=inert).to_csv(index=False, lineterminator="\n")


def as_json(frame: pd.DataFrame) -> str:
    """A list of records with every digit, which pandas' own writer would round away."""

    def allowed(cell: Any) -> Any:
        return None if isinstance(cell, float) and not math.isfinite(cell) else cell

    records = [{name: allowed(row[name]) for name in row} for row in frame.to_dict("records")]
    return json.dumps(records, indent=1, ensure_ascii=False, default=str) + "\n"


def picture(fit: Any, suffix: str, summary_options: Mapping[str, Any]) -> bytes:
    figure = np.ravel(fit.plot(**summary_options))[0].figure
    buffer = io.BytesIO()
    figure.savefig(buffer, format=suffix.lstrip(".").lower())
    return buffer.getvalue()
