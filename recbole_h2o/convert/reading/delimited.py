"""Read delimited text. Arrow splits lines without quotes, and the csv module those with quotes."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.files import File, open_text_lines
from recbole_h2o.convert.reading.header import HEAD_LINES, Rows, find_header, find_named_header, trim_rows
from recbole_h2o.data.quoting import has_embedded_rows
from recbole_h2o.errors import UserError

_WHITESPACE = " "
SEPARATORS: tuple[str, ...] = ("\t", "::", ";", ",", "|", _WHITESPACE)
_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "blank": _WHITESPACE, "space": _WHITESPACE}
_HEADER_UNDERLINE = re.compile(r"(?=.*(--|==))[\s|,;:+=-]+")
BATCH_LINES = 1 << 16
_UNCLOSED_QUOTE_ERROR = (
    'a quoted cell is not closed. Add --backslash-escapes if \\" is a quote, or else --no-quotes.'
)
_EMBEDDED_ROWS_ERROR = (
    "a quoted cell spans lines that look like rows. If they are, add --no-quotes; if not, --quotes."
)


def read_delimited(file: File, layout: Layout, reading: Reading) -> Iterator[pd.DataFrame]:
    """Yield the rows of `file` in batches, indexed by line number."""
    csv.field_size_limit(1 << 30)  # A long review exceeds the default limit.
    reading = reading if layout.quotes else replace(reading, quotes=False)
    with open_text_lines(file, layout, reading) as text:
        if not "".join(head := list(islice(text, HEAD_LINES))).strip():
            return
        separator, first_rows = _detect_separator(file, head, layout, reading)
        labels, line_offset = find_header(file, first_rows, layout, reading)
        line_offset += any(map(_HEADER_UNDERLINE.fullmatch, head[line_offset : line_offset + 1]))
        text = chain(head[line_offset:], text, ["\n"])  # A header with no rows still gives a table.
        while lines := list(islice(text, BATCH_LINES)):
            rows, ends, errors = _split_lines(lines, text, separator, reading)
            for start, message in errors.items():
                raise UserError(f"{file}, line {line_offset + start + 1}: {message}")
            yield _build_frame(file, rows, line_offset + ends[:-1] + 1, labels, separator)
            line_offset += ends[-1]


def _split_lines(
    lines: list[str], next_lines: Iterable[str], separator: str, reading: Reading
) -> tuple[pa.ListArray, np.ndarray, dict[int, str]]:
    """Return (rows, line offsets, errors by line offset) for the rows that start in `lines`.

    Row i spans offsets[i]:offsets[i + 1]. A quoted cell may continue into `next_lines`.
    """
    if reading.quotes is False or len(separator) > 1 or '"' not in "".join(lines):
        text, offsets = pa.array(lines, pa.string()), np.arange(len(lines) + 1)
        if separator == _WHITESPACE:
            return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text)), offsets, {}
        return pc.split_pattern(text, separator), offsets, {}
    source = (line.rstrip(" \n") + "\n" for line in chain(lines, next_lines))
    if reading.backslash_escapes:  # csv's own escapechar would also turn \N into N.
        source = (re.sub(r'\\(["\\])', lambda escape: escape[1].replace('"', '""'), line) for line in source)
    reader = csv.reader(source, delimiter=separator, skipinitialspace=True, strict=True)
    rows, ends, errors = [], [0], {}
    while (start := ends[-1]) < len(lines):
        try:
            row = next(reader)
        except csv.Error:
            row, errors[start] = [lines[start]], _UNCLOSED_QUOTE_ERROR
        if reader.line_num > start + 1 and not reading.quotes and has_embedded_rows(row, separator):
            errors[start] = _EMBEDDED_ROWS_ERROR
        rows.append(row)
        ends.append(reader.line_num)
    return pa.array(rows, pa.list_(pa.string())), np.array(ends), errors


def _build_frame(
    file: File, rows: pa.ListArray, line_numbers: np.ndarray, labels: list, separator: str
) -> pd.DataFrame:
    """Return the non-empty `rows` as a DataFrame. Raise if a row does not have a cell for each label."""
    column_count, cells, offsets = len(labels), rows.values, rows.offsets.to_numpy()
    starts, ends = offsets[:-1], offsets[1:]
    is_non_empty = pc.and_not(pc.not_equal(cells, ""), pc.utf8_is_space(cells))
    non_empty_counts = np.append(0, is_non_empty).cumsum()
    has_data = non_empty_counts[ends] > non_empty_counts[starts]
    overflows = non_empty_counts[ends] > non_empty_counts[np.minimum(starts + column_count, ends)]
    for row in np.flatnonzero(has_data & (overflows | (ends - starts < column_count))):
        raise UserError(
            f"{file}, line {line_numbers[row]}: {ends[row] - starts[row]} cells where {column_count} "
            f"are expected, splitting at {separator!r}. Complete the line, quote cells that hold "
            "the separator, or name another with --separator."
        )
    columns = {
        index: pd.arrays.ArrowExtensionArray(cells.take(starts[has_data] + index))
        for index in range(column_count)
    }
    frame = pd.DataFrame(columns, pd.Index(line_numbers[has_data], name="line")).set_axis(
        labels, axis="columns"
    )
    frame.attrs["separator"] = separator
    return frame


def _detect_separator(file: File, head: list[str], layout: Layout, reading: Reading) -> tuple[str, Rows]:
    """Return the separator that yields a header, or else the first that splits most lines, and its rows."""
    requested = _SEPARATOR_ALIASES.get(reading.separator or "", reading.separator) or layout.separator
    rows_by_separator, cell_counts = {}, {}
    # --separator applies to all of a command's files, and they need not share a separator.
    text, candidates = "".join(head), SEPARATORS
    if layout.table == "ids":  # It may have one column, of ids that contain spaces or `|`.
        candidates = tuple(candidate for candidate in "\t;," if candidate in text) or ("\t",)
    for separator in [requested] if requested and requested in text else candidates:
        split_rows, ends, _ = _split_lines(head, (), separator, reading)
        rows = rows_by_separator[separator] = trim_rows(ends[1:].tolist(), split_rows.to_pylist())
        header_index = find_named_header(rows, layout, reading)
        # Spaces also separate the words of a title.
        if header_index is not None and not (
            separator == _WHITESPACE and re.search("[,;|\t]", head[rows[header_index][0] - 1])
        ):
            return separator, rows
        sizes = sorted(len(row) for _, row in rows)
        if sizes and (separator == requested or sizes[len(sizes) // 2] > 1):
            cell_counts[separator] = sizes
    if layout.table == "ids" and not cell_counts:
        return separator, rows
    if not cell_counts:
        raise UserError(f"{file} has no lines of two or more cells. Try --separator, or --no-quotes.")
    first, *others = cell_counts
    for other in others:
        if (
            first not in ("\t", "::")
            and cell_counts[other][0] == cell_counts[other][-1] > cell_counts[first][-1]
        ):
            raise UserError(f"{file} could be split at {first!r} or at {other!r}. Choose with --separator.")
    return first, rows_by_separator[first]
