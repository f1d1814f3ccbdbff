"""Run generated problems through qrscale, and print each that fails the exact check of optimality.

Problem i has the seed S + i, and `--problems 1 --seed S+i` runs it again. In Python it is
`tests.hunt.problem_of(seed)`.
"""

import argparse
import os
import sys
import threading
import warnings
from collections import Counter
from functools import lru_cache
from itertools import product

import qrscale
from tests.hard_problems import LARGE_ROWS, SMALL_ROWS, generate

LARGE_EVERY = 10  # seeds that are multiples of this give problems long enough to be screened
HANG_SECONDS = 120


@lru_cache(maxsize=1)
def problem_of(seed):
    return generate(seed, SMALL_ROWS if seed % LARGE_EVERY else LARGE_ROWS)


def fit_quietly(problem, **options):
    """Fit without qrscale's own warnings. Those of NumPy, about overflow and the like, raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", RuntimeWarning)
        return qrscale.fit(
            problem.X, problem.y, problem.tau, weights=problem.weights, progress=False, **options
        )


def faults_on(problem, **options):
    fit = fit_quietly(problem, **options)
    answers = (fit.coef, fit.objective, fit.exact, fit.unique, fit.gap)
    return problem.exact.all_faults(fit.tau, *answers, tol=options.get("tol"))


def abandon(title):
    # Nothing can interrupt a compiled loop, so the whole process ends.
    print(f"{title}\n    hangs: no answer in {HANG_SECONDS} s", flush=True)
    os._exit(1)


def hunt(seeds, methods, backends, **options):
    """Print each failure, and count them by method and backend."""
    failures = Counter()
    for seed, method, backend in product(seeds, methods, backends):
        problem = problem_of(seed)
        title = f"seed {seed}, {method}, {backend}: {problem}"
        watchdog = threading.Timer(HANG_SECONDS, abandon, [title])
        watchdog.start()
        try:
            faults = faults_on(problem, method=method, backend=backend, **options)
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
    add("--tol", type=float, help="stop early, and check the reported gap")
    add("--size", choices=["small", "large", "mixed"], default="mixed", help="one in ten is large")
    arguments = parser.parse_args()

    def wanted(seed):
        return arguments.size in ("mixed", "small" if seed % LARGE_EVERY else "large")

    seeds = range(arguments.seed, arguments.seed + LARGE_EVERY * arguments.problems)
    seeds = list(filter(wanted, seeds))[: arguments.problems]
    failures = hunt(seeds, arguments.method, arguments.backend, tol=arguments.tol)
    for method, backend in product(arguments.method, arguments.backend):
        print(f"{method}, {backend}: {failures[method, backend]} of {len(seeds)} problems failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
