"""Loads PreparedData from a dataset's directory. Imports neither torch nor RecBole."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from recbole_h2o.data.atomic_files import read_atomic_file
from recbole_h2o.data.conversion_record import describe_changed_files, read_conversion_record
from recbole_h2o.data.event_files import add_non_target_ids, filter_non_targets, read_event_files
from recbole_h2o.data.graphs import build_binary_matrix
from recbole_h2o.data.interactions import find_interaction_files, load_interactions
from recbole_h2o.data.negatives import index_stored_negatives, read_negatives, sample_negatives
from recbole_h2o.data.perturbation import PERTURBATION_KEYS, perturb_data
from recbole_h2o.data.prepared import PADDING, PreparedData
from recbole_h2o.data.product_columns import load_product_columns, validate_rule_columns
from recbole_h2o.data.side_information import SIDES, SideFiles, find_cold_item_ids, read_item_versions
from recbole_h2o.data.splitting import SPLIT_NAMES, TRAIN, VALID
from recbole_h2o.data.timestamps import build_event_table
from recbole_h2o.data.windows import describe_undated, find_window_starts
from recbole_h2o.errors import UserError
from recbole_h2o.settings.datasets import require_dataset
from recbole_h2o.settings.files import Settings
from recbole_h2o.settings.layers import Layer, ModelKeys, combine_layers, read_recbole_defaults
from recbole_h2o.settings.validation import get_negative_counts, normalize_settings

LOADING_KEYS = (
    *("data_path", "benchmark_filename", "encoding", "field_separator", "seq_separator"),
    *("USER_ID_FIELD", "ITEM_ID_FIELD", "RATING_FIELD", "TIME_FIELD", "CATEGORY_FIELD", "TITLE_FIELD"),
    *("NET_SOURCE_ID_FIELD", "NET_TARGET_ID_FIELD", "undirected_net", "extra_relations"),
    *("rm_dup_inter", "val_interval", "user_inter_num_interval", "item_inter_num_interval"),
    *("eval_args", "split_seed", "inter_matrix_type", "use_times", "rank_new_items", "exclude_seen"),
    *(*PERTURBATION_KEYS, "perturbation_seed", "feature_fields", "product_columns", "rules"),
)


def open_dataset(name: str, data_path: str | Path | None = None, **settings: Any) -> PreparedData:
    """Load the dataset `name`, with `settings` overriding its config file and the defaults."""
    layer = Layer("the caller", {**settings, "data_path": data_path}, "override")
    combined = combine_layers(ModelKeys(), name, [layer], read_recbole_defaults(name), stock=False)
    return load_data(normalize_settings(combined.values, stock=False))


def select_loading_settings(settings: Settings) -> Settings:
    """Return the settings that `load_data` reads. Equal results give equal data."""
    return {key: settings.get(key) for key in LOADING_KEYS}


def load_data(settings: Settings) -> PreparedData:
    """Load the dataset in the directory `settings["data_path"]`."""
    settings = select_loading_settings(settings)
    settings["exclude_seen"] = settings["exclude_seen"] is not False  # Earlier releases' runs lack the key.
    directory = Path(settings["data_path"])
    require_dataset(directory)
    record = read_conversion_record(directory)
    notes = describe_changed_files(directory, record)

    def get_path(suffix: str) -> Path:
        return directory / f"{directory.name}.{suffix}"

    attribute_files = {
        str(side): read_atomic_file(get_path(side), settings) for side in SIDES if get_path(side).is_file()
    }
    loaded = load_interactions(directory, settings, attribute_files, notes)
    interactions, splits = loaded.interactions, loaded.interactions["split"].to_numpy()
    event_rows = read_event_files(directory, settings, record.event_weights)
    if event_rows is not None:
        event_rows = filter_non_targets(event_rows, interactions, settings)
    user_ids, item_ids = (
        add_non_target_ids(interactions[side].cat.categories, event_rows, side) for side in ("user", "item")
    )
    negative_paths = {name: get_path(f"{name}.negatives") for name in SPLIT_NAMES[VALID:]}
    stored_negatives = {
        name: read_negatives(path, settings, item_ids)
        for name, path in negative_paths.items()
        if path.is_file()
    }
    if stored_negatives and len(find_interaction_files(directory, settings)) == 1:
        raise UserError(f"{directory} stores negatives but no split for them: add each split's .inter file.")
    for negatives in stored_negatives.values():
        item_ids = item_ids.union(pd.Index(negatives["item"].unique()))
    cold_item_ids = find_cold_item_ids(attribute_files, settings, item_ids.union(loaded.all_item_ids))
    if settings["rank_new_items"]:
        item_ids, cold_item_ids = item_ids.union(cold_item_ids), cold_item_ids[:0]

    link_file = read_atomic_file(get_path("net"), settings) if get_path("net").is_file() else None
    item_versions = read_item_versions(directory, settings)
    side_files = SideFiles(
        settings, attribute_files, link_file, item_versions, user_ids, item_ids, cold_item_ids
    )
    event_table = build_event_table(
        directory, settings, loaded, event_rows, user_ids, item_ids, bool(record.recipe)
    )
    window_starts = []
    if "timestamp" in interactions:
        timestamps = interactions["timestamp"].to_numpy(float)
        window_starts = find_window_starts(timestamps, splits, record.window_starts)
    versions = side_files.load_versions(window_starts, notes)
    training_version = versions.pop("train")
    undated = side_files.find_undated(training_version) if window_starts else []
    if item_versions:  # A version file does not show which lines of a product file had no timestamp.
        undated += [name for name in record.undated_side_information if name not in ("links", *undated)]
    notes += describe_undated(undated)

    data = PreparedData(
        name=directory.name,
        users=[PADDING, *user_ids.tolist()],
        items=[PADDING, *item_ids.tolist()],
        event_table=event_table,
        **training_version._asdict(),
        later_side_information=versions,
        undated_side_information=undated,
        negatives={},
        ratings=interactions["rating"].to_numpy(np.float32)[splits == TRAIN]
        if "rating" in interactions
        else None,
        seen=_load_seen_pairs(get_path("seen"), settings, loaded.filtered_out, user_ids, item_ids),
        notes=notes,
        repeats_across_splits=loaded.cross_split_count,
        ranks_new_items=settings["rank_new_items"],
        recipe=record.recipe,
        exclude_seen=settings["exclude_seen"],
        event_weights={} if event_table.event_types is None else record.event_weights,
        rules=settings["rules"],
    )
    data.product_columns = load_product_columns(attribute_files.get("item"), settings, data.served_items)
    validate_rule_columns(data)
    if not data.get_targets("valid").nnz:
        notes.append("There are no validation rows, so training never stops early and keeps its last epoch.")
    for name, count in get_negative_counts(settings).items():
        held_out = data.get_targets(name)
        if name in stored_negatives:
            data.negatives[name] = index_stored_negatives(
                negative_paths[name], stored_negatives[name], user_ids, item_ids, held_out
            )
        else:
            # Validation's negatives ignore the test interactions, which must not influence early stopping.
            seed = [settings["split_seed"], SPLIT_NAMES.index(name)]
            data.negatives[name] = sample_negatives(data.get_excluded_pairs(name), held_out, count, seed)
    return perturb_data(data, settings)


def _load_seen_pairs(
    path: Path, settings: Settings, filtered_out: pd.DataFrame, user_ids: pd.Index, item_ids: pd.Index
) -> sp.csr_array | None:
    """Return the pairs of known users and items in `filtered_out` or the file `path`, or None if empty."""
    pairs = [(filtered_out["user"], filtered_out["item"])]
    if path.is_file():
        file = read_atomic_file(path, settings)
        pairs.append((file.get_ids("user", settings), file.get_ids("item", settings)))
    indices = (
        np.hstack([[user_ids.get_indexer(user), item_ids.get_indexer(item)] for user, item in pairs]) + 1
    )
    users, items = indices[:, indices.all(axis=0)]
    return build_binary_matrix(users, items, (len(user_ids) + 1, len(item_ids) + 1)) if len(users) else None
