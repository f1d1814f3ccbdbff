"""Words for errors, warnings and headings."""

from collections.abc import Callable, Sequence
from typing import Any

NAMES_LISTED = 8  # a message stays one readable line


def listing(items: Sequence[Any], show: Callable[[Any], str] = repr) -> str:
    """The first few items, for a message."""
    more = len(items) - NAMES_LISTED
    return ", ".join(map(show, items[:NAMES_LISTED])) + (f" and {more:,} more" if more > 0 else "")


def counted(count: Any, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def place(position: Sequence[Any], name: str, columns: Sequence[str] = (), rows: Any = None) -> str:
    """Words for one entry of an argument. `rows` labels the rows, `columns` the last axis."""
    position = [int(i) for i in position]
    if columns:
        name = f"column {columns[position.pop()]!r} of {name}"
    if not position:
        return name
    row = position.pop()
    problem = f" of problem {position[0]}" if position else ""
    return f"{name}, at row {row if rows is None else rows[row]}{problem},"
