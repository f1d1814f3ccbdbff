"""Unconditional quantiles from dense grids, and the split of a gap between two groups.

After Chernozhukov, Fernández-Val and Melly.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qrscale.backend import Backend
from qrscale.inference.covariance import Covariance, of_draws
from qrscale.inference.mixtures import Population
from qrscale.inference.resamples import settled_seed
from qrscale.inputs import arrays
from qrscale.inputs.messages import counted, listing
from qrscale.inputs.sparsity import as_dense, on_host
from qrscale.results import checks
from qrscale.results.bootstrap import Bootstrap, bootstrap_quietly, require_request
from qrscale.results.censored import CensoredFit
from qrscale.results.dependence import breaks
from qrscale.results.estimates import Estimates, weights_of_new, without_errors
from qrscale.results.fit import Fit
from qrscale.results.result import sample_facts
lazy from qrscale.results.batch import Groups

DECILES = np.arange(1, 10) / 10
WIDEST_GAP = 0.0501  # of a grid: a quantile is off by up to half of it
TERMS = ("total", "composition", "structure")

type State = tuple[np.ndarray, np.ndarray | None]  # a fit's planes (k, rank) and its rows' weights


def counterfactual(
    fit: Fit,
    new: Any,
    tau: Any,
    *,
    weights: Any = None,
    draws: int = 200,
    cluster: Any = None,
    seed: Any = None,
    level: float = 0.95,
) -> Estimates:
    levels = read_levels(tau, fit.tau, level)
    fit.require_unchanged()
    X = fit.sample.X if new is None else fit.design(new)
    weights = weights_of_new(new, weights)
    rows = _population(fit, X, fit.sample.weights if new is None else weights, "new")

    def statistic(state: State) -> np.ndarray:
        own = state[1] if new is None else weights
        return _quantiles(rows, own, fit, state[0], levels)[:, None]

    method, notes, values, covariance, df = _with_errors([fit], statistic, draws, cluster, seed)
    latent = " without the limits" * isinstance(fit, CensoredFit)
    title, facts = (
        fit.titled(f"Unconditional quantiles{latent}"),
        (counted(len(rows.codes), "row"), method),
    )
    return Estimates(title, facts, notes, (fit.response,), levels, values, covariance, df, level)


def decomposition(
    groups: Groups,
    tau: np.ndarray,
    reference: Any,
    draws: int,
    cluster: Any,
    seed: Any,
    level: float,
) -> Estimates:
    if len(keys := [key for key, _ in groups.items()]) != 2:
        raise ValueError(f"by must give two groups that have rows; got {listing(keys)}")
    if reference is not None and reference not in keys:
        raise ValueError(f"reference must be one of {listing(keys)}; got {reference!r}")
    fits, base = list(groups), 0 if reference is None else keys.index(reference)
    own = [_population(fit, fit.sample.X, fit.sample.weights, "data") for fit in fits]
    other, place = fits[1 - base].sample, f"group {keys[1 - base]!r}"
    crossed = _population(fits[base], other.X, other.weights, place)

    def statistic(*states: State) -> np.ndarray:
        earlier, later = (
            _quantiles(rows, weights, fit, coef, tau)
            for rows, fit, (coef, weights) in zip(own, fits, states, strict=True)
        )
        between = _quantiles(crossed, states[1 - base][1], fits[base], states[base][0], tau)
        composition = later - between if base else between - earlier
        return np.column_stack([later - earlier, composition, later - earlier - composition])

    method, notes, values, covariance, df = _with_errors(fits, statistic, draws, cluster, seed)
    title = groups.titled(f"Decomposition of {keys[1]} less {keys[0]}")
    facts = *sample_facts(groups.sample), f"composition at the coefficients of {keys[base]}", method
    notes = (*groups.caveats(), *notes)
    return Estimates(title, facts, notes, TERMS, tau, values, covariance, df, level)


def read_levels(tau: Any, grid: np.ndarray, level: float) -> np.ndarray:
    checks.require_level(level)
    levels, grid = arrays.read_tau(DECILES if tau is None else tau), np.unique(grid)
    if np.diff([0, *grid, 1]).max() > WIDEST_GAP:
        raise ValueError(
            "unconditional quantiles need a grid with no gap over 0.05 between 0 and 1, "
            "such as np.arange(1, 100) / 100"
        )
    if levels.min() < grid[0] - 1e-12 or levels.max() > grid[-1] + 1e-12:
        raise ValueError(f"tau must lie within the grid, from {grid[0]:g} to {grid[-1]:g}")
    return levels


def _population(fit: Fit, X: Any, weights: np.ndarray | None, place: str) -> Population:
    if fit.sample.factors:
        raise ValueError("unconditional quantiles need absorbed effects as terms, as in C(firm)")
    if (absent := np.isnan(fit.solution.coef).all(axis=1)).any():
        raise ValueError(f"the fit has no quantiles {checks.at(fit.tau, absent)}")
    X = as_dense(on_host(X))
    lost = np.isnan(X).any(axis=1) | breaks(np.nan_to_num(X), fit.dependence)
    if not len(X) or (lost := lost & (True if weights is None else weights > 0)).any():
        dropped = listing([fit.names[j] for j in np.flatnonzero(~fit.kept)])
        raise ValueError(
            f"{place} has {counted(int(lost.sum()), 'row')} that cannot be predicted: "
            "they lack a value"
            + f", or rest on columns that the fit dropped: {dropped}"
            * bool(dropped)
        )
    return Population.of(np.nan_to_num(X[:, fit.kept]))


def _quantiles(
    rows: Population, weights: np.ndarray | None, fit: Fit, coef: np.ndarray, tau: np.ndarray
) -> np.ndarray:
    grid, order = np.unique(fit.tau, return_index=True)
    return rows.quantiles(weights, grid, coef[order], tau.reshape(-1))


def _with_errors(
    fits: Sequence[Fit], statistic: Callable[..., np.ndarray], draws: int, cluster: Any, seed: Any
) -> tuple[str, tuple[str, ...], np.ndarray, Covariance, np.ndarray]:
    """The method, the notes, the statistic of the fits' states, its covariance and its df."""
    values = statistic(*((fit.solution.coef[:, fit.kept], fit.sample.weights) for fit in fits))
    if draws == 0:
        checks.refuse_unused("with draws=0", cluster=cluster, seed=seed)
        return "no errors", (), values, *without_errors(values.shape)
    for fit in fits:
        if (
            round(fit.n_rows * np.minimum(fit.tau, 1 - fit.tau).min(), 9) < 1
            and not fit.sample.weighted
        ):
            raise ValueError(
                f"{counted(fit.n_rows, 'row')} are too few to resample at the ends of this grid; "
                "take one such as np.arange(1, 20) / 20"
            )
    # Under one seed a cluster has one weight in every group. Rows must not share theirs.
    seed = settled_seed(fits[0].sample, seed)
    require_request(draws, "weighted", seed)
    seeds = [seed if cluster is not None else len(fits) * seed + at for at in range(len(fits))]
    boots = [
        bootstrap_quietly(fit, draws, cluster=cluster, seed=own)
        for fit, own in zip(fits, seeds, strict=True)
    ]

    def drawn(draw: int) -> np.ndarray:
        return statistic(*((own.coef[draw][:, own.fit.kept], own.weights(draw)) for own in boots))

    backend = Backend(fits[0].options.progress)
    with backend.scope():
        found = np.array(backend.map(drawn, range(draws), "averaging"))
    covariance = of_draws(found, max(own.n_clusters or 0 for own in boots))
    df = np.full(values.shape, min(*map(_df_of_mean, boots), (covariance.replicates or 1) - 1))
    notes = checks.announce(dict.fromkeys(note for own in boots for note in _notes(own)))
    return f"inference: {boots[0].summary().method}", notes, values, covariance, df


def _df_of_mean(boot: Bootstrap) -> float:
    """Large clusters leave fewer."""
    sample = boot.fit.sample
    weights = np.ones(sample.n_rows) if sample.weights is None else sample.weights
    mean = (weights @ on_host(sample.X))[None, boot.fit.kept]
    return float(boot.support.df(mean)[abs(boot.fit.tau - 0.5).argmin(), 0])


def _notes(boot: Bootstrap) -> list[str]:
    """Those on single coefficients do not bear on an average over all quantiles."""
    lost = np.isnan(boot.deviations).any(axis=(1, 2)).sum()
    return [f"{lost:,} of {boot.draws:,} resamples failed, and are left out"] * bool(lost)
