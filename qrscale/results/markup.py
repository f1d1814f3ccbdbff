"""Cells for each format: text that stays text, and numbers that line up at their points."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, reduce
from html import escape
from operator import or_
from typing import NamedTuple

lazy from pylatexenc import latexencode

CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# The last two would begin a list.
MARKDOWN_SPECIALS = re.compile(r"[\\`*_\[\]<>|&~$#^@]|^[-+](?= )|(?<=\d)[.)](?= )")
LATEX_ESCAPES = {
    # After a line break, a bracket or a star would be read as its argument.
    **{character: "{" + character + "}" for character in "[]*"},
    "|": r"\textbar",
    "`": r"\textasciigrave",
    "−": "$-$",
}
GREEK = range(ord("Α"), ord("ω") + 1)
NUMBER = re.compile(r"(\(?[-−]?\d+)((?:\.\d+)?(?:e[-−+]\d+)?\)?\**)")


class Side(NamedTuple):
    """Of a number's point."""

    text: str
    width: int  # of the longest in its column
    lack: str  # characters that would make it as wide as all of those, in any font


class Markup(NamedTuple):
    text: Callable[[str], str]
    number: Callable[[Side, Side], str]
    minus: str

    def aligned(self, rows: Sequence[Sequence[str]]) -> list[list[str]]:
        """Rows of a label and numbers, with those of a column all equally wide."""
        labels, *columns = zip(*rows, strict=True) if rows else [()]
        cells = map(self.text, labels), *map(self._column, columns)
        return list(map(list, zip(*cells, strict=True)))

    def _column(self, cells: Sequence[str]) -> list[str]:
        signed = [cell.replace("-", self.minus) for cell in cells]
        found = [match for cell in signed if (match := NUMBER.fullmatch(cell))]
        heads, tails = (_sides([match[side] for match in found]) for side in (1, 2))
        padded = {m[0]: self.number(*sides) for m, *sides in zip(found, heads, tails, strict=True)}
        return [padded.get(cell) or self.text(cell) for cell in signed]


def plain(text: str) -> str:
    return CONTROL_CHARACTERS.sub(" ", text)


def markdown(text: str) -> str:
    return MARKDOWN_SPECIALS.sub(r"\\\g<0>", plain(text).strip())


def html(text: str) -> str:
    # A notebook would set what lies between two dollars as mathematics.
    return escape(plain(text)).replace("$", "<span>$</span>")


def latex(text: str) -> str:
    return _latex_encoder().unicode_to_latex(plain(text)).replace("--", "-{}-{}")


def _plain_number(head: Side, tail: Side) -> str:
    return head.text.rjust(head.width) + tail.text.ljust(tail.width)


def _html_number(head: Side, tail: Side) -> str:
    width = head.width + 0.5  # a minus is wider than a digit
    return (
        f'<span class="head" style="width:{width}ch">{head.text}</span>'
        f'<span class="tail" style="width:{tail.width}ch">{tail.text}</span>'
    )


def _latex_number(head: Side, tail: Side) -> str:
    before, after = (rf"\hphantom{{{side.lack}}}" * bool(side.lack) for side in (head, tail))
    cell = (before + head.text + tail.text + after).replace("−", "$-$")
    cell = cell.replace("(", r"\llap{(}").replace(")", r"\rlap{)}")
    return re.sub(r"\*+", r"$^{\g<0>}$", cell)


PLAIN = Markup(plain, _plain_number, "-")
HTML = Markup(html, _html_number, "−")
LATEX = Markup(latex, _latex_number, "−")


def _sides(texts: list[str]) -> list[Side]:
    """Digits are equally wide, and parentheses hang in the margin."""
    shapes = {text: Counter(re.sub(r"\d", "0", text.strip("()"))) for text in texts}
    widest, width = reduce(or_, shapes.values(), Counter[str]()), max(map(len, texts), default=0)
    return [Side(text, width, "".join((widest - shapes[text]).elements())) for text in texts]


@cache
def _latex_encoder() -> latexencode.UnicodeToLatexEncoder:
    """Letters other than Greek are left to the document's fonts, as in its own text."""
    known = {
        code: spelling
        for code, spelling in latexencode.get_builtin_uni2latex_dict().items()
        if chr(code).isascii() or code in GREEK or spelling.startswith(r"\ensuremath")
    }
    rule = latexencode.UnicodeToLatexConversionRule(
        latexencode.RULE_DICT, known | str.maketrans(LATEX_ESCAPES)
    )
    return latexencode.UnicodeToLatexEncoder(conversion_rules=[rule], unknown_char_warning=False)
