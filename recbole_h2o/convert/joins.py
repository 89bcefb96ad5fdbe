"""Measure how well the ids of side tables match those of the interactions, and suggest better columns."""

import shlex
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.raw import ConversionStats, RawData
from recbole_h2o.convert.reading.cells import Cells, format_cell
from recbole_h2o.convert.reading.columns import normalize_column_name
from recbole_h2o.convert.reading.header import HEAD_LINES
from recbole_h2o.errors import UserError

# At or above this fraction of matched interaction ids, no other column is suggested.
SUFFICIENT_MATCH_RATIO = 0.95


def count_join_matches(raw: RawData) -> list[dict[str, Any]]:
    """Return the distinct and matching id counts of each side table, before the pipeline's filters."""
    joins = [
        ("links", raw.links, ["source", "target"], "user"),
        ("categories", raw.categories, ["item"], "item"),
        ("titles", raw.titles, ["item"], "item"),
        ("users", raw.users, ["user"], "user"),
        *((f"{side} features", table, [side], side) for side, table in raw.features.items()),
    ]
    records = []
    for name, table, columns, entity in joins:
        if table is not None:
            side_ids = _get_distinct_ids([table[column] for column in columns])
            interaction_ids = pc.unique(raw.interactions[entity])
            records.append(
                {
                    "table": name,
                    "entity": entity,
                    "table_ids": len(side_ids),
                    "interaction_ids": len(interaction_ids),
                    "matched_ids": len(interaction_ids) - len(_subtract_ids(interaction_ids, side_ids)),
                }
            )
    return records


def validate_join(
    interactions: Sequence[Cells],
    entity: str,
    side_files: Sequence[Cells],
    side_roles: Sequence[str],
    column_options: dict[str, str],
    stats: ConversionStats,
) -> None:
    """Raise if the join of `entity` to `side_roles` is evidently wrong, and note a better-matching column."""
    ids = _get_distinct_ids([cells[entity] for cells in interactions])
    side_ids = _get_distinct_ids([cells[role] for cells in side_files for role in side_roles])
    unmatched = _subtract_ids(ids, side_ids)
    if not len(unmatched) or not len(side_ids):
        return
    main, side = max(interactions, key=lambda cells: len(cells.table)), side_files[0]
    matched_count = len(ids) - len(unmatched)
    summary = f"{side.file} matches {matched_count:,} of the {len(ids):,} {entity} ids of the interactions."
    if pairs := _find_padding_pairs(unmatched, _subtract_ids(side_ids, ids)):
        message = (
            f"{summary} {len(pairs):,} more differ only in leading zeros, such as {pairs[0][0]!r} in the "
            f"interactions and {pairs[0][1]!r} there. Export the ids of both files as text."
        )
        if 2 * len(pairs) > len(unmatched) > 1:
            raise UserError(message)
        stats.notes.append(message)
    if matched_count >= SUFFICIENT_MATCH_RATIO * len(ids):
        return
    candidates = [(main, entity, side_ids, side.labels[side_roles[0]])]
    candidates += [(side, role, ids, main.labels[entity]) for role in side_roles]
    for cells, role, other_ids, other_label in candidates:
        if (label := _find_better_column(cells, role, other_ids)) is None:
            continue
        message = (
            f"{summary} In {cells.file}, column {label!r} matches better than {cells.labels[role]!r}. "
            f"To join on it, give --{role}-column {shlex.quote(str(label))}"
        )
        # Numeric columns can match by chance, so a higher count alone is no reason to raise.
        has_same_name = isinstance(label, str) and normalize_column_name(label) == normalize_column_name(
            str(other_label)
        )
        if not matched_count:
            raise UserError(message)
        if cells is main and role in column_options and not has_same_name:
            continue
        if has_same_name and role not in column_options:
            raise UserError(f"{message}, or else --{role}-column {shlex.quote(str(cells.labels[role]))}")
        stats.notes.append(message)
        return


def _get_distinct_ids(columns: Sequence[pa.ChunkedArray]) -> pa.Array:
    flat = [column if column.type == pa.string() else pc.list_flatten(column) for column in columns]
    ids = pc.unique(pa.chunked_array([pc.unique(column) for column in flat], pa.string()))
    return ids.filter(pc.not_equal(ids, ""))


def _subtract_ids(ids: pa.Array, other_ids: pa.Array) -> pa.Array:
    return ids.filter(pc.invert(pc.is_in(ids, other_ids)))


def _find_padding_pairs(ids: pa.Array, other_ids: pa.Array) -> list[tuple[str, str]]:
    """Return the pairs from `ids` and `other_ids` that differ only in leading zeros."""
    indices = pc.index_in(pc.utf8_ltrim(ids, "0"), pc.utf8_ltrim(other_ids, "0"))
    left, right = ids.filter(indices.is_valid()), other_ids.take(indices.drop_null())
    return list(zip(left.to_pylist(), right.to_pylist(), strict=True))


def _find_better_column(cells: Cells, role: str, other_ids: pa.Array) -> str | int | None:
    """Return the label of an unused column whose first rows match `other_ids` better than column `role`."""

    def measure_matches(column: pa.ChunkedArray) -> tuple[int, float]:
        ids = _get_distinct_ids([column])
        count = len(ids) - len(_subtract_ids(ids, other_ids))
        return count, count / max(len(ids), 1)

    best_label, (best_count, current_ratio) = None, measure_matches(cells[role][:HEAD_LINES])
    for label, head in cells.unused_columns.items():
        count, ratio = measure_matches(pa.chunked_array([list(map(format_cell, head))], pa.string()))
        if count > best_count and ratio > current_ratio:
            best_label, best_count = label, count
    return best_label
