"""How many independent rows of equal weight the rows are worth.

Uneven sampling weights, and clusters whose rows fall on the same side of the fit, both make a
sample smaller than it looks. The default's guards count rows in this way.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from qrscale.backend import Array, namespace
from qrscale.backend.primitives import column_squares
from qrscale.inference.clusters import Clusters
from qrscale.inference.rows import Rows


class Leverage(NamedTuple):
    """One over the effective rows that a fitted value rests on."""

    meat_root: Array | None  # (p, p), under sampling weights
    together: Array | None = None  # (p, p) and
    correlation: Array | None = None  # (k,) of any clusters

    def at(self, Z: Array) -> Array:
        """(k or 1, rows)"""
        apart = column_squares(Z if self.meat_root is None else self.meat_root.mT @ Z)
        if self.correlation is None:
            return apart[..., None, :]
        together = namespace(Z).maximum((self.together @ Z * Z).sum(0), 0)
        return apart + self.correlation[:, None] * (together - apart)


@dataclass(frozen=True)
class Effective:
    """A working model of the scores, in which those of a cluster are equally correlated."""

    rows: Rows
    clusters: Clusters | None = None

    @cached_property
    def leverage(self) -> Leverage:
        root, clusters = self.rows.meat_root if self.rows.sampled else None, self.clusters
        return Leverage(root, *((clusters.together, clusters.correlation) if clusters else ()))

    @cached_property
    def n(self) -> np.ndarray:
        """(k or 1,) Kish's effective size of the sample."""
        return 1 / self.leverage.at((self.rows.influence.constant / self.rows.n)[..., None])[..., 0]
