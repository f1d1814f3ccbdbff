"""Seeded problems that mix the ways in which quantile regression solvers tend to fail.

A problem is built in stages, and each stage either stays plain or takes one of its hard kinds.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tests.optimality import ExactProblem

# Few shapes, so that JAX seldom compiles.
SMALL_ROWS = (1, 3, 5, 8, 13, 30, 64, 200, 1_000)
LARGE_ROWS = (3_000, 8_000, 30_000)
COLUMNS = (1, 2, 3, 5, 8, 12)
# Dyadic levels make n·τ whole and the minimisers many; decimal ones miss that by rounding alone.
LEVELS = (0.5, 0.25, 0.75, 0.125, 0.875, 0.1, 0.9, 0.37, 0.499, 0.02, 0.98, 1e-4, 0.9999, 1e-6)


@dataclass
class Problem:
    X: np.ndarray
    y: np.ndarray
    tau: np.ndarray
    weights: np.ndarray | None = None
    kinds: list[str] = field(default_factory=list)

    def __str__(self):
        return f"{self.X.shape[0]} × {self.X.shape[1]}, {', '.join(self.kinds) or 'plain'}"

    @cached_property
    def exact(self):
        return ExactProblem(self.X, self.y, self.weights)

    def take(self, rows):
        self.X, self.y = self.X[rows], self.y[rows]
        self.weights = None if self.weights is None else self.weights[rows]


# Designs: each fills the columns after the intercept.


def small_integers(problem, rng):
    problem.X[:, 1:] = rng.integers(0, 4, problem.X[:, 1:].shape)


def cauchy_columns(problem, rng):
    problem.X[:, 1:] = rng.standard_cauchy(problem.X[:, 1:].shape)


def factor(problem, rng):
    n, p = problem.X.shape
    problem.X[:, 1:] = np.eye(p)[rng.choice(p, n, p=rng.dirichlet(np.full(p, 0.5))), 1:]


def periodic_factor(problem, rng):
    n, p = problem.X.shape
    problem.X[:, 1:] = np.eye(p)[np.arange(n) % p, 1:]


def rare_dummies(problem, rng):
    for column in problem.X.T[1:][-3:]:
        column[:] = 0
        column[rng.integers(len(column), size=rng.integers(1, 4))] = 1


def fixed_effects(problem, rng):
    """A few covariates, then dummies or slopes for levels of very different sizes."""
    n, p = problem.X.shape
    first = rng.integers(1, 5)
    level = rng.choice(p - first + 1, n, p=rng.dirichlet(np.full(p - first + 1, 2)))
    problem.X[:, first:] = np.eye(p - first + 1)[level, 1:]
    if rng.random() < 0.3:
        problem.X[:, first:] *= problem.X[:, first - 1, None]
    if rng.random() < 0.3:  # a covariate that the levels determine
        problem.X[:, first - 1] = level % 4


def no_intercept(problem, rng):
    n = len(problem.X)
    problem.X[:, 0] = rng.standard_normal(n)
    problem.X *= (rng.random(n) < 0.95)[:, None] * 10 ** rng.uniform(-2, 2, (n, 1))


# Responses: each starts from y on a plane with small whole coefficients.


def cauchy_errors(problem, rng):
    problem.y += rng.standard_cauchy(len(problem.y))


def heteroskedastic(problem, rng):
    problem.y += rng.standard_normal(len(problem.y)) * 10 ** (2 * np.tanh(problem.X[:, -1]))


def bimodal_gap(problem, rng):
    n = len(problem.y)
    problem.y += rng.standard_normal(n) + rng.permutation(np.resize([-50, 50], n))


def five_points(problem, rng):
    problem.y = np.clip(np.round(problem.y / 4 + rng.standard_normal(len(problem.y))), -2, 2)


def binary(problem, rng):
    problem.y = 1.0 * (problem.y > 3 * rng.logistic(size=len(problem.y)))


def zero_inflated(problem, rng):
    n = len(problem.y)
    problem.y = (rng.random(n) < 0.35) * rng.lognormal(np.tanh(problem.y), 1.5)


def constant(problem, rng):
    problem.y[:] = rng.choice([0, 2.8])


def perfect_fit(problem, rng):
    pass


def mostly_perfect_fit(problem, rng):
    n = len(problem.y)
    problem.y += (rng.random(n) < 0.2) * rng.standard_normal(n)


# Conditioning: at most one of these, since two together can make X singular to rounding.


def timestamps(problem, rng):
    if problem.X.shape[1] > 1:
        problem.X[:, -1] = 1.7e9 + np.sort(rng.uniform(0, 7200, len(problem.X)))


def year_powers(problem, rng):
    n, p = problem.X.shape
    if n >= 30:
        degrees = np.arange(1, min(p, 5))
        problem.X[:, degrees] = rng.integers(1950, 2025, (n, 1)).astype(float) ** degrees


def nearly_collinear(problem, rng):
    n, p = problem.X.shape
    if p > 2 and n >= 30:
        shared, difference = rng.standard_normal((2, n))
        problem.X[:, 1] = shared
        problem.X[:, 2] = shared + rng.choice([1e-6, 1e-10]) * difference
        problem.y += difference


# Units.


def mixed_units(problem, rng):
    # Powers of two keep dependent columns exactly dependent.
    problem.X *= 2.0 ** rng.integers(-35, 40, problem.X.shape[1])
    problem.y *= 1e15


def tiny_y(problem, rng):
    problem.y *= 1e-12


def offset_y(problem, rng):
    problem.y += 1e10


def one_outlier(problem, rng):
    problem.y[rng.integers(len(problem.y))] = rng.choice([-1e12, 1e12])


# Rank.


def repeated_column(problem, rng):
    source, copy = rng.integers(problem.X.shape[1], size=2)
    problem.X[:, copy] = -2 * problem.X[:, source]


def zero_column(problem, rng):
    problem.X[:, rng.integers(problem.X.shape[1])] = 0


# Weights.


def counts(problem, rng):
    problem.weights = 1.0 * rng.poisson(1, len(problem.y))
    problem.weights[0] += 1


def tiny_weights(problem, rng):
    problem.weights = 1e-14 * rng.uniform(0.5, 2, len(problem.y))


def huge_and_zero_weights(problem, rng):
    n = len(problem.y)
    junk = (rng.random(n) < 1 / 3) & (np.arange(n) > 0)
    problem.weights = ~junk * 10 ** rng.uniform(6, 14, n)
    problem.y[junk] = 1e30


# Rows.


def sorted_by_y(problem, rng):
    problem.take(np.argsort(problem.y))


def sorted_by_x(problem, rng):
    problem.take(np.argsort(problem.X[:, -1]))


def duplicated_rows(problem, rng):
    n = len(problem.y)
    problem.take(np.r_[0, rng.integers(min(n, 40), size=n - 1)])


DESIGNS = (small_integers, cauchy_columns, factor, periodic_factor, rare_dummies, no_intercept)
RESPONSES = (
    *(cauchy_errors, heteroskedastic, bimodal_gap, five_points, binary, zero_inflated),
    *(constant, perfect_fit, mostly_perfect_fit),
)
# The chance that a later stage is hard, and its kinds.
LATER_STAGES = (
    (0.2, (timestamps, year_powers, nearly_collinear)),
    (0.3, (mixed_units, tiny_y, offset_y, one_outlier)),
    (0.1, (repeated_column, zero_column)),
    (0.3, (counts, tiny_weights, huge_and_zero_weights)),
    (0.3, (sorted_by_y, sorted_by_x, duplicated_rows)),
)


def generate(seed, rows=SMALL_ROWS, columns=COLUMNS, designs=None):
    """A problem with three quantiles, its shape drawn from `rows` and `columns`."""
    rng = np.random.default_rng(seed)
    n, p = rng.choice(rows), rng.choice(columns)
    problem = Problem(
        rng.standard_normal((n, p)), np.zeros(n), rng.choice(LEVELS, 3, replace=False)
    )
    problem.X[:, 0] = 1

    def harden(chance, kinds):
        if hard := rng.random() < chance:
            kind = kinds[rng.integers(len(kinds))]
            kind(problem, rng)
            problem.kinds.append(kind.__name__)
        return hard

    harden(1 if designs else 0.7, designs or DESIGNS)
    problem.y = problem.X @ rng.integers(-3, 4, p)
    if not harden(0.8, RESPONSES):
        problem.y += rng.standard_normal(n)
    for stage in LATER_STAGES:
        harden(*stage)
    return problem
