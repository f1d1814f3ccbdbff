"""Which terms a figure draws, and their axes."""

import textwrap
from collections import Counter
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from qrscale.inputs.messages import counted, listing
from qrscale.results.terms import INTERCEPT, Term, positions, read_labels, terms_of

PANEL_INCHES = (3.0, 2.2)
TITLE_WIDTH = 32  # characters that fit over a panel
MOST_PANELS = 16  # that can be read on a page


class Panels(NamedTuple):
    """A request that has been checked, so that a mistake opens no figure."""

    chosen: list[int]
    titles: list[str]
    left_out: Counter[str]  # how many terms of each family
    ax: Any  # the caller's own, with one for each term

    @classmethod
    def of(cls, result: Any, usual: np.ndarray, columns: Any, labels: Any, ax: Any) -> Panels:
        """Without `columns`, the `usual` terms, as far as there is room."""
        terms, left_out = terms_of(result), Counter[str]()
        chosen = positions(terms, np.flatnonzero(usual) if columns is None else columns, "columns")
        if not chosen:
            raise ValueError("there are no columns to draw")
        if columns is None and (ax is None or np.size(ax) != len(chosen)):
            asked, chosen = chosen, _foremost(terms, chosen)
            left_out.update(terms[j].family for j in asked if j not in chosen)
        if ax is not None and np.size(ax) != len(chosen):
            count = len(chosen)
            raise ValueError(f"ax must hold {count} axes, one for each column; got {np.size(ax)}")
        if labels is None:
            return cls(chosen, [terms[j].name for j in chosen], left_out, ax)
        labels = read_labels(labels, terms)
        return cls(chosen, [terms[j].label(labels) for j in chosen], left_out, ax)

    def opened(self) -> np.ndarray:
        axes = grid_of_axes(len(self.chosen)) if self.ax is None else np.ravel(self.ax)
        for panel, title in zip(axes, self.titles, strict=True):
            panel.set_title(textwrap.fill(title, TITLE_WIDTH), fontsize="medium", parse_math=False)
        if self.left_out and self.ax is None:
            names = [
                name + f" ({counted(count, 'term')})" * (count > 1)
                for name, count in self.left_out.items()
            ]
            style = {"fontsize": "small", "color": "0.35", "wrap": True, "parse_math": False}
            axes[0].figure.suptitle(f"Not shown: {listing(names, str)}", **style)
        return axes


def grid_of_axes(count: int, inches: tuple[float, float] = PANEL_INCHES) -> np.ndarray:
    across = count if count <= 3 else int(np.ceil(count**0.5))
    down = -(-count // across)
    size = across * inches[0], down * inches[1] + 0.8
    figure = plt.figure(figsize=size, layout="constrained")
    return np.array([figure.add_subplot(down, across, place + 1) for place in range(count)])


def _foremost(terms: list[Term], chosen: list[int]) -> list[int]:
    """The largest categories make way first, as they are mostly controls; then the last terms."""
    for family, count in Counter(terms[j].family for j in chosen).most_common():
        rest = [j for j in chosen if terms[j].family != family]
        if (
            len(chosen) <= MOST_PANELS
            or count == 1
            or all(terms[j].name == INTERCEPT for j in rest)
        ):
            break
        chosen = rest
    return chosen[:MOST_PANELS]
