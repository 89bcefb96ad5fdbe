"""The side tables of the format `table`: links, products and user attributes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.formats import table_validation
from recbole_h2o.convert.formats.product_columns import read_product_columns
from recbole_h2o.convert.formats.side_timestamps import (
    LINK_TIME_ROLE,
    PRODUCT_TIME_ROLE,
    add_link_timestamps,
    add_product_versions,
    add_timestamp_column,
)
from recbole_h2o.convert.joins import validate_join
from recbole_h2o.convert.options import Options
from recbole_h2o.convert.raw import RawData
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.reader import CATEGORIES, LINKS, NEGATIVE_PATTERN, Reader, Source
from recbole_h2o.convert.reading.values import is_list_literal, parse_ids, reject_totals
from recbole_h2o.errors import UserError

# Edge lists often end in a constant weight of 1. Any other third column could hold the categories.
_PRODUCTS = replace(
    CATEGORIES,
    optional=("title", "constant"),
    positions=("category-item", "category", "constant"),
    substitute_roles={"category": "title"},
)
_USERS = Layout("users", ("users-id",), keeps_other_columns=True, header=True)


def add_links(
    raw: RawData,
    reader: Reader,
    options: Options,
    sources: Sequence[Source],
    interaction_files: Sequence[Cells],
) -> None:
    """Set `raw.links` from `sources`."""
    if not sources:
        return
    layout = _add_id_column_name(LINKS, "source", interaction_files[0].labels["user"])
    layout = add_timestamp_column(layout, LINK_TIME_ROLE)
    files = [_read_link_file(reader, source, layout, raw.interactions["user"]) for source in sources]
    validate_join(interaction_files, "user", files, LINKS.required, reader.reading.columns, reader.stats)
    raw.links = _concatenate_tables(
        reader.parse_links(add_link_timestamps(cells, raw, reader.reading, options)) for cells in files
    )


def add_products(
    raw: RawData,
    reader: Reader,
    options: Options,
    sources: Sequence[Source],
    interaction_files: Sequence[Cells],
) -> None:
    """Set the categories, titles and catalog items of `raw` from the product files `sources`."""
    if not sources:
        return
    column_options, id_role = reader.reading.columns, "category-item"
    layout = _add_id_column_name(_PRODUCTS, id_role, interaction_files[0].labels["item"])
    if options.product_columns:  # A file may then have neither categories nor titles.
        layout = replace(layout, required=(id_role,), optional=layout.roles[1:])
    files = [reader.read_cells(source, add_timestamp_column(layout, PRODUCT_TIME_ROLE)) for source in sources]
    for cells in files:
        reject_totals(cells, id_role, raw.interactions["item"])
        if "category" not in column_options:
            table_validation.reject_ambiguous_category_column(cells)
    validate_join(interaction_files, "item", files, [id_role], column_options, reader.stats)
    raw.categories = _concatenate_tables(
        reader.parse_categories(cells) for cells in files if "category" in cells
    )
    raw.titles = _concatenate_tables(map(reader.parse_titles, files))
    ids = [pc.unique(parse_ids(cells.filter(cells.get_non_empty_mask(id_role)), id_role)) for cells in files]
    raw.catalog_items = pc.unique(pa.chunked_array(ids))
    raw.product_columns = read_product_columns(reader, sources, files, options.product_columns)
    add_product_versions(files, raw, reader.reading, options)


def add_users(
    raw: RawData, reader: Reader, sources: Sequence[Source], interaction_files: Sequence[Cells]
) -> None:
    """Set `raw.users` from `sources`, which may hold at most one file."""
    if not sources:
        return
    if len(sources) > 1:
        raise UserError(f"--users takes one file, not {len(sources)}. Merge them first.")
    layout = _add_id_column_name(_USERS, "users-id", interaction_files[0].labels["user"])
    cells = reader.read_cells(sources[0], layout)
    validate_join(interaction_files, "user", [cells], ["users-id"], reader.reading.columns, reader.stats)
    raw.users = reader.parse_users(cells)


def _add_id_column_name(layout: Layout, role: str, label: str | int) -> Layout:
    """Accept `label`, the name of an id column of the interactions, as a name of column `role`."""
    return replace(layout, extra_names={role: (label,)}) if isinstance(label, str) else layout


def _concatenate_tables(tables: Iterable[pa.Table | None]) -> pa.Table | None:
    present = [table for table in tables if table is not None]
    return pa.concat_tables(present, promote_options="default") if present else None


def _read_link_file(reader: Reader, source: Source, layout: Layout, user_ids: pa.ChunkedArray) -> Cells:
    cells = reader.read_cells(source, layout)
    table_validation.reject_index_column(cells, "source", reader.reading.columns)
    table_validation.reject_unrecognized_column(
        cells, "link-weight", reader.reading.columns, NEGATIVE_PATTERN
    )
    if cells["target"].type == pa.string() and not reader.reading.whole_ids:
        # A cell such as `a|b` would be read as one unknown user, and its links would be dropped.
        known_ids = pc.unique(user_ids)
        is_unknown = ~np.asarray(pc.is_in(cells["target"], known_ids)) & ~is_list_literal(cells["target"])
        table_validation.reject_joined_ids(cells.filter(is_unknown), "target", known_ids, min_known_count=1)
    return cells
