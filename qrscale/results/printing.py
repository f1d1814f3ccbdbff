"""Tables of coefficients, for a terminal and for a notebook."""

import shutil
from collections.abc import Sequence
from html import escape

import numpy as np

GUTTER = 2


def formatted(values: np.ndarray) -> list[list[str]]:
    return [[f"{value + 0.0:.6g}" for value in row] for row in values]  # + 0.0 turns -0 into 0


def as_text(
    heading: Sequence[str], rows: Sequence[str], columns: Sequence[str], values: np.ndarray
) -> str:
    """A table under its heading, cut into blocks that fit the terminal."""
    labels, cells = ["", *rows], [list(columns), *formatted(values)]
    margin = max(map(len, labels))
    width = GUTTER + max(len(cell) for row in cells for cell in row)
    per_block = max(1, (shutil.get_terminal_size().columns - margin) // width)
    lines = list(heading)
    for start in range(0, len(columns), per_block):
        lines.append("")
        for label, row in zip(labels, cells, strict=True):
            block = row[start : start + per_block]
            lines.append(label.ljust(margin) + "".join(cell.rjust(width) for cell in block))
    return "\n".join(lines)


def as_html(
    heading: Sequence[str], rows: Sequence[str], columns: Sequence[str], values: np.ndarray
) -> str:
    import pandas as pd

    table = pd.DataFrame(formatted(values), list(rows), list(columns)).to_html()
    return f"<p>{'<br>'.join(map(escape, heading))}</p>{table}"
