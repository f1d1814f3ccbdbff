"""Zones around planes, sized with a small sample of the rows.

A row lies in a zone if its residual is under the zone's width times the row's reach.
"""

from typing import Any, NamedTuple

import numpy as np

from qrscale.backend.primitives import EPS
from qrscale.screening.table import Members, Table

TELLING_ROWS = 24  # sampled rows within a distance that tell the density there


class Zones(NamedTuple):
    coef: np.ndarray  # (B, p) the plane at the centre
    width: np.ndarray  # (B,)
    rows: np.ndarray  # (B,) about how many lie within

    def take(self, index: Any) -> "Zones":
        return Zones(*(field[index] for field in self))


class Gauge:
    def __init__(self, table: Table) -> None:
        self.table = table
        self.index, self.stands_for, self.nearness, self.X, *self._first = table.sample(
            table.gauge_rows
        )
        self.column_sizes = np.sqrt(self.stands_for @ self.X**2 / table.n)

    def zones(self, members: Members, coef: np.ndarray, width: Any, rows: np.ndarray) -> Zones:
        """Zones of this width, with more rows than expected where the sample shows a heap."""
        return self._zones(self._distances(members, coef), coef, width, rows)

    def zones_holding(
        self, members: Members, coef: np.ndarray, rows: np.ndarray, least_width: Any = 0.0
    ) -> Zones:
        distances = self._distances(members, coef)
        sampled = rows * len(self.index) / self.table.n
        place = np.clip(sampled, TELLING_ROWS, len(self.index) - 1).astype(int)
        width = np.sort(distances)[np.arange(len(coef)), place] * np.minimum(sampled / place, 1)
        return self._zones(distances, coef, np.maximum(width, least_width), rows)

    def largest_move(self, step: np.ndarray) -> np.ndarray:
        """The most that a change of coefficients moves any row, for its reach."""
        return (abs(step @ self.X.T) * self.nearness).max(-1)

    def objective(self, members: Members, coef: np.ndarray) -> np.ndarray:
        resid, w = self.residuals(members, coef), self.responses(members.variant)[1]
        return (w * resid * (members.tau[:, None] - (resid < 0))) @ self.stands_for

    def _zones(self, distances: np.ndarray, coef: np.ndarray, width: Any, rows: Any) -> Zones:
        # Outside a zone this wide, rounding cannot change which side a row is on.
        rounding = 64 * EPS * self.table.p * (abs(coef) @ self.column_sizes)
        width = np.maximum(width, rounding + 1e-9 * np.sqrt(distances).mean(-1) ** 2 + 1e-200)
        inside = distances <= width[:, None]
        surely = np.maximum(1 - np.sqrt(TELLING_ROWS / (inside.sum(-1) + EPS)) / 2, 0)
        return Zones(coef, width, np.maximum(rows, inside @ self.stands_for * surely))

    def responses(self, variant: np.ndarray) -> list[np.ndarray]:
        """y and w, each (1 or B, sampled)."""
        if not variant.any():
            return self._first
        return [np.asarray(part) for part in self.table.responses(variant, self.index[None])]

    def residuals(self, members: Members, coef: np.ndarray) -> np.ndarray:
        return self.responses(members.variant)[0] - coef @ self.X.T

    def _distances(self, members: Members, coef: np.ndarray) -> np.ndarray:
        return abs(self.residuals(members, coef)) * self.nearness
