"""Quantile regression by the parametric self-dual simplex method, in rational arithmetic.

The method is that of Vanderbei's *Linear Programming*, chapter 7. It shares nothing with qrscale.
"""

import random
from fractions import Fraction
from typing import NamedTuple


class Infeasible(Exception):
    pass


class Unbounded(Exception):
    pass


class Optimum(NamedTuple):
    value: Fraction
    x: list[Fraction]
    pivots: int


def maximise(c, A, b):
    """Maximise c'x subject to Ax ≤ b and x ≥ 0.

    Adding μ times something positive to b and taking it from c makes x = 0 optimal for large μ.
    Each pivot keeps the dictionary optimal while μ falls, and the work is done when μ reaches 0.
    """
    m, n = len(b), len(c)
    # Random perturbations leave no two breakpoints equal, so the method cannot cycle.
    rng = random.Random(0)

    def perturbation():
        return Fraction(rng.randrange(2**40, 2**41))

    # Columns n and n + 1 hold the basic variables, as a constant and a multiple of μ.
    # Rows m and m + 1 hold the reduced costs likewise.
    table = [[*map(Fraction, A[i]), Fraction(b[i]), perturbation()] for i in range(m)]
    table.append([*(-Fraction(cost) for cost in c), 0, 0])
    table.append([*(perturbation() for _ in c), 0, 0])
    nonbasic, basic = list(range(n)), list(range(n, n + m))

    pivots = 0
    while True:
        rows = [(-table[i][n] / table[i][n + 1], i, None) for i in range(m) if table[i][n] < 0]
        costs = [(-table[m][j] / table[m + 1][j], None, j) for j in range(n) if table[m][j] < 0]
        if not rows and not costs:
            break
        mu, i, j = max(rows + costs, key=lambda breakpoint: breakpoint[0])
        if j is None:  # a basic variable is about to turn negative: a dual pivot
            candidates = [k for k in range(n) if table[i][k] < 0]
            ratios = [((table[m][k] + mu * table[m + 1][k]) / -table[i][k], k) for k in candidates]
            if not ratios:
                raise Infeasible
            j = min(ratios)[1]
        else:  # a reduced cost is about to turn negative: a primal pivot
            candidates = [k for k in range(m) if table[k][j] > 0]
            ratios = [((table[k][n] + mu * table[k][n + 1]) / table[k][j], k) for k in candidates]
            if not ratios:
                raise Unbounded
            i = min(ratios)[1]
        pivot(table, i, j)
        basic[i], nonbasic[j] = nonbasic[j], basic[i]
        pivots += 1

    values = {variable: table[i][n] for i, variable in enumerate(basic)}
    return Optimum(table[m][n], [values.get(j, Fraction(0)) for j in range(n)], pivots)


def pivot(table, i, j):
    """Exchange the basic variable of row i with the nonbasic variable of column j."""
    element, table[i][j] = table[i][j], Fraction(1)
    table[i] = [entry / element for entry in table[i]]
    nonzero = [(k, entry) for k, entry in enumerate(table[i]) if entry]
    for row in table:
        if row is not table[i] and row[j]:
            factor, row[j] = row[j], 0
            for k, entry in nonzero:
                row[k] -= factor * entry


def textbook_program(X, y, tau, weights=None):
    """Return c, A, b and the constant from which c'x is taken to give the check loss.

    The variables are b⁺, b⁻ and v, the negative parts of the residuals r = y − X(b⁺ − b⁻). Their
    positive parts r + v are the slacks, and the loss is Σ w(τr + v).
    """
    n, tau = len(y), Fraction(tau)
    X = [[Fraction(float(value)) for value in row] for row in X]
    y = [Fraction(float(value)) for value in y]
    weights = [1] * n if weights is None else [Fraction(float(w)) for w in weights]

    def weighted(column):
        return tau * sum(w * value for w, value in zip(weights, column, strict=True))

    gains = [weighted(column) for column in zip(*X, strict=True)]
    c = [*gains, *(-gain for gain in gains), *(-w for w in weights)]
    A = [[*x, *(-value for value in x), *(-(i == k) for k in range(n))] for i, x in enumerate(X)]
    return c, A, y, weighted(y)


def solve(X, y, tau, weights=None):
    """The least check loss, coefficients that reach it, and the number of pivots."""
    c, A, b, constant = textbook_program(X, y, tau, weights)
    value, x, pivots = maximise(c, A, b)
    p = len(X[0])
    return Optimum(constant - value, [x[j] - x[p + j] for j in range(p)], pivots)


def is_unique(X, y, tau, weights=None):
    """Whether the minimisers have no extent along a random direction."""
    c, A, b, _ = textbook_program(X, y, tau, weights)
    best = maximise(c, A, b).value
    A, b = [*A, [-cost for cost in c]], [*b, -best]
    rng = random.Random(1)
    direction = [rng.randrange(2**40) for _ in X[0]]
    along = [*direction, *(-value for value in direction), *[0] * len(y)]
    try:
        return maximise(along, A, b).value == -maximise([-value for value in along], A, b).value
    except Unbounded:
        return False
