"""Whether constraints can all hold, by the exact simplex on their total violation."""

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.primitives import EPS, powers_of_two
from qrscale.design.constraints import Inequalities, owners
from qrscale.design.whitening import whiten_by_qr
from qrscale.inputs.constraints import Constraints
from qrscale.inputs.messages import listing
from qrscale.screening.direct import Task, solve_with_dual

ROUNDINGS = 4  # of a constraint's terms: as in 0.1 + 0.2 = 0.3, less is no violation
BEARING = 1e-9  # a constraint with a smaller dual takes no part in a conflict


def require_feasible(constraints: Constraints) -> None:
    """The duals of the least violation are Farkas's proof, so they name those in conflict."""
    inequalities = Inequalities.of(constraints)
    assert inequalities
    (matrix,), (bound,) = inequalities
    matrix = matrix / powers_of_two(matrix)
    units = powers_of_two(matrix.T)
    matrix, bound = matrix / units[:, None], bound / units
    conflicting = ~matrix.any(axis=1) & (bound > 0)
    if not (conflicting.any() or _is_plainly_met(matrix, bound)):
        conflicting = _conflict(matrix, bound)
    if conflicting.any():
        labels = dict.fromkeys(constraints.labels[i] for i in owners(constraints)[conflicting])
        raise ValueError(f"constraints cannot all hold; in conflict are {listing(list(labels))}")


def _is_plainly_met(matrix: np.ndarray, bound: np.ndarray) -> bool:
    """By the shortest coefficients that just meet the constraints that 0 does not."""
    coef = np.linalg.lstsq(matrix[bound > 0], bound[bound > 0])[0]
    rounding = ROUNDINGS * EPS * (abs(matrix) @ abs(coef) + abs(bound))
    return bool((matrix @ coef >= bound - rounding).all())


def _conflict(matrix: np.ndarray, bound: np.ndarray) -> np.ndarray:
    ones, start = np.ones((1, len(bound))), np.zeros((1, matrix.shape[1]))
    with Backend().scope():
        whitener = whiten_by_qr(matrix).whitener[None]
        # At tau = 1, a row costs only what it lies above the plane.
        task = Task(matrix[None], bound[None], ones, np.ones(1), whitener, start)
        solution, (dual,) = solve_with_dual(task, method="simplex")
    terms = dual @ (abs(matrix) @ abs(solution.coef[0]) + abs(bound))
    return (dual > BEARING) & (dual @ bound > ROUNDINGS * EPS * terms) & solution.exact[0]
