"""Constrained and joint fits beside HiGHS: `python -m tests.constrained FIRST_SEED COUNT ROWS`."""

import sys
import warnings
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.optimize import LinearConstraint, linprog

import qrscale


class Problem(NamedTuple):
    """In units of about 1. qrscale gets each column times its `unit`."""

    X: np.ndarray
    y: np.ndarray
    w: np.ndarray
    tau: np.ndarray
    R: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    joint: str | None = None
    penalty: float = 0.0
    units: np.ndarray | float = 1.0

    @property
    def penalties(self):
        return self.penalty * (np.arange(self.X.shape[1]) > 0)

    @property
    def arguments(self):
        limits = LinearConstraint(self.R * self.units, self.lower, self.upper)
        return {"constraints": limits if len(self.R) else None, "joint": self.joint} | {
            "penalty": self.penalties * self.units
        }


def generate(seed, rows, joint=None, shape=None):
    rng = np.random.default_rng(seed)

    def choice(*options):
        return options[rng.integers(len(options))]

    n, p, k = shape or (int(rows * rng.uniform(0.3, 1)) + 1, choice(1, 2, 3, 5, 8), choice(1, 2, 5))
    X = np.column_stack([np.ones(n), *(_column(rng, n) for _ in range(p - 1))])
    if p > 2 and not shape and rng.random() < 0.15:
        X[:, -1] = choice(X[:, 1], X[:, 0] - X[:, 1], 0)
    signal, spread = (
        X @ rng.normal(size=p),
        choice(1, 1 + abs(X[:, -1]), np.exp(X[:, -1].clip(-2, 2))),
    )
    y = signal + spread * choice(rng.normal(size=n), rng.standard_t(2, n), rng.chisquare(1, n))
    y = choice(y, y, y, y.round(), np.maximum(y, 0), 1.0 * (y > 0), signal)
    w = choice(
        np.ones(n), np.ones(n), rng.lognormal(0, 1, n), rng.integers(3, size=n) + np.eye(1, n)[0]
    )
    tau = rng.choice(
        [0.02, 0.1, 0.25, 0.4, 0.45, 0.5, 0.55, 0.8, 0.97], k + bool(joint), replace=False
    )
    limits = _constraints(rng, p, 0 if joint and rng.random() < 0.6 else choice(1, 2, 3))
    units = choice(1.0, 2.0 ** rng.integers(-40, 40, p), 10.0 ** rng.integers(-6, 6, p))
    return Problem(
        X,
        y,
        w,
        tau,
        *limits,
        joint,
        choice(0, 0, 0, 0.1 * n**0.5) * choice(1, 1, 1, 100 * n),
        units,
    )


