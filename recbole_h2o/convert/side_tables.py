"""Aligns links, categories, titles and user attributes with a converted dataset's users and items."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_h2o.convert.features import add_title_embeddings, align_features
from recbole_h2o.convert.id_warnings import (
    describe_non_numeric_ids,
    describe_placeholder_names,
    describe_similar_names,
)
from recbole_h2o.convert.options import Options
from recbole_h2o.convert.pipeline import (
    UNKNOWN_USER_STEP,
    ConvertedDataset,
    ItemDescriptions,
    encode_ids,
    encode_table_pairs,
    find_id_indices,
    replace_column,
)
from recbole_h2o.convert.raw import ConversionStats, RawData
from recbole_h2o.convert.time_split import get_end_timestamp
from recbole_h2o.data.splitting import SPLIT_NAMES, TRAIN, decode_pairs, encode_pairs
from recbole_h2o.data.windows import describe_undated, format_timestamp
from recbole_h2o.errors import UserError


def add_side_tables(
    dataset: ConvertedDataset, raw: RawData, options: Options, stats: ConversionStats
) -> None:
    """Set the side information of `dataset` from `raw`."""
    if (links := raw.links) is not None:
        for end in ("source", "target"):
            _validate_overlap(f"{end}s of the links", links[end], raw, "user")
        if options.until and dataset.window_starts and "time" in links.column_names:
            is_in_range = ~(links["time"].to_numpy() >= get_end_timestamp(options))  # NaN is in range.
            links = stats.filter_rows("links", links, is_in_range, "outside the date range")
        dataset.links = _align_links(links, dataset.user_ids, options, stats)
    if raw.categories is not None:
        _validate_overlap("categories", raw.categories["item"], raw, "item")
        dataset.categories = _align_categories(raw.categories, dataset, options, stats)
    if raw.titles is not None:
        if raw.categories is None:
            _validate_overlap("titles", raw.titles["item"], raw, "item")
        dataset.titles = _align_titles(raw.titles, dataset)
    for name, column in raw.product_columns.items():
        _validate_overlap(f"rows with a {name}", pa.array(column.index, pa.string()), raw, "item")
        indices = pc.index_in(dataset.all_item_ids, pa.array(column.index, pa.string()))
        values = pa.array(column, pa.float64() if column.dtype.kind == "f" else pa.string())
        dataset.product_columns[name] = values.take(indices)
    for side, table in raw.features.items():
        _validate_overlap(f"{side} features", table[side], raw, side)
    align_features(dataset, raw, stats)
    if dataset.window_starts:
        _add_item_versions(dataset, raw, options, stats)
        dataset.undated_side_information = _find_undated(dataset, raw)
        stats.notes += describe_undated(dataset.undated_side_information)
    if raw.users is not None:
        _validate_overlap("user attributes", raw.users["user"], raw, "user")
        indices = pc.index_in(dataset.user_ids, raw.users["user"])
        dataset.user_attributes = raw.users.drop_columns("user").take(indices)
    if options.embed_titles:
        add_title_embeddings(dataset, options.embed_titles, stats)


def describe_suspicious_names(dataset: ConvertedDataset, raw: RawData) -> list[str]:
    """Return notes on the ids and categories that look like misspellings or placeholders."""
    link_ids = [] if raw.links is None else [raw.links["source"], raw.links["target"]]
    product_ids = [dataset.cold_item_ids, *([] if raw.categories is None else [raw.categories["item"]])]
    notes = []
    for label, ids, side_ids in (
        ("user ids", dataset.user_ids, link_ids),
        ("item ids", dataset.item_ids, product_ids),
    ):
        # An id that a side file spells differently would lose its links or its categories.
        spellings = pc.unique(pa.chunked_array([ids, *map(pc.unique, side_ids)]))
        notes += describe_similar_names(label, spellings)
        notes += describe_placeholder_names(label, ids) + describe_non_numeric_ids(label, ids)
    if dataset.categories is not None:
        names = pc.unique(dataset.categories["category"])
        notes += describe_similar_names("categories", names) + describe_placeholder_names("categories", names)
    return notes


def _validate_overlap(description: str, ids: pa.ChunkedArray, raw: RawData, side: str) -> None:
    """Raise UserError if none of `ids` is in the column `side` of the interactions."""
    known_ids = raw.interactions[side]
    if len(ids) and not pc.any(pc.is_in(known_ids, pc.unique(ids))).as_py():
        raise UserError(
            f"The {description} name no {side} of the interactions: their ids look like {ids[0].as_py()!r}, "
            f"and the interactions' like {known_ids[0].as_py()!r}. Check the columns and id spellings."
        )


def _align_links(links: pa.Table, user_ids: pa.Array, options: Options, stats: ConversionStats) -> pa.Table:
    """Return the distinct links between different known users, sorted, in both directions by default."""
    for end in ("source", "target"):
        links = replace_column(links, end, find_id_indices(links[end], user_ids))
    is_known = np.minimum(links["source"].to_numpy(), links["target"].to_numpy()) >= 0
    links = stats.filter_rows("links", links, is_known, UNKNOWN_USER_STEP)
    is_self_link = links["source"].to_numpy() == links["target"].to_numpy()
    links = stats.filter_rows("links", links, ~is_self_link, "self-links")
    directions = [encode_table_pairs(links, "source", "target")]
    keys = np.unique(directions[0])
    stats.add_row_count("links", "repeated", len(keys) - len(links))
    if not options.directed_links:
        directions.append(encode_table_pairs(links, "target", "source"))
        directed_count, keys = len(keys), np.union1d(keys, directions[1])
        stats.add_row_count("links", "reverse links added", len(keys) - directed_count)
    pairs = pa.table(list(decode_pairs(keys)), names=["source", "target"])
    if "time" not in links.column_names:
        return pairs
    # A repeated link counts from its earliest timestamp, and from the start if any copy is undated.
    timestamps = np.full(len(keys), np.inf)
    for link_keys in directions:
        with np.errstate(invalid="ignore"):
            np.minimum.at(timestamps, np.searchsorted(keys, link_keys), links["time"].to_numpy())
    return pairs.append_column("time", pa.array(timestamps, from_pandas=True))


def _align_categories(
    pairs: pa.Table, dataset: ConvertedDataset, options: Options, stats: ConversionStats
) -> pa.Table:
    """Return the distinct (item index, category name) `pairs` of known items, sorted."""
    pairs = replace_column(pairs, "item", find_id_indices(pairs["item"], dataset.all_item_ids))
    is_known = pairs["item"].to_numpy() >= 0
    pairs = stats.filter_rows("categories", pairs, is_known, "of an item with no interactions")
    pairs, names = encode_ids(pairs, "category")
    if "user" in pairs.column_names:
        pairs = _select_training_tags(pairs, dataset, options.top_tags, stats)
    items, categories = decode_pairs(np.unique(encode_table_pairs(pairs, "item", "category")))
    stats.add_row_count("categories", "repeated", len(items) - len(pairs))
    return pa.table({"item": items, "category": names.take(categories)})


def _select_training_tags(
    tags: pa.Table, dataset: ConvertedDataset, max_tag_count: int, stats: ConversionStats
) -> pa.Table:
    """Drop users' tags on their held-out items, which would leak, then keep the most frequent tags."""
    held_out_keys = encode_table_pairs(dataset.interactions)[dataset.splits != TRAIN]
    tag_keys = encode_pairs(find_id_indices(tags["user"], dataset.user_ids), tags["item"].to_numpy())
    is_held_out = np.isin(tag_keys, held_out_keys)
    tags = stats.filter_rows("categories", tags, ~is_held_out, "tags on validation or test pairs")
    if not max_tag_count:
        return tags
    codes = tags["category"].to_numpy()
    is_frequent = np.isin(codes, np.argsort(-np.bincount(codes), kind="stable")[:max_tag_count])
    return stats.filter_rows("categories", tags, is_frequent, f"not among the {max_tag_count} most used tags")


