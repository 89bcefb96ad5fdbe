"""Handle empty cells in interaction files: fill order-level columns, and drop unneeded sparse columns."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from recbole_h2o.convert.options import Condition
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import CONDITION_ROLE_PREFIX
from recbole_h2o.convert.reading.reader import Reader


def fill_order_cells(cells: Cells) -> Cells:
    """Copy each order-level column from an order's first line to its other lines.

    A column is order-level if each of its non-empty cells equals that of the order's first line.
    """
    first_rows = np.where(
        cells.get_non_empty_mask("order"),
        pc.index_in(cells["order"], cells["order"]),
        np.arange(len(cells.table)),
    )
    table = cells.table
    for index, role in enumerate(table.column_names):
        if role in ("user", "time", "part") or role.startswith(CONDITION_ROLE_PREFIX):
            column, is_non_empty = cells[role], cells.get_non_empty_mask(role)
            copied = column.take(first_rows)
            if copied.filter(is_non_empty).equals(column.filter(is_non_empty)):
                table = table.set_column(index, role, copied)
    return replace(cells, table=table)


def fill_non_target_weights(cells: Cells, target_event: str | None, missing_values: Sequence[str]) -> Cells:
    """Give the weight 1 to non-target events that have none: a view has no quantity."""
    has_weight = cells.get_non_empty_mask("weight") & ~cells.get_missing_mask("weight", missing_values)
    is_target = np.asarray(pc.equal(cells["event"], target_event or ""))
    weights = pc.if_else(has_weight | is_target, cells["weight"], "1")
    return replace(cells, table=cells.table.drop_columns("weight").append_column("weight", weights))


def describe_empty_conditions(cells: Cells, conditions: Sequence[str], has_order_column: bool) -> list[str]:
    """Return a note for each of `conditions` whose column has empty cells, unless it tests for them."""
    notes = []
    for text in conditions:
        condition = Condition.parse(text)
        role = CONDITION_ROLE_PREFIX + condition.column
        if "" in condition.value.split("|") or not (
            count := np.count_nonzero(~cells.get_non_empty_mask(role))
        ):
            continue
        outcome = "keeps" if condition.operator == "!=" else "drops"
        advice = " If only an order's first line has the value, give the order ids' column as --order-column."
        notes.append(
            f"{cells.file}: column {cells.labels[role]!r} is empty in {count:,} of {len(cells.table):,} "
            f"rows, and --where {text!r} {outcome} those rows.{'' if has_order_column else advice}"
        )
    return notes


def drop_sparse_column(files: Sequence[Cells], role: str, reader: Reader) -> list[Cells]:
    """Return `files` without the optional column `role` if an interaction has no value in it."""
    files_with_column = [cells for cells in files if role in cells]
    empty_count = 0
    for cells in files_with_column:
        has_user, has_item, has_value = (
            cells.get_non_empty_mask(name) & ~cells.get_missing_mask(name, reader.reading.missing)
            for name in ("user", "item", role)
        )
        empty_count += int(np.count_nonzero(has_user & has_item & ~has_value))
    if not empty_count:
        return list(files)
    label = files_with_column[0].labels[role]
    reader.stats.notes.append(
        f"Column {label!r} has no value in {empty_count:,} row(s) and no option needs it, "
        f"so the rows are kept and the dataset has no {role}s. To require it, name it with --{role}-column."
    )
    return [
        replace(cells, table=cells.table.drop_columns(role)) if role in cells else cells for cells in files
    ]
