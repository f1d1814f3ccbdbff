"""Pictures of fits and distributions. Each function returns its matplotlib axes."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LinearSegmentedColormap

from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.messages import listing
from qrscale.inputs.options import require_choice
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.inputs.sparsity import as_dense, on_host
from qrscale.results.dependence import breaks, determined
from qrscale.results.outline import Outline
from qrscale.results.panels import Panels
from qrscale.results.terms import positions, terms_of
lazy from qrscale.inference.panel import within_levels
lazy from qrscale.inputs.formula.arithmetic import instants, real
lazy from qrscale.inputs.formula.variables import conformed
lazy from qrscale.results.distribution import Distribution
lazy from qrscale.results.estimates import Estimates
lazy from qrscale.results.fit import Fit
lazy from qrscale.results.summary import Summary, why_no_errors

BANDS = (True, False, "uniform")
BAND_COLORS = {"uniform": "0.5", "pointwise": "C0"}
LEGEND_INCHES = 2.2  # of an entry such as "95% pointwise band"
MOST_POINTS = 20_000  # more make a blot and a slow figure, so they are binned
MOST_CURVES = 10  # that a legend can tell apart
MOST_MARKERS = 30  # more along one line run together
TOTAL_INK = 8000  # square points that the dots of a scatter share
CURVE_POINTS = 400
BLOCK_ROWS = 2**14  # of the design, copied at once for least squares
QUANTILE_COLORS = LinearSegmentedColormap.from_list("tau", ["#1f5fbf", "#6b2d8f", "#f08a00"])
COUNT_COLORS = LinearSegmentedColormap.from_list("rows", ["0.88", "0.4"])
REFERENCE = {"color": "0.35", "linestyle": "--", "linewidth": 1}


def plot_coefficients(
    fit: Fit,
    columns: Any = None,
    *,
    band: bool | str = True,
    labels: Any = None,
    ax: Any = None,
    **summary_options: Any,
) -> np.ndarray:
    """A panel for each coefficient across tau, with its band and the least-squares value.

    A penalised fit has no band, and a constrained or joint one only with se="boot".
    """
    require_choice("band", band, BANDS)
    panels = Panels.of(fit, fit.kept, columns, labels, ax)
    if summary_options and not band:
        raise ValueError(f"band=False leaves no use for {listing(list(summary_options))}")
    if band is True and not summary_options:
        band = not why_no_errors(fit, {})
    least_squares = None if isinstance(fit.sample, Outline) else _least_squares(fit)
    return _across_tau(panels, fit.summary(**summary_options) if band else fit, band, least_squares)


def plot_summary(
    summary: Summary,
    columns: Any = None,
    *,
    band: bool | str = True,
    labels: Any = None,
    ax: Any = None,
) -> np.ndarray:
    """It needs no rows of data, and so has no least-squares value."""
    return _across_tau(Panels.of(summary.fit, summary.fit.kept, columns, labels, ax), summary, band)


def plot_estimates(
    estimates: Estimates, columns: Any, *, band: bool | str, labels: Any = None, ax: Any = None
) -> np.ndarray:
    panels = Panels.of(estimates, np.ones(len(estimates.names)), columns, labels, ax)
    return _across_tau(panels, estimates, band)


def _across_tau(
    panels: Panels, result: Any, band: bool | str, least_squares: np.ndarray | None = None
) -> np.ndarray:
    require_choice("band", band, BANDS)
    tau, order = np.unique(result.tau, return_index=True)
    limits = {"uniform": result.band()} if band == "uniform" else {}
    limits |= {"pointwise": (result.lower, result.upper)} if band else {}
    axes, line = panels.opened(), ".-" if len(tau) < MOST_MARKERS else "-"
    for panel, j in zip(axes, panels.chosen, strict=True):
        panel.plot(tau, np.atleast_2d(result.coef)[order, j], line, color="C0", label="estimate")
        for kind, ends in limits.items():
            lower, upper = (np.atleast_2d(end)[order, j] for end in ends)
            label = f"{100 * result.level:g}% {kind} band"
            draw_band(panel, tau, lower, upper, color=BAND_COLORS[kind], label=label)
        if least_squares is not None:
            panel.axhline(least_squares[j], label="least squares", **REFERENCE)
        low, high = panel.get_ylim()
        if low < 0 < high:
            panel.axhline(0, color="0.75", linewidth=0.8, zorder=0)
        panel.set(xlim=(0, 1), xlabel="τ")
    if panels.ax is None:
        figure, entries = axes[0].figure, axes[0].get_legend_handles_labels()
        ncols = int(figure.get_figwidth() // LEGEND_INCHES)
        figure.legend(*entries, frameon=False, loc="outside lower center", ncols=ncols)
    return axes


def plot_lines(fit: Fit, x: Any = None, *, ax: Any = None) -> Any:
    """The fitted quantiles against one variable, over the data.

    Other variables are held at their middle value, or for text at the commonest.
    """
    fit.require_unchanged()
    along = _along_column if fit.source.model is None else _along_variable
    name, values, grid, design, others = along(fit, x)
    y, weights = fit.sample.y, fit.sample.weights
    if weights is not None:
        values, y = values[weights > 0], y[weights > 0]
    ax = _axes(ax)
    if len(y) <= MOST_POINTS:
        size = np.clip(TOTAL_INK / len(y), 3, 25)
        ax.scatter(values, y, size, "0.55", alpha=0.6, linewidths=0, rasterized=True)
    else:
        ax.xaxis.update_units(values)  # hexbin takes no dates
        ax.hexbin(
            ax.convert_xunits(values),
            y,
            gridsize=90,
            bins="log",
            mincnt=1,
            cmap=COUNT_COLORS,
            linewidths=0.1,
        )
    tau, order = np.unique(fit.tau, return_index=True)
    design = determined(design, breaks(design, fit.dependence))
    curves = np.nan_to_num(fit.solution.coef[order]) @ design.T
    for level, curve in zip(tau, curves, strict=True):
        ax.plot(grid, curve, color=QUANTILE_COLORS(level), linewidth=1.4, label=f"τ = {level:g}")
    if len(tau) <= MOST_CURVES:
        ax.legend(loc="upper left", reverse=True, fontsize="small")
    else:
        ax.figure.colorbar(plt.cm.ScalarMappable(cmap=QUANTILE_COLORS), ax=ax, label="τ")
    ax.set_xlabel(name, parse_math=False)
    ax.set_ylabel(fit.response, parse_math=False)
    if others:
        ax.set_title("other variables at typical values", fontsize="medium")
    return ax


def plot_density(
    distribution: Distribution, labels: Any = None, *, smoothing: float = 0.2, ax: Any = None
) -> Any:
    """The density of each row, over the range of the fitted quantiles and a margin."""
    rows = len(distribution)
    if rows > MOST_CURVES:
        raise ValueError(f"at most {MOST_CURVES} densities can be drawn; got {rows:,} rows")
    labels = [f"row {i}" for i in range(rows)] if labels is None else np.atleast_1d(labels)
    if len(labels) != rows:
        raise ValueError(f"labels must have length {rows}, one for each row; got {len(labels)}")
    first, last = distribution.quantiles[:, [0, -1]].T
    margin = (last - first) / 5
    y = np.linspace(first - margin, last + margin, CURVE_POINTS)
    density = distribution.pdf(y.T, smoothing).T
    ax = _axes(ax)
    legend = ax.legend(ax.plot(y, density), list(map(str, labels)), fontsize="small")
    plt.setp(legend.get_texts(), parse_math=False)
    ax.set(xlabel="response", ylabel="density", ylim=(0, None))
    return ax


def plot_calibration(
    distribution: Distribution, y: Any, weights: Any = None, *, ax: Any = None
) -> Any:
    """The share of responses at or below each predicted quantile, against its level."""
    shares = distribution.calibration(y, weights)
    ax = _axes(ax)
    ax.plot(distribution.tau, shares, label="observed")
    ax.plot([0, 1], [0, 1], label="ideal", **REFERENCE)
    ax.set(xlabel="τ", ylabel="share at or below the quantile", xlim=(0, 1), ylim=(0, 1))
    ax.legend(loc="upper left", fontsize="small")
    return ax


def _axes(ax: Any) -> Any:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def draw_band(
    ax: Any, x: Any, lower: np.ndarray, upper: np.ndarray, joined: bool = True, **style: Any
) -> None:
    ends = np.array([lower, upper])
    if np.isinf(ends).any():  # an endless interval runs to the edge of the panel
        ax.update_datalim([(0, end) for end in ends.flat], updatex=False)
        ax.autoscale_view()
        lower, upper = ends.clip(*ax.set_ylim(ax.get_ylim()))
    if joined and len(x) > 1:
        ax.fill_between(x, lower, upper, linewidth=0, alpha=0.25, **style)
    else:
        ax.vlines(x, lower, upper, linewidth=6, alpha=0.25, **style)


def _least_squares(fit: Fit) -> np.ndarray:
    """(p,) by a running QR of blocks of rows, which never copies the design. NaN if not unique."""
    fit.require_unchanged()
    X, y, weights, kept = on_host(fit.sample.X), fit.sample.y, fit.sample.weights, fit.kept
    if isinstance(fit.sample, Sample) and fit.sample.factors:
        X = within_levels(fit.sample)[0]
    triangle = np.empty((0, fit.rank + 1))
    for start in range(0, len(y), BLOCK_ROWS):
        rows = slice(start, start + BLOCK_ROWS)
        block = np.column_stack([as_dense(X[rows])[:, kept], y[rows]])
        if weights is not None:
            block *= np.sqrt(weights[rows, None])
        triangle = np.linalg.qr(np.vstack([triangle, block]), "r")
    sizes = lengths(triangle[:, :-1].T).clip(np.finfo(float).tiny)
    scaled, _, rank, _ = np.linalg.lstsq(triangle[:, :-1] / sizes, triangle[:, -1])
    coef = np.full(len(kept), np.nan)
    if rank == fit.rank:
        coef[kept] = scaled / sizes
    return coef


# Each gives the name of x, its values, a grid of them, the design on that grid, and whether
# other variables were held still.
type Profile = tuple[str, np.ndarray, np.ndarray, np.ndarray, bool]


def _along_column(fit: Fit, x: Any) -> Profile:
    X = as_dense(fit.sample.X)
    varying = [fit.names[j] for j in np.flatnonzero(~constant_columns(X))]
    j, *others = positions(terms_of(fit), [_chosen_or_only(x, varying)], "x")
    if others:
        raise ValueError(f"x must name one column; {x!r} has {len(others) + 1}")
    design = np.tile([_middle(column) for column in X.T], (2, 1))
    design[:, j] = X[:, j].min(), X[:, j].max()
    return fit.names[j], X[:, j], design[:, j], design, len(varying) > 1


def _along_variable(fit: Fit, x: Any) -> Profile:
    assert fit.source.model is not None
    if any(variable.lag for variable in fit.source.model.variables.values()):
        raise ValueError("a formula with a lag has no curve to draw; make the lag a column")
    variables = fit.source.model.columns
    x = _chosen_or_only(x, list(variables))
    if x not in variables:
        raise ValueError(f"x must be a variable of the formula: {listing(variables)}; got {x!r}")
    frame = fit.source.columns(variables)
    frame = frame.iloc[fit.source.fitted_rows(np.arange(len(frame)))]
    column = conformed(frame[x], fit.source.model.kinds[x])
    if column.dtype.kind not in "biufM":
        raise ValueError(f"x must be a column of numbers or dates, and {x!r} is not")
    # The grid keeps to values in the data, which every transform and category accepts.
    seen, first = np.unique(real(column), return_index=True)
    even = np.linspace(seen[0], seen[-1], CURVE_POINTS)
    grid = column.take(first[np.unique(np.searchsorted(seen[:-1], even))])
    new = {name: _typical(frame[name]) for name in variables if name != x}
    return x, instants(column), instants(grid), fit.design({**new, x: grid}), bool(new)


def _chosen_or_only(x: Any, candidates: list[str]) -> Any:
    if x is None and len(candidates) == 1:
        return candidates[0]
    if not np.isscalar(x):
        raise ValueError(f"x must name the variable to draw against: {listing(candidates)}")
    return x


def _middle(values: np.ndarray) -> Any:
    """A median that occurs in the data."""
    return np.partition(values, len(values) // 2)[len(values) // 2]


def _typical(column: Any) -> Any:
    return _middle(column.to_numpy()) if column.dtype.kind in "iuf" else column.mode().iloc[0]
