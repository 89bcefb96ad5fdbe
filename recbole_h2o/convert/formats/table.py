"""The format `table`: the user's files or DataFrames of interactions, with optional side tables."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert import empty_cells
from recbole_h2o.convert.formats import side_tables, table_validation
from recbole_h2o.convert.formats.inline_metadata import add_inline_metadata
from recbole_h2o.convert.options import EVENT_ROLES, NONE, Options, Reading
from recbole_h2o.convert.raw import ConversionStats, RawData, concatenate_splits
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import Layout, normalize_column_name
from recbole_h2o.convert.reading.reader import INTERACTIONS, LINKS, Reader, Source
from recbole_h2o.convert.reading.timestamps import infer_common_time_format
from recbole_h2o.convert.time_split import append_sequence_positions
from recbole_h2o.data.splitting import TEST, TRAIN, VALID
from recbole_h2o.errors import UserError

# Fewer names than in a product file: here `name` may be a customer's, and `tags` or `class` an order's.
_METADATA_COLUMN_NAMES = {
    "title": ("productname", "itemname", "movietitle", "title"),
    "category": ("category", "categories", "categoryid", "genre", "genres"),
}
# Read only if the split or an option needs timestamps, so that an unknown format fails no other conversion.
_EVENT_TIME_COLUMN_NAMES = (
    *(
        event + suffix
        for event in ("order", "purchase", "invoice", "transaction", "event", "review", "rating")
        for suffix in ("date", "time", "datetime", "timestamp")
    ),
    *("orderedat", "purchasedat", "ratedat"),
)
_SPLIT_INDEX_BY_NAME = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("valid", "validation", "validate", "val", "dev"), VALID),
    **dict.fromkeys(("test", "testing"), TEST),
}
_SPLIT_VALUE_PATTERN = f"(?i)^({'|'.join(_SPLIT_INDEX_BY_NAME)})$"
_TIME_NAME_PATTERN = r"(?i:(^|[\W_])(date|time|timestamp|datetime)($|[\W_]))|[a-z](Date|Time)"
_TIME_VALUE_PATTERN = r"^(\d{4}[-/]\d\d?[-/]\d|\d\d?[-/. ]\w+[-/. ]\d{4}|\w+ \d\d?, \d{4}|1\d{9}(\d{3})*$)"


def read_tables(
    reader: Reader,
    options: Options,
    sources: Sequence[Source],
    valid: Sequence[Source] = (),
    test: Sequence[Source] = (),
    links: Sequence[Source] = (),
    categories: Sequence[Source] = (),
    users: Sequence[Source] = (),
) -> RawData:
    """Read the interactions in `sources`, `valid` and `test`, and then the side tables."""
    reader.reading = _assign_weight_option(reader.reading, links)
    sources_by_split = {"train": sources, "valid": valid, "test": test}
    files = _read_interaction_files(reader, options, sources_by_split, has_product_file=bool(categories))
    file_splits = [split for split, split_sources in sources_by_split.items() for _ in split_sources]
    raw = RawData(_parse_interaction_files(reader, files, file_splits))
    side_tables.add_links(raw, reader, options, links, files)
    side_tables.add_products(raw, reader, options, categories, files)
    add_inline_metadata(raw, reader, files, uses_column_options=not categories)
    side_tables.add_users(raw, reader, users, files)
    if options.sequential:  # Last, because positions must not serve as timestamps of side information.
        raw.interactions = append_sequence_positions(raw.interactions)
    return raw


def _assign_weight_option(reading: Reading, links: Sequence[Source]) -> Reading:
    """--weight-column is for the interactions if there are no links, or if they have no such column."""
    column = reading.columns.get("weight")
    if not links or column is None or "link-weight" in reading.columns:
        return reading
    if column != NONE and not column.isdecimal():
        reader = Reader(replace(reading, columns=reading.columns | {"link-weight": NONE}))
        with suppress(UserError):  # Reading the links reports it.
            labels = next(reader.iter_batches(links[0], LINKS)).unused_columns
            if normalize_column_name(column) not in map(normalize_column_name, map(str, labels)):
                return reading
    return reading.with_weight_of_links()


def _read_interaction_files(
    reader: Reader, options: Options, sources_by_split: Mapping[str, Sequence[Source]], has_product_file: bool
) -> list[Cells]:
    """Return the cells of each source, in order, without the sparse columns that no option needs."""
    column_options = reader.reading.columns
    has_predefined_split = bool(sources_by_split["test"]) or reader.reading.has_split_column
    uses_time = bool(options.since or options.until) or not (
        has_predefined_split or options.sequential or options.split == "ratio"
    )
    layout = _build_layout(reader.reading, options, uses_time, has_product_file)
    files = [
        _read_interaction_file(
            reader, source, layout if split == "train" else replace(layout, split=split), uses_time
        )
        for split, sources in sources_by_split.items()
        for source in sources
    ]
    if "weight" in files[0] and "event" in files[0]:
        missing_values = reader.reading.missing
        files = [
            empty_cells.fill_non_target_weights(cells, options.target_event, missing_values)
            for cells in files
        ]
    for cells in files:
        if options.sequential and "time" in cells:
            raise UserError(
                f"{cells.file}: column {cells.labels['time']!r} and --sequential both give the time. "
                "Leave out --sequential, or give --time-column none."
            )
    is_needed = {"rating": options.min_rating is not None, "time": uses_time or has_predefined_split}
    for role in is_needed:
        if not is_needed[role] and role not in column_options:
            files = empty_cells.drop_sparse_column(files, role, reader)
    if has_predefined_split and not options.sequential:
        reader.stats.notes += _describe_unread_timestamps(files[0], column_options)
    return files


def _build_layout(reading: Reading, options: Options, uses_time: bool, has_product_file: bool) -> Layout:
    split_roles = ("part",) if reading.has_split_column else ()
    event_roles = [role for role in EVENT_ROLES if reading.columns.get(role, NONE) != NONE]
    return replace(
        INTERACTIONS,
        optional=(*INTERACTIONS.optional, *split_roles, *event_roles, *_METADATA_COLUMN_NAMES),
        positions=(*INTERACTIONS.roles, *split_roles),
        extra_names={"time": _EVENT_TIME_COLUMN_NAMES if uses_time else ()},
        override_names=_METADATA_COLUMN_NAMES,
        ignored_column_options=tuple(_METADATA_COLUMN_NAMES) if has_product_file else (),
        conditions=tuple(options.where),
    )


def _read_interaction_file(reader: Reader, source: Source, layout: Layout, uses_time: bool) -> Cells:
    """Return the validated rows of `source` that satisfy the conditions of `layout`."""
    column_options = reader.reading.columns
    cells = next(reader.iter_batches(source, layout, concatenate=True))
    if has_order_column := "order" in cells:
        cells = empty_cells.fill_order_cells(cells)
    reader.stats.notes += empty_cells.describe_empty_conditions(cells, layout.conditions, has_order_column)
    cells = reader.apply_conditions(cells, layout)
    table_validation.reject_index_column(cells, "user", column_options)
    table_validation.reject_ambiguous_positions(cells, column_options)
    table_validation.reject_totals_row(cells)
    if uses_time:
        table_validation.reject_unrecognized_column(
            cells, "time", column_options, _TIME_VALUE_PATTERN, _TIME_NAME_PATTERN
        )
    if not reader.reading.whole_ids:
        for role in ("user", "item"):
            table_validation.reject_joined_ids(cells, role, cells[role], min_known_count=2)
    empty_roles = [
        role
        for role in INTERACTIONS.optional
        if role in cells and role not in column_options and not cells.get_non_empty_mask(role).any()
    ]
    if "part" in cells:
        cells = _encode_split_column(cells)
    return replace(cells, table=cells.table.drop_columns(empty_roles))


def _encode_split_column(cells: Cells) -> Cells:
    indices = pc.index_in(pc.utf8_lower(cells["part"]), pa.array(_SPLIT_INDEX_BY_NAME))
    problem = "is not a split name. Write train, valid or test."
    cells.reject_invalid("part", np.asarray(indices.is_null()), problem)
    splits = pa.array(_SPLIT_INDEX_BY_NAME.values(), pa.int8()).take(indices)
    return replace(cells, table=cells.table.drop_columns("part").append_column("part", splits))


def _describe_unread_timestamps(cells: Cells, column_options: dict[str, str]) -> list[str]:
    labels = () if "time" in cells or "time" in column_options else cells.unused_columns
    return [
        f"Column {label!r} was not read, so the given split's time order is unchecked. "
        f"To check it, give --time-column {shlex.quote(str(label))}"
        for label in labels
        if re.search(_TIME_NAME_PATTERN, str(label))
    ][:1]


def _parse_interaction_files(reader: Reader, files: Sequence[Cells], file_splits: Sequence[str]) -> pa.Table:
    """Return the interactions of `files` as one table. `file_splits` names the split of each file."""
    if len(files) > 1 and not reader.reading.time_format:
        reader.reading = replace(reader.reading, time_format=infer_common_time_format(files))
    tables_by_split: dict[str, list[pa.Table]] = {}
    for split, cells in zip(file_splits, files, strict=True):
        if "test" not in file_splits:
            table_validation.reject_unrecognized_column(
                cells, "part", reader.reading.columns, _SPLIT_VALUE_PATTERN, quantifier=all
            )
        if split != "train" and not len(cells.table):
            raise UserError(f"{cells.file} has no rows.")
        metadata_roles = [role for role in _METADATA_COLUMN_NAMES if role in cells]
        table = reader.parse_interactions(replace(cells, table=cells.table.drop_columns(metadata_roles)))
        tables_by_split.setdefault(split, []).append(table)
    table_validation.validate_same_columns(files, ignored_roles=_METADATA_COLUMN_NAMES)
    # A day with no orders gives a file with no rows, whose empty columns were dropped.
    splits = {
        split: _concatenate_files(list(filter(len, tables)) or tables[:1], reader.stats)
        for split, tables in tables_by_split.items()
    }
    return concatenate_splits(splits) if len(splits) > 1 else splits["train"]


def _concatenate_files(tables: Sequence[pa.Table], stats: ConversionStats) -> pa.Table:
    """Concatenate `tables`. A weighted row that several have counts once, because weights are summed."""
    table = pa.concat_tables(tables, promote_options="default")
    if len(tables) == 1 or "weight" not in table.column_names:
        return table
    row_ids = table.to_pandas().groupby(table.column_names, sort=False).ngroup()
    file_indices = np.repeat(np.arange(len(tables)), [*map(len, tables)])
    copy_indices = row_ids.groupby([row_ids, file_indices]).cumcount()
    is_copy = pd.concat([row_ids, copy_indices], axis="columns").duplicated().to_numpy()
    return stats.filter_rows("interactions", table, ~is_copy, "that an earlier file has too")
