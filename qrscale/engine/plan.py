"""Choosing the backend, from the size of the problem alone."""

from dataclasses import replace

from qrscale.backend import choose_backend
from qrscale.direct.solver import Solver, numpy_seconds
from qrscale.problem.options import Options
from qrscale.problem.sample import Sample, Stream
from qrscale.screening.newton import least_band

WIDE = 128  # columns from which BLAS's threads speed up one problem's matrix products


def solver_for_sample(options: Options, members: int, sample: Sample | Stream) -> Solver:
    if isinstance(sample, Stream) and options.backend == "auto":
        options = replace(options, backend="numpy")  # reading takes longer than either's sums
    return solver_for(options, members, sample.n_rows, len(sample.names))


def solver_for(options: Options, members: int, rows: float, columns: int) -> Solver:
    solved = min(rows, 3 * least_band(columns)) if options.preprocess else rows
    sweeping = 1e-9 * rows * (15 + columns / 2)
    seconds = members * (sweeping + numpy_seconds(solved, columns))
    backend = choose_backend(options.backend, seconds, options.progress)
    backend = replace(backend, threaded_blas=members == 1 and columns >= WIDE)
    return Solver(backend, options.method)
