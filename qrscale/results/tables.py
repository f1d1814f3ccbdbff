"""One table of strings as text, HTML, Markdown or LaTeX. Every cell stays text."""

import re
import shutil
import textwrap
from collections.abc import Sequence
from html import escape
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

DIGITS = 4  # significant ones, in inference
COEF_DIGITS = 6
GUTTER = 2
PLAIN_BELOW = 1e9  # prices and incomes read better without an exponent
LATEX_NOTE_WIDTH = 90  # characters; a tabular does not wrap its cells
LATEX_ESCAPES = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        # After a line break, a bracket or a star would be read as its argument.
        **{character: "{" + character + "}" for character in "[]*"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
    }
)
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$]")
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def numbers(values: np.ndarray, digits: int) -> np.ndarray:
    """The values as strings with so many significant digits."""
    if not isinstance(digits, Integral) or digits < 1:
        raise ValueError(f"digits must be a whole number, at least 1; got {digits!r}")

    def written(value: float) -> str:
        if 10**digits <= abs(value) < PLAIN_BELOW:
            return f"{value:.0f}"
        return f"{value + 0.0:.{digits}g}"  # + 0.0 turns -0 into 0

    return np.array([written(value) for value in values.flat]).reshape(values.shape)


def tau_labels(tau: Any) -> list[str]:
    return [f"tau={level:.10g}" for level in np.ravel(tau)]


def one_line(text: str) -> str:
    return CONTROL_CHARACTERS.sub(" ", text)


class Table(NamedTuple):
    heading: list[str]
    header: list[str]
    body: list[list[str]]  # the first cell of a row is its label
    footer: list[list[str]]
    notes: list[str]

    def text(self) -> str:
        """The columns in blocks that fit the terminal."""
        rows = [list(map(one_line, row)) for row in (self.header, *self.body, *self.footer)]
        margin, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        room = shutil.get_terminal_size().columns
        blocks: list[list[str]] = []
        for j, width in enumerate(widths, start=1):
            if not blocks or len(blocks[-1][0]) + GUTTER + width > room:
                blocks.append([row[0].ljust(margin) for row in rows])
            for i, row in enumerate(rows):
                blocks[-1][i] += row[j].rjust(GUTTER + width)
        notes = [textwrap.fill(one_line(note), room) for note in self.notes]
        parts = [list(map(one_line, self.heading)), *blocks, notes]
        return "\n\n".join("\n".join(part) for part in parts if part)

    def html(self) -> str:
        def row(cells: list[str], tag: str) -> str:
            rest = "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells[1:])
            return f"<tr><th>{escape(cells[0])}</th>{rest}</tr>"

        def paragraph(lines: list[str]) -> str:
            return f"<p>{'<br>'.join(map(escape, lines))}</p>" if lines else ""

        body = "".join(row(cells, "td") for cells in (*self.body, *self.footer))
        table = f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>"
        return paragraph(self.heading) + table + paragraph(self.notes)

    def markdown(self) -> str:
        def plain(text: str) -> str:
            return MARKDOWN_SPECIALS.sub(r"\\\g<0>", one_line(text))

        rule = [":--", *["--:"] * (len(self.header) - 1)]
        rows = (self.header, rule, *self.body, *self.footer)
        table = "\n".join(f"| {' | '.join(map(plain, row))} |" for row in rows)
        return "\n\n".join([table, *map(plain, self.heading[1:] + self.notes)]) + "\n"

    def latex(self) -> str:
        def plain(text: str) -> str:
            return one_line(text).translate(LATEX_ESCAPES)

        def row(cells: list[str]) -> str:
            values = (re.sub(r"(?<!\w)-", "$-$", plain(cell)) for cell in cells[1:])
            return " & ".join([plain(cells[0]), *values]) + r" \\"

        width = len(self.header)
        notes = [
            line
            for note in self.heading[1:] + self.notes
            for line in textwrap.wrap(note, LATEX_NOTE_WIDTH)
        ]
        lines = [
            rf"\begin{{tabular}}{{l{'r' * (width - 1)}}}",
            r"\toprule",
            row(self.header).replace("tau=", r"$\tau$ = "),
            r"\midrule",
            *map(row, self.body),
            *([r"\midrule", *map(row, self.footer)] if self.footer else []),
            r"\bottomrule",
            *(rf"\multicolumn{{{width}}}{{l}}{{\footnotesize {plain(line)}}} \\" for line in notes),
            r"\end{tabular}",
        ]
        return "\n".join(lines) + "\n"


def of_coefficients(
    heading: list[str], rows: Sequence[str], columns: Sequence[str], values: np.ndarray
) -> Table:
    body = np.column_stack([rows, numbers(values, COEF_DIGITS)]).tolist()
    return Table(heading, ["", *columns], body, [], [])
