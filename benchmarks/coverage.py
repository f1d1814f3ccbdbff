"""How often 95% intervals and uniform bands hold the true coefficients.

    python -m benchmarks.coverage [--repeats 1000] [--rows 1000] [--methods default boot]

y = 1 + 2x + e with x ~ χ²(2), fitted at tau = 0.1, 0.3, ..., 0.9. Prints a Markdown table.
"""

import argparse
import warnings

import numpy as np
from scipy.special import ndtr, ndtri

import qrscale

TAU = np.array([0.1, 0.3, 0.5, 0.7, 0.9])
CLUSTERS = 50
WITHIN_CLUSTER = 0.3  # correlation of the normals behind x and e
# The quantile function of e, as its intercept and its slope in x.
ERRORS = {
    "normal": lambda u: (ndtri(u), 0 * u),
    "uniform": lambda u: (10 * u, 0 * u),
    "lognormal": lambda u: (np.exp(1.25 * ndtri(u)), 0 * u),
    "growing spread": lambda u: (ndtri(u), 0.5 * ndtri(u)),
}
DESIGNS = ("independent", "weights", "clusters")
METHODS = ("default", "nid", "ker", "iid", "boot")


def simulate(rng, errors, design, n):
    """A fit, and the options of `summary` that its design calls for."""
    normals, weights, options = rng.standard_normal((3, n)), None, {}
    if design == "clusters":
        options["cluster"] = np.arange(n) % CLUSTERS
        shared = rng.standard_normal((3, CLUSTERS))[:, options["cluster"]]
        normals = np.sqrt(WITHIN_CLUSTER) * shared + np.sqrt(1 - WITHIN_CLUSTER) * normals
    x, rank = normals[0] ** 2 + normals[1] ** 2, ndtr(normals[2])
    if design == "weights":  # the largest errors are sampled three times as often as the smallest
        rank = (np.sqrt(1 + 8 * rank) - 1) / 2
        weights = rng.uniform(0.5, 1.5, n) / (0.5 + rank)
    shift, tilt = ERRORS[errors](rank)
    y = 1 + shift + (2 + tilt) * x
    return qrscale.fit(np.column_stack([np.ones(n), x]), y, TAU, weights=weights), options


def coverage(errors, design, methods, repeats, n):
    """For each method, the shares covered by intervals (k, 2) and by bands (2,)."""
    rng = np.random.default_rng([list(ERRORS).index(errors), DESIGNS.index(design)])
    truth = np.column_stack(ERRORS[errors](TAU)) + np.array([1, 2])
    hits = {method: ([], []) for method in methods}
    for repeat in range(repeats):
        fit, options = simulate(rng, errors, design, n)
        for method, (pointwise, uniform) in hits.items():
            if method == "boot":
                draws = fit.bootstrap(seed=repeat, **options)
                summary, band = draws.summary(), draws.band()
            else:
                summary = fit.summary(None if method == "default" else method, **options)
                band = summary.band()
            pointwise.append((summary.lower <= truth) & (truth <= summary.upper))
            uniform.append(((band.lower <= truth) & (truth <= band.upper)).all(axis=0))
    return {method: [100 * np.mean(hit, axis=0) for hit in both] for method, both in hits.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:3])
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=DESIGNS)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "iid inference holds only")  # the table shows as much
    print("Percent covered: mean (least–most) of ten intervals; bands of intercept / slope\n")
    print("| design | errors |", " | ".join(args.methods), "|")
    print("|---" * (2 + len(args.methods)) + "|")
    for design in args.designs:
        methods = [method for method in args.methods if (method, design) != ("iid", "clusters")]
        for errors in ERRORS:
            shares = coverage(errors, design, methods, args.repeats, args.rows)
            cells = {
                method: f"{each.mean():.1f} ({each.min():.0f}–{each.max():.0f}); "
                f"{band[0]:.1f} / {band[1]:.1f}"
                for method, (each, band) in shares.items()
            }
            row = [design, errors, *(cells.get(method, "") for method in args.methods)]
            print("|", " | ".join(row), "|", flush=True)


if __name__ == "__main__":
    main()
