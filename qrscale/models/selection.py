"""Choosing penalties from the data. No choice depends on the units of the columns or of y."""

from itertools import pairwise

import numpy as np

from qrscale.backend.primitives import powers_of_two
from qrscale.inputs.options import Options
from qrscale.inputs.penalties import Curve, Penalty, Split
from qrscale.inputs.sample import Sample
from qrscale.inputs.sizes import lengths
from qrscale.models.paths import Paths, Steps

# Belloni and Chernozhukov's margin over this quantile of the largest useless score.
MARGIN, LEVEL = 1.1, 0.9
SIMULATIONS = 500  # that quantile is then good to 2%
SIMULATED_ROWS = 10_000  # a sum over more is as near normal
SIMULATED_AT_ONCE = 2**22
STAGES = (0, 0.75, 1)  # of a path: on a wide design, its last quarter takes most of the time
OVERFITTED = 1.03  # times the least loss on held-out rows: far more than neighbours differ by noise
SCAD_REACH = 3.7  # Fan and Li's a: in so many of the lasso's shrinkages, the penalty levels off
SCAD_STEPS = 3  # the weights then hardly change
HELD = 1e6  # times the most that a score can be: a penalty that keeps a column at 0
CURVE_STEPS = 16
FINEST_CURVE = 2e-5  # of a useless score: nearly all knots have entered by then
CURVE_COST = 1.4  # times the optimism of each parameter, which the noisy count of them needs
CURVE_SWEEPS = 2  # over several curves: in the first, those that follow are not yet chosen


def chosen_penalty(
    sample: Sample, tau: np.ndarray, options: Options, request: Penalty
) -> np.ndarray:
    """(k, p) of the lasso that the request comes to at each quantile."""
    paths = Paths(sample, tau, options)
    first, p = paths.first, paths.X.shape[1]
    curves = [
        own._replace(columns=first + own.columns, knots=first + own.knots) for own in request.curves
    ]
    linear, held, stiff = np.ones(p, bool), np.zeros(p, bool), np.zeros((len(tau), p))
    for curve in curves:
        linear[curve.columns], held[curve.knots] = False, True
        stiff[:, curve.knots] = HELD * paths.w.sum() if curve.penalty is None else curve.penalty
    units, penalty = paths.spreads * linear, stiff
    if request.rule in ("cv", "bic") and units.any():
        candidates = stiff + paths.strengths(units, held)[..., None] * units
        penalty = _best(paths, candidates, request, linear)
    else:
        if request.rule == "auto" and units.any():
            penalty = stiff + _pivotal(paths, units)[:, None] * units
        elif request.given is not None:
            penalty = stiff + np.pad(request.given, (first, 0))
        if request.scad:
            penalty = _fitted(paths, penalty[None], linear).penalty[0]
    waiting = [curve for curve in curves if curve.penalty is None and len(curve.knots)]
    for curve in waiting * (CURVE_SWEEPS if len(waiting) > 1 else 1):
        penalty = _smoothed(paths, penalty, curve)
    return penalty[:, first:]


