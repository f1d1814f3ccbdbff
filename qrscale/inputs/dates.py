"""Dates and times as people write them."""

from collections.abc import Callable, Iterable
from datetime import UTC, timedelta, timezone
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from qrscale.inputs.cells import MISSING
from qrscale.inputs.frames import index_of

MONTHS = "january february march april may june july august september october november december"
SHORT_MONTHS = [name[:3] for name in MONTHS.split()]
MONTH = "|".join([*MONTHS.split(), "sept", *SHORT_MONTHS])
DATE = (
    rf"(?i)^(?P<first>\d{{4}}|\d\d?|{MONTH})[-/. ]+(?P<second>\d\d?|{MONTH})[-/., ]+"
    r"(?P<third>\d{4}|\d\d?)(?:[T, ]+(?P<time>\d\d?:\d\d.*))?$"
)
ISO_DATE = r"^\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.]*)?$"
ZONED = (
    r"(?i)^(?P<clock>.*?\d:\d\d[\d:.]*(?: ?[ap]m)?) ?(?:Z|UTC|GMT|(?:UTC|GMT)?"
    r"(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)$"
)
ORDERS = "qrscale date orders"  # among the attrs of a frame that was read from text
ROWS_JUDGED = 100  # enough that a stray word does not hide a column of dates
LAST_SHORT_YEAR = 29  # Excel ends this century's two-digit years here, and POSIX at 68
FIRST_SHORT_YEAR = 69  # from which both take them for the last century


def looks_like_dates(column: pd.Series) -> bool:
    if column.dtype.kind != "O":
        return False
    first = map(str, column.dropna().head(ROWS_JUDGED))
    words = pa.array([word for word in first if word not in MISSING], pa.string())
    return 2 * pc.match_substring_regex(words, DATE).true_count > len(words)


class Dates(NamedTuple):
    times: pd.Series  # at the offset that they were written with, or in UTC if there are several
    order: str | None  # of day, month and year, where their spelling alone does not tell it
    offsets: int  # how many different ones they had


def as_dates(column: pd.Series, order: str | None = None) -> Dates:
    """The dates and times, in the one order of day, month and year that suits every row."""
    codes, distinct = pd.factorize(column.mask(column.isin(MISSING)))
    words = pa.array(distinct.to_numpy(), pa.string())

    def refuse(wrong: pd.Series, cause: str) -> None:
        if wrong.any():
            at = np.argmax(codes == wrong.argmax())
            word, row = column.iloc[at], column.index[at]
            raise ValueError(f"{word!r} in column {column.name!r}, at row {row}, {cause}")

    unlike = f"is not a date like the others; correct it, or write C({column.name})"
    clocks, minutes = _without_offsets(words)
    if pc.match_substring_regex(clocks, ISO_DATE).false_count:
        times, order = _spelled(clocks, order, refuse, unlike)
    else:
        times, order = pd.to_datetime(clocks.to_pandas(), format="ISO8601", errors="coerce"), None
        refuse(times.isna(), unlike)
    offsets = minutes.dropna().unique()
    if len(offsets):
        refuse(minutes.isna(), "has no offset from UTC, but other rows have one")
        zone = timezone(timedelta(minutes=offsets[0] if len(offsets) == 1 else 0))
        times = (times - pd.to_timedelta(minutes, "min")).dt.tz_localize(UTC).dt.tz_convert(zone)
    taken = times.array.take(codes, allow_fill=True)
    return Dates(pd.Series(taken, column.index, name=column.name), order, len(offsets))


def telling_dates(blocks: Iterable[pd.Series], stated: str | None) -> pd.Series:
    """The first date of a long column, and the first that rules out each order.

    Beside these, any part of the column is read as it would be within the whole.
    """
    telling = pd.Series(dtype=str)
    for block in blocks:
        column = pd.concat([telling, block.mask(block.isin(MISSING)).dropna()])
        if len(column):
            clocks, _ = _without_offsets(pa.array(column.to_numpy(), pa.string()))
            readings = _readings(pc.extract_regex(clocks, DATE).flatten()[:-1], stated).values()
            misfits = [days.isna().argmax() for days in readings if days.hasnans]
            telling = column.iloc[sorted({0, *misfits})]
            if len(readings) - len(misfits) <= 1:
                break
    return telling


