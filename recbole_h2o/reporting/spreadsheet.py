"""CSV output that is safe from formula injection in spreadsheets."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.reporting.text import escape_unprintable
from recbole_h2o.storage.files import write_text

# A spreadsheet evaluates such text unless an apostrophe precedes it. A sign before one word calls nothing.
_FORMULA_PATTERN = r"(?s)^\s*(=|[-+@].*[^A-Za-z0-9_.-])"


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    write_text(path, render_csv(rows))


def render_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Return `rows` as CSV, with a column for each key in order of appearance. None is an empty cell."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    # All text is quoted, for the spreadsheets that also split on semicolons.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_escape_cell, columns))
    writer.writerows([_escape_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def escape_formula_column(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Escape only the executable formulas in `column`, since programs match its ids exactly."""
    if column.type not in (pa.string(), pa.large_string()):
        return column
    is_formula = pc.match_substring_regex(column, _FORMULA_PATTERN)
    if not pc.any(is_formula).as_py():
        return column
    return pc.if_else(is_formula, pc.utf8_replace_slice(column, 0, 0, "'"), column)


def _escape_cell(value: object) -> object:
    """Escape any text that starts like a formula, since even `-name` would display as an error."""
    if value is None or isinstance(value, int | float):
        return value
    text = escape_unprintable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
