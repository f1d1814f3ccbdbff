"""Portnoy-Koenker preprocessing: solve on the few rows whose side is in doubt, prove on all."""

from qrscale.screening.rounds import solve_table
from qrscale.screening.table import Members, Table

__all__ = ["Members", "Table", "solve_table"]