def _align_titles(titles: pa.Table, dataset: ConvertedDataset) -> pa.Array:
    """Return each item's alphabetically first non-empty title, or null."""
    titles = titles.filter(pc.not_equal(titles["title"], "")).sort_by("title")
    return titles["title"].take(pc.index_in(dataset.all_item_ids, titles["item"])).combine_chunks()


def _add_item_versions(
    dataset: ConvertedDataset, raw: RawData, options: Options, stats: ConversionStats
) -> None:
    """Read the dated descriptions again for each window. A field that any version has is in all of them."""
    ends = dict(zip(SPLIT_NAMES, dataset.window_starts, strict=False))
    ends |= {"test": get_end_timestamp(options)} if options.until else {}
    versions: dict[str, dict[str, Any]] = {name: {"categories": None, "titles": None} for name in ends}
    for field, read_version in raw.version_readers.items():
        complete_table, tables = getattr(raw, field), {}
        for split_name, end in ends.items():
            tables[split_name] = read_version(end, version_stats := ConversionStats())
            if tables[split_name] is None and complete_table is not None:
                stats.notes += [f"Before {format_timestamp(end)}: {note}" for note in version_stats.notes]
        if all(table is None for table in (complete_table, *tables.values())):
            continue
        column = "title" if field == "titles" else "category"
        table = pa.schema({"item": pa.string(), column: pa.string()}).empty_table()
        for split_name in SPLIT_NAMES:
            # If later lines make a column unusable, the previous version stays.
            if (current := tables.get(split_name, complete_table)) is not None:
                table = current
            elif len(table) and split_name == "test":
                stats.notes.append(f"The {field} of the earlier windows are kept.")
            if field == "titles":
                version = _align_titles(table, dataset)
            else:
                version = _align_categories(table, dataset, options, ConversionStats())
            if split_name == "test":
                setattr(dataset, field, version)
            else:
                versions[split_name][field] = version
                dataset.item_versions[split_name] = ItemDescriptions(**versions[split_name])


def _find_undated(dataset: ConvertedDataset, raw: RawData) -> list[str]:
    names = [
        name
        for name in ("categories", "titles")
        if getattr(dataset, name) and (name not in raw.version_readers or name in raw.partly_dated_fields)
    ]
    names += [f"{side}.{field}" for side, table in dataset.features.items() for field in table.column_names]
    links = dataset.links
    has_undated_links = links and ("time" not in links.column_names or links["time"].null_count)
    return ["links", *names] if has_undated_links else names
