"""Quantile lines under four kinds of error, against lines that assume normal errors."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from common import save
from scipy.special import ndtri

import qrscale

TAU = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
ERRORS = {
    "normal": lambda x: rng.normal(size=len(x)),
    "uniform": lambda x: rng.uniform(0, 10, len(x)),
    "lognormal": lambda x: rng.lognormal(0, 1.25, len(x)),
    "growing spread": lambda x: rng.normal(0, 0.5 + x),
}
rng = np.random.default_rng(0)


def simulate(error, n):
    x = rng.chisquare(2, n)
    return pd.DataFrame({"x": x, "y": 1 + 2 * x + error(x)})


def least_squares_lines(X, y):
    """Least squares, plus normal quantiles of one spread."""
    mean = np.linalg.lstsq(X, y)[0]
    return mean + np.outer(ndtri(TAU), [np.std(y - X @ mean), 0])


def location_scale_lines(X, y):
    """The same with a spread that is linear in x, by which the rows are reweighted."""
    scale = np.ones(len(y))
    for _ in range(5):
        mean = np.linalg.lstsq(X / scale[:, None], y / scale)[0]
        spread = np.linalg.lstsq(X / scale[:, None], abs(y - X @ mean) / scale)[0]
        scale = X @ spread
    return mean + np.outer(ndtri(TAU), spread * np.sqrt(np.pi / 2))


def worst_miss(predicted, new):
    """The largest gap between tau and the share of new rows below its line, at low or high x."""
    below = pd.DataFrame(new.y.to_numpy()[:, None] <= predicted)
    return abs(below.groupby(new.x > new.x.median()).mean() - TAU).max(axis=None)


figure, axes = plt.subplots(2, 2, figsize=(8, 6), layout="constrained")
slopes, misses = {}, {}
for ax, (name, error) in zip(axes.flat, ERRORS.items(), strict=True):
    data, new = simulate(error, 1000), simulate(error, 100_000)
    fit = qrscale.rq("y ~ x", data, TAU)
    X, y = fit.design(data), data.y.to_numpy()
    lines = {
        "quantile regression": fit.coef,
        "least squares": least_squares_lines(X, y),
        "location-scale": location_scale_lines(X, y),
    }
    slopes[name] = fit.coef[:, 1]
    misses[name] = {way: worst_miss(fit.design(new) @ coef.T, new) for way, coef in lines.items()}

    fit.plot_lines(ax=ax).set(title=name, xlim=(0, 8), ylim=(-5, 30))
    for intercept, slope in lines["least squares"][[0, -1]]:
        ax.axline((0, intercept), slope=slope, color="black", linestyle=":", linewidth=1)
    ax.get_legend().set_visible(name == "normal")

slopes, misses = pd.DataFrame(slopes, TAU).T, pd.DataFrame(misses).T
print(f"slopes at each tau:\n{slopes.round(2)}\n\nworst miss in coverage:\n{misses.round(3)}")
figure.suptitle("Dotted: least squares plus normal quantiles at 0.1 and 0.9", fontsize="medium")
save(figure, "error_models")
