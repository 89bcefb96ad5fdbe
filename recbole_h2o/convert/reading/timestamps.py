"""Parse timestamps to Unix seconds. A timestamp without a UTC offset is in UTC."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading.cells import Cells, format_column, match_pattern
from recbole_h2o.convert.reading.values import parse_numbers
from recbole_h2o.data.events import SECONDS_PER_DAY
from recbole_h2o.data.windows import format_timestamp
from recbole_h2o.errors import UserError

_DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y", "%d.%m.%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%b %d, %Y", "%B %d, %Y"),
)
_TIME_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M:%S%z", " %I:%M %p", " %I:%M:%S %p")
_ISO_FORMAT = "ISO8601"
_DATETIME_FORMATS = [date + time for date in _DATE_FORMATS for time in _TIME_FORMATS]
_YEAR, _MONTH, _DAY, _HOUR = r"(19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])", r"([01]\d|2[0-3])"
_COMPACT_DATE = rf"^{_YEAR}{_MONTH}[0-3]\d([0-2]\d[0-5]\d([0-5]\d)?)?$"
# Other dates without separators. Saved as numbers, they lose a leading zero.
_DAY_AND_MONTH = rf"((0?[1-9]|[12]\d|3[01]){_MONTH}|(0?[1-9]|1[0-2]){_DAY})"
_OTHER_DIGIT_DATE = (
    rf"^({_DAY_AND_MONTH}{_YEAR}({_HOUR}[0-5]\d([0-5]\d)?)?|({_DAY}{_MONTH}|{_MONTH}{_DAY})\d\d"
    rf"|\d\d{_MONTH}{_DAY}{_HOUR}?|{_YEAR}{_MONTH}({_DAY}{_HOUR})?)$"
)
_ZERO_FRACTION = r"\.0*$"
_UTC_OFFSET = r"[T ]\d.*[+-]\d\d?(:?\d\d)?$|Z$"
_SAMPLE_SIZE = 1000
# 1900-01-02 and 2100-01-01. Databases and spreadsheets write dates outside them for "unknown" and "never".
_MIN_PLAUSIBLE_TIMESTAMP, _MAX_PLAUSIBLE_TIMESTAMP = -25_566 * SECONDS_PER_DAY, 47_482 * SECONDS_PER_DAY
_NUMERIC_PATTERN = r"^-?[\d ,'\x{a0}\x{202f}]+(\.\d*)?([eE]\+?\d+)?$"
# In seconds this is the year 5138, and in milliseconds 1973.
MAX_UNIX_SECONDS = 1e11
SPREADSHEET_1970, SPREADSHEET_2100 = 25_569, 73_051
_TIME_FORMAT_HINT = (
    "Give its pattern, such as --time-format '%d/%m/%Y', or ignore the column with --time-column none."
)


def parse_timestamps(cells: Cells, reading: Reading) -> np.ndarray:
    """Return the `time` column of `cells` in Unix seconds. Raise if its format or unit is ambiguous."""
    column, time_format = cells["time"], reading.time_format
    if pa.types.is_timestamp(column.type):
        return _convert_to_unix_seconds(column.to_pandas())
    first = format_column(column[:1])
    if time_format not in (None, "spreadsheet", "unix"):
        return _parse_date_column(cells, [str(time_format)])
    if not time_format and (pattern := _find_digit_date_pattern(cells)):
        return _parse_date_column(cells, [pattern])
    if not time_format and not match_pattern(first, _NUMERIC_PATTERN).all():
        candidates = _DATETIME_FORMATS if np.isnan(_parse_date_strings(first, _ISO_FORMAT)[0]) else ()
        return _parse_date_column(
            cells,
            [candidate for candidate in candidates if not np.isnan(_parse_date_strings(first, candidate)[0])]
            or [_ISO_FORMAT],
        )
    values = parse_numbers(cells, "time", reading.decimal)
    if time_format == "spreadsheet":
        return np.round((values - SPREADSHEET_1970) * SECONDS_PER_DAY)
    if not time_format and values.min() > SPREADSHEET_1970 and values.max() < SPREADSHEET_2100:
        problem = "could be a spreadsheet's day number. Give --time-format spreadsheet or unix."
        cells.reject_invalid("time", values > 0, problem)
    unit = 1.0
    while values.max() / unit >= MAX_UNIX_SECONDS:
        unit *= 1000
    if unit > 1:
        in_other_unit = (values > 0) & (values / unit < MAX_UNIX_SECONDS / 1000)
        cells.reject_invalid(
            "time", in_other_unit, f"is in another unit than {values.max():.0f}. Use one unit."
        )
    return values / unit


def _find_digit_date_pattern(cells: Cells) -> str | None:
    """Return the pattern of dates such as 20251120, or None. Raise for other, ambiguous digit orders."""
    column = cells["time"]
    indices = np.unique(np.linspace(0, len(column) - 1, _SAMPLE_SIZE).astype(int))
    sample = pc.replace_substring_regex(format_column(column.take(indices)), _ZERO_FRACTION, "")
    is_placeholder = match_pattern(sample, "^(0+|9+|-1)$")
    is_compact, is_other = match_pattern(sample, _COMPACT_DATE), match_pattern(sample, _OTHER_DIGIT_DATE)
    if is_compact.sum() > (~is_placeholder).sum() / 2:
        return "%Y%m%d%H%M%S"[: len(sample.filter(is_compact)[0].as_py()) - 2]
    if is_other.sum() > (~is_placeholder).sum() / 2:
        cells.reject_invalid(
            "time",
            np.arange(len(column)) == indices[is_other.argmax()],
            "could be a date or Unix seconds. Give its pattern, such as --time-format '%d%m%Y', "
            "or --time-format unix.",
        )
    return None


def describe_implausible_timestamps(cells: Cells, timestamps: np.ndarray) -> list[str]:
    """Return a note on placeholders such as 0001-01-01, 9999-12-31, and 1970-01-01 among recent dates."""
    is_implausible = (timestamps < _MIN_PLAUSIBLE_TIMESTAMP) | (timestamps >= _MAX_PLAUSIBLE_TIMESTAMP)
    if (is_epoch := np.abs(timestamps) < SECONDS_PER_DAY).any() and np.median(
        timestamps
    ) > MAX_UNIX_SECONDS / 1000:
        is_implausible |= is_epoch
    if not is_implausible.any():
        return []
    extremes = np.unique([timestamps[is_implausible].min(), timestamps[is_implausible].max()])
    examples = " and ".join(format_timestamp(value, is_date=True) for value in extremes)
    return [
        f"{is_implausible.sum():,} row(s) of {Path(cells.file).name} have an implausible time, "
        f"such as {examples}. They count as the earliest or the latest. "
        "To drop them, give --since and --until."
    ]


def infer_common_time_format(files: Sequence[Cells]) -> str | None:
    """Return the only format that fits all `files`, or None. One file may not show if the day comes first."""
    columns = [cells["time"] for cells in files if "time" in cells and cells["time"].type == pa.string()]
    texts = pc.unique(pa.chunked_array([chunk for column in columns for chunk in column.chunks], pa.string()))
    texts = texts.filter(match_pattern(texts, r"\d"))
    if (
        not len(texts)
        or match_pattern(texts[:1], _NUMERIC_PATTERN).all()
        or not np.isnan(_parse_date_strings(texts[:1], _ISO_FORMAT)[0])
    ):
        return None
    candidates = [
        pattern for pattern in _DATETIME_FORMATS if not np.isnan(_parse_date_strings(texts[:1], pattern)[0])
    ]
    candidates = [
        pattern for pattern in candidates if not np.isnan(_parse_date_strings(texts, pattern)).any()
    ]
    return candidates[0] if len(candidates) == 1 else None


def _parse_date_column(cells: Cells, patterns: list[str]) -> np.ndarray:
    """Parse the `time` column with the best of `patterns`. Raise if none fits, or if two fit and disagree."""
    encoded = cells["time"].combine_chunks().dictionary_encode()
    distinct, rows = encoded.dictionary, encoded.indices.to_numpy()
    parsed = [_parse_date_strings(format_column(distinct), pattern) for pattern in patterns]
    best, *others = sorted(parsed, key=lambda values: np.isnan(values).sum())
    is_placeholder = np.isnan(best) & match_pattern(format_column(distinct), r"^([0\W]+|9+)$")
    problem = "is not a date. To drop such rows, give this value as --missing."
    cells.reject_invalid("time", is_placeholder[rows], problem)
    cells.reject_invalid(
        "time", np.isnan(best)[rows], f"is not a time in a known or consistent format. {_TIME_FORMAT_HINT}"
    )
    choices = " or ".join(f"--time-format '{pattern}'" for pattern in patterns)
    for other in (other for other in others if not np.isnan(other).any()):
        cells.reject_invalid(
            "time", (other != best)[rows], f"could have the day or the month first. Give {choices}."
        )
    return best[rows]


def _parse_date_strings(text: pa.Array, pattern: str) -> np.ndarray:
    """Return `text` parsed with `pattern` in Unix seconds, with NaN where it does not match."""
    if not re.search("(?i)%Z|UTC|GMT", pattern):
        text = pc.replace_substring_regex(text, r" ?(UTC|GMT)$", "")
    if re.fullmatch("(%[YymdHMS])+", pattern):
        text = _normalize_digit_dates(text, pattern)
    # pandas 2 applies an offset to the later times that have none, so the two groups are parsed separately.
    has_offset, timestamps = match_pattern(text, _UTC_OFFSET), np.full(len(text), np.nan)
    try:
        for mask in filter(np.any, (has_offset, ~has_offset)):
            group = text.filter(mask).to_pandas()
            datetimes = pd.to_datetime(group, format=pattern, utc=True, errors="coerce", cache=False)
            timestamps[mask] = _convert_to_unix_seconds(datetimes)
    except ValueError as error:
        raise UserError(f"--time-format {pattern!r} is not a valid pattern: {error}") from None
    # pandas reads "now" and "today" under every pattern.
    return np.where(match_pattern(text, r"\d"), timestamps, np.nan)


def _normalize_digit_dates(text: pa.Array, pattern: str) -> pa.Array:
    """Restore a lost leading zero, and blank other lengths: strptime reads 1022026 as day 10 of month 2."""
    digit_count = len(pattern) + 2 * pattern.count("%Y")
    text = pc.replace_substring_regex(text, _ZERO_FRACTION, "")
    min_count = digit_count - (not pattern.startswith("%Y"))
    is_valid = match_pattern(text, rf"^\d{{{min_count},{digit_count}}}$")
    return pc.if_else(is_valid, pc.utf8_lpad(text, digit_count, "0"), "")


def _convert_to_unix_seconds(datetimes: pd.Series) -> np.ndarray:
    return (datetimes - pd.Timestamp(0, unit="s", tz="UTC")).dt.total_seconds().to_numpy()
