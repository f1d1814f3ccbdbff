"""Choosing the backend, from the shape of the problem."""

from dataclasses import replace
from importlib import import_module

from qrscale.backend import choose_backend
from qrscale.backend.memory import require_memory
from qrscale.backend.numpy_linalg import LARGE_ORDER
from qrscale.design.constraints import Inequalities
from qrscale.inputs.options import Options
from qrscale.inputs.sample import Sample, Stream
from qrscale.screening.plan import band_rows
from qrscale.screening.solver import Solver, numpy_seconds

RESULT_COPIES = 3  # of the coefficients, that exist at once
SQUARE_COPIES = 10  # of a p x p matrix
NARROW = 48  # columns up to which compiled programs beat NumPy on a CPU: then BLAS does the work
SAVED = 1 / 3  # of the time, by them
CALL_SECONDS = 1.5e-3  # that NumPy takes however little there is to do


def solver_for_sample(options: Options, members: int, sample: Sample | Stream) -> Solver:
    if isinstance(sample, Stream) and options.backend == "auto":
        options = replace(options, backend="numpy")  # reading takes longer than either's sums
    return solver_for(options, members, sample.n_rows, len(sample.names))


def solver_for(
    options: Options, members: int, rows: float, columns: int, regular: bool = True
) -> Solver:
    """For `regular` members, all of one shape, JAX compiles once."""
    solved = min(rows, 2 * band_rows(columns)) if options.preprocess else rows
    numbers = columns * (RESULT_COPIES * members + SQUARE_COPIES * columns)
    require_memory(8 * numbers, f"fitting {members:,} problems of {columns:,} columns")
    sweeping = 1e-9 * rows * (15 + columns / 2) * members ** (0.75 if solved < rows else 1)
    seconds = CALL_SECONDS + sweeping + members * numpy_seconds(solved, columns)
    shape = (
        members,
        rows,
        columns,
        options.method,
        options.preprocess,
        options.tol is None,
        options.is_free,
    )
    saved = SAVED * (regular and columns <= NARROW)
    backend = choose_backend(options.backend, shape, seconds, saved, options.progress)
    if columns >= LARGE_ORDER:  # a BLAS that loads during the call could not be held to one thread
        import_module("scipy.linalg")
    return Solver(backend, options.method, Inequalities.of(options.constraints))
