"""The split-panel jackknife: twice the fit, less the mean of those to each half of the periods.

A bias that falls as one over the rows of a level is twice as large in a half, and so cancels.
"""

from dataclasses import replace

import numpy as np

from qrscale.inference.density import bandwidth
from qrscale.inference.estimate import Estimate
from qrscale.inference.panel import Panel
from qrscale.inference.sandwich import inverse
from qrscale.inference.within import linearised
from qrscale.inputs.messages import listing
from qrscale.inputs.sample import Sample
from qrscale.models import solve_sample, without_effects


class Halves:
    """The earlier and the later rows of each level of the largest factor."""

    def __init__(self, panel: Panel, periods: np.ndarray) -> None:
        """`periods` orders the rows that have weight."""
        self.panel, order = panel, np.lexsort((periods, panel.level))
        level, sizes = panel.level[order], np.bincount(panel.level)
        place = np.arange(len(order)) - (sizes.cumsum() - sizes)[level]
        # The middle row of an odd number joins either half in turn.
        self.later = np.empty(len(order), bool)
        self.later[order] = 2 * place + level % 2 >= sizes[level]
        self.halves = [self._fitted(own) for own in (~self.later, self.later)]
        self.shift = panel.rows.coef - np.mean([half.rows.coef for half in self.halves], axis=0)

    def _fitted(self, own: np.ndarray) -> Panel:
        estimate = self.panel.estimate
        assert isinstance(estimate.sample, Sample)
        if not own.any():
            raise ValueError("the jackknife needs levels of several rows")
        sample = estimate.sample.take(np.arange(estimate.sample.n_rows)[self.panel.used][own])
        options = replace(estimate.options, progress=False)
        solution, effects = without_effects(
            solve_sample(sample, estimate.tau, options), len(sample.names)
        )
        if (lost := np.isnan(solution.coef).any(axis=0)).any():
            names = listing([sample.names[j] for j in np.flatnonzero(lost)])
            raise ValueError(
                f"the jackknife needs columns to vary in both halves of the levels, unlike {names}"
            )
        if not solution.exact.all():
            raise ValueError("the jackknife's fit to half of the rows could not be proven")
        return Panel(Estimate(sample, estimate.tau, solution.coef, options, effects))

    def scores(
        self, t: int, se: str | None, rule: str, scores: np.ndarray, bread: np.ndarray
    ) -> np.ndarray:
        """The fit's scores (n, p), changed so that `bread` times them moves the jackknife."""
        if np.isnan(bread).any():
            return scores
        scores = 2 * scores
        for half, own in zip(self.halves, (~self.later, self.later), strict=True):
            rows = half.rows
            found = linearised(half, t, bandwidth(rows.tau[t], rows.n, rule).item(), se)
            theirs = np.linalg.solve(bread, rows.basis @ inverse(found.hessian[None])[0])
            scores[np.flatnonzero(own)[half.used]] -= (
                found.psi[:, None] * found.Z @ theirs.T * (self.panel.rows.unit / rows.unit / 2)
            )
        return scores
