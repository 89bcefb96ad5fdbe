"""The rules for quotes in text files, for both converting and loading."""

import ast
import json
from collections.abc import Sequence
from contextlib import suppress

# A string literal of JSON or Python.
QUOTED_STRING_PATTERN = r"""u?'(?:[^'\\]|\\.)*'|u?"(?:[^"\\]|\\.)*\""""


def unquote_string(literal: str) -> str:
    """Return the value of `literal`, which matches QUOTED_STRING_PATTERN."""
    if "\\" in literal:
        for decode in (json.loads, ast.literal_eval):
            with suppress(SyntaxError, ValueError):
                return decode(literal)
    return literal.removeprefix("u")[1:-1]


def has_embedded_rows(row: Sequence[str], separator: str) -> bool:
    """Return whether the lines of `row` have as many fields as `row`, as they do between stray quotes."""
    first_line, *other_lines = separator.join(row).split("\n")
    field_counts = [line.count(separator) + 1 for line in other_lines if line]
    is_first_line_complete = first_line.count(separator) + 1 >= len(row)
    return is_first_line_complete and 2 * field_counts.count(len(row)) >= len(field_counts) > 0
