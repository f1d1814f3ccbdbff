"""The rank of a design and its whitener, from all its rows."""

from typing import Any

import numpy as np

from qrscale.backend import Backend
from qrscale.backend.tally import Tally
from qrscale.design.block import Block
from qrscale.design.constraints import Inequalities
from qrscale.design.whitening import (
    Whitening,
    triangle,
    whiten_gram,
    whiten_triangle,
)


def whiten_rows(
    rows: Any, backend: Backend, constraints: Inequalities | None
) -> tuple[Whitening, bool]:
    """The whitening, and whether the columns are so near to collinear that it took a QR."""

    def fold(work: Any, combine: Any = np.add) -> np.ndarray:
        def on_block(block: Block) -> Tally:
            return (work(np.asarray(block.X)),)

        return rows.fold(on_block, backend, "surveying", combine)[0]

    n, p = rows.shape
    whitener, trusted = whiten_gram(fold(lambda X: X.T @ X)[None] / n)
    if trusted[0]:
        return Whitening(np.ones(p, bool), whitener[0]), False
    upper = fold(triangle, lambda a, b: triangle(np.vstack([a, b])))
    return whiten_triangle(upper, n, constraints=constraints), True
