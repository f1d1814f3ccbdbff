"""One table of strings as text, HTML, Markdown or LaTeX, drawn by tabulate."""

import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
lazy from tabulate import SEPARATING_LINE, DataRow, Line, TableFormat, tabulate

from qrscale.results import markup

DIGITS = 4  # significant ones, in inference
COEF_DIGITS = 6
PLAIN_BELOW = 1e9  # prices and incomes read better without an exponent
GUTTER = "  "
SCREEN_ROWS = 44  # of a printed table, which with its heading and notes then takes about 50 lines
FRAME_LINES = 3  # of each block: its header, a rule and a blank line
FEWEST_COLUMNS = 3  # of a shortened table: both tails and the middle
GAP = "..."
TAU = re.compile(r"^tau=(?=[\d.e-]+$)")
LEVEL = re.compile(r"\[.*?\]|: .*")  # what tells a category's dummies apart
STYLE = """<style>
table.qrscale {border-collapse: collapse; font-variant-numeric: tabular-nums}
table.qrscale tr > * {padding: .1em .6em; text-align: center; white-space: nowrap}
table.qrscale tr > :first-child {text-align: left}
table.qrscale > :is(thead, tbody) {border-block: 1px solid}
table.qrscale th {font-weight: normal}
table.qrscale th[colspan] div {border-bottom: 1px solid}
table.qrscale .head {display: inline-block; text-align: right}
table.qrscale .tail {display: inline-block; text-align: left}
table.qrscale caption {caption-side: bottom; text-align: left; font-size: 85%; padding-top: .3em}
</style>"""

type Rows = list[list[str]]  # the first cell of each is its label, or empty if it goes on


def numbers(values: np.ndarray, digits: int) -> np.ndarray:
    """The values as strings with so many significant digits."""
    if not isinstance(digits, Integral) or digits < 1:
        raise ValueError(f"digits must be a whole number, at least 1; got {digits!r}")

    def written(value: float) -> str:
        if 10**digits <= abs(value) < PLAIN_BELOW:
            return f"{value:.0f}"
        return f"{value:z.{digits}g}"

    return np.array([written(value) for value in values.flat]).reshape(values.shape)


def tau_labels(tau: Any) -> list[str]:
    return [f"tau={level:.10g}" for level in np.ravel(tau)]