def with_levels(problem, seed):
    """With a dummy for about every four rows, which makes the design sparse."""
    rng, n = np.random.default_rng(seed), len(problem.y)
    dummies = 1.0 * (rng.integers(n // 4, size=(n, 1)) == np.arange(1, n // 4))
    return problem._replace(
        X=np.hstack([problem.X, dummies]),
        y=problem.y + dummies @ rng.integers(-2, 3, dummies.shape[1]),
        R=np.pad(problem.R, [(0, 0), (0, dummies.shape[1])]),
        units=np.append(problem.units * np.ones(problem.X.shape[1]), np.ones(dummies.shape[1])),
    )


def _column(rng, n):
    kinds = rng.normal(size=n), rng.random(n) < 0.3, rng.integers(4, size=n), rng.chisquare(2, n)
    return (*kinds, rng.random(n) < 5 / n)[rng.choice(5, p=[0.4, 0.2, 0.15, 0.2, 0.05])]


def _constraints(rng, p, kinds):
    """Of which a point with short binary fractions meets all, and many with equality."""
    point, blocks = rng.integers(-8, 9, p) / 8 * rng.integers(2, size=p), [np.zeros((0, p + 2))]
    for kind in rng.integers(6, size=kinds):
        R = (
            [np.eye(p), np.ones((1, p))][kind]
            if kind < 2
            else rng.integers(-2, 3, (1 + (kind == 2) * 2 * p, p))
        )
        below, above = rng.choice([0, 0, 0.5, 3], len(R)), rng.choice([np.inf, np.inf, 1], len(R))
        if kind in (1, 3):
            below = above = np.zeros(1)
        if kind == 4:  # it leaves next to no room
            below, above = np.zeros(1), np.full(1, 2.0 ** -rng.integers(20, 50))
        block = np.column_stack([R, R @ point - below, R @ point + above])
        blocks += [block, 3 * block][: 1 + (rng.random() < 0.3)]
    table = np.vstack(blocks)
    return table[:, :p], table[:, p], table[:, p + 1]


def least_loss(problem, w=None):
    """The sum over the quantiles, as the dual that HiGHS solves."""
    (n, p), k, tau = problem.X.shape, len(problem.tau), np.sort(problem.tau)
    w, each = problem.w if w is None else w, sparse.eye_array(k)
    R, limit = np.vstack([problem.R, -problem.R]), np.append(problem.lower, -problem.upper)
    R, limit = R[np.isfinite(limit)], limit[np.isfinite(limit)]
    rows = [sparse.kron(each, block) for block in (problem.X, np.eye(p), R)]
    gains = [np.tile(problem.y, k), np.zeros(k * p), np.tile(limit, k)]
    low = [np.outer(tau - 1, w).ravel(), -np.tile(problem.penalties, k), np.zeros(k * len(R))]
    high = [np.outer(tau, w).ravel(), np.tile(problem.penalties, k), np.full(k * len(R), np.inf)]
    if problem.joint:
        shared = problem.joint == "composite"
        links = np.eye(p)[1:] if shared else np.unique(problem.X[w > 0], axis=0)
        rows.append(sparse.kron(sparse.coo_array(np.diff(np.eye(k), axis=0)), links))
        zeros = np.zeros(rows[-1].shape[0])
        gains, low, high = (
            [*gains, zeros],
            [*low, zeros - (np.inf if shared else 0)],
            [*high, zeros + np.inf],
        )
    found = linprog(
        -np.concatenate(gains),
        A_eq=sparse.vstack(rows).T,
        b_eq=np.zeros(k * p),
        bounds=np.column_stack([np.concatenate(low), np.concatenate(high)]),
        method="highs-ipm" if n > 3000 else "highs",
    )
    return -found.fun


def faults_of_planes(problem, coef, w=None):
    """For coefficients (k, p) in the units that qrscale had."""
    X, y, tau, R = problem.X, problem.y, problem.tau[:, None], problem.R
    w, coef = problem.w if w is None else w, np.nan_to_num(coef) * problem.units
    resid, size = y - coef @ X.T, 1 + abs(coef).max()
    loss = (w * resid * (tau - (resid < 0))).sum() + (abs(coef) @ problem.penalties).sum()
    rises = np.diff(coef[problem.tau.argsort()], axis=0)
    slack = np.minimum(coef @ R.T - problem.lower, problem.upper - coef @ R.T)
    checks = {
        "not HiGHS's objective": not np.isclose(loss, least_loss(problem, w), 1e-7, 1e-6),
        "infeasible": (slack < -1e-12 * size).any(),
        "crossing": problem.joint == "noncrossing" and (X[w > 0] @ rises.T < -1e-11 * size).any(),
        "slopes differ": problem.joint == "composite" and rises[:, 1:].any(),
    }
    return [fault for fault, found in checks.items() if found], loss


def faults_of(problem, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        X = problem.X * problem.units
        fit = qrscale.fit(X, problem.y, problem.tau, problem.w, **problem.arguments, **options)
    faults, loss = faults_of_planes(problem, fit.coef)
    faults += ["unproven"] * (not fit.exact.all())
    return faults + ["objective is not the loss"] * (
        not np.isclose(fit.objective.sum(), loss, 1e-10, 1e-8)
    )


if __name__ == "__main__":
    first, count, rows = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        joint = (None, None, "noncrossing", "composite")[seed % 4]
        method = ("auto", "auto", "smoothing", "simplex", "irls")[seed % 5]
        if faults := faults_of(problem := generate(seed, rows, joint), method=method):
            print(seed, problem.X.shape, len(problem.R), joint, method, faults, flush=True)
