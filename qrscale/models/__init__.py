"""From checked arrays to proven solutions, for one design or many.

A column dropped as collinear gets NaN coefficients. To save a pass, X is not checked beforehand:
NaN or infinity in it raises `NonFiniteDesign` here.
"""

from qrscale.models.groups import solve_each, solve_groups, solve_reweighted, solve_stack
from qrscale.models.single import solve_quantiles, solve_sample, without_effects
from qrscale.models.windows import solve_windows
from qrscale.screening.direct import Solution

__all__ = [
    "Solution",
    "solve_each",
    "solve_groups",
    "solve_quantiles",
    "solve_reweighted",
    "solve_sample",
    "solve_stack",
    "solve_windows",
    "without_effects",
]
