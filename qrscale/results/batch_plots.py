"""The picture of a batch: each coefficient across the quantiles, or across the members."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np

from qrscale.inputs.options import require_choice
from qrscale.results import plots
from qrscale.results.batch import Batch, LassoPath
from qrscale.results.panels import Panels, grid_of_axes
from qrscale.results.plots import MOST_CURVES, MOST_MARKERS, QUANTILE_COLORS

LEGEND_COLUMNS = 5
PATH_INCHES = (5.0, 2.8)
CROWD = {"color": "C0", "alpha": 0.3, "linewidth": 0.7}  # of curves too many to tell apart


def plot_batch(
    batch: Batch,
    columns: Any = None,
    *,
    across: str | None = None,
    band: bool | str = False,
    labels: Any = None,
    ax: Any = None,
    **summary_options: Any,
) -> np.ndarray:
    """A panel for each coefficient, with a curve for each member or else for each quantile."""
    require_choice("across", across, (None, "tau", "members"))
    require_choice("band", band, plots.BANDS)
    panels = Panels.of(batch, batch.kept.any(axis=0), columns, labels, ax)
    (tau, order), ordered = np.unique(batch.tau, return_index=True), batch._scale()
    by_tau = across == "tau" or (across is None and ordered is None and len(tau) > 1)
    if band == "uniform" and not by_tau:
        raise ValueError("band='uniform' holds across the quantiles, so it needs across='tau'")
    values, shading = [batch.solution.coef], None
    if band or summary_options:
        summary = batch.summary(**summary_options)
        ends = summary.band() if band == "uniform" else (summary.lower, summary.upper)
        values = [part.reshape(values[0].shape) for part in (summary.coef, *ends)]
        shading = (
            f"{100 * summary.level:g}% {'uniform' if band == 'uniform' else 'pointwise'} bands"
        )
    curves = np.array(values)[:, :, order]
    if by_tau:
        x, name, keys = tau, "τ", batch._labels()
        styles = [
            {"color": f"C{i}"} if len(batch) <= MOST_CURVES else CROWD for i in range(len(batch))
        ]
    else:
        x, name = ordered or (np.arange(len(batch)), batch.noun)
        rising = np.argsort(x, kind="stable")
        x, curves = x[rising], curves[:, rising].swapaxes(1, 2)
        keys = [f"τ = {level:g}" for level in tau]
        styles = [{"color": QUANTILE_COLORS(level)} for level in tau]
    joined = by_tau or ordered is not None
    line = "." * (len(x) < MOST_MARKERS or not joined) + "-" * joined

    axes = panels.opened()
    for panel, j in zip(axes, panels.chosen, strict=True):
        for (coef, *limits), label, style in zip(
            curves[..., j].swapaxes(0, 1), keys, styles, strict=True
        ):
            panel.plot(x, coef, line, label=label, **style)
            if limits:
                plots.draw_band(panel, x, limits[0], limits[1], joined, color=style["color"])
        panel.set_xlabel(name)
        if x.dtype.kind == "M":  # dates are too long to stand side by side
            panel.tick_params("x", rotation=90)
        if not joined and len(x) < MOST_MARKERS:
            panel.set_xticks(x, batch._labels(), rotation=90, parse_math=False)
    figure = axes[0].figure
    if ax is None and len(keys) <= MOST_CURVES:
        place = {"loc": "outside lower center", "ncols": min(LEGEND_COLUMNS, 2 * len(axes))}
        legend = figure.legend(axes[0].lines, keys, title=shading, frameon=False, **place)
        plt.setp(legend.get_texts(), parse_math=False)
    elif ax is None and not by_tau:
        figure.colorbar(plt.cm.ScalarMappable(cmap=QUANTILE_COLORS), ax=axes, label="τ")
    return axes


def plot_path(path: LassoPath, ax: Any) -> np.ndarray:
    """The first columns to enter are named."""
    tau, (x, name) = path.tau.reshape(-1), path._scale()
    if ax is not None and np.size(ax) != len(tau):
        raise ValueError(f"ax must hold {len(tau)} axes, one for each quantile; got {np.size(ax)}")
    assert path.penalty is not None
    coef = np.nan_to_num(path.solution.coef) * path.penalty.any(axis=0)
    entered = np.count_nonzero(coef, axis=(0, 1))
    order = np.argsort(-entered, kind="stable")[: np.count_nonzero(entered)]
    named, rising = order[:MOST_CURVES], np.argsort(x)
    axes = grid_of_axes(len(tau), PATH_INCHES) if ax is None else np.ravel(ax)
    for panel, level, own in zip(axes, tau, coef[rising].swapaxes(0, 1), strict=True):
        lines = panel.plot(x[rising], own[:, named])
        panel.plot(x[rising], own[:, order[MOST_CURVES:]], **CROWD | {"color": "0.5"})
        panel.set(xlabel=name, ylabel="coefficient", title=f"τ = {level:g}")
        if name == "penalty" and (x > 0).all():
            panel.set_xscale("log")
    if ax is None and len(named):
        labels = [path.names[j] for j in named]
        legend = axes[0].figure.legend(lines, labels, loc="outside right center", frameon=False)
        plt.setp(legend.get_texts(), parse_math=False)
    return axes
