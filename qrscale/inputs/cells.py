"""The values that text stands for, in the cells of a file or the names of folders."""

import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

MISSING = [*pa.csv.ConvertOptions().null_values, "."]  # Stata and SAS write a dot
MOST_DIGITS = 38  # beyond which Arrow's decimals wrap around without an error
# Floats would merge long keys, so they come only after every type that holds whole numbers.
WHOLE_TYPES = (pa.int64(), pa.uint64(), pa.decimal128(MOST_DIGITS))
AS_LABELS = r"\bC\((?:`[^`]*`|[^(),<>=*/%+])*[),]|\|[^()]*$"
SLOPES = r"(?<=[\w`])\[[^\]]*\]"  # as in firm[t]


def mentions(name: str, formula: str) -> list[str]:
    """The formula's spellings of a name in any letter case, except as a function."""
    return re.findall(rf"(?<![\w.]){re.escape(name)}(?![\w(])", formula, re.IGNORECASE)


def is_quantity(name: str, formula: str) -> bool:
    """Whether the formula names the column outside `C()` and the fixed effects."""
    quantities = re.sub(AS_LABELS, lambda labels: "".join(re.findall(SLOPES, labels[0])), formula)
    return bool(mentions(name, quantities))


def is_measured(name: str, formula: str, keys: Collection[str]) -> bool:
    """Whether the formula takes the column as numbers, by its name or as part of a dot."""
    by_dot = mentions(".", formula) and not mentions(name, formula) and name not in keys
    return bool(by_dot) or is_quantity(name, formula)


def typed(
    column: pa.ChunkedArray, keep_zeros: bool, is_key: bool, decimal: str
) -> pa.Array | pa.ChunkedArray:
    """What the reader left as text, as numbers if only padding or a quoted NA hid them."""
    if column.type != pa.string() and not pa.types.is_dictionary(column.type):
        return column
    coded = column.dictionary_encode().combine_chunks()
    words = _present(coded.dictionary)
    values = as_numbers(words, keep_zeros, decimal)
    if values is None or (is_key and _merges_keys(words, values)):
        values = _labels(coded.dictionary)
    return values.take(coded.indices)


def held_to_text(column: pa.ChunkedArray) -> pa.Array:
    """Each cell as a label, whatever the others are."""
    coded = column.combine_chunks().dictionary_encode()
    return _labels(coded.dictionary).take(coded.indices)


def held_to_numbers(column: pa.ChunkedArray, whole: bool, decimal: str) -> pa.Array | None:
    """Each cell as a number, whatever the others are, or None if one is something else."""
    with suppress(pa.ArrowInvalid):  # ten times as quick, where it succeeds
        if decimal == "." or not pc.any(pc.match_substring(column, ".")).as_py():
            pointed = column if decimal == "." else pc.replace_substring(column, decimal, ".")
            return pointed.cast(pa.int64() if whole else pa.float64())
    words = _present(column.combine_chunks())
    for truth, number in ("true", "1"), ("false", "0"):
        words = pc.replace_substring_regex(words, f"(?i)^{truth}$", number)
    if words.null_count == len(words):
        return words.cast(pa.float64())
    return as_numbers(words, False, decimal)


def _trimmed(cells: pa.Array) -> pa.Array:
    return pc.utf8_trim_whitespace(pc.utf8_rtrim(cells, "\0"))


def _present(cells: pa.Array) -> pa.Array:
    words = _trimmed(cells)
    return pc.if_else(pc.is_in(words, pa.array(MISSING)), None, words)


def _labels(cells: pa.Array) -> pa.Array:
    """Among text, a mark of a missing value that is still here was quoted, unless it is padded."""
    quoted = pc.and_(pc.equal(_trimmed(cells), cells), pc.not_equal(cells, ""))
    words = pc.if_else(quoted, cells, _present(cells)).to_pylist()
    return pa.array([word and unicodedata.normalize("NFC", word) for word in words], pa.string())


def _merges_keys(words: pa.Array, values: pa.Array) -> bool:
    """Whether words such as 2020.1 and 2020.10 became one number. 2 and 2.0 are one key."""
    if not pa.types.is_floating(values.type):
        return False
    plain = pc.replace_substring_regex(words, r"^\+|[.,]0+$", "")
    return bool(pc.count_distinct(values).as_py() < pc.count_distinct(plain).as_py())


def as_numbers(words: pa.Array, keep_zeros: bool, decimal: str = ".") -> pa.Array | None:
    """The numbers or truth values, if that is what all the words are."""
    words = pc.replace_substring(words, "\N{MINUS SIGN}", "-")
    if _all_match(words, r"^[+-]?\d+$"):
        too_long = pc.max(pc.utf8_length(words)).as_py() > MOST_DIGITS
        if too_long or (keep_zeros and pc.match_substring_regex(words, r"^0\d").true_count):
            return None
        return _first_cast(pc.utf8_ltrim(words, "+"), *WHOLE_TYPES)
    if _all_match(words, rf"(?i)^[+-]?(\d*[{decimal}]?\d*(e[+-]?\d+)?|inf)$"):
        return _first_cast(pc.replace_substring(words, decimal, "."), pa.float64())
    return _first_cast(words, pa.bool_()) if _all_match(words, "(?i)^(true|false)$") else None


def _all_match(words: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(words, pattern)).as_py())


def _first_cast(words: pa.Array, *types: pa.DataType) -> pa.Array | None:
    for kind in types:
        with suppress(pa.ArrowInvalid):
            return words.cast(kind)
    return None
