"""Rows that are equal, as those of discrete data are."""

from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import TINY
from qrscale.design.block import noise


class Repeats(NamedTuple):
    first: np.ndarray  # (distinct,) the row that stands for each set of equal ones
    codes: np.ndarray  # (n,) each row's set

    @classmethod
    def of(cls, *parts: np.ndarray) -> Repeats:
        """For parts (n, ·) side by side. Rows are sorted by a hash, and then compared."""
        rows = np.column_stack(parts)
        mixing = noise(np.arange(1, rows.shape[1] + 1)) / (abs(rows).mean(0) + TINY)
        keys = np.einsum("np,p->n", rows, mixing)  # BLAS may round equal rows differently
        _, first, codes = np.unique(keys, return_index=True, return_inverse=True)
        if len(apart := np.flatnonzero((rows[first[codes]] != rows).any(1))):
            codes[apart] = len(first) + np.arange(len(apart))
        return cls(np.concatenate([first, apart]), codes)

    @property
    def share(self) -> float:
        """Of the rows, that are left."""
        return len(self.first) / len(self.codes)

    def summed(self, weights: np.ndarray) -> np.ndarray:
        """(B, distinct) from (B, n)."""
        return np.stack([np.bincount(self.codes, own) for own in weights])
