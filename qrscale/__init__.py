"""Exact linear quantile regression at scale."""

from qrscale import forks  # noqa: F401

# So that the command's help needs neither NumPy nor JAX.
lazy from qrscale.api import decompose, fit, fit_batch, iv, lasso_path, rolling, rq
lazy from qrscale.expectiles import expectile
lazy from qrscale.loading import load
lazy from qrscale.quantile_process import process
lazy from qrscale.results.batch import Batch
lazy from qrscale.results.comparison import table
lazy from qrscale.results.fit import Fit
lazy from qrscale.results.stored import _restore  # noqa: F401
lazy from qrscale.traceable import solve

__version__ = "0.2.0"

__all__ = [
    "Batch",
    "Fit",
    "decompose",
    "expectile",
    "fit",
    "fit_batch",
    "iv",
    "lasso_path",
    "load",
    "process",
    "rolling",
    "rq",
    "solve",
    "table",
]
