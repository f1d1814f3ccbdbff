"""How many rows and clusters each contrast rests on, which the design alone decides.

A contrast that rests on few has few degrees of freedom, and one that rests on too few has no
interval. Directions are whitened, so nothing here depends on how the columns are spelt.
"""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import orth

from qrscale.inference.clusters import Clusters
from qrscale.inference.rows import FULL_LEVERAGE, SCARCE_TAIL, Rows, chunks
from qrscale.inputs.sizes import directions

# An error may overlook this share of a variance: it is then 2.5% too small.
OVERLOOKED_SHARE = 0.05
# Of two clusters that share a direction, each has leverage 1/2. Beyond that the df stay at 1.
MOST_INFLATION = 2
# Draws of m clusters have (m - 1) / (m + 1) of the variance, for which t on fewer df makes up.
DF_PER_DRAWN_CLUSTER = 0.5
DF_PER_DRAWN_TAIL_ROW = 2  # with this, the rare dummies of benchmarks/coverage.py are covered
THIN_TAIL = 5  # with fewer rows beyond a quantile, its estimate is far from normal
DF_PER_TAIL_ROW = 4  # which t on so many degrees of freedom makes up for
# A group of up to so many rows has t on its own rows, which alone tell its spread. For a larger one
# that would add under 7% to an interval, which covers without it.
SMALL_GROUP = 20
# A contrast spread over this share of the rows rests on the sample, and not on a group in it.
SPREAD_SHARE = 0.35


class Units(NamedTuple):
    """Rows or clusters, as the directions in which each of them has much leverage."""

    directions: np.ndarray  # (r, p) whose product with a unit contrast is the root of a share
    starts: np.ndarray  # where each unit's directions begin
    inflation: np.ndarray  # (r,) 1 / (1 - leverage) of a cluster; the copies of a row
    worth: float = 1  # the degrees of freedom of one unit
    extra: float = 0  # units that count besides
    least: float = 1  # degrees of freedom
    many: float = np.inf  # rows: a contrast spread over more is not limited by them

    @property
    def are_rows(self) -> bool:
        return self.many < np.inf

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """(q,) Satterthwaite's, from the units' shares in the variance of each unit contrast."""
        total = np.zeros(len(contrasts))
        for some in chunks(len(contrasts) * bool(len(self.starts)), len(self.directions) + 1):
            shares = (contrasts[some] @ self.directions.T) ** 2
            plain, inflated = np.add.reduceat([shares, shares * self.inflation], self.starts, 2)
            spread = (np.sqrt(shares) @ self.inflation) ** 2
            total[some] = np.vecdot(plain, inflated) * (spread <= self.many)
        return self._df(total)

    def joint_df(self, contrasts: np.ndarray) -> float:
        """The same for orthonormal contrasts together, as in Pustejovsky and Tipton's test."""
        if np.isinf(self.df(contrasts)).all():
            return np.inf
        q, loadings, total = len(contrasts), self.directions @ contrasts.T, 0.0
        for own in np.split(np.arange(len(loadings)), self.starts[1:]):
            inner, inflation = loadings[own] @ loadings[own].T, self.inflation[own]
            total += (inner**2 @ inflation).sum() + inner.trace() * (inner.diagonal() @ inflation)
        return float(self._df(total / (q * (q + 1))))

    def _df(self, squared_shares: np.ndarray | float) -> np.ndarray:
        with np.errstate(divide="ignore", over="ignore"):
            return np.maximum(self.worth * (np.divide(1, squared_shares) + self.extra), self.least)


