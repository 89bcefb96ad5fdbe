"""The reader that all formats use: it parses sources into the pipeline's tables, and records statistics."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.options import MAX_WEIGHT, MIN_WEIGHT, NONE, Reading
from recbole_h2o.convert.raw import ConversionStats
from recbole_h2o.convert.reading import records, values
from recbole_h2o.convert.reading.cells import Cells, convert_column, match_pattern
from recbole_h2o.convert.reading.columns import Layout, select_columns
from recbole_h2o.convert.reading.conditions import ConditionValues, filter_rows_by_conditions
from recbole_h2o.convert.reading.delimited import read_delimited
from recbole_h2o.convert.reading.files import File, compute_checksum, get_suffix
from recbole_h2o.convert.reading.frames import convert_to_pandas
from recbole_h2o.convert.reading.header import HEAD_LINES, drop_repeated_headers
from recbole_h2o.convert.reading.timestamps import describe_implausible_timestamps, parse_timestamps
from recbole_h2o.errors import UserError

Source: TypeAlias = File | pd.DataFrame

INTERACTIONS = Layout("interactions", ("user", "item"), ("rating", "time"))
LINKS = Layout("links", ("source", "target"), ("link-weight",))
CATEGORIES = Layout("categories", ("category-item", "category"), ("title",), ("category-item", "category"))
TITLES = Layout("titles", ("category-item", "title"))
READERS_BY_SUFFIX = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), records.read_json_lines),
    **dict.fromkeys((".parquet", ".pq"), records.read_parquet),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), records.read_workbook),
}
NEGATIVE_PATTERN, _ZERO_PATTERN = "^([-\N{MINUS SIGN}(][.,]?[0-9]|[0-9.,]+-$)", r"^(0+([.,]0+)?|(?i:false))$"


class Reader:
    """Reads sources with the options `reading`. `stats` collects the sources, row counts and notes."""

    def __init__(self, reading: Reading, stats: ConversionStats | None = None) -> None:
        self.reading = reading
        self.stats = stats or ConversionStats()
        self.files: list[File] = []
        self._condition_values = ConditionValues()

    def iter_batches(self, source: Source, layout: Layout, concatenate: bool = False) -> Iterator[Cells]:
        """Yield the columns of `source` that `layout` selects, in batches, or in one if `concatenate`."""
        if not isinstance(source, File):
            file = f"The {layout.split or layout.table} DataFrame"
            frames = records.read_frame(convert_to_pandas(source))
        else:
            read = READERS_BY_SUFFIX.get(
                ".parquet" if source.is_dir() else get_suffix(source), read_delimited
            )
            file, frames = str(source), read(source, layout, self.reading)
        if (first := next(frames, None)) is None:
            raise UserError(f"{file} is empty.")
        header = list(first)
        column_indices = select_columns(file, header, layout, self.reading.columns)
        labels = {role: header[index] for role, index in column_indices.items()}
        unused_columns = dict(
            first.head(HEAD_LINES).drop(columns=["", *labels.values()], errors="ignore").items()
        )
        self.record_source(source, layout.table, columns=labels, unused_columns=list(unused_columns))
        if len(first) and (skipped_count := first.index[0] - 1 - isinstance(header[0], str)) > 0:
            self.stats.notes.append(f"Skipped {skipped_count} line(s) above the table of {layout.table}.")
        self.stats.notes += first.attrs.get("notes", [])
        separator = first.attrs.get("separator")
        batches = (
            frame.iloc[:, list(column_indices.values())].infer_objects() for frame in chain([first], frames)
        )
        try:
            for batch in [pd.concat(batches)] if concatenate else batches:
                table = pa.table(
                    {
                        role: convert_column(batch.iloc[:, index], role)
                        for index, role in enumerate(column_indices)
                    }
                )
                cells = Cells(file, table, batch.index, labels, unused_columns, separator)
                roles = [role if role in cells else layout.substitute_roles[role] for role in layout.required]
                yield drop_repeated_headers(cells, tuple(roles[:2]))
        except (pa.ArrowException, UnicodeError) as error:
            raise UserError(f"{file} holds values that are not text ({error}). Export ids as text.") from None

    def read_cells(self, source: Source, layout: Layout) -> Cells:
        """Return the rows of `source` that satisfy the conditions of `layout`."""
        return self.apply_conditions(next(self.iter_batches(source, layout, concatenate=True)), layout)

    def apply_conditions(self, cells: Cells, layout: Layout) -> Cells:
        self._condition_values.update(cells, layout.conditions)
        cells, dropped = filter_rows_by_conditions(cells, layout.conditions, self.reading.decimal)
        for condition, count in dropped.items():
            self.stats.add_row_count(layout.table, "read", count)
            self.stats.add_row_count(layout.table, f"that fail {condition}", -count)
        return cells

    def record_source(self, source: Source, table: str, **details: object) -> None:
        entry = {"table": table, "file": None, "sha256": None, **details}
        if isinstance(source, File):
            self.files.append(source)
            entry |= {"file": source.name, "sha256": compute_checksum(source)}
        self.stats.sources.append(entry)

    def parse_interactions(self, cells: Cells) -> pa.Table:
        """Return the interactions in `cells`. This validates the conditions, so read all files first."""
        self.stats.notes += self._condition_values.validate()
        required_roles = [role for role in cells.table.column_names if role != "order"]
        cells = self._handle_missing_values(cells, "interactions", required_roles)
        columns = {role: cells[role] for role in cells.table.column_names}
        columns |= {
            role: values.parse_ids(cells, role) for role in ("user", "item", "event") if role in cells
        }
        if "order" in cells:
            is_missing = cells.get_missing_mask("order", self.reading.missing)
            columns["order"] = pc.if_else(is_missing, "", values.parse_ids(cells, "order"))
        if "weight" in cells:
            weights = columns["weight"] = values.parse_numbers(cells, "weight", self.reading.decimal)
            condition = shlex.quote(f"{cells.labels['weight']}>0")
            cells.reject_invalid(
                "weight", weights <= 0, f"is not a positive weight. Drop such rows with --where {condition}."
            )
            is_extreme = (weights < MIN_WEIGHT) | (weights > MAX_WEIGHT)
            cells.reject_invalid("weight", is_extreme, f"is not from {MIN_WEIGHT:g} to {MAX_WEIGHT:g}.")
        if "rating" in cells:
            columns["rating"] = values.parse_numbers(cells, "rating", self.reading.decimal)
        if "time" in cells:
            columns["time"] = parse_timestamps(cells, self.reading) if len(cells.table) else np.empty(0)
            self.stats.notes += describe_implausible_timestamps(cells, columns["time"])
        return pa.table(columns)

    def parse_links(self, cells: Cells) -> pa.Table:
        """Return (source, target, [time]) for the links in `cells`, without those of non-positive weight."""
        targets = cells["target"]
        if (
            targets.type != pa.string()
            or (values.is_list_literal(targets) == cells.get_non_empty_mask("target")).all()
        ):
            cells = values.explode_column(cells, "target", NONE)
        cells = self._handle_missing_values(cells, "links", LINKS.required)
        if "link-weight" in cells:
            # A third column with no name may be a count that starts at 0.
            is_named = isinstance(cells.labels["link-weight"], str) or "link-weight" in self.reading.columns
            is_distrust = match_pattern(
                cells["link-weight"], f"{NEGATIVE_PATTERN}|{_ZERO_PATTERN}" if is_named else NEGATIVE_PATTERN
            )
            cells = self._filter_cells(
                cells, "links", ~is_distrust, f"with a {'zero or ' * is_named}negative weight"
            )
        columns = {role: values.parse_ids(cells, role) for role in LINKS.required}
        return pa.table(columns | ({"time": cells["time"]} if "time" in cells else {}))

    def parse_categories(self, cells: Cells, separator: str | None = None) -> pa.Table:
        """Return one (item, category) row for each category in `cells`."""
        separator = self.reading.category_separator or separator or values.infer_category_separator(cells)
        cells = values.explode_column(cells, "category", separator)
        values.reject_objects(cells, "category")
        cells = self._handle_missing_values(cells, "categories", ["category"])
        return pa.table({"item": values.parse_ids(cells, "category-item"), "category": cells["category"]})

    def parse_titles(self, cells: Cells) -> pa.Table | None:
        if "title" not in cells:
            return None
        return pa.table({"item": cells["category-item"], "title": cells["title"]})

    def parse_users(self, cells: Cells) -> pa.Table:
        rows = cells.table.to_pandas()
        conflicts = rows.duplicated("users-id") & ~rows.duplicated()
        cells.reject_invalid(
            "users-id", conflicts.to_numpy(), "is listed again with other attributes. Keep one row."
        )
        return cells.table.rename_columns({"users-id": "user"})

    def _handle_missing_values(self, cells: Cells, table: str, roles: Sequence[str]) -> Cells:
        """Drop rows as --missing and --drop-incomplete specify, and raise for other empty `roles`."""
        self.stats.add_row_count(table, "read", len(cells.table))
        for role in roles:
            column = f"in column {cells.labels[role]!r}"
            if self.reading.missing:
                is_missing = cells.get_missing_mask(role, self.reading.missing)
                cells = self._filter_cells(
                    cells, table, ~is_missing, f"with a value given as --missing {column}"
                )
            if self.reading.drop_incomplete:
                cells = self._filter_cells(
                    cells, table, cells.get_non_empty_mask(role), f"with an empty cell {column}"
                )
            advice = "Fill it in, or leave such rows out with --drop-incomplete."
            cells.reject_invalid(role, ~cells.get_non_empty_mask(role), f"is an empty {role}. {advice}")
        return cells

    def _filter_cells(self, cells: Cells, table_name: str, mask: np.ndarray, reason: str) -> Cells:
        table = self.stats.filter_rows(table_name, cells.table, mask, reason)
        return replace(cells, table=table, row_numbers=cells.row_numbers[mask])
