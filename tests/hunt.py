"""Run generated problems through qrscale, and print each that fails the exact check of optimality.

`--problems 1 --seed S` runs the problem of seed S again. In Python it is `problem_of(S)`.
"""

import argparse
import os
import sys
import threading
import warnings
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from itertools import product

import numpy as np

import qrscale
from tests.hard_problems import LARGE_ROWS, SMALL_ROWS, generate
from tests.optimality import ExactProblem

LARGE_EVERY = 10  # seeds that are multiples of this give problems long enough to be screened
HANG_SECONDS = 120


@lru_cache(maxsize=1)
def problem_of(seed):
    return generate(seed, SMALL_ROWS if seed % LARGE_EVERY else LARGE_ROWS)


@contextmanager
def quietly():
    """Without qrscale's own warnings. Those of NumPy, about overflow and the like, raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", RuntimeWarning)
        yield


@quietly()
def fit_quietly(problem, **options):
    return qrscale.fit(
        problem.X, problem.y, problem.tau, weights=problem.weights, progress=False, **options
    )


def faults_on(problem, **options):
    fit = fit_quietly(problem, **options)
    answers = (fit.coef, fit.objective, fit.exact, fit.unique, fit.gap)
    return problem.exact.all_faults(fit.tau, *answers, tol=options.get("tol"))


@quietly()
def faults_in_draws(problem, **options):
    """The faults of a bootstrap's first draw, at the quantiles that have inference."""
    tails = np.minimum(problem.tau, 1 - problem.tau) * len(problem.exact.y)
    tau = problem.tau[tails > 2 * problem.X.shape[1]]
    if not len(tau) or not problem.exact.rank:
        return []
    boot = fit_quietly(replace(problem, tau=tau), **options).bootstrap(8, seed=0)
    draw = ExactProblem(problem.X, problem.y, boot.weights(0))
    return [
        f"tau {level:g}: {fault}"
        for level, coef in zip(tau, boot.coef[0], strict=True)
        for fault in draw.faults(level, coef, float(draw.loss(coef, level)), True, None, 0)
    ]


def faults_with_penalty(problem, **options):
    """The faults of a lasso, as a fit with two more rows for each penalised column."""
    exact, p = problem.exact, problem.X.shape[1]
    rng = np.random.default_rng(exact.X.shape)
    sizes = np.where(exact.X.any(0), abs(exact.X).max(0), 1)
    penalty = exact.weights @ abs(exact.X) * 10 ** rng.uniform(-2, -0.5) * (rng.random(p) < 0.9)
    scales = 2 ** np.ceil(np.log2(sizes))
    rows, weights = np.diag(scales), penalty / scales
    longer = ExactProblem(
        np.vstack([exact.X, rows, -rows]),
        np.pad(exact.y, (0, 2 * p)),
        np.concatenate([exact.weights, weights, weights]),
    )
    fit = fit_quietly(problem, penalty=penalty, **options)
    return longer.all_faults(fit.tau, fit.coef, fit.objective, fit.exact, fit.unique, fit.gap)


CALLS = {"fit": faults_on, "lasso": faults_with_penalty, "bootstrap": faults_in_draws}


def shape_of(seed):
    problem = problem_of(seed)
    X = problem.X if problem.weights is None else problem.X[problem.weights > 0]
    sizes = np.where(X.any(0), abs(X).max(0), 1)
    return X.shape[1], int(np.linalg.matrix_rank(X / sizes)), len(X)


def abandon(title):
    # Nothing can interrupt a compiled loop, so the whole process ends.
    print(f"{title}\n    hangs: no answer in {HANG_SECONDS} s", flush=True)
    os._exit(1)


def hunt(seeds, methods, backends, check=faults_on, **options):
    """Print each failure, and count them by method and backend."""
    failures = Counter()
    # In order of shape, JAX compiles each only once.
    for seed, method, backend in product(sorted(seeds, key=shape_of), methods, backends):
        problem = problem_of(seed)
        title = f"seed {seed}, {method}, {backend}: {problem}"
        watchdog = threading.Timer(HANG_SECONDS, abandon, [title])
        watchdog.start()
        try:
            faults = check(problem, method=method, backend=backend, **options)
        except Exception as error:
            faults = [f"raises {error!r}"]
        finally:
            watchdog.cancel()
        if faults:
            failures[method, backend] += 1
            print(title, *faults, sep="\n    ", flush=True)
    return failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.hunt", description=__doc__)
    add = parser.add_argument
    add("--problems", type=int, default=1000)
    add("--seed", type=int, default=0, help="the seed of the first problem")
    add("--method", nargs="+", default=["auto"])
    add("--backend", nargs="+", default=["numpy"])
    add("--call", choices=CALLS, default="fit")
    add("--tol", type=float, help="stop early, and check the reported gap")
    add("--size", choices=["small", "large", "mixed"], default="mixed", help="one in ten is large")
    arguments = parser.parse_args()

    def wanted(seed):
        return arguments.size in ("mixed", "small" if seed % LARGE_EVERY else "large")

    seeds = range(arguments.seed, arguments.seed + LARGE_EVERY * arguments.problems)
    seeds = list(filter(wanted, seeds))[: arguments.problems]
    failures = hunt(
        seeds, arguments.method, arguments.backend, CALLS[arguments.call], tol=arguments.tol
    )
    for method, backend in product(arguments.method, arguments.backend):
        print(f"{method}, {backend}: {failures[method, backend]} of {len(seeds)} problems failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