class Table(NamedTuple):
    heading: list[str]  # the title, which a document leaves to its own caption, and then facts
    header: list[str]
    body: Rows
    footer: Rows
    notes: list[str]
    groups: Sequence[str] = ()  # above the header; equal neighbours are joined
    complete: str = "to_frame()"  # where to find what a screen has no room for

    def text(self) -> str:
        """As much as fits on one screen."""
        short = self._replace(body=_thinned(self.body, SCREEN_ROWS - len(self.footer)))
        columns, height = len(self.header) - 1, len(short.body) + len(short.footer) + FRAME_LINES
        blocks = short._blocks()
        if len(blocks) > 1 and len(blocks) * height > SCREEN_ROWS:
            short = short._narrowed(max(map(len, blocks)))
        terms, kept = (sum(row[0] not in ("", GAP) for row in own.body) for own in (self, short))
        counts = {"columns": (len(short.header) - 1, columns), "rows": (kept, terms)}
        if cut := [
            f"{few:,} of {every:,} {of}" for of, (few, every) in counts.items() if few < every
        ]:
            note = f"Only {' and '.join(cut)} are shown; {self.complete} has all."
            short = short._replace(notes=[*self.notes, note])
        return short.whole_text()

    def whole_text(self) -> str:
        """The columns in blocks that fit the terminal."""
        grids = [self._with_columns(block)._grid() for block in self._blocks()]
        room = shutil.get_terminal_size().columns
        notes = [textwrap.fill(markup.plain(note), room) for note in self.notes]
        parts = ["\n".join(map(markup.plain, self.heading)), *grids, "\n".join(notes)]
        return "\n\n".join(filter(None, parts))

    def markdown(self) -> str:
        """A pipe table has one row of headings, and no rules."""
        above = [self.groups] * bool(self.groups) + [self._typeset_header]
        header, *rows = _each(markup.markdown, [*above, *self.body, *self.footer])
        grid = _tabulated(rows, header, "pipe", "right")
        return "\n\n".join([grid, *map(markup.markdown, self.heading[1:] + self.notes)]) + "\n"

    def html(self) -> str:
        spans = "".join(
            f'<th colspan="{len(span)}"><div>{markup.html(name)}</div></th>'
            for name, span in self._spans()
        )
        heading, notes = ("<br>".join(map(markup.html, own)) for own in (self.heading, self.notes))
        top = f'<table class="qrscale"><caption>{notes}</caption><thead>'
        top += f"<tr><td></td>{spans}</tr>" * bool(spans)
        header, row = (
            DataRow(f"<tr><{tag}>", f"</{tag}><{tag}>", f"</{tag}></tr>") for tag in ("th", "td")
        )
        form = _form(top, "<tbody>", "</table>", header, row)
        grid = self._marked_up(form, markup.HTML)
        return f"{STYLE}\n" + f"<p>{heading}</p>\n" * bool(heading) + f"{grid}\n"

    def latex(self) -> str:
        top = rf"\begin{{tabular}}{{l{'c' * (len(self.header) - 1)}}}" + "\n\\toprule"
        if spans := list(self._spans()):
            names = (
                rf"\multicolumn{{{len(at)}}}{{c}}{{{markup.latex(name)}}}" for name, at in spans
            )
            top += f"\n& {' & '.join(names)} \\\\\n"
            top += "".join(rf"\cmidrule(lr){{{at[0] + 1}-{at[-1] + 1}}}" for _, at in spans)
        row = DataRow("", " & ", r" \\")
        form = _form(top, r"\midrule", "\\bottomrule\n\\end{tabular}", row, row)
        grid = self._marked_up(form, markup.LATEX)
        notes = "\\par\n".join(map(markup.latex, self.heading[1:] + self.notes))
        # Measuring the table wraps the notes to its width, without another package.
        return (
            f"{{\\sbox0{{%\n{grid}}}%\n\\begin{{minipage}}{{\\wd0}}\\usebox0\\par\n"
            f"\\smallskip\\footnotesize\\raggedright\n{notes}\n\\end{{minipage}}}}\n"
        )

    @property
    def _typeset_header(self) -> list[str]:
        return [TAU.sub("τ = ", cell) for cell in self.header]

    def _spans(self) -> Iterator[tuple[str, list[int]]]:
        for name, columns in groupby(range(1, len(self.groups)), self.groups.__getitem__):
            yield name, list(columns)

    def _marked_up(self, form: TableFormat, cells: markup.Markup) -> str:
        return _tabulated(self._rows(cells), list(map(cells.text, self._typeset_header)), form)

    def _grid(self) -> str:
        """The header is given as rows, or tabulate would pad it and fewer columns would fit."""
        above = _each(markup.plain, [self.groups] * bool(self.groups) + [self.header])
        row, rule = DataRow("", GUTTER, ""), Line("", "-", GUTTER, "")
        form = TableFormat(None, rule, None, None, row, row, 0, None)
        return _tabulated([*above, SEPARATING_LINE, *self._rows(markup.PLAIN)], [], form)

    def _rows(self, cells: markup.Markup) -> list[Any]:
        body, footer = cells.aligned(self.body), _each(cells.text, self.footer)
        return [*body, *[SEPARATING_LINE] * bool(body and footer), *footer]

    def _blocks(self) -> list[list[int]]:
        """The columns that stand side by side in the terminal."""
        rule = self._grid().split("\n")[1 + bool(self.groups)]
        margin, *widths = map(len, rule.split(GUTTER))
        room, used = shutil.get_terminal_size().columns - margin, 0
        blocks: list[list[int]] = [[]]
        for j, width in enumerate(widths, start=1):
            if blocks[-1] and used + len(GUTTER) + width > room:
                blocks, used = [*blocks, []], 0
            blocks[-1].append(j)
            used += len(GUTTER) + width
        return blocks

    def _narrowed(self, most: int) -> Table:
        """Evenly spread columns in one block. An odd number of them has the median."""
        for count in range(max(most - 1, FEWEST_COLUMNS) | 1, FEWEST_COLUMNS - 1, -2):
            places = np.linspace(0, len(self.header) - 2, count).round().astype(int)
            narrow = self._with_columns((np.unique(places) + 1).tolist())
            if len(narrow._blocks()) == 1:
                break
        return narrow

    def _with_columns(self, columns: list[int]) -> Table:
        def of(row: Sequence[str]) -> list[str]:
            return [row[j] for j in (0, *columns)] if row else []

        body, footer = list(map(of, self.body)), list(map(of, self.footer))
        return self._replace(
            header=of(self.header), body=body, footer=footer, groups=of(self.groups)
        )


def of_coefficients(
    heading: list[str], rows: Sequence[str], columns: Sequence[str], values: np.ndarray
) -> Table:
    body = np.column_stack([rows, numbers(values, COEF_DIGITS)]).tolist()
    return Table(heading, ["", *columns], body, [], [], complete="`coef`")


def _thinned(body: Rows, room: int) -> Rows:
    """The last dummies of the largest categories make way first, and then the last terms."""
    if len(body) <= room:
        return body
    seen, turns = Counter[str](), list[tuple[int, int]]()
    for i, (label, *_) in enumerate(body):
        seen[category := LEVEL.sub("", label)] += 1
        turns.append((seen[category], i) if label else turns[-1])
    gap = [GAP] + [""] * (len(body[0]) - 1)
    for last in sorted(set(turns))[room::-1]:
        rows: Rows = []
        for row, turn in zip(body, turns, strict=True):
            if turn <= last:
                rows.append(row)
            elif rows[-1] is not gap:
                rows.append(gap)
        if len(rows) <= room:
            break
    return rows


def _each(change: Callable[[str], str], rows: Sequence[Sequence[str]]) -> Rows:
    return [list(map(change, row)) for row in rows]


def _form(top: str, rule: str, bottom: str, header: DataRow, row: DataRow) -> TableFormat:
    """tabulate's own markup has no headings over several columns, and would escape ours."""
    above, between, below = (Line(line, "", "", "") for line in (top, rule, bottom))
    return TableFormat(above, between, None, below, header, row, 0, None)


def _tabulated(rows: list[Any], header: list[str], form: Any, align: str = "center") -> str:
    places = ["left", *[align] * (len(header or rows[0]) - 1)]
    return tabulate(
        rows, header, form, colalign=places, disable_numparse=True, preserve_whitespace=True
    )
