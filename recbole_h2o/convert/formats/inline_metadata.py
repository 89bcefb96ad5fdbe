"""Titles and categories that are columns of the interaction files, and so repeat for each item."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.formats.side_timestamps import make_version_reader, parse_optional_timestamps
from recbole_h2o.convert.options import Reading
from recbole_h2o.convert.raw import RawData, VersionReader
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.reader import Reader
from recbole_h2o.errors import UserError

# Below this, a column describes each row and not its item, as a review's title does.
_MIN_AGREEMENT_RATIO = 0.6


def add_inline_metadata(
    raw: RawData, reader: Reader, files: Sequence[Cells], uses_column_options: bool
) -> None:
    """Set the titles and categories of `raw` from the interaction `files`, unless a product file gave them.

    `uses_column_options` is whether --title-column and --category-column refer to `files`.
    """
    column_options = reader.reading.columns if uses_column_options else {}
    for name, role, read in (("titles", "title", _read_titles), ("categories", "category", _read_categories)):
        if getattr(raw, name) is not None or not any(role in cells for cells in files):
            continue
        read_files = partial(read, is_explicit=role in column_options)
        setattr(raw, name, read_files(reader, files))
        if any("time" in cells for cells in files):
            raw.version_readers[name] = _build_version_reader(read_files, files, reader.reading)


def _build_version_reader(
    read: Callable[[Reader, Sequence[Cells]], pa.Table | None], files: Sequence[Cells], reading: Reading
) -> VersionReader:
    """Return a reader of the rows before a timestamp. Later rows do not affect how they are parsed."""
    dated_files = [cells for cells in files if "time" in cells]
    get_timestamps = cache(lambda index: parse_optional_timestamps(dated_files[index], "time", reading))

    def read_before(reader: Reader, end: float) -> pa.Table | None:
        return read(
            reader, [cells.filter(get_timestamps(index) < end) for index, cells in enumerate(dated_files)]
        )

    return make_version_reader(read_before, reading)


def _read_titles(reader: Reader, files: Sequence[Cells], is_explicit: bool) -> pa.Table | None:
    return _select_most_frequent("title", reader, files, is_explicit)


def _read_categories(reader: Reader, files: Sequence[Cells], is_explicit: bool) -> pa.Table | None:
    if _select_most_frequent("category", reader, files, is_explicit) is None:
        return None
    distinct = [_deduplicate_categories(cells) for cells in files if "category" in cells and len(cells.table)]
    try:
        return pa.concat_tables(map(reader.parse_categories, distinct))
    except UserError as error:
        if is_explicit:
            raise
        reader.stats.notes.append(f"The categories among the interactions were not used. {error}")
        return None


def _select_most_frequent(
    role: str, reader: Reader, files: Sequence[Cells], is_explicit: bool
) -> pa.Table | None:
    """Return each item's most frequent value in column `role`, or None if it does not describe items."""
    files_with_column = [cells.filter(cells.get_non_empty_mask(role)) for cells in files if role in cells]
    if not sum(len(cells.table) for cells in files_with_column):
        return None
    rows = pa.concat_tables(
        pa.table({"item": cells["item"], role: _join_lists_to_strings(cells[role])})
        for cells in files_with_column
    )
    counts = rows.group_by(["item", role]).aggregate([([], "count_all")])
    counts = counts.sort_by([("count_all", "descending"), (role, "ascending")])
    most_frequent = counts.take(pc.index_in(pc.unique(counts["item"]), counts["item"]))
    agreeing_count, repeat_count = (
        pc.sum(most_frequent["count_all"]).as_py() - len(most_frequent),
        len(rows) - len(most_frequent),
    )
    # A customer's title is Mr or Ms for every item.
    is_shared = role == "title" and pc.count_distinct(most_frequent[role]).as_py() < len(most_frequent) / 4
    if not is_explicit and (is_shared or agreeing_count < _MIN_AGREEMENT_RATIO * repeat_count):
        reader.stats.notes.append(
            f"The column {files_with_column[0].labels[role]!r} does not seem to describe items, "
            f"so it was not used as the {role}. To use it, name it with --{role}-column."
        )
        return None
    return most_frequent.select(["item", role])


def _join_lists_to_strings(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column if column.type == pa.string() else pc.binary_join(column, "|")


def _deduplicate_categories(cells: Cells) -> Cells:
    rows = pa.table(
        {
            "item": cells["item"],
            "text": _join_lists_to_strings(cells["category"]),
            "index": np.arange(len(cells.table)),
        }
    )
    is_first = np.zeros(len(rows), dtype=bool)
    is_first[rows.group_by(["item", "text"]).aggregate([("index", "min")])["index_min"]] = True
    cells = cells.filter(is_first & cells.get_non_empty_mask("item"))
    table = pa.table({"category-item": cells["item"], "category": cells["category"]})
    return replace(cells, table=table, labels=cells.labels | {"category-item": cells.labels["item"]})
