"""Constraints as rows of the programme: r'b >= v is a row (r, v) whose dual lies in [0, inf).

The exact finish holds them so. A method only guesses, and for that a finite price will do.
"""

from typing import NamedTuple

import numpy as np

from qrscale.backend.primitives import Array, namespace, powers_of_two
from qrscale.design.programme import Guess, Programme, total
from qrscale.inputs.constraints import Constraints

PRICE_SHARE = 0.5  # of all the weight: about the most that rows can press on one constraint


class Inequalities(NamedTuple):
    """matrix @ coef >= bound, for all members."""

    matrix: Array  # (1, q, p)
    bound: Array  # (1, q)

    @classmethod
    def of(cls, constraints: Constraints | None) -> Inequalities | None:
        """The lower limits, and then the upper ones. An equation has both."""
        if constraints is None:
            return None
        matrix, bound = _one_sided(constraints)
        finite = np.isfinite(bound)
        return cls(matrix[None, finite], bound[None, finite])

    def scaled(self, whitener: Array) -> tuple[Array, Array]:
        """Their columns (1 or B, p, q) and bounds, as long as whitened rows once whitened."""
        units = powers_of_two(whitener.mT @ self.matrix.mT)
        return self.matrix.mT / units[:, None], self.bound / units

    def beneath(self, upper: np.ndarray) -> np.ndarray:
        """After a design's triangle. A column that they determine is not collinear."""
        return np.vstack([upper, self.beside(upper).matrix[0]])

    def beside(self, typical: np.ndarray) -> Inequalities:
        """Scaled to be as large as a design's rows, whose columns have the sizes of these."""
        rows, sizes = self.matrix[0], np.where(typical.any(0), powers_of_two(typical), np.inf)
        scaled = rows / powers_of_two((rows / sizes).T)[:, None] * (rows / sizes).any(1)[:, None]
        # A column of zeros takes its unit from the constraints that tie it to the others.
        own = np.where(scaled.any(0), powers_of_two(scaled), powers_of_two(rows))
        units = powers_of_two((rows / np.where(typical.any(0), sizes, own)).T)
        return Inequalities(self.matrix / units[:, None], self.bound / units)


def owners(constraints: Constraints) -> np.ndarray:
    """The constraint that each of the `Inequalities` stands for."""
    return np.flatnonzero(np.isfinite(_one_sided(constraints)[1])) % len(constraints.labels)


def _one_sided(constraints: Constraints) -> tuple[np.ndarray, np.ndarray]:
    matrix, lower, upper = constraints[:3]
    return np.vstack([matrix, -matrix]), np.concatenate([lower, -upper])


class Hard(NamedTuple):
    """The constraints among a programme's rows, whose weight there is only a unit."""

    rows: Array  # (1, m) a mask
    price: Array  # (1 or B, 1) of a violation, that is likely to exceed every multiplier

    @classmethod
    def last(cls, count: int, lp: Programme) -> Hard:
        xp, m = lp.xp, lp.w.shape[-1]
        outside = 0 if lp.rhs is None else 2 * xp.sqrt(total((lp.rhs / total(lp.w)) ** 2))
        return cls(xp.arange(m)[None] >= m - count, (PRICE_SHARE + outside) * total(lp.w))

    def softened(self, lp: Programme) -> Programme:
        """With duals in [0, price], as heavy rows whose bounds a right-hand side shifts."""
        shift = self._shift(lp.tau)
        return lp._replace(w=lp.xp.where(self.rows, self.price, lp.w), rhs=-lp.imbalance(shift))

    def guess(self, softened: Guess, tau: Array) -> Guess:
        return softened._replace(dual=softened.dual + self._shift(tau))

    def _shift(self, tau: Array) -> Array:
        return (1 - tau) * self.price * self.rows


def appended(values: Array, more: Array) -> Array:
    """Along the last axis, where either may be shared by all members."""
    xp, count = namespace(values), max(len(values), len(more))
    parts = (xp.broadcast_to(part, (count, *part.shape[1:])) for part in (values, more))
    return xp.concatenate(list(parts), axis=-1)
