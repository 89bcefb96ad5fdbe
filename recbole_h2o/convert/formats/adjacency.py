"""LightGCN's adjacency lists: each line is a user followed by their items."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.formats.side_tables import add_products
from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import RawData, concatenate_splits
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.files import File, open_text_lines
from recbole_h2o.convert.reading.reader import INTERACTIONS, LINKS, Reader
from recbole_h2o.convert.time_split import append_sequence_positions
from recbole_h2o.errors import UserError

_FORMAT_HINT = (
    "Each line must be a user and then their items, with no header. For a table, use `convert table`."
)


def read_adjacency(
    reader: Reader,
    options: Options,
    source: File,
    test: Sequence[File] = (),
    valid: Sequence[File] = (),
    links: Sequence[File] = (),
    categories: Sequence[File] = (),
) -> RawData:
    splits = {
        split: pa.concat_tables([_read_interactions(reader, file) for file in files])
        for split, files in {"train": [source], "valid": valid, "test": test}.items()
        if files
    }
    interactions = concatenate_splits(splits) if test else splits["train"]
    raw = RawData(interactions)
    item_cells = Cells(str(source), interactions, pd.RangeIndex(len(interactions)), {"item": "item"}, {})
    add_products(raw, reader, options, categories, [item_cells])
    if options.sequential:  # After the products, because positions must not serve as their timestamps.
        raw.interactions = append_sequence_positions(interactions)
    link_tables = []
    for file in links:
        cells = reader.read_cells(file, replace(LINKS, header=False))
        if cells.unused_columns or (
            "link-weight" in cells and pc.count_distinct(cells["link-weight"]).as_py() > 1
        ):
            raise UserError(f"{file} must have one pair of users on each line, and no other columns.")
        link_tables.append(reader.parse_links(cells))
    raw.links = pa.concat_tables(link_tables) if link_tables else None
    return raw


def _read_interactions(reader: Reader, file: File) -> pa.Table:
    with open_text_lines(file, INTERACTIONS, reader.reading) as text:
        lines = pc.utf8_trim_whitespace(pa.array(text, pa.string()))
    line_indices = np.flatnonzero(np.asarray(pc.not_equal(lines, "")))
    rows = pc.utf8_split_whitespace(lines.take(line_indices))
    # Only these two checks reject a table, whose ratings and timestamps would be read as items.
    if (is_invalid := ~np.asarray(pc.ascii_is_decimal(rows.values))).any():
        index = int(is_invalid.argmax())
        line = line_indices[pc.list_parent_indices(rows)[index].as_py()] + 1
        raise UserError(
            f"{file}, line {line}: {rows.values[index].as_py()[:80]!r} is not an integer. {_FORMAT_HINT}"
        )
    users, items = pc.list_element(rows, 0), pc.list_slice(rows, 1)
    if (is_duplicate := users.to_pandas().duplicated()).any():
        index = is_duplicate.argmax()
        raise UserError(
            f"{file}, line {line_indices[index] + 1}: user {users[index]} has an earlier line. {_FORMAT_HINT}"
        )
    if not len(items.values):
        raise UserError(f"{file} holds no items. {_FORMAT_HINT}")
    reader.record_source(file, "interactions", columns={"user": 1, "item": "the rest"}, unused_columns=[])
    reader.stats.add_row_count("interactions", "read", len(items.values))
    return pa.table({"user": users.take(pc.list_parent_indices(items)), "item": items.values})
