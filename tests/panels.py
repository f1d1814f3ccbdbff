"""Awkward panels, checked independently: `python -m tests.panels FIRST_SEED COUNT ROWS`."""

import sys
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import LinearConstraint, linprog

import qrscale
from tests.optimality import ExactProblem

EXACT_COLUMNS = 25  # beyond, integer arithmetic is too slow
TIED = 1e-10  # of a residual's terms


class Problem(NamedTuple):
    frame: pd.DataFrame
    columns: list[str]
    factors: list[str]
    sloped: bool  # the first factor has a slope in t
    tau: float

    @property
    def formula(self):
        first = self.factors[0] + "[t]" * self.sloped
        return f"y ~ {' + '.join(self.columns) or 1} | {' + '.join([first, *self.factors[1:]])}"

    @property
    def design(self):
        """Every level's dummy, and then the other columns."""
        n = len(self.frame)
        blocks = [
            sparse.csr_array((np.ones(n), (np.arange(n), pd.factorize(self.frame[name])[0])))
            for name in self.factors
        ]
        blocks += [blocks[0] * self.frame[["t"]].to_numpy()] * self.sloped
        return sparse.hstack([*blocks, self.frame[self.columns].to_numpy(float)], "csr")


def generate(seed, rows):
    rng = np.random.default_rng(seed)

    def choice(*options):
        return options[rng.integers(len(options))]

    n, periods = int(rows * rng.uniform(0.3, 1)), choice(2, 3, 4, 5, 10, 10, 30, 200)
    levels = max(n // periods, 2)
    unit = choice(
        np.arange(n) // periods, rng.integers(levels, size=n), (levels * rng.random(n) ** 4) // 1
    ).astype(int)
    others = {
        "period": np.arange(n) % periods,
        "crossed": rng.integers(choice(3, 20, min(levels // 3 + 2, 300)), size=n),
        "nested": unit // choice(2, 7),
        "apart": rng.integers(3, size=n) + 3 * (unit % choice(2, 5)),
        "moves": (unit // 4 + (rng.random(n) < 0.1)) % 1000,
    }
    factors = ["unit", *rng.permutation(list(others))[: choice(0, 1, 1, 2, 3)]]
    t = choice(2000.0 + np.arange(n) % periods, rng.normal(size=n))
    x = rng.normal(size=n)
    regressors = {
        "x": x,
        "whole": rng.integers(-2, 3, n) * 1.0,
        "treated": 1.0 * ((unit % 3 == 0) & (np.arange(n) % periods >= periods / 2)),
        "rare": 1.0 * (rng.random(n) < 4 / n),
        "wild": rng.standard_cauchy(n) * 1e5,
        "fixed": np.sqrt(unit),
        "near": x + 1e-4 * rng.normal(size=n),
        "shifted": 1e4 + rng.integers(100, size=n) / 8,
    }
    columns = list(rng.permutation(list(regressors))[: choice(0, 1, 2, 3, 5)])
    signal = rng.normal(size=unit.max() + 1)[unit] + x / 2 + np.sin(others["period"])
    y = choice(
        signal + rng.normal(size=n) * (1 + abs(x)),
        signal + rng.standard_cauchy(n),
        np.round(2 * signal + rng.normal(size=n)),
        rng.poisson(np.exp(signal / 2)),
        signal > rng.logistic(size=n),
        rng.lognormal(size=n) * (signal > rng.normal(size=n)),
        (signal + rng.normal(size=n)) * 10.0 ** (unit % 4),
    )
    w = choice(1.0, 1.0, rng.integers(4, size=n), rng.lognormal(0, 1.5, n), 1 + rng.pareto(1, n))
    data = {"y": 1.0 * y, "w": w, "unit": unit, "t": t, **others, **regressors}
    tau = choice(0.5, 0.5, 0.1, 0.25, 0.9, 0.01, 0.995, rng.uniform(0.05, 0.95))
    return Problem(pd.DataFrame(data), columns, factors, rng.random() < 0.2, tau)


def imbalance(X, y, w, tau, fitted, active=()):
    """How far the rows on the plane are from balancing the others, in typical weights.

    The `active` constraints are rows of the last columns, whose duals have no upper bound.
    """
    resid, unit = y - fitted, np.median(w)
    tied = abs(resid) <= TIED * (abs(y) + abs(y).mean())
    scales = 1 / np.where(sizes := abs(X).max(axis=0).toarray(), sizes, 1)
    active = [np.pad(row, (len(scales) - len(row), 0)) * scales for row in active]
    normals = np.reshape([row / abs(row).max() for row in active], (-1, len(scales)))
    X, q = X * scales, len(normals)
    p, w, slack = X.shape[1], w / unit, sparse.eye_array(X.shape[1])
    bounds = np.vstack([np.outer(w[tied], [tau - 1, tau]), np.tile([0, np.inf], (q + 2 * p, 1))])
    found = linprog(
        np.repeat([0, 1], [tied.sum() + q, 2 * p]),
        A_eq=sparse.hstack([X.tocsr()[tied].T, sparse.csr_array(normals.T), slack, -slack]),
        b_eq=-(w * (tau - (resid < 0)) * ~tied) @ X,
        bounds=bounds,
        method="highs-ipm",
    )
    return found.fun


def faults_of(problem, **options):
    frame, tau = problem.frame, problem.tau
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fit = qrscale.rq(problem.formula, frame, tau, "w", **options)
        turned = qrscale.rq(problem.formula, frame[::-1], tau, "w", preprocess=False)
    live = frame.w.to_numpy() > 0
    X, (y, w) = problem.design[live], frame[["y", "w"]].to_numpy()[live].T
    fitted, size = fit.fitted.to_numpy()[live], abs(y).mean() + 1e-9
    resid = y - fitted
    checks = {
        "unproven": not (fit.exact and turned.exact),
        "objective is not the loss": not np.isclose(
            fit.objective, w * resid @ (tau - (resid < 0)), 1e-9, 1e-9 * size
        ),
        "not optimal": not imbalance(X, y, w, tau, fitted) < 1e-6,
        "not lowered to the same plane": not np.allclose(
            fitted, turned.fitted.to_numpy()[::-1][live], 1e-7, 1e-7 * size
        ),
        "unique in one order only": fit.unique != turned.unique,
    }
    if X.shape[1] <= EXACT_COLUMNS:
        exact = ExactProblem(X.toarray(), y, w)
        least = exact.minimum(tau, np.linalg.lstsq(X.toarray(), fitted)[0])
        lower = exact.minimum(tau * (1 - 2**-40), least.coef)
        checks |= {
            "above the minimum": not np.isclose(
                fit.objective, float(least.value), 1e-9, 1e-9 * size
            ),
            "not the lowest": not np.isclose(w @ fitted, w @ (X @ lower.coef), 1e-8, 1e-8 * size),
            "falsely unique": fit.unique and not np.allclose(X @ least.coef, X @ least.rival),
        }
    return [fault for fault, found in checks.items() if found]


def faults_under_constraints(problem, seed, **options):
    """Of the fit and of a draw, whose effects are found again with its slopes held."""
    rng, frame, tau = np.random.default_rng(seed), problem.frame, problem.tau
    if not (p := len(problem.columns)):
        return []
    sizes = abs(frame[problem.columns].to_numpy()).max(0).clip(1)
    R = np.vstack([np.eye(p)[rng.random(p) < 0.5], rng.choice([-1, 1, 2], (2, p))]) * sizes
    lower = R @ (rng.normal(size=p) / sizes) - rng.choice([0, 0, 1], len(R))
    upper = lower + rng.choice([np.inf, np.inf, 2], len(R))
    R, limits = np.vstack([R, -R]), np.append(lower, -upper)
    options["constraints"] = LinearConstraint(R, limits)

    def faults_at(slopes, fitted, w):
        slopes = np.nan_to_num(slopes)
        slack = (R @ slopes - limits) / (1 + abs(R) @ abs(slopes))
        y, live = frame.y.to_numpy(), w > 0
        rows = problem.design[live], y[live], w[live], tau, fitted[live]
        if (slack < -1e-11).any():
            return ["infeasible"]
        return ["not optimal"] * (not imbalance(*rows, R[slack < 1e-11]) < 1e-6)

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        fit = qrscale.rq(problem.formula, frame, tau, "w", **options)
        faults = faults_at(fit.coef, fit.fitted.to_numpy(), frame.w.to_numpy())
        saturated = 2 * problem.design.shape[1] > len(frame)
        if faults or not fit.exact or min(tau, 1 - tau) < 0.05 or seed % 2 or saturated:
            return faults + ["unproven"] * (not fit.exact)
        boot = fit.bootstrap(2, seed=seed)
        held = frame[problem.columns].to_numpy() @ np.nan_to_num(boot.coef[0])
        effects = problem._replace(columns=[]).formula, frame.assign(y=frame.y - held), tau
        fitted = held + qrscale.rq(*effects, boot.weights(0)).fitted.to_numpy()
    return [f"a draw is {fault}" for fault in faults_at(boot.coef[0], fitted, boot.weights(0))]


if __name__ == "__main__":
    first, count, rows = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        problem = generate(seed, rows)
        if faults := faults_of(problem) + faults_under_constraints(problem, seed):
            print(seed, problem.formula, problem.tau, len(problem.frame), faults, flush=True)
