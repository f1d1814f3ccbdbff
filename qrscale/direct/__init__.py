"""Solving batches on all the rows they are given: a method, the exact finish, the proof."""

from qrscale.direct.kernel import Solution, Task
from qrscale.direct.solver import Ragged, Solver, of_members

__all__ = ["Ragged", "Solution", "Solver", "Task", "of_members"]
