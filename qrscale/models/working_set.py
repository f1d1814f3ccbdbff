"""The lasso on a wide design, solved on the few columns that may leave 0.

A column can stay at 0 if its product with the dual of the others' solution is under its penalty.
"""

import numpy as np

from qrscale.backend import Array
from qrscale.backend.loops import joined
from qrscale.design.whitening import require_usable, whiten
from qrscale.inputs.options import Options
from qrscale.inputs.sparsity import is_sparse
from qrscale.models import lasso
from qrscale.screening.direct import Solution, Task, approximate, solve_with_dual
from qrscale.screening.plan import Members
from qrscale.screening.solver import Solver, of_members
lazy from qrscale.models.sparse import SparseProblem

LEAST_COLUMNS = 200  # fewer are solved sooner all at once
COLUMNS_PER_ROW = 0.25  # and so are fewer than this, since screening then spares most rows
LEAST_JOINING = 64  # columns in a round: fewer make it hardly cheaper
NEARLY = 0.85  # of its penalty: a column whose product is this large may yet leave 0
LOOSE_ROUNDS = 6  # more seldom find a column that the first exact round would not
LOOSE_TOL = 0.05  # a looser dual misses columns, and a tighter one costs an exact one's time
CHAINS = 2  # of a path, for the threads: every other penalty is nearly as good a start
NEAR = 0.6  # of the penalty before: after a longer step, far too many columns would seem likely
MARGIN = 1e-7  # of the largest product that a column could have: far above the dual's rounding


def is_wide(rows: int, penalty: np.ndarray | None, options: Options) -> bool:
    """JAX takes all columns at once, since it would compile again for every set."""
    if penalty is None or options.backend == "jax" or not (options.preprocess and options.is_free):
        return False
    return int((penalty > 0).sum(-1).min()) >= max(LEAST_COLUMNS, COLUMNS_PER_ROW * rows)


def solve_wide(
    X: Array,
    y: np.ndarray,
    w: np.ndarray,
    penalty: np.ndarray,
    members: Members,
    solver: Solver,
) -> Solution:
    """y is (1 or R, n), w is (n,) and penalty is (1 or R, p)."""
    require_usable(X.data if is_sparse(X) else X)
    method = "ipm" if solver.method == "auto" else solver.method

    def solve(chain: np.ndarray) -> Solution:
        solutions, before = [], np.inf
        dual: np.ndarray | None = None
        for one in (members.take([member]) for member in chain):
            own_y, own_penalty = (of_members(part, one.variant)[0] for part in (y, penalty))
            near, before = dual if own_penalty.sum() >= NEAR * before else None, own_penalty.sum()
            solution, dual = Lasso(X, own_y, w, own_penalty, one.tau).solve(method, near)
            solutions.append(solution)
        return joined(solutions)

    # Along a path, the dual at one penalty shows the columns of the next.
    strength = np.broadcast_to(of_members(penalty.sum(1), members.variant), members.tau.shape)
    order = np.lexsort((-strength, members.tau))
    paths = np.split(order, np.flatnonzero(np.diff(members.tau[order]) + (len(y) > 1)) + 1)
    chains = [path[at::CHAINS] for path in paths for at in range(min(CHAINS, len(path)))]
    solution = joined(solver.backend.map(solve, chains, "solving"))
    return Solution(*(field[np.concatenate(chains).argsort()] for field in solution))


class DenseProblem:
    """One member on rows (m, p), for a caller that needs its dual."""

    def __init__(self, X: np.ndarray, y: np.ndarray, w: np.ndarray, tau: np.ndarray) -> None:
        self.kept, whitener = whiten(X)
        self.task = Task(X[None], y[None], w[None], tau, whitener[None])

    def loose_dual(self) -> np.ndarray:
        return approximate(self.task._replace(tol=np.array([LOOSE_TOL])), method="ipm").dual[0]

    def solve(self, method: str) -> tuple[Solution, np.ndarray]:
        solution, dual = solve_with_dual(self.task, method=method)
        return solution._replace(coef=np.where(self.kept, solution.coef, np.nan)), dual[0]


class Lasso:
    def __init__(
        self, X: Array, y: np.ndarray, w: np.ndarray, penalty: np.ndarray, tau: np.ndarray
    ) -> None:
        self.X, self.y, self.w, self.penalty, self.tau = X, y, w, penalty, tau
        self.scales, self.margins = lasso.column_scales(X), MARGIN * w @ abs(X)

    def solve(self, method: str, near: np.ndarray | None) -> tuple[Solution, np.ndarray]:
        """Also its dual (n,), given that of a problem `near` this one."""
        chosen = self._likely_columns(near)
        while True:
            solution, dual = self._problem(chosen).solve(method)
            products = abs(dual[: len(self.y)] @ self.X)
            if not solution.exact[0] or (products + self.margins < self.penalty)[~chosen].all():
                break
            chosen = self._widened(chosen, products + self.margins)
        coef = np.zeros((1, len(chosen)))
        coef[:, chosen] = solution.coef
        coef = lasso.with_true_zeros(coef, self.scales, self.penalty)
        unique = solution.unique & ~np.isnan(coef).any()
        return solution._replace(coef=coef, unique=unique), dual[: len(self.y)]

    def _likely_columns(self, near: np.ndarray | None) -> np.ndarray:
        """Loose solutions cost little, and their duals already show which columns matter."""
        if near is not None:
            return self._widened(self.penalty == 0, abs(near @ self.X), len(self.y))
        dual = self.w * (self.tau - (self.y < np.quantile(self.y, self.tau)))
        chosen = self._widened(self.penalty == 0, abs(dual @ self.X))
        for _ in range(LOOSE_ROUNDS):
            products = abs(self._problem(chosen).loose_dual()[: len(self.y)] @ self.X)
            settled = (products < self.penalty)[~chosen].all()
            chosen = self._widened(chosen & ~(products < NEARLY * self.penalty), products)
            if settled:
                break
        return chosen

    def _widened(
        self, chosen: np.ndarray, products: np.ndarray, most: int = LEAST_JOINING
    ) -> np.ndarray:
        """With the columns whose products exceed their penalties most, or nearly reach them."""
        (wanted,) = np.nonzero(~chosen & (products >= NEARLY * self.penalty))
        ranked = wanted[np.argsort(-products[wanted] / self.penalty[wanted])]
        chosen = chosen.copy()
        chosen[ranked[: max(most, chosen.sum())]] = True
        chosen[np.argmax(self.penalty)] = True  # so that there is a column to solve for
        return chosen

    def _problem(self, chosen: np.ndarray) -> DenseProblem | SparseProblem:
        """With the other columns held at 0."""
        X, scales, penalty = self.X[:, chosen], self.scales[chosen], self.penalty[None, chosen]
        w = np.append(self.w, lasso.penalty_weights(scales, penalty, X, self.w))
        X = lasso.with_penalty_rows(X, self.w, scales, penalty)
        y = np.pad(self.y, (0, len(w) - len(self.y)))
        return (SparseProblem if is_sparse(X) else DenseProblem)(X, y, w, self.tau)
