"""Timestamps of side information: links, titles and categories."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from recbole_h2o.convert.options import Options, Reading
from recbole_h2o.convert.raw import RawData, VersionReader
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import COLUMN_NAMES, Layout
from recbole_h2o.convert.reading.reader import Reader
from recbole_h2o.convert.reading.timestamps import parse_timestamps
from recbole_h2o.errors import UserError

LINK_TIME_ROLE, PRODUCT_TIME_ROLE = "link-time", "category-time"


def add_timestamp_column(layout: Layout, role: str) -> Layout:
    """Return `layout` with the optional column `role`, found by name or option and never by position."""
    return replace(
        layout,
        optional=(*layout.optional, role),
        positions=layout.positions or layout.roles,
        override_names=layout.override_names | {role: tuple(COLUMN_NAMES["time"])},
    )


def parse_optional_timestamps(cells: Cells, role: str, reading: Reading) -> np.ndarray:
    """Return column `role` in Unix seconds, with NaN for a missing value."""
    is_present = cells.get_non_empty_mask(role) & ~cells.get_missing_mask(role, reading.missing)
    timestamps = np.full(len(is_present), np.nan)
    if is_present.any():
        column = replace(cells, table=pa.table({"time": cells[role]}), labels={"time": cells.labels[role]})
        timestamps[is_present] = parse_timestamps(column.filter(is_present), reading)
    return timestamps


def _parse_side_timestamps(
    cells: Cells, role: str, raw: RawData, reading: Reading, options: Options
) -> np.ndarray | None:
    """Return the timestamps in column `role`, or None if it is absent, or neither named nor needed."""
    can_split_by_time = "time" in raw.interactions.column_names and options.split in (None, "global-time")
    if role not in cells or not (can_split_by_time or role in reading.columns):
        return None
    if reading.time_format:  # It describes the interactions, and another file need not follow it.
        with suppress(UserError):
            return parse_optional_timestamps(cells, role, reading)
    try:
        return parse_optional_timestamps(cells, role, replace(reading, time_format=None))
    except UserError as error:
        message = str(error).replace("--time-column", f"--{role}-column")
        if f"--{role}-column none" not in message:
            message += f" To ignore this column, give --{role}-column none."
        raise UserError(message) from None


def add_link_timestamps(cells: Cells, raw: RawData, reading: Reading, options: Options) -> Cells:
    """Return `cells` with a `time` column in Unix seconds, if the links have timestamps."""
    timestamps = _parse_side_timestamps(cells, LINK_TIME_ROLE, raw, reading, options)
    if timestamps is None:
        return cells
    return replace(cells, table=cells.table.append_column("time", pa.array(timestamps)))


def add_product_versions(files: Sequence[Cells], raw: RawData, reading: Reading, options: Options) -> None:
    """Add to `raw` a version reader for the titles and the categories of product `files` with timestamps."""
    parsed = [
        (cells, _parse_side_timestamps(cells, PRODUCT_TIME_ROLE, raw, reading, options)) for cells in files
    ]
    for role, name in (("category", "categories"), ("title", "titles")):
        with_role = [(cells, timestamps) for cells, timestamps in parsed if role in cells]
        if all(timestamps is None for _, timestamps in with_role):
            continue
        dated_files = [
            (cells, np.full(len(cells.table), np.nan) if timestamps is None else timestamps)
            for cells, timestamps in with_role
        ]
        raw.version_readers[name] = make_version_reader(
            partial(_read_products_before, role, dated_files), reading
        )
        if any(
            (np.isnan(timestamps) & cells.get_non_empty_mask(role)).any() for cells, timestamps in dated_files
        ):
            raw.partly_dated_fields.append(name)


def _read_products_before(
    role: str, dated_files: Sequence[tuple[Cells, np.ndarray]], reader: Reader, end: float
) -> pa.Table | None:
    earlier_files = [cells.filter(~(timestamps >= end)) for cells, timestamps in dated_files]
    read = reader.parse_titles if role == "title" else reader.parse_categories
    tables = [read(cells) for cells in earlier_files if len(cells.table)]
    return pa.concat_tables(tables) if tables else None


def make_version_reader(read: Callable[[Reader, float], pa.Table | None], reading: Reading) -> VersionReader:
    """Return a VersionReader that calls `read` with a new Reader and the end timestamp."""
    return lambda end, stats: read(Reader(reading, stats), end)
