"""Reads the .events files, which `convert` writes beside a stored split's .inter files.

An .inter file has one row for each pair. Its .events file has every event, with its order, type and weight.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from recbole_h2o.data.atomic_files import AtomicFile, read_atomic_file
from recbole_h2o.data.conversion_record import RECORD_FILE
from recbole_h2o.data.events import TARGET_EVENT_TYPE, EventTable
from recbole_h2o.data.filters import parse_intervals
from recbole_h2o.data.interactions import find_interaction_files
from recbole_h2o.data.orders import NO_ORDER, index_orders
from recbole_h2o.data.preprocessing import find_pair_indices
from recbole_h2o.data.splitting import SPLIT_NAMES, TRAIN, encode_pairs
from recbole_h2o.errors import UserError
from recbole_h2o.settings.files import Settings

_HEADER = "its header"


def read_event_files(
    directory: Path, settings: Settings, event_weights: Mapping[str, float]
) -> pd.DataFrame | None:
    """Return `user`, `item` and the EventTable columns that the files have, or None if there are no files."""
    paths = {
        SPLIT_NAMES.index(name): path.with_suffix(".events")
        for name, path in find_interaction_files(directory, settings).items()
    }
    missing_paths = [path for path in paths.values() if not path.is_file()]
    if len(missing_paths) == len(paths):
        return None
    if missing_paths:
        raise UserError(f"{missing_paths[0]} does not exist. Copy or convert the dataset again.")
    frames = [
        _select_columns(read_atomic_file(path, settings), settings, event_weights).assign(splits=split)
        for split, path in paths.items()
    ]
    if any(list(frame) != list(frames[0]) for frame in frames):
        raise UserError(f"The .events files in {directory} have different fields. Convert the data again.")
    return pd.concat(frames).astype({"user": "category", "item": "category"})


def _select_columns(file: AtomicFile, settings: Settings, event_weights: Mapping[str, float]) -> pd.DataFrame:
    rows = pd.DataFrame({side: file.get_ids(side, settings) for side in ("user", "item")})
    for column, field in {"timestamps": "timestamp", "orders": "order_id", "weights": "weight"}.items():
        if field in file:
            rows[column] = file.parse_numbers(field, _HEADER)
            if (is_empty := rows[column].isna()).any():
                raise UserError(f"{file.path}, line {is_empty.idxmax()}: the {field} is empty.")
    if "event_type" in file:
        rows["event_types"] = pd.Index(list(event_weights)).get_indexer(file.get_text("event_type", _HEADER))
        if (is_unknown := rows["event_types"] < 0).any():
            raise UserError(
                f"{file.path}, line {is_unknown.idxmax()}: {RECORD_FILE} does not list this event_type. "
                "Copy or convert the dataset again."
            )
    return rows


def filter_non_targets(rows: pd.DataFrame, interactions: pd.DataFrame, settings: Settings) -> pd.DataFrame:
    """Where a filter requires interactions, drop the non-target `rows` of ids with no training interaction.

    Held-out interactions must not decide which ids keep their events, or a view would reveal a purchase.
    """
    if "event_types" not in rows:
        return rows
    for side in ("user", "item"):
        key = f"{side}_inter_num_interval"
        if not parse_intervals(key, settings[key])(np.zeros(1)).all():
            is_trained = rows[side].isin(interactions[side][interactions["split"] == TRAIN].unique())
            rows = rows[(rows["event_types"] == TARGET_EVENT_TYPE).to_numpy() | is_trained.to_numpy()]
    return rows


def add_non_target_ids(ids: pd.Index, rows: pd.DataFrame | None, side: str) -> pd.Index:
    """Return `ids` with those of the non-target events in `rows`.

    Without them, an item with views and no training purchase would be known to have a held-out one.
    """
    if rows is None or "event_types" not in rows:
        return ids
    tokens = rows[side][rows["event_types"] != TARGET_EVENT_TYPE]
    return ids.union(tokens.cat.remove_unused_categories().cat.categories)


def align_events(events: EventTable, interactions: EventTable, directory: Path) -> EventTable:
    """Return `events` without the pairs that were filtered out of `interactions`, which is sorted by pair.

    An event whose user or item is unknown has the padding index.
    """
    pair_indices = find_pair_indices(
        encode_pairs(interactions.users, interactions.items), encode_pairs(events.users, events.items)
    )
    columns, is_target = events.columns, events.mark_targets()
    if not np.bincount(pair_indices[is_target] + 1, minlength=len(interactions) + 1)[1:].all():
        raise UserError(
            f"The .inter files in {directory} have interactions that its .events files lack. "
            "Convert the data again, or move the .events files away."
        )
    # Loading may have moved a pair to validation.
    pair_splits = interactions.columns["splits"][pair_indices]
    columns["splits"] = np.where(is_target, np.maximum(columns["splits"], pair_splits), columns["splits"])
    if events.orders is not None:
        columns["orders"] = np.where(
            is_target, index_orders(events.users, events.timestamps, events.orders), NO_ORDER
        )
    is_known = np.where(is_target, pair_indices >= 0, np.minimum(events.users, events.items) > 0)
    return EventTable(**columns)[is_known]
