"""Writes a converted dataset as RecBole's atomic files."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml

from recbole_h2o.convert.pipeline import ConvertedDataset, ItemDescriptions
from recbole_h2o.data.events import EventTable
from recbole_h2o.data.splitting import SPLIT_NAMES
from recbole_h2o.errors import UserError
from recbole_h2o.storage.files import atomic_write, write_text

Columns = dict[str, pa.Array]  # header cell -> formatted cells

_BATCH_SIZE = 1 << 19
_ENTITIES_PER_BATCH = 1 << 12  # A row with vectors is kilobytes long.
_TITLE_EMBEDDING = "title_embedding"
_FIELD_BY_COLUMN = {
    "rating": "rating:float",
    "time": "timestamp:float",
    "orders": "order_id:token",
    "event_types": "event_type:token",
    "weights": "weight:float",
}


def write_dataset(dataset: ConvertedDataset, directory: Path, name: str) -> None:
    """Write the atomic files `name.*` and the config file `name.yaml` into `directory`."""
    user_ids, item_ids = _quote_cells(dataset.user_ids), _quote_cells(dataset.item_ids)
    interaction_ids = {"user": user_ids, "item": item_ids}

    def write_table(suffix: str, table: pa.Table, ids: dict[str, pa.Array] = interaction_ids) -> None:
        _write_batches(directory / f"{name}.{suffix}", _format_batches(table, ids))

    for split, split_name in enumerate(SPLIT_NAMES):
        write_table(f"{split_name}.inter", dataset.interactions.filter(dataset.splits == split))
        if dataset.repeats and (repeats := dataset.repeats.select_split(split)):
            write_table(f"{split_name}.repeats", _to_arrow_table(repeats))
        if dataset.events:
            events = dataset.events.select_split(split)
            write_table(f"{split_name}.events", _to_arrow_table(events, list(dataset.event_weights)))
    if dataset.seen:
        write_table("seen", dataset.seen)
    if dataset.links:  # RecBole fails on a .net file with no rows.
        write_table("net", dataset.links, {"source": user_ids, "target": user_ids})

    descriptions = {f"{split_name}.item": version for split_name, version in dataset.item_versions.items()}
    if (
        dataset.categories is not None
        or dataset.titles is not None
        or dataset.product_columns
        or "item" in dataset.features
    ):
        descriptions["item"] = ItemDescriptions(dataset.categories, dataset.titles)
    categories = [version.categories for version in descriptions.values() if version.categories is not None]
    separator = _choose_seq_separator(
        [label for table in categories for label in pc.unique(table["category"]).to_pylist()]
    )
    for suffix, version in descriptions.items():
        columns = _format_items(dataset.all_item_ids, version, separator)
        for field, values in dataset.product_columns.items() if suffix == "item" else ():
            cells = _quote_cells(_replace_control_characters(values.cast(pa.string())))
            columns[f"{field}:{'float' if pa.types.is_floating(values.type) else 'token'}"] = cells
        vectors = _get_feature_columns(dataset, "item") if suffix == "item" else {}
        if (embeddings := dataset.title_embeddings) and version.titles is not None:
            vectors[_TITLE_EMBEDDING] = embeddings["vector"].take(
                pc.index_in(version.titles, embeddings["title"])
            )
        _write_batches(directory / f"{name}.{suffix}", _append_vectors(columns, vectors, separator))

    if dataset.user_attributes is not None or "user" in dataset.features:
        attributes = dataset.user_attributes or pa.table({})
        attribute_columns = {
            f"{field}:token": _quote_cells(_replace_control_characters(attributes[field]))
            for field in attributes.column_names
        }
        columns, vectors = (
            {"user_id:token": user_ids, **attribute_columns},
            _get_feature_columns(dataset, "user"),
        )
        _write_batches(directory / f"{name}.user", _append_vectors(columns, vectors, separator))

    feature_fields = [
        f"{side}.{field}" for side, table in dataset.features.items() for field in table.column_names
    ]
    feature_fields += [f"item.{_TITLE_EMBEDDING}"] * bool(dataset.title_embeddings)
    config = {
        "benchmark_filename": list(SPLIT_NAMES),
        "seq_separator": separator,
        # Loading a side file would change upstream RecBole's sets of users and items.
        "load_col": {"inter": ["user_id", "item_id"]},
        **({"retrain": True} if dataset.has_sampled_validation or dataset.uses_timestamps else {}),
        **({"use_times": True} if dataset.uses_timestamps else {}),
        **({"product_columns": list(dataset.product_columns)} if dataset.product_columns else {}),
        **({"feature_fields": feature_fields} if feature_fields else {}),
    }
    write_text(directory / f"{name}.yaml", yaml.safe_dump(config, sort_keys=False, default_flow_style=None))


def _get_feature_columns(dataset: ConvertedDataset, side: str) -> dict[str, pa.ChunkedArray]:
    table = dataset.features.get(side, pa.table({}))
    return {field: table[field] for field in table.column_names}


def _append_vectors(
    columns: Columns, vectors: dict[str, pa.ChunkedArray], separator: str
) -> Iterator[Columns]:
    """Yield `columns` in batches, followed by a float_seq field for each of `vectors`."""
    for field in vectors.keys() & {header.partition(":")[0] for header in columns}:
        raise UserError(f"Features are stored as the field {field!r}. Rename the other column of that name.")
    for start in range(0, len(next(iter(columns.values()))), _ENTITIES_PER_BATCH):
        rows = slice(start, start + _ENTITIES_PER_BATCH)
        yield {header: cells[rows] for header, cells in columns.items()} | {
            f"{field}:float_seq": pc.binary_join(
                lists[rows].cast(pa.list_(pa.string())), separator
            ).fill_null("")
            for field, lists in vectors.items()
        }


def _to_arrow_table(events: EventTable, type_names: Sequence[str] = ()) -> pa.Table:
    roles = {"users": "user", "items": "item", "timestamps": "time"}
    columns = {roles.get(name, name): column for name, column in events.columns.items()}
    if events.event_types is not None:
        columns["event_types"] = _quote_cells(pa.array(type_names)).take(events.event_types)
    return pa.table(columns)


def _format_batches(table: pa.Table, ids: dict[str, pa.Array]) -> Iterator[Columns]:
    """Yield at least one batch of `table` as text. `ids` has the ids that each index column refers to."""
    for start in range(0, max(len(table), 1), _BATCH_SIZE):
        batch = table.slice(start, _BATCH_SIZE)
        yield {f"{role}_id:token": role_ids.take(batch[role]) for role, role_ids in ids.items()} | {
            field: batch[role].cast(pa.string()).fill_null("")
            for role, field in _FIELD_BY_COLUMN.items()
            if role in batch.column_names
        }


def _format_items(item_ids: pa.Array, descriptions: ItemDescriptions, separator: str) -> Columns:
    columns = {"item_id:token": _quote_cells(item_ids)}
    if (categories := descriptions.categories) is not None:
        names = _replace_control_characters(categories["category"].combine_chunks())
        offsets = np.searchsorted(categories["item"].to_numpy(), np.arange(len(item_ids) + 1))
        names_by_item = pa.ListArray.from_arrays(offsets, names)
        columns["categories:token_seq"] = _quote_cells(pc.binary_join(names_by_item, separator))
    if descriptions.titles is not None:
        columns["title:token"] = _quote_cells(_replace_control_characters(descriptions.titles))
    return columns


def _write_batches(path: Path, batches: Iterable[Columns]) -> None:
    with atomic_write(path) as file:
        for index, columns in enumerate(batches):
            if index == 0:
                file.write("\t".join(columns).encode() + b"\n")
            lines = pc.binary_join_element_wise(*pa.table(columns).columns, "\t").combine_chunks()
            if len(lines):
                (text,) = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), "\n")
                file.write(text.as_buffer())
                file.write(b"\n")


def _replace_control_characters(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells.fill_null(""), r"[\x00-\x1f]+", " ")


def _quote_cells(cells: pa.Array) -> pa.Array:
    """Quote the cells that start with a quote. RecBole reads any other quote as an ordinary character."""
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(cells, '"', '""'), '"', "")
    return pc.if_else(pc.starts_with(cells, '"'), quoted, cells)


def _choose_seq_separator(labels: list[str]) -> str:
    """Return a character that is in none of `labels`, once their control characters are replaced."""
    used_characters = set(chain.from_iterable(labels)) - {"\x1f"}
    return next(character for character in "|;^~\x1f" if character not in used_characters)
