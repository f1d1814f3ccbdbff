"""How often 95% intervals hold the true slopes of simulated panels with absorbed effects."""

import argparse
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

import qrscale
from benchmarks import report

TAU = np.array([0.1, 0.5, 0.9])
PERIODS = (10, 30, 100)
COVERED = (0.92, 0.98)


class Case(NamedTuple):
    title: str
    effects: str = "firm"
    options: tuple = ()  # of `summary`
    errors: object = stats.norm()
    spread: float = 0.0  # its slope in x
    serial: float = 0.0  # the share of x and of the errors that a firm's neighbouring rows share
    yearly: float = 0.0  # and that which a year's rows share, within industries
    kept: float = 1.0  # the share of the rows
    weighted: bool = False


CLUSTERED, JACKKNIFE = (("cluster", "firm"),), (("jackknife", "year"),)
CASES = [
    Case("normal errors"),
    Case("t₃, two factors", "firm + year", errors=stats.t(3)),
    Case("χ²₃, unbalanced, weighted", errors=stats.chi2(3), kept=0.7, weighted=True),
    Case("serial, clustered", "firm + year", CLUSTERED, serial=0.5),
    Case(
        "two-way clusters", "firm + year", (("cluster", ("firm", "year")),), serial=0.4, yearly=0.2
    ),
    Case("spread 1 + x/2", spread=0.5),
    Case("spread 1 + x/2, jackknife", options=JACKKNIFE, spread=0.5),
]
BOOTSTRAPS = [
    Case(
        f"{scheme} bootstrap of firms",
        options=(("se", "boot"), ("scheme", scheme), ("draws", 40), *CLUSTERED),
    )
    for scheme in ("xy", "weighted")
]


def simulate(case: Case, firms: int, periods: int, rng: np.random.Generator) -> pd.DataFrame:
    def normal() -> np.ndarray:
        own = rng.normal(size=(firms, periods + 1))
        lasting = (own[:, 1:] + own[:, :-1]) / np.sqrt(2)
        shared = rng.normal(size=(2, periods))[np.arange(firms) % 2]
        parts = lasting, shared, rng.normal(size=(firms, periods))
        shares = case.serial, case.yearly, 1 - case.serial - case.yearly
        return sum(np.sqrt(share) * part for share, part in zip(shares, parts, strict=True)).ravel()

    firm, year = np.divmod(np.arange(firms * periods), periods)
    effect = rng.normal(size=firms)[firm]
    x = stats.chi2.ppf(stats.norm.cdf(normal()), 2) + 0.5 * abs(effect)
    treated = (rng.random(len(x)) < 0.3) * 1.0
    errors = (1 + case.spread * x) * case.errors.ppf(stats.norm.cdf(normal()))
    y = effect + x + treated + errors + ("year" in case.effects) * np.sin(year)
    w = rng.lognormal(0, 0.5, len(y))
    frame = pd.DataFrame({"y": y, "x": x, "treated": treated, "firm": firm, "year": year, "w": w})
    return frame[rng.random(len(y)) < case.kept]


def trial(case: Case, firms: int, periods: int, seed: int) -> np.ndarray:
    """(2, k, 2) whether each slope is covered, and whether a bias was noted."""
    frame = simulate(case, firms, periods, np.random.default_rng([periods, seed]))
    with warnings.catch_warnings(action="ignore"):
        fit = qrscale.rq(
            f"y ~ x + treated | {case.effects}",
            frame,
            TAU,
            "w" if case.weighted else None,
            backend="numpy",
        )
        summary = fit.summary(**dict(case.options))
    truth = 1 + np.outer(case.errors.ppf(TAU), [case.spread, 0])
    covered = (summary.lower <= truth) & (truth <= summary.upper)
    warned = any("bias" in note for note in summary.notes)
    return np.array([covered, np.full(truth.shape, warned)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--firms", type=int, default=100)
    parser.add_argument("--periods", type=int, nargs="+", default=PERIODS)
    parser.add_argument("--bootstrap", action="store_true", help="study it, and no sandwich")
    parser.add_argument("--only", default="", help="the cases with this in their title")
    arguments = parser.parse_args()
    cases = [c for c in (BOOTSTRAPS if arguments.bootstrap else CASES) if arguments.only in c.title]
    print(report.header("panel", "rows a firm", *(f"τ = {tau}" for tau in TAU), "bias noted"))
    with ProcessPoolExecutor() as pool:
        for case, periods in product(cases, arguments.periods):
            shared = ([part] * arguments.samples for part in (case, arguments.firms, periods))
            found = np.array(list(pool.map(trial, *shared, range(arguments.samples), chunksize=10)))
            covered, warned = found.mean(0)
            cells = (
                report.flagged(
                    ", ".join(f"{100 * share:.1f}" for share in shares),
                    not (shares == shares.clip(*COVERED)).all(),
                )
                for shares in covered
            )
            print(report.row(case.title, str(periods), *cells, f"{warned.mean():.0%}"), flush=True)


if __name__ == "__main__":
    main()
