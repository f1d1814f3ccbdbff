"""Portnoy-Koenker preprocessing: solve on the few rows whose side is in doubt, prove on all."""

from qrscale.screening.rounds import Start, solve_table, worth_screening
from qrscale.screening.table import Members, Table

__all__ = ["Members", "Start", "Table", "solve_table", "worth_screening"]