@dataclass(frozen=True)
class Support:
    """Contrasts are (q, p), in the kept columns. A tuple has one entry for each quantile."""

    basis: np.ndarray
    lone: np.ndarray  # (r, p) directions that a single cluster decides
    clusters: Units  # or, without any, the rows of small groups
    thin: tuple[Units, ...]  # rows of which less than one is expected in the tail
    scarce: tuple[Units, ...]  # rows that leave a bootstrap few distinct draws
    most_df: np.ndarray  # (k,) of any contrast

    @property
    def has_scarce_rows(self) -> bool:
        return any(len(rows.starts) for rows in self.scarce)

    @cached_property
    def is_even(self) -> bool:
        """Whether no few rows or clusters decide any direction, as is usual."""
        every = self.clusters, *self.thin, *self.scarce
        return not (len(self.lone) or any(len(units.starts) for units in every))

    def on_one_cluster(self, contrasts: np.ndarray) -> np.ndarray:
        """(q,)"""
        return ((self._whitened(contrasts) @ self.lone.T) ** 2).sum(axis=1) > OVERLOOKED_SHARE

    def on_thin_tail(self, contrasts: np.ndarray) -> np.ndarray:
        """(k, q)"""
        whitened = self._whitened(contrasts)
        return np.array([rows.df(whitened) < FULL_LEVERAGE for rows in self.thin])

    def df(self, contrasts: np.ndarray) -> np.ndarray:
        """(k, q): infinite where many units share a contrast, and NaN where it has no interval."""
        if self.is_even:
            return self.most_df[:, None].repeat(len(contrasts), axis=1)
        whitened = self._whitened(contrasts)
        df = np.minimum([rows.df(whitened) for rows in self.scarce], self.clusters.df(whitened))
        df = np.minimum(df, self.most_df[:, None])
        return np.where(self.on_one_cluster(contrasts) | self.on_thin_tail(contrasts), np.nan, df)

    def joint_df(self, contrasts: np.ndarray) -> np.ndarray:
        """(k,) `df` for a test of the contrasts together; 0 if one cluster decides a part of it."""
        span = orth(self._whitened(contrasts).T).T
        if len(self.lone) and np.linalg.norm(span @ self.lone.T, 2) ** 2 > OVERLOOKED_SHARE:
            return np.zeros(len(self.thin))
        # Rows leave only a group's scale in doubt, so Hotelling's test of many would be too weak.
        limit = np.inf if self.clusters.are_rows and len(span) > 1 else self.clusters.joint_df(span)
        df = np.minimum([rows.joint_df(span) for rows in self.scarce], limit)
        return np.where(self.on_thin_tail(contrasts).any(axis=1), np.nan, df)

    def _whitened(self, contrasts: np.ndarray) -> np.ndarray:
        return directions(contrasts @ self.basis)


def support_of(rows: Rows, clusters: Clusters | None, method: str | None) -> Support:
    """`method` is `se`. Named sandwiches keep their published degrees of freedom."""
    none = Units(np.empty((0, rows.p)), np.empty(0, int), np.empty(0))
    lone, heavy = none.directions, none
    thin = scarce = (none,) * len(rows.tau)
    if clusters is not None:
        owner, leverage, axes = clusters.leverages
        lone, shared = axes[leverage > rows.sole], leverage <= rows.sole
        if method in (None, "boot"):
            heavy = Units(
                axes[shared] * np.sqrt(leverage[shared, None]),
                np.unique(owner[shared], return_index=True)[1],
                np.minimum(1 / (1 - leverage[shared]), MOST_INFLATION),
            )
    elif method is None:
        heavy = sole_rows(rows, np.array([1 / SMALL_GROUP]))[0]._replace(extra=-1)
    if method in (None, "boot"):
        thin = tuple(
            units._replace(worth=tail, least=0)
            for units, tail in zip(sole_rows(rows, rows.tail), rows.tail, strict=True)
        )
    if method == "boot":
        heavy = heavy._replace(worth=DF_PER_DRAWN_CLUSTER, extra=1)
        scarce = tuple(
            units._replace(worth=DF_PER_DRAWN_TAIL_ROW * tail, extra=-1)
            for units, tail in zip(sole_rows(rows, rows.tail / SCARCE_TAIL), rows.tail, strict=True)
        )
    beyond = rows.tail_rows / (rows.p if method == "boot" else 1)  # draws need them for each column
    few = (beyond < THIN_TAIL) & (method in (None, "boot"))
    most_df = np.where(few, np.maximum(DF_PER_TAIL_ROW * beyond, 1), np.inf)
    return Support(rows.basis, lone, heavy, thin, scarce, most_df)


def sole_rows(rows: Rows, limits: np.ndarray) -> list[Units]:
    """The rows of more leverage than each limit, in the directions that no other row bears on.

    So a small group counts as its rows, but an outlier of a column that all rows have does not.
    """
    heavy, repeats = rows.influence.heavy, rows.influence.copies
    leverage = np.vecdot(heavy, heavy) * FULL_LEVERAGE
    order = np.argsort(-leverage)

    @cache  # many quantiles have the same rows
    def of_heaviest(count: int) -> Units:
        Z, copies, theirs = heavy[order[:count]], repeats[order[:count]], np.empty((rows.p, 0))
        if copies @ np.vecdot(Z, Z) > rows.sole:
            values, vectors = np.linalg.eigh(Z.T * copies @ Z)
            theirs = vectors[:, values > rows.sole]
            theirs = theirs / values[values > rows.sole] ** 0.25  # so that their shares sum to 1
        Z = Z @ theirs
        bearing = np.flatnonzero(np.vecdot(Z, Z) > 1 - FULL_LEVERAGE)
        each, many = np.arange(len(bearing)), SPREAD_SHARE * rows.n
        return Units(Z[bearing] @ theirs.T, each, copies[bearing], many=many)

    return [of_heaviest(np.count_nonzero(leverage > limit)) for limit in limits]
