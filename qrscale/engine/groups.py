"""Many designs at once: small ones in slices of like size, long ones screened one by one."""

import numpy as np

from qrscale.backend.primitives import Array, gather_rows
from qrscale.direct import Solution, Solver, Task
from qrscale.direct.kernel import store
from qrscale.engine import lasso
from qrscale.engine.plan import solver_for
from qrscale.engine.single import solve_design
from qrscale.problem.options import Options
from qrscale.problem.whitening import require_usable, whiten_by_qr, whiten_stack
from qrscale.screening import Members
from qrscale.screening.newton import least_band

# From this many rows times quantiles, a group repays the fixed cost of screening it alone.
SCREENED_ALONE = 2**14


def solve_stack(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit y (B, n) on X (B, n, p) or a shared (n, p), with weights (n,) or (B, n)."""
    (count, n), p, k = y.shape, X.shape[-1], len(tau)
    solver = solver_for(options, count * k, n, p)
    if X.ndim == 2 and (weights is None or weights.ndim == 1):
        members = Members(np.tile(tau, count), np.arange(count).repeat(k))
        solution = solve_design(X, y, weights, members, solver, options, penalty)
        return Solution(*(field.reshape(count, k, *field.shape[1:]) for field in solution))
    w = None if weights is None else np.broadcast_to(weights, y.shape).ravel()
    with solver.backend.scope():
        rows = solver.backend.place(X).reshape(-1, p)
    groups = _Groups(rows, y.ravel(), w, np.arange(count + 1) * n, penalty)
    return groups.solve(tau, solver, options)


def solve_groups(
    X: Array,
    y: np.ndarray,
    weights: np.ndarray | None,
    bounds: np.ndarray,
    tau: np.ndarray,
    options: Options,
    penalty: np.ndarray | None = None,
) -> Solution:
    """Fit rows sorted by group, where group g is bounds[g] : bounds[g + 1]."""
    count = len(bounds) - 1
    solver = solver_for(options, count * len(tau), len(X) / max(count, 1), X.shape[1])
    with solver.backend.scope():
        X = solver.backend.place(X)
    return _Groups(X, y, weights, np.asarray(bounds), penalty).solve(tau, solver, options)


class _Groups:
    """Rows sorted by group. X repeats if it is shorter than y, as a shared design does."""

    def __init__(
        self,
        X: Array,
        y: np.ndarray,
        w: np.ndarray | None,
        bounds: np.ndarray,
        penalty: np.ndarray | None,
    ) -> None:
        self.X, self.y, self.w, self.bounds = X, y, w, bounds
        self.penalty = penalty if penalty is not None and penalty.any() else None
        self.sizes, self.p = np.diff(bounds), X.shape[1]
        self.extra, self.extra_w = np.zeros((0, self.p)), np.zeros((1, 0))
        if self.penalty is not None:
            self.scales = lasso.column_scales(np.asarray(X))
            self.extra, self.extra_w = lasso.penalty_rows(self.scales, self.penalty[None])

    def solve(self, tau: np.ndarray, solver: Solver, options: Options) -> Solution:
        shape = len(self.sizes), len(tau)
        unknown = np.full((2, *shape), np.nan)
        solution = Solution(
            np.full((*shape, self.p), np.nan), *unknown, *np.zeros((2, *shape), bool)
        )
        live = self.sizes > 0
        if self.w is not None:
            live = np.diff(np.concatenate([[0], np.cumsum(self.w > 0)])[self.bounds]) > 0
        long = self.sizes >= max(SCREENED_ALONE / len(tau), 6 * least_band(self.p))
        alone = live & long & options.preprocess
        together = np.flatnonzero(live & ~alone)
        with solver.backend.scope():
            for groups, kept, whiteners in self._by_rank(together, solver):
                if not kept.any():
                    alone[groups] = True
                    continue
                part = self._solve_together(groups, whiteners, tau, solver, options.tol)
                coef = np.where(kept[:, None], part.coef, np.nan)
                part = part._replace(coef=coef, unique=part.unique & kept.all(-1)[:, None])
                store(solution, groups, part)
        members = Members(tau, np.zeros(len(tau), int))
        for group in np.flatnonzero(alone):
            X, y, w = self._rows(group)
            part = solve_design(X, y[None], w, members, solver, options, self.penalty)
            store(solution, group, part)
        return solution

    def _rows(self, group: int) -> tuple[Array, np.ndarray, np.ndarray | None]:
        rows, first = slice(*self.bounds[group : group + 2]), self.bounds[group] % len(self.X)
        w = None if self.w is None else self.w[rows]
        return self.X[first : first + self.sizes[group]], self.y[rows], w

    def _gather(self, groups: np.ndarray, size: int) -> tuple[Array, np.ndarray, np.ndarray]:
        """X (B, size, p), y and w of some groups, padded with rows of weight 0."""
        at = self.bounds[groups, None] + np.arange(size - len(self.extra))
        end = self.bounds[groups + 1, None]
        index = np.minimum(at, end - 1)
        X = gather_rows(self.X, index if len(self.X) == len(self.y) else index % len(self.X))
        y, w = self.y.take(index), (at < end) * (1.0 if self.w is None else self.w.take(index))
        if self.penalty is None:
            return X, y, w
        X = np.hstack([X, np.broadcast_to(self.extra, (len(groups), *self.extra.shape))])
        w = np.hstack([w, self.extra_w.repeat(len(groups), 0)])
        return X, np.pad(y, [(0, 0), (0, len(self.extra))]), w

    def _by_rank(
        self, groups: np.ndarray, solver: Solver
    ) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """For each rank that occurs: its groups, their kept columns and their whiteners."""
        if not len(groups):
            return []

        def work(some: np.ndarray, size: int) -> tuple[Array, Array]:
            X, _, w = self._gather(groups[some], size)
            return solver.backend.run(whiten_stack, X, w)

        sizes = self.sizes[groups] + len(self.extra)
        whiteners, trusted = solver.backend.map_members(work, sizes, self.p, "surveying")
        kept = np.ones((len(groups), self.p), bool)
        for place in np.flatnonzero(~trusted):
            X, _, w = (np.asarray(a[0]) for a in self._gather(groups[[place]], sizes[place]))
            require_usable(X)
            kept[place], whitener = whiten_by_qr(X[w > 0])
            whiteners[place, :, : whitener.shape[1]] = whitener
        ranks = kept.sum(-1)
        return [
            (groups[ranks == rank], kept[ranks == rank], whiteners[ranks == rank, :, :rank])
            for rank in np.unique(ranks)
        ]

    def _solve_together(
        self,
        groups: np.ndarray,
        whiteners: np.ndarray,
        tau: np.ndarray,
        solver: Solver,
        tol: float | None,
    ) -> Solution:
        def task(members: np.ndarray, size: int) -> Task:
            place, quantile = np.divmod(members, len(tau))
            tols = None if tol is None else np.full(len(members), tol)
            return Task(
                *self._gather(groups[place], size), tau[quantile], whiteners[place], tol=tols
            )

        flat = solver.solve(task, (self.sizes[groups] + len(self.extra)).repeat(len(tau)), self.p)
        if self.penalty is not None:
            flat = flat._replace(coef=lasso.with_true_zeros(flat.coef, self.scales, self.penalty))
        return Solution(*(field.reshape(len(groups), len(tau), *field.shape[1:]) for field in flat))
