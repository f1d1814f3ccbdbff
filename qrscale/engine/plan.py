"""Choosing the backend, from the size of the problem alone."""

from qrscale.backend import choose_backend
from qrscale.direct import Solver
from qrscale.problem.options import Options
from qrscale.screening.newton import least_band


def solver_for(options: Options, members: int, rows: float, columns: int) -> Solver:
    solved = min(rows, 3 * least_band(columns)) if options.preprocess else rows
    # NumPy's nanoseconds for each row of each member, fitted to the benchmarks.
    nanoseconds = rows * (20 + columns / 2) + solved * (600 + columns * (20 + columns / 2))
    backend = choose_backend(options.backend, 1e-9 * members * nanoseconds, options.progress)
    return Solver(backend, options.method)
