"""Reads the files of item and user features, and aligns them and title embeddings with a dataset."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.joins import validate_join
from recbole_h2o.convert.pipeline import ConvertedDataset
from recbole_h2o.convert.raw import ConversionStats, RawData
from recbole_h2o.convert.reading.cells import Cells
from recbole_h2o.convert.reading.columns import Layout
from recbole_h2o.convert.reading.reader import Reader, Source
from recbole_h2o.convert.reading.values import parse_ids, reject_totals
from recbole_h2o.convert.reading.vectors import build_vector_column, parse_features
from recbole_h2o.convert.title_embeddings import embed_titles
from recbole_h2o.errors import UserError

_MAX_LISTED_COLUMNS = 8


def read_features(raw: RawData, reader: Reader, side: str, source: Source) -> None:
    """Set `raw.features[side]` from `source`. Without a product file, its items are the catalog."""
    role, stats = f"{side}-features-id", reader.stats
    interaction_label = stats.sources[0]["columns"].get(side, side)
    layout = Layout(
        f"{side}-features", (role,), extra_names={role: (str(interaction_label),)}, holds_features=True
    )
    cells = reader.read_cells(source, layout)
    cells = cells.filter(np.logical_or.reduce([*map(cells.get_non_empty_mask, cells.labels)]))
    ids = parse_ids(cells, role)
    cells.reject_invalid(role, ~cells.get_non_empty_mask(role), f"is an empty {side} id.")
    cells.reject_invalid(role, ids.to_pandas().duplicated().to_numpy(), "is listed again. Keep one row.")
    reject_totals(cells, role, raw.interactions[side])
    fields, labels = parse_features(cells, role, reader.reading)
    interactions = Cells(
        "the interactions", raw.interactions, cells.row_numbers[:0], {side: interaction_label}, {}
    )
    validate_join([interactions], side, [cells], [role], reader.reading.columns, stats)
    raw.features[side] = fields.append_column(side, ids)
    if side == "item" and raw.catalog_items is None:
        raw.catalog_items = ids.combine_chunks()

    stats.add_row_count(layout.table, "read", len(ids))
    used_labels = {cells.labels[role], *(label for field_labels in labels.values() for label in field_labels)}
    record = stats.sources[-1]
    record["unused_columns"] += [label for label in cells.labels.values() if label not in used_labels]
    record["columns"] = {role: cells.labels[role]} | {
        field: _describe_columns(field_labels) for field, field_labels in labels.items()
    }


def _describe_columns(labels: list) -> str:
    if len(labels) > _MAX_LISTED_COLUMNS:
        return f"{labels[0]} to {labels[-1]} ({len(labels)} columns)"
    return " + ".join(map(str, labels))


def align_features(dataset: ConvertedDataset, raw: RawData, stats: ConversionStats) -> None:
    """Set `dataset.features` to one row for each user or item."""
    for side, table in raw.features.items():
        ids = dataset.all_item_ids if side == "item" else dataset.user_ids
        aligned = table.drop_columns(side).take(pc.index_in(ids, table[side]))
        for field in aligned.column_names:
            if missing_count := aligned[field].null_count:
                stats.notes.append(f"{missing_count:,} of the {len(ids):,} {side}s have no {field}.")
        dataset.features[side] = aligned


def add_title_embeddings(dataset: ConvertedDataset, model_name: str, stats: ConversionStats) -> None:
    """Embed each version of the titles, so that a title from a later window reaches no earlier one."""
    versions = [dataset.titles, *(version.titles for version in dataset.item_versions.values())]
    titles = pc.unique(pa.chunked_array([titles for titles in versions if titles is not None], pa.string()))
    titles = titles.drop_null().sort()
    if not len(titles):
        raise UserError("--embed-titles needs titles, and none were read. Give --products or --title-column.")
    vectors, new_count = embed_titles(titles.to_pylist(), model_name)
    column = build_vector_column(vectors, np.ones(len(titles), dtype=bool))
    dataset.title_embeddings = pa.table({"title": titles, "vector": column})
    stats.notes.append(
        f"Embedded {new_count:,} titles with {model_name}. The cache had {len(titles) - new_count:,} more."
    )
