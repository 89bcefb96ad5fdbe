"""Parse cells as ids, numbers and lists. An ambiguous value raises a UserError."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import NONE
from recbole_h2o.convert.reading.cells import Cells, match_pattern
from recbole_h2o.data.quoting import QUOTED_STRING_PATTERN, unquote_string

NUMBER_PATTERN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?$"
TOTALS_PATTERN = r"(?i)^((grand |sub-? ?)?totals?|sum):?$"
_ROUNDED_ID = r"^\d(\.\d+e\+[1-9]\d|([.,]\d+)?E\+[1-9]\d|e\+[1-9]\d)$"
# Negative numbers in accounting notation: a Unicode minus, (3) or 3-.
_OTHER_NEGATIVES = "^\N{MINUS SIGN}(.+)$|^\\(([0-9].*)\\)$|^([0-9].*)-$"
_DECIMAL_HINT = "Name the decimal mark: --decimal . or --decimal ,"
_LIST_ELEMENT = re.compile(rf"{QUOTED_STRING_PATTERN}|-?\d+(?:\.\d+)?\b")
# A name in brackets, such as [18+], is not a list.
_LIST_LITERAL = re.compile(
    rf"(?:[\[{{]|\((?:{QUOTED_STRING_PATTERN}))(?:[\s,\[\]]|{_LIST_ELEMENT.pattern}|None|null|nan|NaN)*[\]}})]"
)
_IN_BRACKETS = r"^(\[[^\[\]]*\]|\{[^{}]*\}|)$"


def parse_ids(cells: Cells, role: str) -> pa.ChunkedArray:
    """Return column `role`. Raise for lists, objects, rounded numbers and control characters."""
    suspects = cells.filter(~np.asarray(pc.ascii_is_alnum(cells[role])))  # faster than a regex
    suspects = suspects.filter(match_pattern(suspects[role], r"[\x00-\x1f+\[{]"))
    reject_objects(suspects, role)
    suspects.reject_invalid(
        role,
        match_pattern(suspects[role], r"[\x00-\x1f]"),
        "contains a tab or control character. Ids cannot.",
    )
    suspects.reject_invalid(
        role, match_pattern(suspects[role], _ROUNDED_ID), "is an id that was rounded. Export ids as text."
    )
    is_list = is_list_literal(suspects[role]) & match_pattern(suspects[role], r"""^\[.*['",]""")
    suspects.reject_invalid(
        role, is_list, "is a list, where one id is expected. Give each id a row of its own."
    )
    return cells[role]


def find_space_joined_ids(ids: pa.Array | pa.ChunkedArray, known_ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the distinct `ids` that are space-separated lists of ids, if most of those with a space are.

    A few product names consist of other names by chance. A list consists of `known_ids`, or of codes such as
    N1 and N23 whose count varies between cells.
    """
    spaced = pc.unique(ids.filter(pc.match_substring(ids, " ")))
    if not len(spaced):
        return spaced
    lists = pc.ascii_split_whitespace(spaced)
    tokens, cell_indices = lists.flatten(), pc.list_parent_indices(lists).to_numpy()
    is_id = np.asarray(pc.is_in(tokens, pc.unique(known_ids)))
    prefixes = pc.unique(pc.replace_substring_regex(tokens, r"\d+$", "0"))
    if (
        len(prefixes) == 1
        and match_pattern(prefixes, r"^\D+0$").all()
        and len(np.unique(np.bincount(cell_indices))) > 1
    ):
        return spaced
    is_list = np.bincount(cell_indices, weights=~is_id) == 0
    return spaced.filter(is_list) if is_list.mean() > 0.5 else spaced[:0]


def reject_totals(cells: Cells, role: str, interaction_ids: pa.ChunkedArray) -> None:
    """Raise for an id of a side table that is a word such as `Total`, unless it is in `interaction_ids`."""
    suspects = cells.filter(match_pattern(cells[role], TOTALS_PATTERN))
    if len(suspects.table):
        is_unknown = ~np.asarray(pc.is_in(suspects[role], pc.unique(interaction_ids)))
        suspects.reject_invalid(role, is_unknown, "looks like a row of totals. Remove it.")


def reject_objects(cells: Cells, role: str) -> None:
    option = f"--{role}-column {cells.labels[role]}.id"
    problem = f"is a nested object. Give one field its own column, or in JSON and Parquet name it: {option}"
    cells.reject_invalid(role, match_pattern(cells[role], r"""^\[?\{\s*["'][^"']*["']\s*:"""), problem)


def parse_numbers(cells: Cells, role: str, decimal: str | None, advice: str = "") -> np.ndarray:
    """Return column `role` as float64. `decimal` is the decimal mark, or None to infer it."""
    column = cells[role]
    if column.type == pa.string() and not pc.all(pc.ascii_is_decimal(column), min_count=0).as_py():
        column = pc.replace_substring_regex(column, _OTHER_NEGATIVES, r"-\1\2\3")
        if not decimal:
            decimal = (
                ","
                if match_pattern(column, ",").any() and not match_pattern(column, ",.*[,.]").any()
                else "."
            )
            # JSON, and comma-separated files, never mark thousands with a point.
            mark = "," if cells.separator in (None, ",") else "[,.]"
            is_ambiguous = match_pattern(column, rf"^[+-]?[1-9]\d{{0,2}}{mark}\d{{3}}$")
            if (is_ambiguous == match_pattern(column, mark)).all():
                cells.reject_invalid(role, is_ambiguous, f"could hold decimals or thousands. {_DECIMAL_HINT}")
        thousands_separator = r"[ '\x{a0}\x{202f}" + ("," if decimal == "." else ".") + "]"
        is_grouped = match_pattern(
            column, rf"^[+-]?[1-9]\d{{0,2}}({thousands_separator}\d{{3}})+([{decimal}]\d+)?$"
        )
        if is_grouped.any():
            column = pc.if_else(
                is_grouped, pc.replace_substring_regex(column, thousands_separator, ""), column
            )
        if decimal == ",":
            cells.reject_invalid(
                role, match_pattern(column, r"\."), f"has a decimal point, among commas. {_DECIMAL_HINT}"
            )
            column = pc.replace_substring(column, ",", ".")
        advice = advice or f"Correct it, or choose another column or none with --{role}-column."
        cells.reject_invalid(role, ~match_pattern(column, NUMBER_PATTERN), f"is not a number. {advice}")
    if column.type == pa.float32():  # Widened directly, 4.1 would fall below --min-rating 4.1.
        column = column.cast(pa.string())
    values = column.cast(pa.float64(), safe=False).to_numpy()
    cells.reject_invalid(role, ~np.isfinite(values), "is too large a number.")
    return values


def infer_category_separator(cells: Cells) -> str:
    """Return "|" or NONE. Raise for commas and semicolons, which also occur inside category names."""
    text = cells["category"]
    if text.type != pa.string():
        return NONE
    reject_objects(cells, "category")
    if match_pattern(text, r"\|").any():
        return "|"
    marks = "[,; ]" if str(cells.labels["category"]).endswith(":token_seq") else "[,;]"
    problem = f"could be one category or several. Give --category-separator a character, or {NONE}."
    cells.reject_invalid("category", match_pattern(text, marks) & ~is_list_literal(text), problem)
    return NONE


def is_list_literal(text: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return a boolean mask of the cells that are JSON, Python or NumPy list literals."""
    return match_pattern(text, f"^{_LIST_LITERAL.pattern}$")


def split_cell(cell: str, separator: str, in_brackets: bool = False) -> list[str]:
    """Return the values in `cell`. Nested lists are flattened, and missing values are dropped."""
    if _LIST_LITERAL.fullmatch(cell):
        elements = [
            value if value[-1].isdigit() else unquote_string(value) for value in _LIST_ELEMENT.findall(cell)
        ]
    elif in_brackets:
        elements = [element.strip().strip('"') for element in cell[1:-1].split(separator)]
    else:
        elements = [cell] if separator == NONE else cell.split(separator)
    return [stripped for element in elements if (stripped := element.strip())]


def explode_column(cells: Cells, role: str, separator: str) -> Cells:
    """Return `cells` with one row for each value in the lists of column `role`."""
    lists = cells[role].combine_chunks()
    if lists.type == pa.string():
        distinct = pc.unique(lists)
        # Spark prints [Action, Drama], and PostgreSQL {Action,Drama}.
        in_brackets = separator != NONE and bool(match_pattern(distinct, _IN_BRACKETS).all())
        split_cells = [split_cell(cell, separator, in_brackets) for cell in distinct.to_pylist()]
        lists = pa.array(split_cells, pa.list_(pa.string())).take(pc.index_in(lists, distinct))
    rows = pc.list_parent_indices(lists).to_numpy()
    repeated = replace(
        cells, table=cells.table.drop_columns(role).take(rows), row_numbers=cells.row_numbers[rows]
    )
    return replace(repeated, table=repeated.table.append_column(role, lists.flatten()))
