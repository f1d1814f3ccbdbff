"""Exact losses and proven minima, in integer arithmetic, for problems too large for the oracle.

The vertex nearest to an answer is optimal if its dual vector is feasible. Where it is not, as when
rows tie or rounding hides a small descent, a few exact pivots lead to a vertex that is.
"""

from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

import numpy as np

EPSILON = 2.0**-52
# Ties are broken by shifting the data left by this many bits and adding random integers.
# `minimum` checks that the shift was large enough to change nothing else.
INFINITESIMAL_BITS = 256
RANDOM_BITS = 40


def as_integers(values):
    """Return Python integers and one Fraction whose products are exactly the values."""
    fractions, exponents = np.frexp(np.asarray(values, float))
    mantissas = np.ldexp(fractions, 53).astype(np.int64)
    spare = np.frexp(mantissas & -mantissas)[1] - 1  # trailing zero bits only cost time
    nonzero = mantissas != 0
    exponents = exponents + spare - 53
    least = int(exponents[nonzero].min()) if nonzero.any() else 0
    shifts = np.where(nonzero, exponents - least, 0).astype(object)
    return (mantissas >> spare.clip(0)).astype(object) << shifts, Fraction(2) ** least


class Minimum(NamedTuple):
    value: Fraction
    coef: np.ndarray  # one minimiser, rounded
    rival: np.ndarray  # another, if there is one
    unique: bool


class Basis:
    """Rows of X, with their adjugate and determinant. A dependent column has no row."""

    def __init__(self, X, preferred):
        p = X.shape[1]
        self.X, self.rows = X, {}
        self.adjugate, self.determinant = np.eye(p, dtype=int).astype(object), 1
        for slot in range(p):
            for candidates in (preferred[: 2 * p], preferred):
                independent = np.flatnonzero(X[candidates] @ self.adjugate[:, slot])
                if len(independent):
                    self.replace(slot, candidates[independent[0]])
                    break

    def replace(self, slot, row):
        entries, column = self.X[row] @ self.adjugate, self.adjugate[:, slot]
        adjugate = (entries[slot] * self.adjugate - np.outer(column, entries)) // self.determinant
        adjugate[:, slot] = column
        sign = 1 if entries[slot] > 0 else -1
        self.adjugate, self.determinant = sign * adjugate, sign * entries[slot]
        self.rows[slot] = row

    def through(self, y):
        """The coefficients that fit the rows of the basis, times the determinant."""
        return self.adjugate[:, list(self.rows)] @ y[list(self.rows.values())]

    def optimise(self, y, lower, upper):
        """Pivot until some d between the bounds has X'd = 0 and the signs of the residuals."""
        while True:
            residual = self.determinant * y - self.X @ self.through(y)
            dual = np.where(residual > 0, upper, lower)
            dual[list(self.rows.values())] = 0
            needed = -(dual @ self.X) @ self.adjugate
            violations = [
                (sign * (needed[slot] - bound[row] * self.determinant), slot, sign)
                for slot, row in self.rows.items()
                for sign, bound in ((1, upper), (-1, lower))
            ]
            descent, slot, sign = max(violations, default=(0, 0, 0))
            if descent <= 0:
                return
            # Along the edge the slope rises at each row crossed; the row that turns it enters.
            rate = self.X @ (-sign * self.adjugate[:, slot])
            ahead = np.flatnonzero((rate != 0) & ((residual > 0) == (rate > 0)))
            ahead = ahead[ahead != self.rows[slot]]
            rate = abs(rate[ahead])
            steps = (abs(residual[ahead]) << (rate.max().bit_length() + 64)) // rate
            order = np.argsort(steps)
            slopes = np.cumsum(((upper[ahead] - lower[ahead]) * rate)[order])
            self.replace(slot, ahead[order[np.searchsorted(slopes, descent)]])


