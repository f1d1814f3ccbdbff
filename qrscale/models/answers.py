"""The solutions of many designs: short ones in slices of like size, long ones screened alone."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qrscale.backend import Array, Backend
from qrscale.backend.loops import store
from qrscale.inputs.options import Options
from qrscale.models import lasso
from qrscale.models.designs import Given, Penalised
from qrscale.models.plan import solver_for
from qrscale.models.ranks import Alike, by_rank
from qrscale.models.single import snapped, solve_design
from qrscale.screening.direct import Solution, Task
from qrscale.screening.plan import Members, worth_screening
from qrscale.screening.solver import Solver, numpy_seconds

# A design that would take this long on all its rows repays the fixed cost of screening it alone.
SCREENED_SECONDS = 0.008


class Answers:
    """A solution (B, k) for each design and quantile. One yet to be found has an infinite gap.

    The quantiles are (k,) for all designs, or (B, k).
    """

    def __init__(self, designs: Given, tau: np.ndarray, solver: Solver, options: Options) -> None:
        self.designs, self.solver, self.options = designs, solver, options
        shape = len(designs.sizes), (k := tau.shape[-1])
        self.tau = np.broadcast_to(tau, shape)
        numbers, flags = np.full((2, *shape), np.nan), np.zeros((2, *shape), bool)
        self.solution = Solution(np.full((*shape, designs.p), np.nan), *numbers, *flags)
        self.solution.gap[designs.weighted > 0] = np.inf
        self.long = numpy_seconds(k, designs.p) * designs.sizes >= SCREENED_SECONDS
        self.long &= worth_screening(designs.sizes, designs.p, k) & options.preprocess
        self.long |= options.joint is not None  # a design's quantiles are then one problem

    @property
    def waiting(self) -> np.ndarray:
        return np.isinf(self.solution.gap)

    def solve_all(self) -> None:
        self.solve_afresh(self.waiting, self.solver.backend)

    def solve_afresh(self, wanted: np.ndarray, backend: Backend) -> None:
        """Solve the members of a mask (B, k), with no start."""
        alone, solver = wanted.any(1), replace(self.solver, backend=backend)
        for alike in by_rank(
            self.designs, np.flatnonzero(alone & ~self.long), backend, solver.constraints
        ):
            self._solve_together(alike, wanted[alike.groups], solver)
            alone[alike.groups] = False
        shapes = set(zip(self.designs.weighted[alone], wanted[alone].sum(1), strict=True))
        for group in np.flatnonzero(alone).tolist():
            (X, y, w), tau = self.designs.one(group), self.tau[group, wanted[group]]
            if len(shapes) > 1 and self.options.backend != "numpy":  # each would be compiled for
                solver = solver_for(replace(self.options, backend="auto"), len(tau), *X.shape)
            found = solve_design(X, y[None], w, Members.at(tau), solver, self.options, None)
            store(self.solution, (group, wanted[group]), found)

    def _solve_together(self, alike: Alike, wanted: np.ndarray, solver: Solver) -> None:
        (place, quantile), tol = wanted.nonzero(), self.options.tol
        designs, groups = alike.designs, alike.groups[place]
        levels = self.tau[groups, quantile]

        def task(members: np.ndarray, size: int) -> Task:
            rows, tau = designs.gather(groups[members], size), levels[members]
            tols = None if tol is None else np.full(len(members), tol)
            return Task(*rows, tau, alike.whiteners[place[members]], tol=tols)

        found = solver.solve(task, designs.sizes[groups], designs.p)
        alike.store(self.solution, place, quantile, found)


def solve_designs(
    designs: Given,
    X: Array,
    tau: np.ndarray,
    solver: Solver,
    options: Options,
    penalty: np.ndarray | None,
    fill: Callable[[Answers], None] = Answers.solve_all,
) -> Solution:
    """Fit designs made of the rows of X, in the order and from the starts that `fill` chooses."""
    if penalty is None or not penalty.any():
        fill(answers := Answers(designs, tau, solver, options))
        return snapped(answers.solution, options)
    scales = lasso.column_scales(np.asarray(X).reshape(-1, designs.p))
    fill(answers := Answers(Penalised(designs, scales, penalty, options), tau, solver, options))
    solution = snapped(answers.solution, options)
    return solution._replace(coef=lasso.with_true_zeros(solution.coef, scales, penalty))
