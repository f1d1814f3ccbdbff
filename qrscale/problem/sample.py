"""The checked data of one regression."""

from dataclasses import dataclass

import numpy as np

from qrscale.backend import Array


@dataclass(frozen=True)
class Sample:
    X: Array  # (n, p) float64, the caller's own array where that needs no conversion
    y: np.ndarray  # (n,) finite
    weights: np.ndarray | None  # (n,) finite, at least 0 and not all 0
    names: tuple[str, ...]  # (p,)
    weight_type: str = "sampling"
