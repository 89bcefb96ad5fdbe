"""Detect the header and the first data row of a text file or a sheet."""

import re
from collections.abc import Iterable
from itertools import dropwhile, takewhile
from operator import not_
from typing import Any

import pyarrow as pa

from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.reading.cells import Cells, match_pattern
from recbole_h2o.convert.reading.columns import Layout, find_named_roles
from recbole_h2o.errors import UserError

HEAD_LINES = 200
_MAX_TITLE_ROWS = 3  # above a single column. Further down, a word such as `book` is an id.
_COMMENT_PATTERN = re.compile(r"[#%](\s|$)|sep=")

Rows = list[tuple[int, list[str]]]  # (number of the row's last line, cells)


def trim_rows(line_numbers: Iterable[int], rows: Iterable[list[str]]) -> Rows:
    """Pair `rows` with `line_numbers`, and drop empty rows and trailing empty cells."""
    trimmed = (list(dropwhile(not_, map(str.strip, row[::-1])))[::-1] for row in rows)
    return [(line_number, row) for line_number, row in zip(line_numbers, trimmed, strict=False) if row]


def find_named_header(rows: Rows, layout: Layout, reading: Reading) -> int | None:
    """Return the index of the first of `rows` that names every required column, or None."""
    # --no-header applies to the interactions. The other files may still have headers.
    if reading.header is False and layout.table == "interactions":
        return None
    min_cell_count, rows = (1, rows[:_MAX_TITLE_ROWS]) if _is_id_list(rows, layout) else (2, rows)
    rows = list(takewhile(lambda row: not any(cell in layout.known_ids for cell in row[1]), rows))
    named = (
        find_named_roles(row, layout, reading.columns) if len(row) >= min_cell_count else set()
        for _, row in rows
    )
    return next((index for index, roles in enumerate(named) if roles >= set(layout.required)), None)


def _is_id_list(rows: Rows, layout: Layout) -> bool:
    return layout.table == "ids" and all(len(row) == 1 for _, row in rows)


def find_header(file: object, rows: Rows, layout: Layout, reading: Reading) -> tuple[list[Any], int]:
    """Return the column labels (names, or else 1-based numbers) and the number of lines above the data."""
    has_header = layout.header or (layout.header if reading.header is None else reading.header)
    body = [(end, row) for end, row in rows if not _COMMENT_PATTERN.match(row[0])] or rows
    if (index := find_named_header(rows, layout, reading)) is not None:
        end, header = rows[index]
        if _is_id_list(rows, layout) or all(
            sum(map(bool, row)) < sum(map(bool, header)) for line, row in body if line < end
        ):
            return header, end
        if has_header is None:
            raise UserError(
                f"{file}, line {end} looks like a header, but lines above it look like rows. "
                "If all are data, add --no-header. Otherwise start the lines above it with '# '."
            )
    if _is_id_list(body, layout):  # An unrecognized header is counted as an unknown id.
        return [1], body[0][0] - 1
    (end, first), *others = body
    if has_header is None and not _is_data_row(first, [row for _, row in others if row != first]):
        numbered = {role for role, column in reading.columns.items() if column.isdecimal()}
        has_header = bool(find_named_roles(first, layout, reading.columns) - numbered)
        # In a side file, a header that is read as data names unknown ids, and is dropped as such.
        is_side_file = layout.table != "interactions"
        if not has_header and not (is_side_file and numbered >= set(layout.required)):
            raise UserError(
                f"{file}, line {end}: is {', '.join(first)[:80]!r} a header? If so, give its names as "
                f"{' and '.join(f'--{role}-column' for role in layout.required)}. If it is data, "
                f"{'give them numbers' if is_side_file else 'add --no-header'}. Start a title with '# '."
            )
    skipped_count = max((line for line, _ in rows if line < end), default=0)
    return (
        (first, end) if has_header else (list(range(1, max(len(row) for _, row in body) + 1)), skipped_count)
    )


def is_continuation(rows: Rows, previous: Rows) -> bool:
    """Whether `rows` begin with a data row of the same form as the data rows `previous`."""
    first, data = rows[0][1], [row for _, row in previous]
    return len(first) in map(len, data) and _is_data_row(first, data)


def _is_data_row(first_row: list[str], other_rows: list[list[str]]) -> bool:
    """Whether a cell of `first_row` is numeric or resembles one below, and no word is above numbers."""
    first_patterns, *other_patterns = (
        [re.sub(r"^-?\d.*|\d+", "0", cell) for cell in row] for row in (first_row, *other_rows)
    )
    columns = [
        (pattern, {row[index] for row in other_patterns if row[index:]} - {""})
        for index, pattern in enumerate(first_patterns)
        if pattern
    ]
    return (
        any(pattern in {"0", *patterns} for pattern, patterns in columns)
        and not any(pattern != "0" and patterns == {"0"} for pattern, patterns in columns)
        and first_row != list(map(str, range(len(first_row))))  # what pandas writes above unnamed columns
    )


def drop_repeated_headers(cells: Cells, roles: tuple[str, ...]) -> Cells:
    """Drop rows that repeat the header, as in concatenated exports. Raise if the column order differs."""

    def build_pattern(*labels: object) -> str:
        return f'(?i)^[\ufeff"]*({"|".join(re.escape(str(label)) for label in labels)})"?$'

    if len(roles) < 2 or isinstance(cells.labels[roles[0]], int) or cells[roles[1]].type != pa.string():
        return cells
    is_header = match_pattern(
        cells[roles[0]], any_name := build_pattern(*cells.labels.values(), *cells.unused_columns)
    )
    is_header[is_header] = match_pattern(cells[roles[1]].filter(is_header), any_name)
    for role in roles if is_header.any() else ():
        is_reordered = is_header & ~match_pattern(cells[role], build_pattern(cells.labels[role]))
        cells.reject_invalid(
            role, is_reordered, "is in a second header, in another order. Use one column order."
        )
    return cells.filter(~is_header)
