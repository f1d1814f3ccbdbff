"""Portnoy-Koenker preprocessing: solve on the few rows whose side is in doubt, prove on all."""

from qrscale.screening.resident import ResidentTable
from qrscale.screening.rounds import Start, solve_table, worth_screening
from qrscale.screening.streamed import StreamedTable
from qrscale.screening.table import Members, Table

__all__ = [
    "Members",
    "ResidentTable",
    "Start",
    "StreamedTable",
    "Table",
    "solve_table",
    "worth_screening",
]
