"""The tables that every format's reader returns, and the row counts of a conversion's steps."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError

# (end timestamp, stats) -> the titles or categories given by the lines before that timestamp
VersionReader = Callable[[float, "ConversionStats"], pa.Table | None]


@dataclass
class RawData:
    """Arrow tables with string ids. A column is named after its role, and those in brackets are optional."""

    # user, item, [rating], [time] in Unix seconds, [order], [weight], [event], [part]: a given split's index
    interactions: pa.Table
    links: pa.Table | None = None  # source, target, [time], which is NaN for an undated link
    categories: pa.Table | None = None  # item, category, and [user] if the categories are users' tags
    titles: pa.Table | None = None  # item, title
    users: pa.Table | None = None  # user, then one column for each attribute
    catalog_items: pa.Array | None = None  # the item ids of a product file, with or without interactions
    product_columns: dict[str, pd.Series] = field(default_factory=dict)  # by field name; indexed by item id
    features: dict[str, pa.Table] = field(default_factory=dict)  # by side: its id, and a list for each field
    version_readers: dict[str, VersionReader] = field(default_factory=dict)  # of dated titles, categories
    partly_dated_fields: list[str] = field(default_factory=list)  # those of them that also have undated lines


def get_required_column(table: pa.Table, role: str, required_by: str) -> np.ndarray:
    """Return the column `role`. If it is missing, raise a UserError that names the option `required_by`."""
    if role not in table.column_names:
        raise UserError(
            f"{required_by} needs a {role} column, and none was found. Name it with --{role}-column."
        )
    return table[role].to_numpy()


def concatenate_splits(tables: dict[str, pa.Table]) -> pa.Table:
    """Concatenate `tables`, which are keyed by split name, with each row's split in the column `part`."""
    return pa.concat_tables(
        table.append_column("part", pa.array(np.full(len(table), SPLIT_NAMES.index(name), np.int8)))
        for name, table in tables.items()
    )


@dataclass
class ConversionStats:
    """The sources that were read, and how many rows each step added or dropped."""

    sources: list[dict[str, Any]] = field(default_factory=list)
    steps: dict[str, dict[str, int]] = field(default_factory=dict)  # table name -> step -> change in rows
    notes: list[str] = field(default_factory=list)
    dropped_pairs: list[pa.Table] = field(default_factory=list)  # the user and item of dropped interactions
    target_event: str | None = None  # Dropped events of other types are not interactions.

    def add_row_count(self, table_name: str, step: str, change: int | np.integer) -> None:
        """Add `change` to the step's change in rows. A streamed file reports each step once per batch."""
        changes = self.steps.setdefault(table_name, {})
        changes[step] = changes.get(step, 0) + int(change)

    def filter_rows(self, table_name: str, table: pa.Table, mask: np.ndarray, step: str) -> pa.Table:
        """Return the rows of `table` that `mask` selects, and count the others as dropped by `step`."""
        self.add_row_count(table_name, step, np.count_nonzero(mask) - len(table))
        if mask.all():
            return table
        if table_name == "interactions":
            dropped = table.filter(~mask)
            if "event" in table.column_names:
                dropped = dropped.filter(pc.equal(dropped["event"], self.target_event or ""))
            self.dropped_pairs.append(dropped.select(["user", "item"]))
        return table.filter(mask)

    def list_steps(self) -> list[dict[str, Any]]:
        """Return the `steps` of conversion.json."""
        records = []
        for table_name, changes in self.steps.items():
            row_count = 0
            for step, change in changes.items():
                row_count += change
                counts = {"dropped": max(-change, 0), "added": max(change, 0), "rows": row_count}
                records.append({"table": table_name, "step": step, **counts})
        return records
