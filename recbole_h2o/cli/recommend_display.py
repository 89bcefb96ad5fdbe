"""Recommendations on a terminal, one list at a time."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import pyarrow as pa
from rich.cells import cell_len, set_cell_size

from recbole_h2o.cli.console import err, out
from recbole_h2o.convert.reading.cells import format_cell
from recbole_h2o.data.product_columns import format_field_name
from recbole_h2o.reporting.text import escape_unprintable

Row = dict[str, Any]
_MAX_LISTED_CONTRIBUTIONS = 3


def print_recommendations(tables: Iterable[pa.Table], columns: Sequence[str] = ()) -> None:
    """Print each list, with the product columns `columns`."""
    columns = list(dict.fromkeys(filter(None, map(format_field_name, columns))))
    rows = (row for table in tables for row in table.to_pylist())
    list_count = 0
    for _, list_rows in groupby(rows, _format_heading):
        out.print(
            "\n".join(
                _format_list(
                    [list(attributions) for _, attributions in groupby(list_rows, itemgetter("rank"))],
                    columns,
                )
            )
            + "\n"
        )
        list_count += 1
    if not list_count:
        err.print(
            "Nothing to list: no usable id was given, or every item is filtered out, seen or unrelated."
        )


def print_pair_scores(tables: Iterable[pa.Table]) -> None:
    cells = [["user", "item", "score", "basis"]]
    for row in (row for table in tables for row in table.to_pylist()):
        score = "unknown" if row["score"] is None else f"{row['score']:.4f}"
        cells.append([*map(escape_unprintable, (row["user_id"], row["item_id"])), score, row["basis"]])
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    out.print("\n".join("  ".join(map(set_cell_size, line, widths)).rstrip() for line in cells))


def _get_listed_entity(row: Row) -> str:
    """Return "item" or "user". A list's columns are its subject, the rank and the listed id."""
    return list(row)[2].removesuffix("_id")


def _format_heading(row: Row) -> str:
    if _get_listed_entity(row) == "user":
        return (
            f"Users similar to {row['similar_to']}" if "similar_to" in row else f"Users for {row['item_id']}"
        )
    if "similar_to" in row:
        return f"Related to {row['similar_to']}, by its {row['basis']}"
    subject = "New user" if row["user_id"] is None else f"User {row['user_id']}"
    return f"{subject}: popular items, not personalised" if row.get("basis") == "popularity" else subject


def _format_list(items: list[list[Row]], columns: Sequence[str]) -> Iterator[str]:
    """Yield the lines of one list. A rich table is not used, because it would wrap long ids."""
    first_row = items[0][0]
    yield escape_unprintable(_format_heading(first_row))
    entity = _get_listed_entity(first_row)
    cells = [["rank", entity, "score", *columns, "title" if "title" in first_row else ""]]
    for row, *_ in items:
        details = [format_cell(row.get(name)) for name in (*columns, "title")]
        cells.append([str(row["rank"]), row[f"{entity}_id"], f"{row['score']:.4f}", *details])
    cells = [[escape_unprintable(cell) for cell in line] for line in cells]
    rank_width, item_width, score_width, *column_widths, _ = (
        max(map(cell_len, column)) for column in zip(*cells, strict=True)
    )
    for (rank, item, score, *values, title), attributions in zip(cells, [[], *items], strict=True):
        padded = [
            "",
            rank.rjust(rank_width),
            set_cell_size(item, item_width),
            score.rjust(score_width),
            *map(set_cell_size, values, column_widths),
            title,
        ]
        yield "  ".join(padded).rstrip()
        if "source" in first_row:
            yield from _format_sources(attributions)


def _format_sources(attributions: list[Row]) -> Iterator[str]:
    """Yield a line for each source, with its sum and the items or friends that contribute most."""
    totals: dict[str, float] = defaultdict(float)
    for attribution in attributions:
        totals[attribution["source"]] += attribution["contribution"]
    for source in sorted(totals, key=totals.__getitem__, reverse=True):
        contributions = [
            attribution
            for attribution in attributions
            if attribution["source"] == source and attribution["via"] is not None
        ]
        labels = [
            f"{escape_unprintable(attribution['via'])} {attribution['contribution']:+.4f}"
            for attribution in contributions[:_MAX_LISTED_CONTRIBUTIONS]
        ]
        suffix = (
            [f"{len(contributions) - _MAX_LISTED_CONTRIBUTIONS:,} more"]
            if len(contributions) > _MAX_LISTED_CONTRIBUTIONS
            else []
        )
        details = f": {', '.join(labels + suffix)}" if contributions else ""
        yield f"          {totals[source]:+.4f}  {source}{details}"
