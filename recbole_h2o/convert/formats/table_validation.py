"""Checks that reject a user's table when it would be parsed into plausible but wrong data."""

import re
import shlex
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.reading.cells import Cells, format_cell, format_column, match_pattern
from recbole_h2o.convert.reading.values import NUMBER_PATTERN, TOTALS_PATTERN, find_space_joined_ids
from recbole_h2o.errors import UserError

# Fewer ids than this could be consecutive by chance.
_MIN_INDEX_LENGTH = 10


def validate_same_columns(files: Sequence[Cells], ignored_roles: Iterable[str]) -> None:
    """Raise unless all non-empty `files` have the same roles, apart from `ignored_roles`."""
    roles_by_file = [
        (cells.file, set(cells.table.column_names).difference(ignored_roles))
        for cells in files
        if len(cells.table)
    ]
    for (file, roles), (other_file, other_roles) in pairwise(roles_by_file):
        for role in sorted(roles ^ other_roles):
            raise UserError(
                f"{file} and {other_file} do not both have a {role} column. "
                f"Add it, or leave it out with --{role}-column none."
            )


def reject_ambiguous_positions(cells: Cells, column_options: dict[str, str]) -> None:
    """Raise if a file without a header has extra columns, or ratings that look like timestamps."""
    positional_roles = [
        role for role, label in cells.labels.items() if isinstance(label, int) and role not in column_options
    ]
    if positional_roles and cells.unused_columns:
        options = ", ".join(f"--{role}-column" for role in positional_roles)
        raise UserError(
            f"{cells.file} has no header, and columns beyond user, item, rating and time. "
            f"Give a column number (or none) for each of {options}."
        )
    if "rating" in positional_roles and match_pattern(format_column(cells["rating"][:100]), r"^\d{8}").all():
        cells.reject_invalid(
            "rating",
            np.ones(len(cells.table), dtype=bool),
            "could be a rating or a time. Give this column's number as --time-column or --rating-column.",
        )


def reject_index_column(cells: Cells, role: str, column_options: dict[str, str]) -> None:
    """Raise if `role` is the first column of a file without a header, and holds a pandas row index."""
    row_count, column_count = len(cells.table), len(cells.labels) + len(cells.unused_columns)
    if role in column_options or cells.labels[role] != 1 or column_count < 3 or row_count < _MIN_INDEX_LENGTH:
        return
    head = cells[role][:_MIN_INDEX_LENGTH].to_pylist()
    for start in (0, 1):
        is_consecutive = head == [str(start + index) for index in range(_MIN_INDEX_LENGTH)]
        if is_consecutive and pc.count_distinct(cells[role]).as_py() == row_count:
            options = ", ".join(f"--{name}-column" for name in cells.labels)
            raise UserError(
                f"{cells.file} has no header, and its first column is a row index. "
                f"Give a column number (or none) for each of {options}."
            )


def reject_unrecognized_column(
    cells: Cells,
    role: str,
    column_options: dict[str, str],
    value_pattern: str,
    name_pattern: str = "^$",
    quantifier: Callable[[Iterable[object]], bool] = any,
) -> None:
    """Raise if `cells` has no column `role`, but an unused column looks like one.

    A column does if its name matches `name_pattern`, or if its first cells match `value_pattern`: one of
    them with `quantifier=any`, and each with `quantifier=all`.
    """
    if role in cells or role in column_options:
        return
    for label, head in cells.unused_columns.items():
        if re.search(name_pattern, str(label)) or (
            len(head) and quantifier(re.search(value_pattern, format_cell(cell)) for cell in head)
        ):
            raise UserError(
                f"{cells.file}: column {label!r} could be the {role}. "
                f"Give --{role}-column {shlex.quote(str(label))}, or --{role}-column none."
            )


def reject_totals_row(cells: Cells) -> None:
    """Raise if the last row's user or item is a word such as `Total` that occurs in no other row."""
    for role in ("user", "item"):
        last_value = cells[role][-1:]
        if match_pattern(last_value, TOTALS_PATTERN).any():
            is_equal = np.asarray(pc.equal(cells[role], last_value[0]))
            if is_equal.sum() == 1:
                problem = "looks like a row of totals. Delete it, or move it up if it is data."
                cells.reject_invalid(role, is_equal, problem)


def reject_joined_ids(
    cells: Cells, role: str, known_ids: pa.Array | pa.ChunkedArray, min_known_count: int
) -> None:
    """Raise for a cell of column `role`, such as `a,b`, that joins `min_known_count` of `known_ids`."""
    problem = "names several ids. Give each a row of its own, or add --whole-ids if it is one."
    if len(space_joined := find_space_joined_ids(cells[role], known_ids)):
        cells.reject_invalid(role, np.asarray(pc.is_in(cells[role], space_joined)), problem)
    non_alphanumeric = pc.unique(cells[role].filter(pc.invert(pc.ascii_is_alnum(cells[role]))))
    candidates = non_alphanumeric.filter(match_pattern(non_alphanumeric, "[|,;]"))
    if not len(candidates):
        return
    tokens = pc.split_pattern_regex(candidates, r"\s*[|,;]\s*")
    indices = pc.list_parent_indices(tokens).filter(pc.is_in(tokens.flatten(), pc.unique(known_ids)))
    joined_ids = candidates.filter(np.bincount(indices, minlength=len(candidates)) >= min_known_count)
    if len(joined_ids):
        cells.reject_invalid(role, np.asarray(pc.is_in(cells[role], joined_ids)), problem)


def reject_ambiguous_category_column(cells: Cells) -> None:
    """Raise if a product file without a header has a third column that is not a constant number."""
    if not isinstance(cells.labels.get("constant"), int):
        return
    column = cells["constant"]
    is_constant = pc.count_distinct(column).as_py() <= 1 and match_pattern(column, NUMBER_PATTERN).all()
    if cells.unused_columns or not is_constant:
        raise UserError(
            f"{cells.file} has no header and more than two columns. Give the number of the categories' "
            "column with --category-column, and that of any titles with --title-column."
        )
