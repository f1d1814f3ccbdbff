"""Pictures of fits and distributions. Each function returns its matplotlib axes."""

import textwrap
from numbers import Integral
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.colors import LinearSegmentedColormap

from qrscale.inputs.arrays import constant_columns
from qrscale.inputs.messages import listing
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.inputs.sparsity import as_dense, on_host
from qrscale.results.dependence import breaks, determined
lazy from qrscale.inference.panel import within_levels
lazy from qrscale.inputs.formula.arithmetic import instants, real
lazy from qrscale.inputs.formula.variables import conformed
lazy from qrscale.results.distribution import Distribution
lazy from qrscale.results.estimates import Estimates
lazy from qrscale.results.fit import Fit
lazy from qrscale.results.result import Result

PANEL_INCHES = (3.0, 2.2)
TITLE_WIDTH = 32  # characters that fit over a panel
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
    fit: Fit, columns: Any = None, *, band: bool = True, ax: Any = None, **summary_options: Any
) -> np.ndarray:
    """A panel for each coefficient across tau, with its band and the least-squares value.

    `columns` are names or positions, and `ax` has one axes for each. A penalised fit has no band,
    and a constrained or joint one only with se="boot".
    """
    if band not in (True, False):
        raise ValueError(f"band must be True or False; got {band!r}")
    fit.require_unchanged()
    chosen = chosen_columns(fit, fit.kept, columns, ax)
    if summary_options and not band:
        raise ValueError(f"band=False leaves no use for {listing(list(summary_options))}")
    tau, order = np.unique(fit.tau, return_index=True)
    coef, least_squares = fit.solution.coef[order], _least_squares(fit)
    if band := bool(summary_options) or (band and fit.penalty is None and fit.options.is_free):
        summary = fit.summary(**summary_options)
        drawn = summary.coef, summary.lower, summary.upper
        coef, lower, upper = (np.atleast_2d(values)[order] for values in drawn)
        band_label = f"{100 * summary.level:g}% pointwise band"

    axes = titled_panels(fit, chosen, ax)
    line = ".-" if len(tau) < MOST_MARKERS else "-"
    for panel, j in zip(axes, chosen, strict=True):
        panel.plot(tau, coef[:, j], line, color="C0", label="estimate")
        if band:
            draw_band(panel, tau, lower[:, j], upper[:, j], color="C0", label=band_label)
        panel.axhline(least_squares[j], label="least squares", **REFERENCE)
    return _finished(axes, ax is None)


def plot_estimates(estimates: Estimates, columns: Any, ax: Any) -> np.ndarray:
    chosen = chosen_columns(estimates, np.ones(len(estimates.names)), columns, ax)
    tau, order = np.unique(estimates.tau, return_index=True)
    drawn = estimates.coef, estimates.lower, estimates.upper, *estimates.band()
    coef, *ends = (np.atleast_2d(values)[order] for values in drawn)
    axes, line = titled_panels(estimates, chosen, ax), ".-" if len(tau) < MOST_MARKERS else "-"
    for panel, j in zip(axes, chosen, strict=True):
        panel.plot(tau, coef[:, j], line, color="C0", label="estimate")
        for (lower, upper), color, kind in (
            (ends[2:], "0.5", "uniform"),
            (ends[:2], "C0", "pointwise"),
        ):
            label = f"{100 * estimates.level:g}% {kind} band"
            draw_band(panel, tau, lower[:, j], upper[:, j], color=color, label=label)
    return _finished(axes, ax is None)


def _finished(axes: np.ndarray, with_legend: bool) -> np.ndarray:
    for panel in axes:
        low, high = panel.get_ylim()
        if low < 0 < high:
            panel.axhline(0, color="0.75", linewidth=0.8, zorder=0)
        panel.set(xlim=(0, 1), xlabel="τ")
    if with_legend:
        entries = axes[0].get_legend_handles_labels()
        place = {"loc": "outside lower center", "ncols": 3 if len(axes) > 1 else 1}
        axes[0].figure.legend(*entries, frameon=False, **place)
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


def chosen_columns(
    result: Result | Estimates, usual: np.ndarray, columns: Any, ax: Any
) -> list[int]:
    chosen = _positions(result, np.flatnonzero(usual) if columns is None else columns, "columns")
    if not chosen:
        raise ValueError("there are no columns to draw")
    if ax is not None and np.size(ax) != len(chosen):
        raise ValueError(f"ax must hold {len(chosen)} axes, one for each column; got {np.size(ax)}")
    return chosen


def titled_panels(result: Result | Estimates, chosen: list[int], ax: Any) -> np.ndarray:
    axes = panels(len(chosen)) if ax is None else np.ravel(ax)
    for panel, j in zip(axes, chosen, strict=True):
        title = textwrap.fill(result.names[j], TITLE_WIDTH)
        panel.set_title(title, fontsize="medium", parse_math=False)
    return axes


def panels(count: int, inches: tuple[float, float] = PANEL_INCHES) -> np.ndarray:
    across = count if count <= 3 else int(np.ceil(count**0.5))
    down = -(-count // across)
    size = across * inches[0], down * inches[1] + 0.8
    figure = plt.figure(figsize=size, layout="constrained")
    return np.array([figure.add_subplot(down, across, place + 1) for place in range(count)])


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


def _positions(fit: Result | Estimates, columns: Any, name: str) -> list[int]:
    names, positions = fit.names, []
    for column in [columns] if np.isscalar(columns) else columns:
        if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
            positions.append(int(column) % len(names))
        elif column in names:
            positions.append(names.index(column))
        else:
            raise ValueError(f"{name}: the fit has no column {column!r}; it has {listing(names)}")
    return positions


# Each gives the name of x, its values, a grid of them, the design on that grid, and whether
# other variables were held still.
type Profile = tuple[str, np.ndarray, np.ndarray, np.ndarray, bool]


def _along_column(fit: Fit, x: Any) -> Profile:
    X = as_dense(fit.sample.X)
    varying = [fit.names[j] for j in np.flatnonzero(~constant_columns(X))]
    (j,) = _positions(fit, [_chosen_or_only(x, varying)], "x")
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