def _without_offsets(words: pa.Array) -> tuple[pa.Array, pd.Series]:
    """The local times, and the minutes by which each is ahead of UTC or else NaN."""
    clock, sign, hours, minutes = pc.extract_regex(words, ZONED).flatten()
    hours, minutes = (pc.utf8_lpad(part, 1, "0").cast(pa.float64()) for part in (hours, minutes))
    ahead = 60 * hours.to_pandas() + minutes.to_pandas()
    return pc.coalesce(clock, words), ahead.mask(sign.to_pandas() == "-", -ahead)


def _spelled(
    words: pa.Array, stated: str | None, refuse: Callable[[pd.Series, str], None], unlike: str
) -> tuple[pd.Series, str | None]:
    *fields, time = pc.extract_regex(words, DATE).flatten()
    readings = _readings(fields, stated)
    order = max(readings, key=lambda name: readings[name].count())
    days = readings[order]
    misordered = f"is not a date in the order {order}; correct it, or give another --date-order"
    refuse(days.isna(), misordered if order == stated else unlike)
    for other, rival in readings.items():
        if rival.notna().all():
            advice = "write dates as 2024-01-31, or give the command a --date-order"
            refuse(rival != days, f"may be in the order {order} or {other}; {advice}")
    years = pd.to_numeric(fields[order.index("y")].to_pandas())
    unclear = years.between(LAST_SHORT_YEAR, FIRST_SHORT_YEAR, inclusive="neither")
    refuse(unclear, "may be of this century or the last; write the year in four digits")
    times = _times(time)
    refuse(times.isna(), "has no valid time of day")
    evident = pc.match_substring_regex(words, r"^\d\d?\W+\d").true_count == 0
    return days + times, None if evident else order


def orders_in(table: Any) -> dict[str, str]:
    """The orders in which the dates of a text file were written, by column."""
    return {} if index_of(table) is None else table.attrs.get(ORDERS, {})


def _readings(fields: list[pa.Array], stated: str | None) -> dict[str, pd.Series]:
    orders = _possible_orders(fields, stated)
    return {order: _days(dict(zip(order, fields, strict=True))) for order in orders}


def _possible_orders(fields: list[pa.Array], stated: str | None) -> list[str]:
    if pc.match_substring_regex(fields[0], r"\d{4}").true_count:
        return ["ymd"]
    if pc.utf8_is_alpha(fields[1]).true_count:  # as in 15-Jan-24, which is how Excel writes it
        return ["ymd" if stated == "ymd" else "dmy"]
    if pc.utf8_is_alpha(fields[0]).true_count:
        return ["mdy"]
    return [stated] if stated else ["dmy", "mdy", "ymd"]


def _days(fields: dict[str, pa.Array]) -> pd.Series:
    """The dates with these fields as day, month and year, and NaT where there is none."""
    year = pc.replace_substring_regex(fields["y"], r"^([0-5]\d|6[0-8])$", r"20\1")
    year = pc.replace_substring_regex(year, r"^(\d\d)$", r"19\1")
    written = pc.binary_join_element_wise(year, _numbered_months(fields["m"]), fields["d"], "-")
    return pd.to_datetime(written.to_pandas(), format="%Y-%m-%d", errors="coerce").dt.as_unit("us")


def _times(words: pa.Array) -> pd.Series:
    """The time since midnight."""
    coded = words.dictionary_encode()  # AM and PM are slow to parse, and times repeat
    moments = ("1970-01-01 " + coded.dictionary.to_pandas()).str.strip()
    since = pd.to_datetime(moments, format="mixed", utc=True, errors="coerce")
    since = (since - pd.Timestamp(0, tz="UTC")).dt.as_unit("us")
    return pd.Series(since.array.take(coded.indices.to_numpy()))


def _numbered_months(words: pa.Array) -> pa.Array:
    starts = pc.utf8_lower(pc.utf8_slice_codeunits(words, 0, 3))
    numbers = pc.add(pc.index_in(starts, pa.array(SHORT_MONTHS)), 1)
    return pc.coalesce(numbers.cast(pa.string()), words)