def _pivotal(paths: Paths, units: np.ndarray) -> np.ndarray:
    """(k,) At the true plane, each row lies below it with chance tau, whatever the data."""
    random, (rows,) = np.random.default_rng(0), paths.w.nonzero()
    if len(rows) > SIMULATED_ROWS:
        rows = np.sort(random.choice(rows, SIMULATED_ROWS, replace=False))
    noise = paths.noise[rows] * (lengths(paths.noise) / lengths(paths.noise[rows]))
    X, means, own = paths.X[rows][:, units > 0], paths.means[units > 0], units[units > 0]
    together, largest = max(SIMULATED_AT_ONCE // max(X.shape), 1), []
    for done in range(0, SIMULATIONS, together):
        uniform = random.random((min(together, SIMULATIONS - done), len(rows)))
        duals = (noise * (tau - (uniform < tau)) for tau in paths.tau)
        largest.append([(abs(d @ X - np.outer(d.sum(1), means)) / own).max(1) for d in duals])
    return MARGIN * np.quantile(np.hstack(largest), LEVEL, axis=1)


def _best(paths: Paths, candidates: np.ndarray, request: Penalty, linear: np.ndarray) -> np.ndarray:
    """Of the candidates (m, k, p), by the request's rule."""
    levelled = linear & request.scad
    if request.rule == "bic":
        steps = _fitted(paths, candidates, levelled)
        # The extended criterion of Chen and Chen, for the columns that there are to choose from.
        cost = np.log(paths.effective_rows * np.count_nonzero(linear)) / 2
        return _least(steps.penalty, _with_optimism(paths, steps, cost))
    if not (splits := request.splits(paths.w.nonzero()[0])):
        raise ValueError("penalty='cv' needs at least two rows or groups of rows to make folds of")
    best = _least(candidates, _held_out_losses(paths, candidates, levelled, splits))
    return _fitted(paths, best[None], levelled).penalty[0] if request.scad else best


def _held_out_losses(
    paths: Paths, candidates: np.ndarray, levelled: np.ndarray, splits: list[Split]
) -> np.ndarray:
    """(m, k), but only as far as where they have plainly begun to overfit."""
    losses = np.zeros(candidates.shape[:2])
    for start, stop in pairwise(int(len(losses) * share) for share in STAGES):
        for fitted, scored in splits:
            # A useless score grows as the root of the rows, and so should the penalty.
            share = lengths(paths.noise[fitted]) / lengths(paths.noise)
            steps = _fitted(paths, share * candidates[start:stop], levelled, fitted)
            losses[start:stop] += paths.losses(steps.coef, scored)
        if (losses[stop - 1] > OVERFITTED * losses[:stop].min(axis=0)).all():
            break
    return losses[:stop]


def _fitted(
    paths: Paths, penalty: np.ndarray, levelled: np.ndarray, fold: np.ndarray | None = None
) -> Steps:
    """The lasso, or SCAD on the `levelled` columns (p,), by Zou and Li's weighted lassos."""
    steps, rows = paths.solved(penalty, fold), slice(None) if fold is None else fold
    spreads = np.where(paths.spreads > 0, paths.spreads, np.inf)
    for _ in range(SCAD_STEPS if levelled.any() else 0):
        sparsity = np.array([paths.sparsity(coef, rows) for coef in steps.coef])[..., None]
        # How far the lasso shrinks a coefficient takes the place of Fan and Li's lambda.
        shrinkage = penalty / spreads * sparsity / paths.w[rows].sum()
        with np.errstate(divide="ignore", invalid="ignore"):
            slope = (SCAD_REACH - abs(steps.coef) * spreads / shrinkage) / (SCAD_REACH - 1)
        slope = np.where(levelled & (shrinkage > 0), slope.clip(0, 1), 1)
        steps = paths.solved(penalty * slope, fold)
    return steps


def _smoothed(paths: Paths, penalty: np.ndarray, curve: Curve) -> np.ndarray:
    """With this curve's penalty chosen anew, for the least loss that is expected on new rows."""
    units = np.isin(np.arange(penalty.shape[1]), curve.knots) * 1.0
    least = FINEST_CURVE * paths.useless_score
    most = np.maximum(paths.entering(units, penalty.any(axis=0)), least)
    strengths = np.geomspace(most, least, CURVE_STEPS)[..., None]
    steps = paths.solved(np.where(units > 0, strengths, penalty))
    return _least(steps.penalty, _with_optimism(paths, steps, CURVE_COST))


def _with_optimism(paths: Paths, steps: Steps, cost: float) -> np.ndarray:
    """(m, k) the loss, and for each parameter `cost` times what it spuriously gains."""
    counts, constraints = np.count_nonzero(steps.coef, axis=-1), paths.options.constraints
    if constraints is not None:
        active, matrix = constraints.active(steps.coef), constraints.matrix
        matrix = matrix / powers_of_two(matrix)
        for at in map(tuple, np.argwhere(active.any(axis=-1) & (counts > 0))):
            counts[at] -= np.linalg.matrix_rank(matrix[active[at]][:, steps.coef[at] != 0])
    # A fit with more parameters is on its way to passing through every row.
    usable = counts <= np.maximum(np.count_nonzero(paths.w) / 2, counts[0])
    sparsities = np.where(usable, list(map(paths.sparsity, steps.coef)), np.nan)
    gain = paths.useless_score * (paths.useless_score / paths.w.sum()) * np.nanmedian(sparsities, 0)
    return np.where(usable, paths.losses(steps.coef) + cost * counts * gain, np.inf)


def _least(penalties: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """(k, p) at each quantile, the strongest of those whose score (m, k) is least."""
    best = (scores <= scores.min(axis=0) * (1 + 1e-9)).argmax(axis=0)
    return penalties[best, np.arange(len(best))]