class ExactProblem:
    """A problem whose float64 numbers are taken at their exact values."""

    def __init__(self, X, y, weights=None):
        weights = np.ones(len(y)) if weights is None else np.asarray(weights, float)
        used = weights > 0
        self.X, self.y = np.asarray(X, float)[used], np.asarray(y, float)[used]
        self.weights = weights[used]
        columns, self.column_units = zip(*map(as_integers, self.X.T), strict=True)
        self.whole_X = np.column_stack(columns)
        self.whole_y, self.y_unit = as_integers(self.y)
        self.whole_weights, self.weight_unit = as_integers(self.weights)
        self.minima = {}  # by τ, so that grading another method's answer is quick

    def loss(self, coef, tau):
        """The check loss as a Fraction. The NaN of a dropped column counts as 0."""
        coef = [Fraction(b) if b == b else 0 for b in coef]
        coef = [b * unit / self.y_unit for b, unit in zip(coef, self.column_units, strict=True)]
        denominator = np.lcm.reduce(np.array([b.denominator for b in coef], object))
        numerators = np.array([int(b * denominator) for b in coef], object)
        terms = self.whole_weights * (denominator * self.whole_y - self.whole_X @ numerators)
        total = Fraction(tau) * terms.sum() - terms[terms < 0].sum()
        return total * self.y_unit * self.weight_unit / denominator

    @cached_property
    def rank(self):
        return len(Basis(self.whole_X, np.arange(len(self.y))).rows)

    def minimum(self, tau, near, tilt_bits=INFINITESIMAL_BITS):
        """Prove the minimum, starting from the coefficients `near`.

        The loss is tilted both ways along a random direction, by one part in 2**tilt_bits. The
        minimiser is unique if it is the same both times.
        """
        basis = Basis(self.whole_X, np.argsort(abs(self.y - self.X @ np.nan_to_num(near))))
        jitter, tilt = np.random.default_rng(0).integers(2**RANDOM_BITS, size=(2, len(self.y)))
        y = (self.whole_y << (INFINITESIMAL_BITS + RANDOM_BITS)) + jitter.astype(object)
        above, whole = float(tau).as_integer_ratio()
        tilt = (2 * tilt - 2**RANDOM_BITS).astype(object) * min(above, whole - above)
        vertices = []
        for sign in (1, -1):
            share = (above << (tilt_bits + RANDOM_BITS)) + sign * tilt
            upper = self.whole_weights * share
            lower = self.whole_weights * (share - (whole << (tilt_bits + RANDOM_BITS)))
            basis.optimise(y, lower, upper)
            self.require_same_signs(basis, y)
            pairs = zip(basis.through(self.whole_y), self.column_units, strict=True)
            vertices.append([b * self.y_unit / unit / basis.determinant for b, unit in pairs])
        unique = len(basis.rows) == self.X.shape[1] and vertices[0] == vertices[1]
        values = {self.loss(vertex, tau) for vertex in set(map(tuple, vertices))}
        assert len(values) == 1 or tilt_bits < INFINITESIMAL_BITS
        return Minimum(min(values), *np.array(vertices, float), unique)

    def require_same_signs(self, basis, jittered):
        true, seen = (
            basis.determinant * y - self.whole_X @ basis.through(y)
            for y in (self.whole_y, jittered)
        )
        assert np.all((true == 0) | ((true > 0) == (seen > 0)))

    def rounding(self, coef):
        """How far float64 coefficients may move each fitted value."""
        return 16 * EPSILON * (abs(self.y) + abs(self.X) @ abs(np.nan_to_num(coef)))

    def tolerance(self, minimum, tau):
        """How far above the minimum a right answer may be. An outlier cannot widen it."""
        residual = self.y - self.X @ minimum.coef
        losses = self.weights * residual * (tau - (residual < 0))
        moves = self.rounding(minimum.coef) * (1 if minimum.value else 256)
        positive = losses[abs(residual) > moves]
        capped = np.minimum(losses, np.quantile(positive, 0.9)).sum() if len(positive) else 0
        return 1e-9 * capped + self.weights @ np.maximum(moves - abs(residual), 0)

    def faults(self, tau, coef, objective, exact, unique, gap, tol=None):
        """Everything that is wrong with an answer at one quantile, in words."""
        if np.isinf(coef).any():
            return ["infinite coefficients"]
        if tau not in self.minima:
            self.minima[tau] = self.minimum(tau, near=coef)
        minimum, loss = self.minima[tau], self.loss(coef, tau)
        excess, tolerance = float(loss - minimum.value), self.tolerance(minimum, tau)
        sizes = f"{excess:.2e} above {float(minimum.value):.6e}, tolerance {tolerance:.1e}"
        spread = abs(self.X @ (minimum.coef - minimum.rival))
        checks = {
            f"wrong: {sizes}": tol is None and not exact and excess > tolerance,
            f"falsely exact: {sizes}": exact and excess > tolerance,
            "unproven": tol is None and not exact,
            f"gap {gap:.2e} understated: {sizes}": not exact
            and not excess <= gap * float(loss) + tolerance,
            f"gap {gap:.2e} over tol": tol is not None and not exact and not gap <= tol,
            f"objective {objective:.15e} is not the loss {float(loss):.15e}": not (
                abs(objective - float(loss)) <= 1e-10 * loss + self.weights @ self.rounding(coef)
            ),
            f"{np.isnan(coef).sum()} columns dropped at rank {self.rank}": np.isnan(coef).sum()
            != len(coef) - self.rank,
            # Float64 can tell neither minimisers that differ by rounding, nor a slope that small.
            "falsely unique": unique
            and (self.rank < len(coef) or np.any(spread > 256 * self.rounding(coef).max())),
            "falsely not unique": exact
            and unique is not None  # a bootstrap's draws do not say
            and not unique
            and minimum.unique
            and 0.01 <= tau <= 0.99  # beyond, the tilt shrinks with τ to the size of rounding
            and self.minimum(tau, coef, tilt_bits=16).unique,
        }
        return [fault for fault, found in checks.items() if found]

    def all_faults(self, levels, *answers, tol=None):
        """The faults at several quantiles, given the arguments of `faults` with a leading axis."""
        each = zip(levels, *answers, strict=True)
        return [f"tau {one[0]:g}: {fault}" for one in each for fault in self.faults(*one, tol)]
