"""Opening what was stored: a model file, or on trust a pickle."""

import os
from pathlib import Path
from typing import Any

from qrscale.inputs.formula.trust import Untrusted
from qrscale.inputs.layout import BLANK
from qrscale.inputs.options import require_choice
from qrscale.results.model_file import read_model
lazy from qrscale.migration import unpickled

PICKLE_MARK = b"\x80"


def load(path: str | os.PathLike, *, trusted: bool = False) -> Any:
    """Open a model file from `save`, or a pickle of results, also one of an earlier version.

    Args:
        trusted: allow what can run any code: a pickle, or a formula with terms beyond arithmetic
            and the documented transforms.
    """
    require_choice("trusted", trusted, (True, False))
    with Path(path).open("rb") as file:
        head = file.peek()
        if trusted and not head.lstrip(BLANK).startswith(b"{"):
            return unpickled(file, path)
        try:
            if head.startswith(PICKLE_MARK):
                raise Untrusted("a pickle can run any code")
            return read_model(file, path, trusted)
        except Untrusted as error:
            raise ValueError(
                f"{path} was not opened, since {error}; "
                "pass trusted=True if you know where it came from"
            ) from None
